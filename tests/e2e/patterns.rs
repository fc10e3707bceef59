//! `progress` and `fatal`.

use std::sync::Arc;

use iostall_tests::*;
use nix::sys::signal::Signal;

use crate::repeats::{READ_CLOCK, looping};

/// Noise that is always new, so that only a pattern can tell.
const RETRY: &str = "n=$((n + 1)); echo retry $n";

#[track_caller]
fn lives_while_it_matches(step: &str) -> Job {
    let job = Job::shared();
    job.watch(&["--progress", r"^step \d+$"]).start(&looping(&format!("{step}; {RETRY}")));
    job.lives_for(3.0).dir.write("stop", "");
    assert_eq!(job.is_killed()["reason"], "no-progress");
    job
}

#[test]
fn only_new_matching_lines_count_and_the_report_shows_the_last() {
    let job = lives_while_it_matches("[ -e stop ] || echo step $i");
    let output = &job.report()["output"];
    assert!(output["last_match"].as_str().unwrap().starts_with("step "), "{output}");
    assert!(output["since"][0].as_str().unwrap().starts_with("retry "), "{output}");
    assert_has(&job.node.cli(&["report", &job.name]).ok(), "last match: step ");
}

#[test]
fn a_line_is_matched_on_stderr_and_in_a_file_when_split_and_when_redrawn() {
    let steps = [
        "echo step $i | awk '{ print > \"/dev/stderr\" }'",
        "{ printf st; printf 'ep %s' $i; echo; } >> log",
        "printf 'step '; expr $i",
        r"printf '\r\033[32mstep %s\033[0m' $i >&2",
    ];
    std::thread::scope(|scope| steps.map(|step| _ = scope.spawn(move || lives_while_it_matches(step))));
}

#[test]
fn a_clock_that_the_pattern_spells_out_is_a_step_counter() {
    let job = Job::shared();
    job.watch(&["--progress", r"Time = \d+s"]).start(&looping("echo Time = ${i}s"));
    job.lives_for(3.0).dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
}

#[test]
fn a_line_that_is_new_only_in_a_clock_counts_while_the_job_computes() {
    let job = Job::shared();
    job.watch(&["--progress", "^Time = ", "-t", &seconds(2 * timeout())]);
    job.start(&format!("workload busy compute & {}", looping(&format!("{READ_CLOCK}; echo Time = $up s"))));
    job.lives_for(6.0).dir.write("stop", "");
    assert_eq!(job.is_killed()["reason"], "no-progress");
}

#[test]
fn until_a_line_has_matched_the_job_is_only_reported_unless_it_has_a_launch_timeout() {
    let [job, limited] = [(); 2].map(|()| Job::shared());
    limited.watch(&["--progress", "step", "--launch-timeout", &seconds(timeout() * 2)]).start(&looping(RETRY));
    job.watch(&["--progress", "step"]).start(&looping(&format!("[ ! -e stop ] || echo step 1; {RETRY}")));
    assert_eq!(job.is_only_reported()["reason"], "no-progress");
    job.dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
    assert_has(limited.is_killed()["message"].as_str().unwrap(), "(launch-timeout ");
}

#[test]
fn a_fatal_line_gives_the_verdict_at_once_and_stays_its_owners() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    job.watch(&["-t", "1h", "--fatal", "CUDA error: [a-z]+$"]);
    job.start(&looping(r"echo CUDA error: 0; echo CUDA error: expected > /dev/null; [ ! -e stop ] || printf 'CUDA error: %s\n' secret >&2"));
    job.lives_for(1.0).dir.write("stop", "");
    assert_eq!(job.is_killed()["reason"], "fatal-output");
    assert_has(&job.node.cli_as(ANN, &["report", &job.name]).ok(), "CUDA error: secret");
    let others_report = job.node.cli_as(BOB, &["report", &job.name]);
    let events = job.node.cli(&["events", "--json"]).ok();
    for text in [others_report.stdout, events, job.node.cli(&["metrics"]).ok(), job.node.log()] {
        assert!(!text.contains("secret"), "{text}");
    }
}

#[test]
fn a_fatal_line_during_a_pause_is_forgotten() {
    let job = Job::shared();
    job.watch(&["-t", "1h", "--fatal", "Xid"]);
    job.start(&format!("iostall pause 1h; echo Xid 13; iostall resume; {}", looping("[ ! -e stop ] || echo Xid 79")));
    job.dir.wait_for("ready");
    job.lives_for(1.0).dir.write("stop", "");
    job.is_killed();
    assert_eq!(job.report()["output"]["last_match"], "Xid 79");
}

