//! A job that recovers before the first signal lives.

use iostall_tests::*;

/// A job whose action has begun, and lasts until there is a file `finish`.
fn in_its_action(script: &str, action: &str) -> Job {
    let job = Job::on(&Node::with("action-timeout = '10m'")).owned_by(ANN);
    let dir = job.dir.path().display();
    let action = format!("cd {dir}; echo >> actions; {action}; until [ -e finish ]; do sleep 0.1; done");
    job.start(script).watch(&["--action", &action]).dir.wait_for("actions");
    job
}

#[test]
fn progress_during_the_actions_withdraws_the_kill_and_a_later_hang_gets_them_again() {
    let job = in_its_action("until [ -e actions ]; do sleep 0.1; done; exec workload write", "true");
    job.dir.wait_for("ready");
    job.dir.write("finish", "");
    assert_has(job.wait_for_event("withdrawn")["message"].as_str().unwrap(), "it has made progress");
    wait_timeouts(2.0);
    job.dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
    assert_eq!(job.dir.read("actions"), "\n\n");
}

#[test]
fn so_do_ping_pause_and_set() {
    for command in [&["ping"][..], &["pause", "1s"], &["set", "--grace", "1s"]] {
        let job = in_its_action("exec sleep 1000", "true");
        job.node.cli_as(ANN, &[command, &["--job", &job.name]].concat()).ok();
        job.dies_a_timeout_after(|| _ = job.dir.write("finish", ""));
        assert_eq!(job.events("withdrawn").len(), 1);
    }
}

#[test]
fn an_action_that_provokes_io_is_not_run_again_and_its_result_is_kept() {
    let script = "trap 'echo dump >> log' USR1; while :; do sleep 0.1; done";
    let job = in_its_action(script, "kill -USR1 ${IOSTALL_PIDS%% *}");
    job.dir.wait_for("log");
    job.dir.write("finish", "");
    job.is_killed();
    assert_eq!((job.events("stalled").len(), job.dir.read("actions").as_str()), (2, "\n"));
    assert_eq!(job.report()["actions"][0]["result"], "ok");
}

#[test]
fn the_debugger_of_stacks_is_not_taken_for_a_recovery() {
    let job = Job::on(&Node::with("action-timeout = 100")).owned_by(ANN);
    job.start("exec sleep 1000").watch(&["--action", "stacks"]).is_killed();
    assert_has(job.report()["actions"][0]["output"].as_str().unwrap(), "nanosleep");
    assert!(job.events("withdrawn").is_empty());
}

#[test]
fn a_run_that_recovers_keeps_its_exit_status() {
    let job = Job::on(&Node::with("action-timeout = '10m'")).owned_by(ANN);
    let command =
        "until [ -e go ]; do sleep 0.1; done; for i in $(seq $((20 * T))); do echo $i; sleep 0.1; done; exit 5";
    job.finish(&format!("iostall run -t $T --action 'touch go; sleep $T' -- sh -c '{command}'"))
        .exits(5, "not killed after all");
}

#[test]
fn progress_that_only_a_sample_shows_withdraws_the_kill_too() {
    let job = Job::on(&Node::with("action-timeout = '10m'"));
    let code = "import mmap, os, time\npages = mmap.mmap(-1, 1 << 26)\nopen('ready', 'w')\n\
                while not os.path.exists('go'): time.sleep(0.1)\npages.write(bytes(1 << 26))\ntime.sleep(1000)";
    job.start(&format!("exec python3 {}", job.dir.write("maps.py", code))).dir.wait_for("ready");
    job.watch(&["--action", &format!("touch {}; sleep 3", job.dir.join("go").display())]).is_killed();
    assert_eq!(job.events("withdrawn").len(), 1);
}

#[test]
fn a_signal_reaches_a_run_while_its_actions_run() {
    let job = Job::on(&Node::with("action-timeout = '10m'")).owned_by(ANN);
    let action = "touch acting; until [ -e go ]; do sleep 0.1; done";
    let run = job.spawn(&format!("exec iostall run -t $T --action '{action}' -- workload signals"));
    job.dir.wait_for("acting");
    run.signal(nix::sys::signal::Signal::SIGTERM);
    wait_until("the signal", || run.stdout().contains("SIGTERM"));
    job.dir.write("go", "");
    run.finish().exits(3, "");
}
