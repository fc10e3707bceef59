//! `on-idle`: a job that is not working, and has only a trickle of new I/O.

use iostall_tests::*;
use serde_json::Value;

use crate::frameworks::LOGGER;

/// Uses the processor for `$1` seconds, and then hangs.
const TRAIN: &str = "import sys, time\nwhile time.process_time() < float(sys.argv[1]): pass\ntime.sleep(1000)";

/// Starts a run, and returns it with the notice's event.
fn run_until_notice(job: &Job, command: &str) -> (Running, Value) {
    job.dir.write("beat.py", LOGGER);
    job.dir.write("train.py", TRAIN);
    job.dir.write("job.sh", command);
    let run = job.spawn(&format!("exec iostall run -t $T --name {} -- sh job.sh", job.name));
    (run, job.wait_for_event("idle"))
}

#[test]
fn the_owner_is_told_once_who_writes_what_and_what_is_offered_kills_the_hang() {
    let cases = [
        ("python3 beat.py beat-$$.log 0 &", "beat.py writing to beat-", "--ignore=beat-*.log"),
        ("python3 beat.py /dev/stdout 0 &", "beat.py writing to ", "--ignore="),
        (
            "i=0; while sleep 0.3; do i=$((i + 1)); echo $i > alive; done &",
            "job.sh writing to stdout (alive)",
            "--ignore=alive",
        ),
    ];
    for (noise, source, offer) in cases {
        let job = Job::shared();
        let (run, event) = run_until_notice(&job, &format!("{noise} exec python3 train.py $T"));
        let message = event["message"].as_str().unwrap();
        assert_eq!(event["reason"], "idle");
        assert_has(message, source);
        wait_until("the message", || run.stderr().contains(message));
        job.lives_for(2.0);
        assert_eq!(job.events("idle").len(), 1);

        let offered = message.split('`').nth(1).unwrap();
        assert!(offered.starts_with(offer), "{message}");
        job.finish(&format!("iostall run -t $T {offered} -- sh job.sh")).exits(124, "no I/O");
    }
}

#[test]
fn a_job_that_was_light_all_along_gets_the_event_and_no_message() {
    let job = Job::shared();
    let (run, event) = run_until_notice(&job, "exec python3 beat.py polls.log 0");
    job.lives_for(1.0);
    assert!(!run.stderr().contains("trickle"), "{}", run.stderr());
    assert_has(event["message"].as_str().unwrap(), "`--ignore=polls.log`");
}

#[test]
fn a_trickle_dies_once_the_job_has_stopped_what_else_it_computes_writes_or_pings() {
    for beside in
        ["python3 train.py 1000", "python3 beat.py data 50000", "sh -c 'while sleep 0.3; do iostall ping; done'"]
    {
        let job = Job::shared();
        job.dir.write("beat.py", LOGGER);
        job.dir.write("train.py", TRAIN);
        let other = job.start("exec python3 beat.py alive.log 0").spawn(&format!("exec {beside}"));
        job.watch(&["--on-idle", "kill"]).lives_for(4.0).dies_a_timeout_after(|| drop(other));
        let verdict = job.wait_for_event("stalled");
        assert_eq!(verdict["reason"], "idle", "{beside}");
        assert_has(verdict["message"].as_str().unwrap(), "beat.py writing to alive.log");
    }
}

#[test]
fn the_notice_does_not_name_another_users_process_or_its_file() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("secret.py", LOGGER);
    job.start("exec sleep 1000");
    let job = job.owned_by(0);
    job.start("exec python3 secret.py secret.log 0");
    let job = job.owned_by(ANN);
    job.watch(&[]);
    let message = job.wait_for_event("idle")["message"].to_string();
    assert_has(&message, "another user's process writing to a file");
    assert!(!message.contains("secret") && !message.contains("ignore="), "{message}");
}
