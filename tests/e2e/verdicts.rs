//! From the warning to the kill, and what is told of it.

use iostall_tests::*;
use serde_json::Value;

#[test]
fn progress_clears_the_one_warning() {
    let job = Job::shared();
    job.start("until [ -e go ]; do sleep 0.05; done; echo > log; exec sleep 1000");
    job.watch(&["-t", &seconds(timeout() * 3), "--warn-at", "20%"]).wait_for_state("questionable");
    let warning = job.wait_for_event("questionable");
    for cure in ["will be killed in", "iostall pause", "iostall ping", "`--timeout="] {
        assert_has(warning["message"].as_str().unwrap(), cure);
    }
    job.dir.write("go", "");
    job.wait_for_event("recovered");
    job.is_killed();
    assert_eq!(job.events("questionable").len(), 2);
}

#[test]
fn a_verdict_says_if_the_last_io_is_older_than_the_silence() {
    let job = Job::shared();
    job.watch(&[]).start("echo > log; iostall pause 10; exec sleep 1000").is_killed();
    assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), "before its clock last restarted");
}

#[test]
fn events_of_an_unknown_job_are_said_to_be_missing() {
    let job = Job::shared();
    let printed = job.node.cli(&["events", &job.name]).exits(0, "there is no event of such a job");
    assert_eq!(printed.stdout, "");
    job.start("exec sleep 1000").watch(&[]).is_killed();
    assert!(!job.node.cli(&["events", &job.name]).stderr.contains("there is no event"));
}

#[test]
fn a_reported_job_recovers_and_can_stall_again() {
    let job = Job::shared();
    job.start("until [ -e go ]; do sleep 0.05; done; echo > log; exec sleep 1000").watch(&["--on-stall", "report"]);
    job.wait_for_state("stalled");
    wait_timeouts(1.5);
    assert_eq!(job.events("stalled").len(), 1);
    job.dir.write("go", "");
    wait_until("a second verdict", || job.events("stalled").len() == 2);
    assert_eq!(job.events("recovered").len(), 1);
    job.assert_alive();
}

#[test]
fn a_dry_run_kills_nothing_and_suggests_a_timeout() {
    let node = Node::down("");
    node.start(&["--dry-run"]);
    let job = Job::on(&node);
    job.watch(&[]).start("echo > log; sleep $((2 * T)); echo > log; echo > finished");
    assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), "dry run");
    job.dir.wait_for("finished");
    job.cgroup.destroy();
    let ended = job.wait_for_event("ended");
    let gap = ended["longest_gap_seconds"].as_f64().unwrap();
    assert!(
        gap >= 1.9 * timeout().as_secs_f64() && ended["suggested_timeout_seconds"].as_f64().unwrap() >= 3.0 * gap,
        "{ended}"
    );
}

#[test]
fn the_brake_holds_across_a_restart_until_it_is_released() {
    let node = Node::with("");
    node.cli(&["disarm"]).ok();
    node.restart();
    let job = Job::on(&node);
    job.start("exec sleep 1000").watch(&[]);
    assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), "disarmed");
    assert_eq!(node.metric("iostall_armed"), Some(0.0));
    wait_timeouts(0.5);
    job.assert_alive();
    job.dies_a_timeout_after(|| _ = node.cli(&["arm"]).ok());
}

#[test]
fn startup_allows_a_long_silent_start_after_one_line() {
    let [slow, twin] = [Job::shared(), Job::shared()];
    slow.watch(&["--startup", &seconds(timeout() * 4)]);
    twin.watch(&[]);
    for job in [&slow, &twin] {
        job.start("echo starting; sleep $((3 * T)); echo > started; exec sleep 1000");
    }
    slow.is_killed();
    twin.is_killed();
    assert!(slow.dir.has("started") && !twin.dir.has("started"));
}

