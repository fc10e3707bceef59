//! Waiting on storage is not a hang.

use iostall_tests::*;

#[test]
fn one_write_or_sync_that_outlasts_the_timeout_is_waited_for() {
    let calls =
        ["echo x > slow/file", "sync slow/file", "workload await aio slow/file", "workload await uring slow/file"];
    let jobs = calls.map(|call| {
        let job = Job::shared();
        // Long enough for three looks in a row, even in a crowded guest.
        let fuse = Fuse::slow(&job.dir.join("slow"), timeout() * 4);
        job.watch(&["--blocked-timeout", "1h"]).start(&format!("{call} && echo > finished; exec sleep 1000"));
        (fuse, job)
    });
    for (_fuse, job) in &jobs {
        job.wait_for_event("blocked");
        assert_eq!(job.is_killed()["reason"], "no-io");
        assert!(job.dir.has("finished"));
    }
}

#[test]
fn a_dead_file_system_is_named_and_only_reported_and_delays_nobody() {
    for call in ["echo x > dead/file", "exec stat dead/slow"] {
        let (job, hung) = (Job::shared(), Job::shared());
        let fuse = Fuse::dead(&job.dir.join("dead"));
        job.start(call).watch(&["--blocked-timeout", "2x"]).wait_for_state("blocked");
        let mount = fuse.mounted.0.to_str().unwrap();
        assert_eq!(
            job.node.metric(&format!("iostall_job_blocked{{job_id=\"{}\",mount=\"{mount}\"}}", job.name)),
            Some(1.0)
        );
        hung.start("exec sleep 1000").watch(&[]).is_killed();

        let verdict = job.wait_for_event("stalled");
        assert_eq!(verdict["reason"], "blocked-in-storage");
        assert_has(verdict["message"].as_str().unwrap(), mount);
        assert!(job.report()["idle_seconds"].as_f64().unwrap() >= 2.0 * timeout().as_secs_f64());
        wait_timeouts(0.5);
        assert!(job.events("killing").is_empty());
        job.assert_alive();
    }
}

#[test]
fn what_outlives_sigkill_is_unkillable_until_it_goes() {
    let job = Job::shared();
    let fuse = Fuse::dead(&job.dir.join("dead"));
    job.start("echo x > dead/file").watch(&["--blocked-timeout", "1x", "--on-blocked", "kill"]);
    assert_eq!(job.wait_for_event("unkillable")["reason"], "blocked-in-storage");
    Job::shared().start("exec sleep 1000").watch(&[]).is_killed();
    drop(fuse);
    job.is_killed();
}

#[test]
fn a_target_that_waits_for_a_process_in_storage_is_blocked_too() {
    let job = Job::shared();
    let fuse = Fuse::dead(&job.dir.join("dead"));
    job.start("sync dead/file 2> /dev/null; exec sleep 1000").start("exec workload beat 0 0");
    job.watch(&["--target", "workload"]).wait_for_state("blocked");
    job.lives_for(1.5);
    drop(fuse);
    assert_eq!(job.is_killed()["reason"], "no-io");
}

#[test]
fn waiting_for_a_lock_a_pipe_or_a_completion_without_a_file_is_a_hang() {
    let job = Job::shared();
    job.start("exec workload await aio").start("exec workload await uring");
    job.start("mkfifo fifo; cat fifo & flock lock flock lock true & sleep 1000 | cat").watch(&[]);
    assert_eq!(job.is_killed()["reason"], "no-io");
}

#[test]
fn an_ignored_process_that_waits_on_storage_stops_the_clock() {
    let job = Job::shared();
    let fuse = Fuse::dead(&job.dir.join("dead"));
    job.start("ln -s /bin/sync nvidia-smi; ./nvidia-smi dead/file 2> /dev/null; exec sleep 1000");
    job.watch(&[]).wait_for_state("blocked");
    job.lives_for(1.5);
    drop(fuse);
    assert_eq!(job.is_killed()["reason"], "no-io");
}
