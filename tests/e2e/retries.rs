//! `run --retries`.

use std::os::unix::process::ExitStatusExt;

use iostall_tests::*;
use nix::sys::signal::Signal;

use crate::run::assert_nothing_left;

const NOTE: &str = "echo $IOSTALL_ATTEMPT >> attempts";

fn run(flags: &str, script: &str) -> (Finished, String) {
    let job = Job::shared().owned_by(ANN);
    let finished = job.finish(&format!("iostall run -t $T {flags} -- sh -c '{NOTE}; {script}'"));
    (finished, job.dir.read("attempts").replace('\n', ""))
}

#[test]
fn a_stalled_command_runs_again_until_it_ends_by_itself() {
    let (finished, attempts) = run("--retries 5", "[ $IOSTALL_ATTEMPT = 3 ] || sleep 1000; exit 7");
    finished.exits(7, "starting the command again: attempt 3 of 6");
    assert_eq!(attempts, "123");
    assert_eq!(run("--retries 5", "exit 124").1, "1");
}

#[test]
fn attempts_that_make_progress_go_on_to_the_last() {
    let (finished, attempts) =
        run("--retries 3", "for step in 1 2 3 4 5 6 7 8; do echo $step; sleep 0.$T; done; sleep 1000");
    finished.exits(124, "all 4 attempts have stalled");
    assert_eq!(attempts, "1234");
}

#[test]
fn attempts_that_make_none_end_early() {
    let (finished, attempts) = run("--retries 9 -t $((2 * T))", "exec sleep 1000");
    finished.exits(124, "3 attempts in a row have made no progress");
    assert_eq!(attempts, "123");
    assert_eq!(run("--retries 9 --progress step", "echo step 7; exec sleep 1000").1, "1234");
}

#[test]
fn a_run_that_was_asked_to_end_is_not_started_again() {
    let job = Job::shared();
    let run =
        job.spawn(&format!("exec iostall run -t $((2 * T)) --retries 5 -- sh -c 'trap \"\" TERM; {NOTE}; sleep 1000'"));
    job.dir.wait_for("attempts");
    run.signal(Signal::SIGTERM);
    run.finish().exits(124, "not started again, because it was interrupted");
    assert_eq!(job.dir.read("attempts"), "1\n");
}

#[test]
fn a_wrapper_that_wakes_after_the_kill_still_says_where_the_command_hung() {
    let job = Job::shared();
    let run = job.spawn("exec iostall run -t $T -- sh -c 'kill -STOP $PPID; echo $$ > pid; exec sleep 1000'");
    let pid = job.dir.pid_in("pid");
    wait_until("the kill", || !is_alive(pid));
    run.signal(Signal::SIGCONT);
    run.finish().exits(124, "sleep  sleeps");
}

/// Returns a run whose first attempt has been killed, and which has found the daemon gone since.
fn run_between_attempts(job: &Job) -> Running {
    let first = "kill -STOP $PPID; echo $$ > pid; exec sleep 1000";
    job.dir.script("command", &format!("echo $IOSTALL_JOB >> ids; [ $IOSTALL_ATTEMPT = 2 ] && exit 7; {first}"));
    let mut run = job.spawn("exec iostall run -t $T --retries 1 -- ./command");
    job.dir.pid_in("pid");
    job.node.wait_for_event(job.dir.read("ids").trim(), "killed");
    job.node.kill();
    run.signal(Signal::SIGCONT);
    wait_until("the wait for the daemon", || run.stderr().contains("the next attempt waits") || run.has_ended());
    wait_timeouts(0.5);
    assert!(!run.has_ended(), "{}", run.stderr());
    run
}

#[test]
fn the_next_attempt_waits_for_the_daemon_and_keeps_its_id() {
    for uid in [ANN, 0] {
        let job = Job::on(&Node::with("")).owned_by(uid);
        let run = run_between_attempts(&job);
        let first_id = job.dir.read("ids");
        job.node.start(&[]);
        assert_eq!(run.finish().exits(7, "").stderr.matches("the next attempt waits").count(), 1);
        assert_eq!(job.dir.read("ids"), first_id.repeat(2));
        assert_nothing_left(&job);
    }
}

#[test]
fn a_signal_ends_the_wait_for_the_daemon() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    let run = run_between_attempts(&job);
    run.signal(Signal::SIGTERM);
    assert_eq!(run.finish().status.signal(), Some(libc::SIGTERM));
    assert_eq!(job.dir.read("ids").lines().count(), 1);
    assert_nothing_left(&job);
}
