//! Processes that outlive the command of `iostall run`.

use iostall_tests::*;
use nix::sys::signal::Signal;

use crate::run::assert_nothing_left;

#[test]
fn output_that_is_still_being_compressed_is_whole() {
    let job = Job::shared().owned_by(ANN);
    for filter in ["gzip", "sleep 0.5; gzip"] {
        job.finish(&format!("iostall run -- bash -c 'exec > >({filter} > out.gz); seq 10000; exit 3'")).exits(3, "");
        assert_eq!(job.finish("gzip -dc out.gz | tail -1; rm out.gz").ok(), "10000\n");
    }
    assert_nothing_left(&job);
}

#[test]
fn pythons_resource_tracker_cleans_up() {
    let job = Job::shared().owned_by(ANN);
    let program = "from multiprocessing.shared_memory import SharedMemory as S; print(S(create=True, size=1).name)";
    let name = job.finish(&format!("iostall run -- python3 -c '{program}'")).ok();
    let removed = std::fs::remove_file(format!("/dev/shm/{}", name.trim()));
    assert_eq!(removed.map_err(|error| error.kind()), Err(std::io::ErrorKind::NotFound));
}

#[test]
fn a_leftover_lives_while_it_writes_and_is_named_when_it_hangs() {
    let job = Job::shared().owned_by(ANN);
    let run = job.spawn("iostall run -t $T -- sh -c 'workload write & echo $! > pid; exit 3'");
    let pid = job.dir.pid_in("pid");
    wait_timeouts(3.0);
    assert!(is_alive(pid));
    job.dir.write("stop", "");
    let ran = run.finish().exits(3, &format!("they were killed: workload (pid {pid})"));
    assert_eq!(ran.stderr.matches("waiting while").count(), 1);
    assert_nothing_left(&job);
}

#[test]
fn an_idle_leftover_is_killed_long_before_the_timeout() {
    let job = Job::shared().owned_by(ANN);
    let ran = job.finish("iostall run -t 1h -- sh -c 'sleep 1000 & echo $! > pid'");
    let named = format!("left 1 of its processes running, and they were killed: sleep (pid {})", job.dir.pid_in("pid"));
    ran.exits(0, &named);
    assert_nothing_left(&job);
}

#[test]
fn a_leftover_that_computes_in_silence_has_until_the_timeout() {
    let job = Job::shared().owned_by(ANN);
    let spin = "while :; do :; done";
    let mut run = job.spawn(&format!("exec iostall run -t 1h -- sh -c '{spin} & echo $! > pid'"));
    let pid = job.dir.pid_in("pid");
    wait_timeouts(4.0);
    assert!(is_alive(pid) && !run.has_ended());
    run.signal(Signal::SIGTERM);
    run.finish().exits(0, &format!("they were killed: sh (pid {pid})"));
    for outcome in ["kill", "report"] {
        job.finish(&format!("iostall run -t $T --on-stall {outcome} -- sh -c '{spin} &'")).exits(0, "killed: sh (pid");
    }
    assert_nothing_left(&job);
}

#[test]
fn a_leftover_that_waits_for_storage_finishes() {
    let job = Job::shared().owned_by(ANN);
    let _fuse = Fuse::slow(&job.dir.join("slow"), timeout() * 4);
    job.finish("iostall run -t 1h -- sh -c '(echo x > slow/file && touch finished) &'").ok();
    assert!(job.dir.has("finished"));
}

#[test]
fn a_signal_that_ends_the_command_ends_the_run() {
    let job = Job::shared().owned_by(ANN);
    let run = job.spawn("exec iostall run -t $T -- sh -c 'workload write; true'");
    job.dir.wait_for("ready");
    run.signal(Signal::SIGTERM);
    assert_has(&run.finish().stderr, "they were killed: workload (pid");
    assert_nothing_left(&job);
}
