//! From real jobs in a dry run to their records, and from those to the summary.

use iostall_tests::*;
use serde_json::{Value, json};

#[test]
fn a_dry_run_tells_a_hung_job_from_one_with_a_long_gap_and_from_a_steady_one() {
    let job = Job::on(&Node::with("dry-run = true")).owned_by(ANN);
    let steps = "for step in $(seq $((20 * T))); do echo $step; sleep 0.2; done";
    let scripts = [
        ("hung", "echo start; sleep $((4 * T)); echo cancelled; exit 1".to_owned()),
        ("gap", format!("echo start; sleep $((3 * T)); {steps}")),
        ("steady", steps.to_owned()),
    ];
    let runs = scripts
        .map(|(name, script)| job.spawn(&format!("iostall run -t $((2 * T)) --name {name} -- sh -c '{script}'")));
    runs.into_iter().for_each(|run| drop(run.finish()));
    assert_eq!(job.node.history(ANN, &[]).len(), 3);
    job.node.restart();

    let record = |name| job.node.history(ANN, &[name]).remove(0);
    let is_long = |it: &Value| it.as_f64().unwrap() > 2.0 * timeout().as_secs_f64();
    let story = |it: Value| {
        let verdicts = it["verdicts"].as_array().unwrap().len();
        json!([verdicts, it["recovered"], is_long(&it["longest_gap_seconds"]), is_long(&it["final_silence_seconds"])])
    };
    let stories = [json!([1, false, false, true]), json!([1, true, true, false]), json!([0, false, false, false])];
    assert_eq!(["hung", "gap", "steady"].map(record).map(story), stories);

    let tried = format!("{},1h", seconds(timeout() * 2));
    let summary = job.node.summary(&["--try", &tried, "--since", "1h"]);
    let (total, trials) = (&summary["total"], &summary["total"]["try"]);
    assert_eq!(json!([total["jobs"], total["stalled"], total["recovered"], total["killed"]]), json!([3, 2, 1, 0]));
    assert!(is_long(&json!(total["wasted_node_hours"].as_f64().unwrap() * 3600.0)));
    let killed = |index: usize| json!([trials[index]["healthy_killed"], trials[index]["hung_killed"]]);
    assert_eq!([0, 1, 2, 3].map(killed), [json!([1, 1]), json!([1, 1]), json!([0, 0]), json!([0, 0])]);
    assert_has(&job.node.cli(&["summary", "--try", &tried]).ok(), "[policy]\ntimeout = \"1h\"");
    assert_has(&job.node.cli_as(BOB, &["summary"]).ok(), "There is no record");
    assert_eq!(job.node.summary(&["--since", "2999-01-01"])["total"]["jobs"], 0);
}

#[test]
fn a_job_that_computes_in_silence_is_spared_only_with_on_busy_report() {
    let job = Job::on(&Node::with("dry-run = true")).owned_by(ANN);
    job.finish("iostall run -t $T -- sh -c 'timeout $((8 * T)) workload busy compute; true'").ok();
    let summary = job.node.summary(&["--try", &seconds(timeout() * 5)]);
    assert_eq!([0, 1].map(|index| summary["total"]["try"][index]["healthy_killed"].clone()), [1, 0], "{summary}");
}

#[test]
fn exports_read_the_same_however_they_were_gathered_and_a_bad_line_is_named() {
    let job = Job::on(&Node::with(""));
    job.finish("iostall run -- true; iostall run -- false; iostall history --json > export").ok();
    let (export, expected) = (job.dir.read("export"), job.node.summary(&["--by", "user"]));
    assert_eq!([&expected["rows"][0]["name"], &expected["rows"][0]["jobs"]], [&json!("root"), &json!(2)]);
    job.node.kill();
    let labelled: String = export.lines().map(|line| format!("n1: {line}\n")).collect();
    for text in
        [format!("\u{feff}{export}"), export.replace('\n', "\r\n\n"), export.repeat(2), export.trim().into(), labelled]
    {
        assert_eq!(job.node.summary(&[&job.dir.write("copy", text), "--by", "user"]), expected);
    }
    assert_has(&job.finish("iostall summary - export < export").ok(), "(all)  2 ");
    let bad = [
        (format!("{export}{}", &export[..50]), "copy:3: it is not a line of `iostall history --json`"),
        ("{\"event\": \"ended\"}".into(), "copy:1: it is not a job's record"),
        ("x".repeat(2 << 20), "longer than 1 MiB"),
    ];
    bad.iter().for_each(|(text, cause)| _ = job.node.cli(&["summary", &job.dir.write("copy", text)]).exits(1, cause));
    job.node.cli(&["summary", "missing"]).exits(1, "cannot read missing");
}

#[test]
fn a_kill_stays_in_the_record_across_a_restart_and_alone_suggests_no_rule() {
    let job = Job::on(&Node::with(""));
    job.start("exec sleep 1000").watch(&[]).is_killed();
    // An event can be read before the job is stored. This reply comes only once it is.
    job.node.cli(&["resume", "--job", &job.name]).ok();
    job.node.restart();
    job.node.cli(&["unwatch", &job.name]).ok();
    let record = job.node.history(0, &[]).remove(0);
    assert_eq!(record["end"], "killed");
    assert!(record["final_silence_seconds"].as_f64().unwrap() >= timeout().as_secs_f64(), "{record}");
    assert_has(&job.node.cli(&["summary", "--try", "1h"]).ok(), "# No healthy job is among the 1 job");
    job.node.cli(&["summary", "--try", "30m", "1h"]).exits(1, "put commas between");
    job.node.cli(&["summary", "--since", "7"]).exits(2, "give a unit");
}
