//! What the controller says of a job on one node, and what the job is told.

use iostall_tests::*;
use serde_json::json;

use crate::slurm_site::Site;

#[test]
fn a_registration_is_for_one_run() {
    let site = Site::new(|_| String::new());
    let stale = [(1, "RestartCnt", "1"), (2, "NodeList", "n2"), (3, "State", "NODE_FAIL")];
    for (id, field, value) in stale {
        site.commands.write(&format!("{field}-{id}"), value);
        site.hang(id, "iostall:on-stall=requeue");
    }
    site.hang(4, "iostall:on-stall=requeue");
    wait_until("the requeue", || site.calls("scontrol requeue 4") == 1);
    for (id, ..) in stale {
        assert_eq!(site.calls(&format!("requeue {id}")) + site.calls(&format!("notify {id}")), 0);
        assert_eq!(site.node().wait_for_event(&id.to_string(), "ended")["reason"], "stale");
    }
}

#[test]
fn a_run_that_began_during_the_grace_time_is_not_requeued() {
    let site = Site::new(|_| String::new());
    site.hang(1, "iostall:on-stall=requeue,signal=URG,grace=3s");
    site.node().wait_for_state("1", "killing");
    site.commands.write("RestartCnt", "1");
    site.node().wait_for_event("1", "killed");
    assert_eq!(site.calls("requeue 1") + site.calls("scancel"), 0);
}

#[test]
fn a_prolog_that_still_runs_excuses_the_job() {
    let site = Site::new(|_| String::new());
    site.commands.write("Reason", "Prolog");
    site.hang(1, "iostall");
    wait_timeouts(3.0);
    assert!(site.node().events("1", "stalled").is_empty());
    site.commands.write("Reason", "None");
    site.node().wait_for_event("1", "killed");
}

#[test]
fn a_controller_that_cannot_be_asked_is_reported_and_fails_doctor() {
    for (squeue, cause) in
        [("echo down >&2; exit 1", "squeue failed: down"), ("echo JOBID USER", "cannot read its output")]
    {
        let site = Site::new(|_| String::new());
        site.commands.write("instead", squeue);
        site.hang(1, "iostall");
        site.reports(1, "scheduler", cause);
        assert_eq!(site.node().metric("iostall_jobs_unknown{why=\"scheduler\"}"), Some(1.0));
        wait_until("the message", || site.calls(cause) == 1);
        assert_has(&site.node().cli(&["doctor", "--config", "iostall.toml"]).exits(1, "").stdout, "FAIL  Slurm squeue");
        std::fs::remove_file(site.commands.join("instead")).unwrap();
        site.node().wait_for_event("1", "killed");
    }
}

#[test]
fn doctor_looks_for_slurms_commands_and_the_plugin_where_the_node_does() {
    let site = Site::new(|_| String::new());
    // Only on root's PATH. The system's own squeue then fails on the empty slurm.conf.
    std::fs::remove_file(site.commands.join("squeue")).unwrap();
    site.node().dir.script("bin/squeue", "echo '1|1|RUNNING|1|N/A|n1|0|n1|None|1||iostall-end'");
    site.commands.script("scontrol", "echo SLURM_CONF = /on/the/controller/slurm.conf");
    site.commands.write("plugstack.conf", "optional /missing/iostall.so");
    let mut doctor = site.node().command("iostall");
    doctor.args(["doctor", "--config", "iostall.toml"]).env("SLURM_CONF", site.commands.write("slurm.conf", ""));
    let text = finish(&mut doctor).exits(1, "").stdout;
    ["FAIL  Slurm squeue", "FAIL  Slurm plugin"].iter().for_each(|finding| assert_has(&text, finding));
}