#[test]
fn run_shows_the_line_as_text_and_is_not_set_off_by_its_own_messages() {
    let job = Job::shared();
    let run = |flags: &str, script: &str| job.finish(&format!("iostall run {flags} -- sh -c '{script}'"));
    let killed =
        run("-t 1h --fatal lost", r#"printf "lost\007 rank\n"; exec sleep 1000"#).exits(124, "last match: lost");
    assert!(!killed.stderr.contains('\x07'));
    run("-t $T --warn-at 20% --startup $((3 * T)) --fatal timeout", "sleep $((5 * T / 2))").ok();
}

/// The job is only reported while it runs `step`, and killed once it has stopped.
#[track_caller]
fn is_spared_for_unread_text(job: &Job, step: &str) {
    let steps = looping(&format!("[ -e stop ] || {step}"));
    job.watch(&["--progress", "step"]).start(&format!("echo step 1; {steps}")).is_only_reported();
    assert_eq!(job.wait_for_event("unknown")["reason"], "output");
    job.dir.write("stop", "");
    job.is_killed();
}

#[test]
fn data_on_the_console_may_hide_a_match_and_holds_off_the_kill() {
    is_spared_for_unread_text(&Job::shared(), "dd if=/dev/zero bs=8k count=1 status=none > console");
}

#[test]
fn a_flood_that_was_too_much_to_read_holds_off_the_kill() {
    let node = Node::with("");
    let (_others, job) = (take_the_large_queues(&node), Job::on(&node));
    job.dir.write("block", chatter(2 << 20));
    is_spared_for_unread_text(&job, "workload print block at_once log");
}

/// While these jobs are watched, the next gets queues of 224 KiB.
fn take_the_large_queues(node: &Arc<Node>) -> Vec<Job> {
    let jobs: Vec<Job> = (0..16).map(|_| Job::on(node)).collect();
    for job in &jobs {
        job.watch(&["-t", "1h", "--fatal", "Xid"]);
    }
    jobs
}

/// At least this many bytes, in lines that all differ.
fn chatter(bytes: usize) -> String {
    (0..bytes.div_ceil(48)).map(|index| format!("{index:>40} loaded\n")).collect()
}

/// 4 MiB, except in an emulated guest, which would take minutes to read that.
fn burst() -> String {
    chatter(if std::env::var_os("IOSTALL_TEST_GUEST").is_some() { 256 << 10 } else { 4 << 20 })
}

#[test]
fn a_fatal_line_is_found_after_python_has_printed_many_short_ones() {
    let job = Job::shared();
    job.watch(&["-t", "1h", "--fatal", "^CUDA error$"]);
    job.dir.write("job.py", "for step in range(3000): print(step)\nprint('CUDA error')");
    job.start("python3 -u job.py; exec sleep 1000");
    assert_eq!(job.is_killed()["reason"], "fatal-output");
}

/// The report counts the lines since the last match, and a job with unread text would be reported first.
fn reads_a_burst_whole(to: &str) {
    let (node, burst) = (Node::with(""), burst());
    for way in ["unbuffered", "buffered", "at_once", "gathered"] {
        let (job, patterns) = (Job::on(&node), ["--progress", "^step 1$", "--fatal", "loaded.|^ *loaded"]);
        job.dir.write("burst", format!("step 1\n{burst}"));
        job.watch(&[&["-t", "1h"], &patterns[..]].concat());
        job.start(&format!("workload print burst {way} {to}; : > done; exec sleep 1000")).dir.wait_for("done");
        assert_eq!(job.watch(&patterns).is_killed()["reason"], "no-progress", "{way}");
        let output = &job.report()["output"];
        assert_eq!(output["last_match"], "step 1", "{way}");
        // A line counts twice if its writer had to wait in the middle of it.
        let counted = output["lines_since"].as_u64().unwrap() as usize;
        assert!((burst.lines().count()..burst.lines().count() + 100).contains(&counted), "{way}: {output}");
        assert!(job.events("unknown").is_empty(), "{way}");
    }
}

#[test]
fn a_burst_of_4_mib_on_the_console_is_read_whole() {
    reads_a_burst_whole("> console");
}

#[test]
fn a_burst_of_4_mib_in_a_log_is_read_whole() {
    reads_a_burst_whole("log");
}

/// The daemon is stopped while the script runs, so the job's queues overflow whatever the speed of this machine.
fn while_nothing_is_read(job: &Job, script: &str) {
    job.node.signal(Signal::SIGSTOP);
    job.start(&format!("{script}; : > done; exec sleep 1000")).dir.wait_for("done");
    job.node.signal(Signal::SIGCONT);
}

#[test]
fn the_last_64_kib_of_a_flood_are_read() {
    let node = Node::with("");
    let _others = take_the_large_queues(&node);
    for way in ["buffered > console", "at_once log", "gathered log"] {
        let job = Job::on(&node);
        job.dir.write("flood", [chatter(6 << 20), "CUDA error\n".into(), chatter((64 << 10) - 60)].concat());
        job.watch(&["-t", "1h", "--fatal", "^CUDA error$"]);
        while_nothing_is_read(&job, &format!("workload print flood {way}"));
        assert_eq!(job.is_killed()["reason"], "fatal-output", "{way}");
    }
}

#[test]
fn a_flood_into_a_file_hides_no_line_on_the_console() {
    let job = Job::on(&Node::with(""));
    job.dir.write("flood", burst());
    job.watch(&["-t", "1h", "--fatal", "^CUDA error$"]);
    while_nothing_is_read(&job, "echo CUDA error; for i in 1 2 3 4; do workload print flood buffered log; done");
    assert_eq!(job.is_killed()["reason"], "fatal-output");
}

#[test]
fn a_flood_that_overflows_makes_up_no_line() {
    let node = Node::with("");
    let (_others, job) = (take_the_large_queues(&node), Job::on(&node));
    job.dir.write("flood", "an error\n".repeat(100_000));
    // Each of these is a part of the line, or joins parts of two.
    job.watch(&["-t", "1h", "--fatal", "^(n | )?e?r?r?or$|^an e?r?r?o?$|an.*an"]);
    let flood = "for turn in $(seq 20); do workload print flood at_once; done > console; : > done";
    job.start(&format!("{flood}; {}", looping("[ ! -e stop ] || echo error"))).dir.wait_for("done");
    job.lives_for(2.0).dir.write("stop", "");
    job.is_killed();
    assert_eq!(job.report()["output"]["last_match"], "error");
}

#[test]
fn no_line_is_made_up_across_data_in_a_log() {
    let job = Job::shared();
    let script = r#"
import os, sys
log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
for part in sys.argv[1:]:
    os.write(log, part.encode().decode("unicode_escape").encode())
"#;
    job.dir.write("write.py", script);
    job.watch(&["-t", "1h", "--fatal", "Xid 79"]).start("exec sleep 1000");
    job.finish(r"python3 write.py Xid '\1\n' ' 79\n'").ok();
    job.lives_for(1.0).start(r"python3 write.py Xid ' 79\n'");
    assert_eq!(job.is_killed()["reason"], "fatal-output");
}

#[test]
fn no_line_is_made_up_from_two_pipes_or_from_a_file_that_is_written_over() {
    let job = Job::shared();
    job.watch(&["-t", "1h", "--fatal", "Xid 79"]).start("exec sleep 1000");
    job.finish("for turn in $(seq 20); do start=$(printf Xid); sleep 0.05; end=$(echo ' 79'); sleep 0.05; done").ok();
    job.finish("env printf Xid > state; env printf ' 79 files' > state").ok();
    job.lives_for(1.0).start("env printf Xid > log; env echo ' 79' >> log");
    assert_eq!(job.is_killed()["reason"], "fatal-output");
}

#[test]
fn only_a_job_with_a_pattern_has_queues_and_they_go_with_it() {
    let job = Job::on(&Node::with(""));
    let queues = || fdinfo(job.node.pid()).iter().filter(|info| info.contains("map_type:\t22\n")).count();
    job.watch(&["-t", "1h"]).start("exec sleep 1000");
    assert_eq!(queues(), 0);
    job.watch(&["-t", "1h", "--fatal", "Xid"]);
    wait_until("its queues", || queues() == 2);
    job.node.cli(&["unwatch", &job.name]).ok();
    wait_until("its queues to go", || queues() == 0);
}

#[test]
fn a_bad_pattern_is_refused_before_the_command_starts() {
    let job = Job::shared();
    for (flag, cause) in [
        ("--progress 'step ('", "unclosed group"),
        ("--fatal 'error|'", "nearly every line"),
        ("--fatal Xid --fatal NaN", "join several"),
    ] {
        let refused = job.finish(&format!("iostall run {flag} -- touch started"));
        assert_has(&refused.stderr, cause);
        assert!(!refused.status.success() && !job.dir.has("started"));
    }
}

#[test]
fn a_sites_pattern_applies_to_every_job() {
    let job = Job::on(&Node::with(r"policy.fatal = 'Xid \d{1,3}, '"));
    job.watch(&["-t", "1h"]).start(&looping("echo Xid 7; [ ! -e stop ] || echo Xid 79, lost"));
    job.lives_for(1.0).dir.write("stop", "");
    assert_eq!(job.is_killed()["reason"], "fatal-output");
}

#[test]
fn without_read_output_patterns_are_refused_and_text_is_always_new() {
    let job = Job::on(&Node::with("read-output = false"));
    job.finish("iostall run --progress step -- true").exits(125, "read-output");
    job.watch(&["--on-repeat", "kill"]).start(&looping("[ -e stop ] || echo waiting"));
    job.lives_for(3.0).dir.write("stop", "");
    job.is_killed();
}
