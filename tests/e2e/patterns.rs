//! `progress` and `fatal`.

use iostall_tests::*;

use crate::repeats::looping;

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
fn a_line_that_is_new_only_in_a_time_counts_while_the_job_computes() {
    let job = Job::shared();
    job.watch(&["--progress", "^Time = ", "-t", &seconds(2 * timeout())]);
    job.start(&format!("workload busy compute & {}", looping("n=$((n + 1)); echo Time = 0.$n s")));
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

#[test]
fn text_that_was_too_much_to_read_holds_off_the_kill() {
    let job = Job::shared();
    job.dir.write("block", "a line\n".repeat(20_000));
    let flood = "[ -e stop ] || dd if=block of=log bs=1M status=none";
    job.watch(&["--progress", "step"]).start(&format!("echo step 1; {}", looping(flood)));
    job.is_only_reported();
    assert_eq!(job.wait_for_event("unknown")["reason"], "output");
    job.dir.write("stop", "");
    job.is_killed();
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