#[test]
fn progress_during_the_notice_withdraws_the_kill_and_corrects_the_record() {
    let site = Site::new(|_| String::new());
    site.prolog(1, &[]);
    let record = site.commands.join("admin_comment-1");
    site.start_step(1, "batch", &format!("until [ -e {} ]; do sleep 0.1; done; exec workload write", record.display()));
    site.node().wait_for_event("1", "withdrawn");
    wait_until("the correction", || site.commands.read("admin_comment-1").ends_with("withdrawn. outcome=withdrawn\n"));
    let comment = site.commands.read("admin_comment-1");
    assert!(
        comment.starts_with("earlier; iostall: the job is not killed") && !comment.contains("Killing"),
        "{comment}"
    );
    site.job.dir.write("stop", "");
    site.node().wait_for_event("1", "killed");
    assert!(!site.commands.read("admin_comment-1").contains("withdrawn"));
}

#[test]
fn a_restart_of_the_daemon_corrects_the_record_too() {
    let site = Site::new(|_| String::new());
    site.hang(1, "iostall:signal=URG,grace=1h");
    site.node().wait_for_state("1", "killing");
    site.node().cli(&["disarm"]).ok();
    wait_until("the correction", || site.calls("disarmed. The kill was withdrawn") == 1);
    site.node().cli(&["arm"]).ok();
    site.node().wait_for_state("1", "killing");
    site.node().restart();
    wait_until("the correction", || site.calls("restarted. The kill was withdrawn") == 1);
}

#[test]
fn a_requeue_that_cannot_be_is_announced_as_a_kill_and_one_that_fails_is_judged_again() {
    let site = Site::new(|_| String::new());
    site.commands.write("Requeue-1", "0");
    site.commands.write("requeue-fails", "");
    for (id, cause, withdrawals) in
        [(1, "Slurm does not requeue it (--no-requeue)", 0), (2, "Slurm has failed to requeue it", 1)]
    {
        site.hang(id, "iostall:on-stall=requeue");
        site.node().wait_for_event(&id.to_string(), "killed");
        let report = site.node().report(&id.to_string());
        assert_has(report["message"].as_str().unwrap(), &format!("Not requeued, because {cause}. Killing it."));
        assert_eq!(
            (report["outcome"].as_str(), site.node().events(&id.to_string(), "withdrawn").len()),
            (Some("kill"), withdrawals)
        );
    }
}

#[test]
fn a_spool_file_that_cannot_be_read_is_told_and_ends_no_watch() {
    let site = Site::new(|_| String::new());
    site.prolog(1, &[]);
    for id in [1, 2] {
        site.node().dir.write(&format!("socket.jobs/{id}.json"), "{\"format\":1,");
    }
    site.node().restart();
    assert_eq!(site.node().wait_for_event("2", "unknown")["reason"], "spool");
    assert_eq!(site.node().metric("iostall_jobs_unknown{why=\"spool\"}"), Some(2.0));
    site.start_step(1, "batch", "exec sleep 1000");
    site.node().wait_for_event("1", "killed");
}

#[test]
fn no_host_list_stops_the_daemon_or_its_next_start() {
    let site = Site::new(|_| String::new());
    let lists = [
        "n".repeat(30_000) + "[1-65000]",
        "n1".to_owned() + &"[1]".repeat(30_000),
        format!("n[{}1-2]", "0".repeat(70_000)),
    ];
    for (id, list) in (1..).zip(&lists) {
        site.prolog(id, &[("SLURM_NODELIST", list)]);
    }
    site.node().restart();
    assert_has(site.node().status("1")["report_only"].as_str().unwrap(), "only part of the job");
    site.hang(4, "iostall");
    site.node().wait_for_event("4", "killed");
}

#[test]
fn a_bare_number_is_seconds_and_the_job_is_told_so() {
    let site = Site::new(|_| String::new());
    site.hang(1, "iostall:timeout=30");
    wait_until("the remark", || site.calls("30 seconds") == 1);
    assert_eq!(site.node().status("1")["timeout_seconds"], 30.0);
}

