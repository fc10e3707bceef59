//! Time in which a job could not run does not count.

use iostall_tests::*;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

fn outlives(suspend: impl Fn(&Job, bool)) {
    let job = Job::shared();
    job.start_in("step", "echo > ready; exec sleep 1000").dir.wait_for("ready");
    suspend(&job, true);
    job.watch(&[]).wait_for_state("suspended");
    job.lives_for(2.0).dies_a_timeout_after(|| suspend(&job, false));
}

#[test]
fn a_frozen_job_lives() {
    outlives(|job, frozen| job.cgroup.freeze("", frozen));
}

#[test]
fn a_job_with_one_frozen_step_lives() {
    outlives(|job, frozen| job.start("exec sleep 1000").cgroup.freeze("step", frozen));
}

#[test]
fn a_stopped_job_lives() {
    outlives(|job, stopped| job.cgroup.signal(if stopped { Signal::SIGSTOP } else { Signal::SIGCONT }));
}

#[test]
fn a_job_held_by_a_debugger_lives() {
    outlives(|job, held| {
        let pid = Pid::from_raw(job.cgroup.processes()[0] as i32);
        // A plain attach sends SIGSTOP, which could still be pending at the detach.
        let hold = || ptrace::seize(pid, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(pid));
        if held { hold() } else { ptrace::detach(pid, None) }.unwrap();
    });
}

#[test]
fn a_stop_too_short_for_any_sample_restarts_the_clock() {
    let job = Job::shared();
    job.start("exec sleep 1000").watch(&[]);
    for _ in 0..8 {
        wait_timeouts(0.25);
        job.cgroup.signal(Signal::SIGSTOP);
        job.cgroup.signal(Signal::SIGCONT);
    }
    job.lives_for(0.0).is_killed();
}
