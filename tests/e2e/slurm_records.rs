//! What is recorded of Slurm's jobs, and the rules that go by QOS, reservation and size.

use iostall_tests::*;
use serde_json::{Value, json};

use crate::slurm_hooks::hook;
use crate::slurm_site::Site;

#[test]
fn slurm_tells_a_hang_from_a_job_that_succeeded_in_silence() {
    let site = Site::new(|_| "watch = 'all'".into());
    let facts = [
        ("SLURM_JOB_PARTITION", "gpu"),
        ("SLURM_JOB_ACCOUNT", "ml"),
        ("SLURM_JOB_USER", "ann"),
        ("SLURM_JOB_QOS", "long"),
    ];
    for (id, end_state) in [(1, "TIMEOUT"), (2, "COMPLETED")] {
        site.prolog(id, &[&facts[..], &[("SLURM_JOB_COMMENT", "")]].concat());
        site.start_step(id, "batch", "exec sleep 1000");
        let comment = wait_for("the note", || {
            Some(site.commands.read(&format!("admin_comment-{id}"))).filter(|it| it.ends_with('\n'))
        });
        assert_has(&comment, " outcome=report reason=no-io activity=asleep silence=");
        site.commands.write(&format!("State-{id}"), end_state);
        hook(site.node(), "epilog", id, &[]);
    }
    let records = wait_for("their fates", || {
        Some(site.node().history(ANN, &[])).filter(|all| all.iter().all(|it| it["succeeded"].is_boolean()))
    });
    let fields =
        |it: &Value| json!([it["user"], it["account"], it["partition"], it["qos"], it["nodes"], it["recovered"]]);
    let expected = [false, true].map(|recovered| json!(["ann", "ml", "gpu", "long", "n1", recovered]));
    assert_eq!(records.iter().map(fields).collect::<Vec<_>>(), expected);

    let summary = site.node().summary(&["--by", "partition", "--try", "1s,1h"]);
    let row = &summary["rows"][0];
    assert_eq!(json!([row["name"], row["jobs"], row["stalled"], row["recovered"]]), json!(["gpu", 2, 2, 1]));
    assert_eq!([&row["try"][0]["healthy_examples"], &row["try"][0]["hung_killed"]], [&json!(["2"]), &json!(1)]);
    assert_eq!(site.node().metric("iostall_partition_jobs_total{partition=\"gpu\",kind=\"recovered\"}"), Some(1.0));
    let wasted = site.node().metric("iostall_node_seconds_total{partition=\"gpu\",kind=\"wasted\"}");
    assert_eq!(wasted, records[0]["final_silence_seconds"].as_f64());
    assert_has(summary["rule"].as_str().unwrap(), "partition = [\"gpu\"]\n[slurm.rule.policy]\ntimeout = \"1h\"");
    site.node()
        .cli(&["daemon", "--check", "--config", &site.commands.write("rule", summary["rule"].as_str().unwrap())])
        .ok();
}

#[test]
fn a_rule_goes_by_qos_reservation_and_size_and_kills_nothing_if_slurm_does_not_tell() {
    let rules = "watch = 'all'\nrule = [{ reservation = ['course*'], exempt = true },\n\
                 { qos = ['short'], max-nodes = 1, policy.on-stall = 'kill' }]";
    let site = Site::new(|_| rules.into());
    for (id, qos, reservation) in [(1, "short", ""), (2, "long", ""), (3, "", ""), (4, "short", "course1")] {
        let facts = [("SLURM_JOB_QOS", qos), ("SLURM_JOB_RESERVATION", reservation), ("SLURM_JOB_NUM_NODES", "1")];
        site.prolog(id, &[&facts[..], &[("SLURM_JOB_COMMENT", "")]].concat());
    }
    assert_eq!(site.calls("squeue"), 0);
    (1..=4).for_each(|id| site.start_step(id, "batch", "exec sleep 1000"));
    site.node().wait_for_event("1", "killed");
    for id in ["2", "3"] {
        site.node().wait_for_event(id, "stalled");
        assert_eq!(site.node().report(id)["outcome"], "report");
    }
    assert!(site.node().status("4").is_null() && site.job.cgroup.processes().len() == 3);
}

#[test]
fn a_job_with_a_list_of_reservations_is_killed_only_if_their_rules_agree() {
    let rules = "watch = 'all'\npolicy.on-stall = 'kill'\nrule = [{ reservation = ['course', 'exam'], exempt = true }]";
    let site = Site::new(|_| rules.into());
    for (id, reservations) in [(1, "ml,chemistry"), (2, "ml,course"), (3, "course,exam")] {
        site.prolog(id, &[("SLURM_JOB_RESERVATION", reservations), ("SLURM_JOB_COMMENT", "")]);
        site.start_step(id, "batch", "exec sleep 1000");
    }
    site.node().wait_for_event("1", "killed");
    site.node().wait_for_event("2", "stalled");
    assert_eq!(site.node().report("2")["outcome"], "report");
    assert!(site.node().status("3").is_null() && site.job.cgroup.processes().len() == 2);
    assert_has(&site.node().log(), "job 2: the rules for its partitions, QOS or reservations disagree");
}
