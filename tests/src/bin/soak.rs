//! `cargo xtask soak`: healthy and hung jobs at random, while faults are injected. It fails on any wrong kill or missed
//! hang, and if the daemon's memory or descriptors grow.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::{ExitCode, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clap::Parser;
use iostall_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;

/// How long a fault lasts.
const FAULT_TIME: Duration = Duration::from_secs(2);
const MAX_JOBS: u64 = 400;
const ALLOWED_GROWTH_KIB: u64 = 2048;
/// Beside one for each lane.
const ALLOWED_DESCRIPTORS: usize = 4;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 10_000)]
    jobs: usize,
    /// Daemons, each with its own jobs and faults
    #[arg(long, default_value_t = 1)]
    nodes: u64,
    /// Jobs at once on each
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..MAX_JOBS))]
    lanes: u64,
    /// In seconds. The hooks rest from 50 on, unless a job is silent
    #[arg(long, default_value_t = 1)]
    timeout: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Options {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout)
    }

    /// Faults restart every clock, so a verdict can be this late without being missed.
    fn missed_after(&self) -> Duration {
        (self.timeout() * 15).max(Duration::from_secs(60))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Writing,
    Computing,
    Silent,
    Repeating,
}

#[derive(Debug, Default)]
struct Counts {
    started: AtomicUsize,
    writing: AtomicUsize,
    computing: AtomicUsize,
    silent: AtomicUsize,
    repeating: AtomicUsize,
    wrong_kills: AtomicUsize,
    missed_hangs: AtomicUsize,
}

/// Held by the one job that may compute. More would starve the others, which would then be silent for real.
static PROCESSOR: Mutex<()> = Mutex::new(());

/// A lane runs one job after another. They reuse its name and its cgroup's path, as a requeued job does.
fn run_job(lane: &Job, options: &Options, random: &mut fastrand::Rng, counts: &Counts) {
    let (timeout, processor) = (options.timeout(), PROCESSOR.try_lock().ok());
    let drawn = [Kind::Writing, Kind::Writing, Kind::Silent, Kind::Repeating][random.usize(..4)];
    let kind = if processor.is_some() { Kind::Computing } else { drawn };
    let every = (random.u64(50..400) * options.timeout).to_string();
    let (arguments, count) = match kind {
        Kind::Writing => (["beat", &every, "1000000"].join(" "), &counts.writing),
        Kind::Computing => ("busy compute".to_owned(), &counts.computing),
        Kind::Silent => (format!("beat {every} {}", random.u64(0..4)), &counts.silent),
        Kind::Repeating => (format!("complain {every}"), &counts.repeating),
    };
    let start = Instant::now();
    let mut process = lane.command("", "workload").args(arguments.split(' ')).stdout(Stdio::piped()).spawn().unwrap();
    let mut policy = json!({"timeout": options.timeout});
    if matches!(kind, Kind::Computing | Kind::Repeating) || random.bool() {
        policy["on-repeat"] = "kill".into();
    }
    let request = json!({"request": "watch", "job": lane.name, "cgroup": lane.cgroup.path, "wait": random.bool(), "policy": policy});
    wait_until("the watch", || lane.node.try_ask(&request).is_ok_and(|reply| reply["reply"] == "done"));

    let is_healthy = matches!(kind, Kind::Writing | Kind::Computing);
    let end = Instant::now() + if is_healthy { timeout * 2 } else { options.missed_after() };
    while process.try_wait().unwrap().is_none() && Instant::now() < end {
        std::thread::sleep(Duration::from_millis(20));
    }
    let was_killed = process.try_wait().unwrap().is_some();
    lane.cgroup.destroy();
    let mut output = Vec::new();
    process.stdout.take().unwrap().read_to_end(&mut output).and_then(|_| process.wait()).unwrap();
    let last_beat = if kind == Kind::Silent { time_since_last_beat(&output) } else { None };
    let was_early = last_beat.unwrap_or(start.elapsed()) < timeout;
    count.fetch_add(1, Relaxed);
    counts.wrong_kills.fetch_add(usize::from(was_killed && (is_healthy || was_early)), Relaxed);
    counts.missed_hangs.fetch_add(usize::from(!was_killed && !is_healthy), Relaxed);
}

const FAULTS: [&str; 6] =
    ["SIGSTOP", "reloads", "stalling clients", "full disk", "full map", "kill -9 with a torn file"];

fn config(port: u16, more: &str) -> String {
    format!("listen = '127.0.0.1:{port}'\nlimits.max-jobs = {MAX_JOBS}\n{more}")
}

fn inject(fault: &str, node: &Node, disk: &Mounted, port: u16) {
    match fault {
        "SIGSTOP" => {
            node.signal(Signal::SIGSTOP);
            std::thread::sleep(FAULT_TIME);
            node.signal(Signal::SIGCONT);
        }
        "reloads" => {
            for more in ["nonsense", "policy.grace = 5"] {
                node.dir.write("iostall.toml", config(port, more));
                node.signal(Signal::SIGHUP);
                std::thread::sleep(FAULT_TIME / 10);
            }
        }
        "stalling clients" => std::thread::scope(|scope| {
            scope.spawn(|| {
                become_user_in_this_thread(ANN);
                connect_and_stall(|| UnixStream::connect(&node.socket));
            });
            connect_and_stall(|| TcpStream::connect(("127.0.0.1", port)));
        }),
        "full disk" => {
            disk.fill();
            std::thread::sleep(FAULT_TIME);
            std::fs::remove_file(disk.0.join("filler")).unwrap();
            wait_until("the disk to catch up", || {
                node.ask(&json!({"request": "unwatch", "job": "none"}))["notes"] == json!([])
            });
        }
        "full map" => fill_map(node),
        _ => {
            node.kill();
            let events = std::fs::File::options().append(true).open(disk.0.join("events.jsonl"));
            let _ = events.and_then(|mut file| file.write_all(b"{\"format\":1,\"tim"));
            node.start(&[]);
        }
    }
}

