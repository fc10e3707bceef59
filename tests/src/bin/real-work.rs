//! `cargo xtask real-work`: runs other projects' test suites and examples under a strict policy. None of them hangs, so
//! any verdict that kills is a wrong one.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clap::Parser;
use iostall_tests::third_party::{self, NOBODY, isolate};
use iostall_tests::{Job, Node, Running, finish, source};

const SUITES: &str = "tests/real-work/suites";
const POLICY: [&str; 2] = ["--timeout=30s", "--on-repeat=kill"];
/// A job is stopped after this time, so that no suite fills the whole run.
const LONGEST_JOB: Duration = Duration::from_mins(20);

#[derive(Parser)]
#[command(bin_name = "cargo xtask real-work")]
struct Options {
    /// Stop once the jobs have run for this long together
    #[arg(long, default_value_t = 10.0)]
    hours: f64,
    /// Jobs at once [default: one for each core]. Waiting for a core counts as work, so more make the trial milder
    #[arg(long)]
    lanes: Option<usize>,
    /// Shuffles the jobs
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Keep each job's output and events in this folder
    #[arg(long, value_name = "DIR")]
    logs: PathBuf,
    /// The Python environment that has the packages
    #[arg(long, value_name = "DIR")]
    environment: PathBuf,
    /// Run only the jobs whose names hold one of these
    names: Vec<String>,
}

#[derive(Default)]
struct Tally {
    jobs: usize,
    time: Duration,
    cpu_time: Duration,
    /// Those that ended by themselves with an error, as a suite does if one of its tests fails.
    failed: usize,
    warned: usize,
    /// Those with a verdict that did not kill them.
    reported: usize,
    killed: usize,
}

impl Tally {
    fn add(&mut self, other: &Self) {
        self.jobs += other.jobs;
        self.time += other.time;
        self.cpu_time += other.cpu_time;
        self.failed += other.failed;
        self.warned += other.warned;
        self.reported += other.reported;
        self.killed += other.killed;
    }

    fn row(&self, name: &str) -> String {
        let Self { jobs, failed, warned, reported, killed, .. } = self;
        let [hours, cpu_hours] = [self.time, self.cpu_time].map(|time| time.as_secs_f64() / 3600.0);
        format!("| {name} | {jobs} | {hours:.2} | {cpu_hours:.2} | {failed} | {warned} | {reported} | {killed} |")
    }
}

/// Runs the job with these arguments of `suites` until it ends, or until `end`.
fn run_job(node: &Arc<Node>, arguments: &str, end: Instant, options: &Options) -> Tally {
    let job = Job::on(node).owned_by(NOBODY);
    // The job's user may be unable to read the checkout.
    let suites = job.dir.write("suites", fs::read(source(SUITES)).unwrap());
    let mut command = third_party::command(&job, "iostall", Some(&options.environment));
    // A shell's `&` leaves SIGINT ignored, and some of CPython's tests then hang for a minute.
    command.arg("run").args(POLICY).args(["--", "env", "--default-signal", "bash", &suites]).args(arguments.split(' '));

    let (mut run, start) = (Running::start(&mut command), Instant::now());
    let status = run.wait_at_most(end.saturating_duration_since(start).min(LONGEST_JOB));
    let name = format!("run-{NOBODY}-{}", run.pid());
    let has = |kind| !node.events(&name, kind).is_empty();
    let tally = Tally {
        jobs: 1,
        time: start.elapsed(),
        cpu_time: job.cgroup.cpu_time(),
        failed: (status.is_some_and(|it| !it.success()) && !has("killing")).into(),
        warned: has("questionable").into(),
        reported: (has("stalled") && !has("killing")).into(),
        killed: has("killing").into(),
    };
    let (stdout, stderr, events) = (run.stdout(), run.stderr(), node.cli(&["events", &name]).stdout);
    let log = options.logs.join(format!("{}.{}.log", arguments.replace(' ', "-"), run.pid()));
    fs::write(log, format!("== stdout\n{stdout}\n== stderr\n{stderr}\n== events\n{events}")).unwrap();
    eprintln!("{}", tally.row(arguments));
    tally
}

fn main() -> ExitCode {
    let options = Options::parse();
    let listed = finish(Command::new(source(SUITES)).arg("list")).ok();
    let is_chosen = |job: &&str| options.names.is_empty() || options.names.iter().any(|name| job.contains(name));
    let mut jobs: Vec<&str> = listed.lines().filter(is_chosen).collect();
    assert!(!jobs.is_empty(), "no job has such a name; they are:\n{listed}");
    fastrand::Rng::with_seed(options.seed).shuffle(&mut jobs);

    let _shared_memory = isolate();
    let node = Node::with("");
    let lanes = options.lanes.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    let end = Instant::now() + Duration::from_secs_f64(options.hours * 3600.0 / lanes as f64);
    let (queue, by_project) = (Mutex::new(jobs.into_iter().cycle()), Mutex::new(BTreeMap::<&str, Tally>::new()));
    let lane = || {
        while Instant::now() < end {
            let arguments = queue.lock().unwrap().next().unwrap();
            let tally = run_job(&node, arguments, end, &options);
            let project = arguments.trim_start_matches("pytest ").split([' ', '.']).next().unwrap();
            by_project.lock().unwrap().entry(project).or_default().add(&tally);
        }
    };
    std::thread::scope(|scope| (0..lanes).for_each(|_| _ = scope.spawn(lane)));

    println!("| Project | Jobs | Job-hours | Processor hours | Failed | Warned | Reported | Killed |");
    println!("|---|---|---|---|---|---|---|---|");
    let mut total = Tally::default();
    for (project, tally) in by_project.into_inner().unwrap() {
        println!("{}", tally.row(project));
        total.add(&tally);
    }
    println!("{}", total.row("All"));
    if total.killed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