#[test]
fn an_arrays_task_is_found_by_the_name_that_its_owner_knows() {
    let site = Site::new(|_| String::new());
    site.commands.write("JobArrayID", "5_0");
    site.node().dir.script("bin/squeue", "[ $1 = --jobs=5_0 ] && echo 6");
    site.hang(6, "iostall");
    assert_has(&site.node().cli_as(ANN, &["status", "5_0", "--json"]).ok(), "\"job\":\"6\"");
    site.node().cli_as(ANN, &["status", "5_1"]).exits(1, "you have no job '5_1'");
    site.node().wait_for_event("6", "killed");
    site.node().dir.script("bin/squeue", "exit 1");
    assert_has(&site.node().cli_as(ANN, &["report", "5_0"]).ok(), "Job 6 stalled");
    site.node().cli_as(BOB, &["report", "5_0"]).exits(1, "you have no report");
}

#[test]
fn a_heterogeneous_step_is_found_and_with_only_one_node_named_is_seen_in_part() {
    let site = Site::new(|_| String::new());
    for (id, option) in [(1, ""), (2, "scope=lead")] {
        site.prolog(id, &[("SLURM_JOB_COMMENT", "")]);
        site.start_step(id, "0+0", "exec sleep 1000");
        site.node().ask(&json!({"request": "slurm-step", "job": id, "step": 0, "option": option, "nodes": "n1"}));
    }
    assert_has(site.node().wait_for_event("1.0", "stalled")["message"].as_str().unwrap(), "only part of the job");
    site.node().wait_for_event("2.0", "killed");
}

/// Starts a job that hangs and asks to be requeued, in the run after this many restarts.
fn hang_after_restarts(site: &Site, id: u32, restarts: u32, admin_comment: &str) {
    let restarts = restarts.to_string();
    site.commands.write(&format!("RestartCnt-{id}"), &restarts);
    site.commands.write(&format!("admin_comment-{id}"), admin_comment);
    site.prolog(id, &[("SLURM_JOB_COMMENT", "iostall:on-stall=requeue"), ("SLURM_JOB_RESTART_COUNT", &restarts)]);
    site.start_step(id, "batch", "exec sleep 1000");
}

/// Waits for the job's end.
fn was_requeued(site: &Site, id: u32) -> bool {
    site.node().wait_for_event(&id.to_string(), "killed");
    site.calls(&format!("scontrol requeue {id}")) > 0
}

#[test]
fn preemptions_do_not_count_against_max_requeues_and_requeues_do_on_any_node() {
    let mut comment = "earlier".to_owned();
    for (restarts, is_requeued) in [(5, true), (9, true), (10, false)] {
        let site = Site::new(|_| "max-requeues = 2".into());
        hang_after_restarts(&site, 1, restarts, &comment);
        assert_eq!(was_requeued(&site, 1), is_requeued, "{comment}");
        assert_eq!(site.calls("notify 1 iostall: no I/O"), 1);
        comment = site.commands.read("admin_comment-1");
    }
    assert_has(&comment, "the limit of 2 requeues");
}

#[test]
fn requeues_that_cannot_be_counted_still_come_to_an_end() {
    // A site's own prolog has erased the count in the last case.
    let cases = [("admin-comment = false", false, 1), ("", true, 1), ("", false, 51)];
    for (config, update_fails, limit) in cases {
        let site = Site::new(|_| format!("max-requeues = 1\n{config}"));
        if update_fails {
            site.commands.write("update-fails", "");
        }
        hang_after_restarts(&site, 1, limit - 1, "earlier");
        hang_after_restarts(&site, 2, limit, "earlier");
        assert_eq!([1, 2].map(|id| was_requeued(&site, id)), [true, false], "{config} {update_fails}");
        assert_eq!(site.calls("scontrol update") == 0, !config.is_empty());
    }
}

#[test]
fn json_in_the_admin_comment_stays_as_it_is() {
    let site = Site::new(|_| "max-requeues = 1".into());
    let jobs = [(1, 0, r#"{"gpus": 1}"#), (2, 1, "JS1:H4sIACj7"), (3, 1, "prose")];
    for (id, restarts, comment) in jobs {
        hang_after_restarts(&site, id, restarts, comment);
    }
    assert_eq!([1, 2, 3].map(|id| was_requeued(&site, id)), [true, false, true]);
    let is_kept = jobs.map(|(id, _, comment)| site.commands.read(&format!("admin_comment-{id}")) == comment);
    assert_eq!(is_kept, [true, true, false]);
}
