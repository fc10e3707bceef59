//! The programs that the tests watch. `workload ROUTE` does one kind of I/O and no other, in the current folder: it
//! creates `ready`, repeats its step until there is a file `stop`, and then hangs.

mod asynchronous;
mod busy;
mod routes;

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["signals"] => print_signals(),
        ["drain"] => _ = std::io::stdin().lines().count(),
        ["crowd"] => crowd(),
        ["await", interface] => asynchronous::wait_for_completion(interface, None),
        ["await", interface, file] => asynchronous::wait_for_completion(interface, Some(file)),
        ["busy", way] => stay_busy(busy::step(way)),
        ["time", call] => time_calls(call),
        ["beat", every_ms, beats] => beat(every_ms.parse().unwrap(), beats.parse().unwrap()),
        ["complain", every_ms] => complain(every_ms.parse().unwrap()),
        ["print", text, way] => print(text, way, std::io::stdout().as_fd()),
        ["print", text, way, log] => print(text, way, File::create(log).unwrap().as_fd()),
        ["read_disk", every_ms] => repeat(routes::read_from_disk(), every_ms.parse().unwrap()),
        [route] => repeat(routes::step(route), 100),
        _ => panic!("unknown workload"),
    }
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

fn repeat(mut step: routes::Step, every_ms: u64) -> ! {
    File::create("ready").unwrap();
    // The last step comes after `stop` has appeared, so that a test knows when the silence began at the earliest.
    let mut stopping = false;
    while !stopping {
        stopping = Path::new("stop").exists();
        step();
        std::thread::sleep(Duration::from_millis(every_ms));
    }
    hang()
}

fn stay_busy(mut step: impl FnMut()) -> ! {
    // So that the tests beside it still get the processor when they need it.
    // SAFETY: it takes no pointers.
    unsafe { libc::nice(5) };
    File::create("ready").unwrap();
    while !Path::new("stop").exists() {
        step();
    }
    hang()
}

/// Prints the monotonic clock `beats` times, and then hangs.
fn beat(every_ms: u64, beats: u64) {
    for _ in 0..beats {
        std::thread::sleep(Duration::from_millis(every_ms));
        let now = Duration::from(nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC).unwrap());
        println!("{}", now.as_nanos());
    }
    hang()
}

fn complain(every_ms: u64) {
    loop {
        println!("waiting for the lock");
        std::thread::sleep(Duration::from_millis(every_ms));
    }
}

/// Writes a file's text as fast as it can, and exits.
fn print(text: &str, way: &str, to: BorrowedFd) {
    let text = std::fs::read(text).unwrap();
    let write = |part: &[u8]| assert_eq!(nix::unistd::write(to, part).unwrap(), part.len());
    match way {
        // As `python -u` does.
        "unbuffered" => {
            for line in text.split_inclusive(|&byte| byte == b'\n') {
                write(&line[..line.len() - 1]);
                write(b"\n");
            }
        }
        "buffered" => text.chunks(8192).for_each(write),
        "at_once" => write(&text),
        "gathered" => {
            // The first is empty, as musl's often is.
            let mut segments = vec![IoSlice::new(&[])];
            segments.extend(text.chunks(text.len().div_ceil(1000)).map(IoSlice::new));
            assert_eq!(nix::sys::uio::writev(to, &segments).unwrap(), text.len());
        }
        _ => panic!("unknown way"),
    }
}

/// Prints each signal that it gets, and exits with 3 at SIGTERM.
fn print_signals() {
    let signals: SigSet = [Signal::SIGINT, Signal::SIGUSR1, Signal::SIGHUP, Signal::SIGTERM].into_iter().collect();
    signals.thread_block().unwrap();
    println!("ready");
    loop {
        let signal = signals.wait().unwrap();
        println!("{signal}");
        if signal == Signal::SIGTERM {
            std::process::exit(3);
        }
    }
}

/// Seven ranks wait for each other, one reads a pipe that nobody writes to, and one spins.
fn crowd() {
    let named = |name: String, work: fn()| std::thread::Builder::new().name(name).spawn(work).unwrap();
    for rank in 0..7 {
        named(format!("rank-{rank}"), || hang());
    }
    named("rank-7".into(), || {
        let (mut reader, _writer) = std::io::pipe().unwrap();
        std::io::Read::read_exact(&mut reader, &mut [0]).unwrap();
    });
    named("poller".into(), || {
        loop {
            std::hint::spin_loop();
        }
    });
    hang()
}

/// For each number on its input, makes a call that many times and prints the nanoseconds that one took.
fn time_calls(call: &str) {
    let file = File::create("timed").unwrap();
    let (pseudo, null) = (File::open("/proc/sys/kernel/ostype").unwrap(), File::create("/dev/null").unwrap());
    let once: &dyn Fn() = match call {
        "write" => &|| assert_eq!(file.write_at(b"x", 0).unwrap(), 1),
        "proc" | "proc_in_busy_job" => &|| assert_eq!(pseudo.read_at(&mut [0], 0).unwrap(), 1),
        "null" => &|| assert_eq!(null.write_at(b"x", 0).unwrap(), 1),
        "yield" => &|| nix::sched::sched_yield().unwrap(),
        _ => panic!("unknown call"),
    };
    for line in std::io::stdin().lines() {
        if call == "proc_in_busy_job" {
            file.write_at(b"x", 0).unwrap();
        }
        let (count, start) = (line.unwrap().parse::<u32>().unwrap(), Instant::now());
        (0..count).for_each(|_| once());
        println!("{}", start.elapsed().as_nanos() as f64 / f64::from(count));
    }
}