#[test]
fn a_job_that_only_reads_has_failed_to_start() {
    let [reading, launched] = [Job::shared(), Job::shared()];
    for (job, first) in [(&reading, ":"), (&launched, "echo started")] {
        job.watch(&["-t", "1h", "--launch-timeout", &seconds(timeout())]);
        job.start(&format!("{first}; while read -r line < /etc/passwd; do sleep 0.1; done"));
    }
    assert_eq!(reading.is_killed()["reason"], "failed-to-start");
    launched.lives_for(1.0);
}

#[test]
fn a_checkpoint_written_in_the_grace_time_does_not_cancel_the_kill() {
    let job = Job::shared();
    job.start(
        "trap 'while :; do echo saved >> checkpoint; sleep 0.1; done' USR1; echo > ready; while :; do sleep 0.1; done",
    );
    job.dir.wait_for("ready");
    job.watch(&["--signal", "USR1", "--grace", &seconds(timeout())]).is_killed();
    assert!(job.dir.read("checkpoint").lines().count() > 2);
    assert!(job.events("recovered").is_empty());
}

#[test]
fn the_report_shows_the_odd_thread_out_and_outlasts_the_job() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    job.watch(&[]).start("echo start; exec nice workload crowd").is_killed();
    job.cgroup.destroy();
    job.wait_for_event("ended");
    job.node.cli(&["unwatch", "to-flush-the-store"]).ok();
    job.node.restart();

    let text = job.node.cli_as(ANN, &["report", &job.name]).ok();
    for part in ["7 rank-* waiting in futex", "1 rank-7 waiting in read", "1 poller spinning", "Last I/O"] {
        assert_has(&text, part);
    }
    let report: Value = serde_json::from_str(&job.node.cli_as(ANN, &["report", &job.name, "--json"]).ok()).unwrap();
    // The kernel's frames add nothing to "waiting in read", so only the JSON keeps them.
    assert_has(&report["threads"].to_string(), "pipe_read");
    assert!(!text.contains("pipe_read"), "{text}");
    assert_eq!(
        (report["threads"][0]["count"].as_u64(), report["threads"][0]["cpu_percent"].as_f64()),
        (Some(7), Some(0.0))
    );
    job.node.cli_as(BOB, &["report", &job.name]).exits(1, "you have no report");
}

#[test]
fn status_draws_the_silence_and_is_coloured_only_on_a_terminal() {
    let job = Job::shared();
    job.start("exec sleep 1000").watch(&["--on-stall", "report"]).wait_for_state("stalled");
    let plain = job.node.cli(&["status", &job.name]).ok();
    assert_has(&plain, "stalled  [##########]");
    assert!(!plain.contains('\x1b'));
    assert_has(
        &finish(job.node.command("script").args(["-qec", &format!("iostall status {}", job.name), "/dev/null"])).ok(),
        "\x1b[31m",
    );

    let live = Running::start(job.node.command("iostall").args(["status", &job.name, "--watch", "--json"]));
    wait_until("two updates", || live.stdout().lines().count() > 2);
    let first: Value = serde_json::from_str(live.stdout().lines().next().unwrap()).unwrap();
    for field in ["job", "state", "cgroup", "timeout_seconds", "idle_seconds", "longest_gap_seconds", "last_io"] {
        assert!(first[0].get(field).is_some(), "{field}");
    }
}

#[test]
fn events_can_be_followed() {
    let job = Job::shared();
    job.watch(&[]);
    let follower = Running::start(job.node.command("iostall").args(["events", &job.name, "--json", "--follow"]));
    wait_until("the first event", || follower.stdout().contains("watched"));
    job.start("exec sleep 1000");
    wait_until("the last event", || follower.stdout().contains("\"killed\""));
    let events: Vec<Value> = follower.stdout().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let kinds: Vec<&str> =
        events.iter().map(|event| event["event"].as_str().unwrap()).filter(|kind| *kind != "questionable").collect();
    assert_eq!(kinds, ["watched", "running", "stalled", "killing", "killed"]);
    assert!(events.iter().all(|event| event["time"].is_string() && event["reason"].is_string()));
}