/// Many clients each send the start of some garbage, and wait.
fn connect_and_stall<S: Write>(connect: impl Fn() -> std::io::Result<S>) {
    let mut clients: Vec<S> = (0..400).filter_map(|_| connect().ok()).collect();
    clients.iter_mut().for_each(|client| _ = client.write_all(&[0xff; 3000]));
    std::thread::sleep(FAULT_TIME / 2);
}

fn fill_map(node: &Node) {
    let (place, mut names) = (TestCgroup::made(), Vec::new());
    let refusal = loop {
        let name = unique("filler");
        let reply = node.ask(&json!({"request": "watch", "job": name, "cgroup": place.path.join(&name), "wait": true}));
        if reply["reply"] != "done" {
            break reply;
        }
        names.push(name);
    };
    assert_has(&refusal.to_string(), "raise limits.max-jobs");
    names.iter().for_each(|name| _ = node.ask(&json!({"request": "unwatch", "job": name})));
}

/// One daemon, and the faults that it has met.
struct Victim {
    /// First, so that it is unmounted before the node's folder is removed.
    disk: Mounted,
    node: Arc<Node>,
    port: u16,
    random: fastrand::Rng,
    round: usize,
    faults: BTreeMap<&'static str, u32>,
    looks: u32,
    rests: u32,
}

impl Victim {
    fn suffer(&mut self, fault: &'static str) {
        inject(fault, &self.node, &self.disk, self.port);
        *self.faults.entry(fault).or_default() += 1;
    }

    /// Injects the faults in turn, a few timeouts apart.
    fn suffer_while(&mut self, faults: &[&'static str], timeout: Duration, goes_on: impl Fn() -> bool) {
        while goes_on() {
            let next_fault = Instant::now() + timeout.mul_f64(1.5 + 2.5 * self.random.f64());
            while Instant::now() < next_fault && goes_on() {
                std::thread::sleep(Duration::from_millis(500));
                self.looks += 1;
                self.rests += u32::from(self.node.metric("iostall_hooks_attached") == Some(0.0));
            }
            self.suffer(faults[self.round % faults.len()]);
            self.round += 1;
        }
    }

    /// KiB resident, and descriptors. Each attached hook has descriptors, so a job with a short timeout ends any rest first.
    fn footprint(&self) -> (u64, usize) {
        let job = Job::on(&self.node);
        job.start("workload beat 200 1000000").watch(&[]);
        wait_until("the hooks", || self.node.metric("iostall_hooks_attached") == Some(1.0));
        (resident_kib(self.node.pid()), self.node.descriptors().len())
    }
}

/// Runs one daemon until the jobs are used up. Returns false if its memory or descriptors have grown.
fn soak_node(index: u64, options: &Options, counts: &Counts) -> bool {
    let port = free_port();
    let node = Node::down(&config(port, ""));
    let disk = Mounted::tmpfs(&node.dir.join("state"), "32m");
    node.start(&[]);
    let (seed, start) = (options.seed << 32 | index << 16, Instant::now());
    let (random, round) = (fastrand::Rng::with_seed(seed), index as usize);
    let mut victim = Victim { disk, node, port, random, round, faults: BTreeMap::new(), looks: 0, rests: 0 };
    let is_before = |percent: usize| move || counts.started.load(Relaxed) < options.jobs * percent / 100;
    let first = std::thread::scope(|scope| {
        for lane in 0..options.lanes {
            let job = Job::on(&victim.node);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed | lane);
                while counts.started.fetch_add(1, Relaxed) < options.jobs {
                    run_job(&job, options, &mut random, counts);
                }
            });
        }
        victim.suffer_while(&FAULTS, options.timeout(), is_before(50));
        // The last fault restarts the daemon. It is left out from here on, so that a leak has time to show.
        let without_restart = &FAULTS[..FAULTS.len() - 1];
        // The first time, each fault takes memory that the daemon then keeps.
        without_restart.iter().for_each(|fault| victim.suffer(fault));
        victim.suffer_while(without_restart, options.timeout(), is_before(70));
        let first = victim.footprint();
        victim.suffer_while(without_restart, options.timeout(), is_before(100));
        first
    });
    let (last, Victim { faults, looks, rests, .. }) = (victim.footprint(), &victim);
    println!("node {index}, in {:.0?}: resting in {rests} of {looks} looks; faults: {faults:?}", start.elapsed());
    println!("  KiB resident and descriptors, after 70% of the jobs: {first:?}; at the end: {last:?}");
    last.0 <= first.0 + ALLOWED_GROWTH_KIB && last.1 <= first.1 + options.lanes as usize + ALLOWED_DESCRIPTORS
}

fn main() -> ExitCode {
    let (options, counts) = (&Options::parse(), &Counts::default());
    // The stalling clients of three nodes exceed the usual limit of 1,024 open files.
    iostall::bench::allow_all_files();
    let are_flat: Vec<bool> = std::thread::scope(|scope| {
        let nodes: Vec<_> =
            (0..options.nodes).map(|index| scope.spawn(move || soak_node(index, options, counts))).collect();
        nodes.into_iter().map(|node| node.join().unwrap()).collect()
    });
    println!("{counts:?}");
    let mistakes = counts.wrong_kills.load(Relaxed) + counts.missed_hangs.load(Relaxed);
    if !are_flat.contains(&false) && mistakes == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
