//! Registrations: their cgroups come and go, and they outlast the daemon.

use iostall_tests::*;
use nix::sys::signal::Signal;

#[test]
fn watching_again_updates_and_unwatching_spares() {
    let [job, twin] = [Job::shared(), Job::shared()];
    job.start("exec sleep 1000").watch(&["-t", "1h", "--on-stall", "report"]).watch(&["-t", "2h"]);
    assert_eq!(
        (job.status()["timeout_seconds"].as_f64(), job.status()["report_only"].is_string()),
        (Some(7200.0), true)
    );
    job.watch(&["--on-stall", "kill"]).node.cli(&["unwatch", &job.name]).ok();
    job.node.cli(&["unwatch", &job.name]).ok();
    twin.start("exec sleep 1000").watch(&[]).is_killed();
    job.lives_for(0.5);
}

#[test]
fn a_recreated_cgroup_is_not_killed_for_its_predecessor() {
    let job = Job::shared();
    job.start("exec sleep 1000").watch(&[]);
    job.cgroup.destroy();
    job.start("exec sleep 1000").lives_for(2.0);
    assert_eq!(job.wait_for_event("ended")["reason"], "cgroup-removed");
}

#[test]
fn with_wait_a_cgroup_may_appear_vanish_and_return() {
    let job = Job::shared();
    job.cgroup.destroy();
    job.watch(&["--wait"]).wait_for_state("pending");
    for _ in 0..200 {
        job.cgroup.make("");
        job.cgroup.destroy();
    }
    for _ in 0..6 {
        job.start("exec sleep 1000").lives_for(0.4).cgroup.destroy();
    }
    job.dies_a_timeout_after(|| _ = job.start("exec sleep 1000"));
}

#[test]
fn a_cgroup_that_returns_gets_its_startup_again() {
    let job = Job::shared();
    job.start("exec workload write").watch(&["--wait", "--startup", &seconds(timeout() * 3)]).lives_for(3.0);
    job.cgroup.destroy();
    wait_timeouts(3.0);
    job.start("exec sleep 1000").lives_for(2.0).is_killed();
}

#[test]
fn time_without_the_daemon_does_not_count() {
    let node = Node::with("");
    let (job, gone) = (Job::on(&node), Job::on(&node));
    job.start("exec sleep 1000").watch(&["--ignore", "kept"]);
    gone.watch(&[]);
    node.kill();
    gone.cgroup.destroy();
    wait_timeouts(1.5);
    job.dies_a_timeout_after(|| node.start(&[]));
    assert_eq!((job.events("watched").len(), gone.events("ended").len()), (2, 1));

    let job = Job::on(&node);
    job.start("exec sleep 1000").watch(&[]);
    node.signal(Signal::SIGSTOP);
    wait_timeouts(1.5);
    job.dies_a_timeout_after(|| node.signal(Signal::SIGCONT));
    assert_has(&node.log(), "the daemon was held up");
    assert!(node.metric("iostall_errors_total{kind=\"lapse\"}") >= Some(1.0));
}

#[test]
fn a_pause_outlasts_a_restart() {
    let job = Job::on(&Node::with(""));
    job.start("exec sleep 1000").watch(&[]).node.cli(&["pause", "1h", "--job", &job.name]).ok();
    job.node.restart();
    job.lives_for(1.5).dies_a_timeout_after(|| _ = job.node.cli(&["resume", "--job", &job.name]).ok());
}

/// Every later release must pass this test with these files as they are.
#[test]
fn a_state_directory_of_format_1_opens_whole() {
    let job = Job::on(&Node::down(""));
    finish(job.node.command("cp").arg("-r").arg(source("tests/fixtures/state-format-1")).arg("state")).ok();
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for file in std::fs::read_dir(job.node.dir.join("state/jobs")).unwrap().flatten() {
        let text = std::fs::read_to_string(file.path()).unwrap();
        std::fs::write(file.path(), text.replace("@BOOT_ID@", boot_id.trim()).replace("@CGROUP@", job.cgroup.name()))
            .unwrap();
    }
    job.node.start(&[]);
    assert_eq!(
        (job.node.status("kept")["timeout_seconds"].as_f64(), job.node.status("kept")["uid"].as_u64()),
        (Some(600.0), Some(1000))
    );
    assert_eq!(job.node.events("hung", "stalled")[0]["reason"], "no-io");
    assert_eq!(job.node.report("hung")["threads"][0]["comm"], "sleep");
    assert_eq!(
        (job.node.metric("iostall_armed"), job.node.metric("iostall_errors_total{kind=\"state\"}")),
        (Some(0.0), Some(0.0))
    );
}

#[test]
fn a_cgroup_that_is_recreated_while_the_actions_run_is_not_killed_for_its_predecessor() {
    let job = Job::on(&Node::with("action-timeout = 100"));
    let action = format!("cd {}; touch acting; until [ -e go ]; do sleep 0.1; done", job.dir.path().display());
    job.start("exec sleep 1000").watch(&["--wait", "--action", &action]).dir.wait_for("acting");
    job.cgroup.destroy();
    job.start("exec workload write").wait_for_state("running");
    job.dir.write("go", "");
    wait_timeouts(1.5);
    job.assert_alive();
    job.dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
}
