//! The question to NCCL just before a kill, with `fixtures/ras.py` in place of its listener.

use iostall_tests::*;
use serde_json::json;

fn command(job: &Job, port: u16, behaviour: &str) -> String {
    job.dir.copy("ras.py");
    format!("env NCCL_RAS_ADDR=localhost:{port} python3 ras.py {behaviour}")
}

fn started(port: u16, behaviour: &str) -> Job {
    let job = Job::shared().owned_by(ANN);
    job.start(&format!("exec {}", command(&job, port, behaviour))).dir.wait_for("ready");
    job
}

#[test]
fn the_rank_that_is_behind_is_named_in_the_output_and_the_report() {
    let job = Job::shared().owned_by(ANN);
    let run = format!("iostall run -t $T --name {} -- {}", job.name, command(&job, free_port(), "answers"));
    let told = job.finish(&run).exits(124, "NCCL says that rank 2 of 4").stderr;
    assert_has(&told, "is behind: it has launched 41 of 42 AllReduce");
    let behind = &job.report()["behind"];
    assert_eq!(json!([behind[0]["rank"], behind[0]["host"], behind[1]]), json!([2, "10.0.0.1", null]));
}

#[test]
fn a_job_that_is_only_reported_is_not_asked() {
    let job = started(free_port(), "answers");
    job.watch(&["--on-stall", "report"]).is_only_reported();
    assert!(!job.dir.has("asked"));
    job.watch(&["--on-stall", "kill"]).is_killed();
    assert!(job.dir.has("asked"));
}

#[test]
fn no_answer_or_another_jobs_names_nobody_and_stops_no_kill() {
    for (behaviour, why) in [("silent", "did not answer in time"), ("stranger", "about another job")] {
        let job = started(free_port(), behaviour);
        job.watch(&[]).is_killed();
        assert_eq!(job.report()["behind"], json!(null));
        assert_has(&job.report()["left_out"].to_string(), why);
    }
}

#[test]
fn a_port_that_a_healthy_job_shares_gets_no_question() {
    let port = free_port();
    let [healthy, hung] = [(); 2].map(|()| started(port, "answers"));
    hung.watch(&[]).is_killed();
    assert!(!healthy.dir.has("asked") && !hung.dir.has("asked"));
    assert_has(&hung.report()["left_out"].to_string(), "another job listens at the same port");
}
