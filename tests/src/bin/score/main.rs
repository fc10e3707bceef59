//! `cargo xtask score`: runs the jobs of `tests/jobs` under two policies, and prints which got the right result.

mod advice;
mod corpus;
mod judge;
mod table;
mod trial;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use corpus::{Load, Script};
use iostall_tests::Node;
use iostall_tests::third_party::isolate;
use judge::{Policy, Score};
use trial::Runner;

#[derive(Parser)]
#[command(bin_name = "cargo xtask score")]
struct Options {
    /// Run only CI's share, and fail if any of it is wrong
    #[arg(long)]
    quick: bool,
    /// Run under this policy alone
    #[arg(long)]
    policy: Option<Policy>,
    /// Run one job at a time
    #[arg(long)]
    serial: bool,
    /// Keep each run's output and events in this folder
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
    /// Only print the Debian packages that the jobs need
    #[arg(long)]
    needs: bool,
    /// Only print the Python packages that the jobs need
    #[arg(long)]
    pypi: bool,
    /// The Python environment that has those
    #[arg(long, value_name = "DIR")]
    environment: Option<PathBuf>,
    /// Give every job this many seconds as its timeout, and so find the noise that comes seldom
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u64>,
    /// Run only the jobs whose names hold one of these
    names: Vec<String>,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let mut scripts = corpus::select(&options.names, options.quick)?;
    if options.needs || options.pypi {
        let packages = scripts.iter().flat_map(|script| if options.pypi { &script.pypi } else { &script.needs });
        packages.for_each(|package| println!("{package}"));
        return Ok(ExitCode::SUCCESS);
    }
    for script in &mut scripts {
        script.timeout = options.timeout.map_or(script.timeout, Duration::from_secs);
    }
    let _shared_memory = isolate();
    let runner = Runner { node: Node::with(""), logs: options.logs.clone(), environment: options.environment.clone() };
    let scores = run_all(&runner, &scripts, &options);
    table::print(&scores);
    let has_failed =
        scores.iter().any(|score| score.is_broken() || (options.quick && !(score.is_right() && score.names_culprit())));
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn run_all<'a>(runner: &Runner, scripts: &'a [Script], options: &Options) -> Vec<Score<'a>> {
    let policies = options.policy.map_or(Policy::ALL.to_vec(), |policy| vec![policy]);
    let scores = Mutex::new(Vec::new());
    let run = |load: Load, lanes: usize| {
        let chosen = scripts.iter().filter(|script| script.load == load);
        let queue = Mutex::new(chosen.flat_map(|script| policies.iter().map(move |&policy| (script, policy))));
        let next = || queue.lock().unwrap().next();
        let lane = || {
            while let Some((script, policy)) = next() {
                let score = judge::score(script, policy, |typed| runner.run(script, policy, typed));
                eprintln!("{}, {}: {}", script.name, policy.name(), table::cell(&score));
                scores.lock().unwrap().push(score);
            }
        };
        std::thread::scope(|scope| (0..lanes).for_each(|_| _ = scope.spawn(lane)));
    };
    if options.serial {
        [Load::Light, Load::Busy, Load::Parallel].into_iter().for_each(|load| run(load, 1));
    } else {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| {
            scope.spawn(|| run(Load::Light, 4 * cores));
            run(Load::Busy, cores + 1);
            run(Load::Parallel, (cores / 2).max(1));
        });
    }
    let mut scores = scores.into_inner().unwrap();
    scores.sort_by_key(|score| (score.script.kind.is_hung(), &score.script.name, score.policy));
    scores
}
