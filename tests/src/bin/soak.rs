//! `cargo xtask soak`: healthy and hung jobs at random, while faults are injected. It fails on any wrong kill or missed
//! hang, and if the daemon's memory or descriptors grow.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::{ExitCode, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::Parser;
use iostall_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;

const TIMEOUT: Duration = Duration::from_secs(1);
/// Faults restart every clock, so a verdict can be this late without being missed.
const MISSED_AFTER: Duration = Duration::from_secs(60);
const MAX_JOBS: u64 = 400;
const ALLOWED_GROWTH_KIB: u64 = 2048;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 10_000)]
    jobs: usize,
    /// Jobs at once
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..MAX_JOBS))]
    lanes: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Debug, Default)]
struct Counts {
    started: AtomicUsize,
    healthy: AtomicUsize,
    hung: AtomicUsize,
    wrong_kills: AtomicUsize,
    missed_hangs: AtomicUsize,
}

/// A lane runs one job after another. They reuse its name and its cgroup's path, as a requeued job does.
fn run_job(lane: &Job, random: &mut fastrand::Rng, counts: &Counts) {
    let is_healthy = random.bool();
    let beats = if is_healthy { 1_000_000 } else { random.u64(0..4) };
    let mut command = lane.command("", "workload");
    let mut process = command
        .args(["beat", &random.u64(50..400).to_string(), &beats.to_string()])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let request = json!({"request": "watch", "job": lane.name, "cgroup": lane.cgroup.path, "wait": random.bool(), "policy": {"timeout": TIMEOUT.as_secs()}});
    wait_until("the watch", || lane.node.try_ask(&request).is_ok_and(|reply| reply["reply"] == "done"));

    let (start, time_limit) = (Instant::now(), if is_healthy { TIMEOUT * 2 } else { MISSED_AFTER });
    while process.try_wait().unwrap().is_none() && start.elapsed() < time_limit {
        std::thread::sleep(Duration::from_millis(20));
    }
    let was_killed = process.try_wait().unwrap().is_some();
    lane.cgroup.destroy();
    let mut output = Vec::new();
    process.stdout.take().unwrap().read_to_end(&mut output).and_then(|_| process.wait()).unwrap();
    let was_early = time_since_last_beat(&output).unwrap_or(TIMEOUT) < TIMEOUT;
    if is_healthy { &counts.healthy } else { &counts.hung }.fetch_add(1, Relaxed);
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
            std::thread::sleep(TIMEOUT * 2);
            node.signal(Signal::SIGCONT);
        }
        "reloads" => {
            for more in ["nonsense", "policy.grace = 5"] {
                node.dir.write("iostall.toml", config(port, more));
                node.signal(Signal::SIGHUP);
                std::thread::sleep(TIMEOUT / 5);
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
            std::thread::sleep(TIMEOUT * 2);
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
    std::thread::sleep(TIMEOUT);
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

fn main() -> ExitCode {
    let options = Options::parse();
    let port = free_port();
    let node = Node::down(&config(port, ""));
    let disk = Mounted::tmpfs(&node.dir.join("state"), "32m");
    node.start(&[]);
    let (counts, start) = (Counts::default(), Instant::now());
    let mut faults = std::collections::BTreeMap::<&str, u32>::new();
    let mut footprints = Vec::new();
    std::thread::scope(|scope| {
        for lane in 0..options.lanes {
            let (job, counts, options) = (Job::on(&node), &counts, &options);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(options.seed << 32 | lane);
                while counts.started.fetch_add(1, Relaxed) < options.jobs {
                    run_job(&job, &mut random, counts);
                }
            });
        }
        let mut random = fastrand::Rng::with_seed(options.seed);
        for round in (0..).take_while(|_| counts.started.load(Relaxed) < options.jobs) {
            std::thread::sleep(Duration::from_millis(random.u64(1500..4000)));
            // The last fault restarts the daemon. It is left out in the second half, so that a leak has time to show.
            let in_first_half = counts.started.load(Relaxed) < options.jobs / 2;
            if counts.started.load(Relaxed) > options.jobs * 7 / 10 {
                footprints.push((resident_kib(node.pid()), node.descriptors().len()));
            }
            let fault = FAULTS[round % (FAULTS.len() - usize::from(!in_first_half))];
            inject(fault, &node, &disk, port);
            *faults.entry(fault).or_default() += 1;
        }
    });
    println!("in {:.0?}: {counts:?}\nfaults: {faults:?}", start.elapsed());
    let [first, .., last] = footprints[..] else { panic!("the run is too short to show growth: ask for more jobs") };
    println!("KiB resident and descriptors, after 70% of the jobs: {first:?}; at the end: {last:?}");
    let is_flat = last.0 <= first.0 + ALLOWED_GROWTH_KIB && last.1 <= first.1 + options.lanes as usize;
    let mistakes = counts.wrong_kills.load(Relaxed) + counts.missed_hangs.load(Relaxed);
    if is_flat && mistakes == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
