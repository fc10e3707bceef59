//! Finding a job again: names, the latest report, the history, `--learn`, and pauses by name.

use iostall_tests::*;
use serde_json::{Value, json};

#[test]
fn a_run_is_found_by_its_name_and_only_by_its_owner() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    let node = &job.node;
    node.cli_as(ANN, &["report"]).exits(1, "none of your jobs has stalled");
    let line = "exec iostall run -t 1h --name 'my sweep' -- sh -c 'echo $IOSTALL_JOB > id; exec sleep 1000'";
    let run = job.spawn(line);
    let id = wait_for("the ID", || Some(job.dir.read("id").strip_suffix('\n')?.to_owned()));
    node.restart();
    assert_has(&node.cli_as(ANN, &["status", "my sweep"]).ok(), &format!("{id} (my sweep)"));
    assert_has(&node.cli_as(ANN, &["stacks"]).ok(), &format!("Job {id}"));
    node.cli_as(BOB, &["status", "my sweep"]).exits(1, "you have no job");

    let twin = job.spawn(line);
    let listed = || node.cli_as(ANN, &["status"]).ok().matches("my sweep").count();
    wait_until("the twin", || listed() == 2);
    node.cli_as(ANN, &["set", "--job", "my sweep", "-t", "1"])
        .exits(1, "several jobs are called 'my sweep': name one of");
    twin.signal(nix::sys::signal::Signal::SIGTERM);
    twin.finish();
    wait_until("the daemon to drop the twin", || listed() == 1);
    wait_until("the guard", || run.stderr().contains("watched again"));
    node.cli_as(ANN, &["set", "--job", "my sweep", "-t", "1"]).ok();
    run.finish().exits(124, "stalled");

    Job::on(node).owned_by(BOB).finish("iostall run -t $T --name 'my sweep' -- sleep 1000").exits(124, "stalled");
    for arguments in [&["report"][..], &["report", "my sweep"], &["report", &id]] {
        assert_has(&node.cli_as(ANN, arguments).ok(), &format!("Job {id} (my sweep) stalled"));
    }
}

#[test]
fn a_run_that_ends_while_the_daemon_is_down_has_its_end_under_its_name() {
    let job = Job::on(&Node::with(""));
    let run =
        job.spawn("exec iostall run -t 1h --name sweep -- sh -c ': > ready; until [ -e stop ]; do sleep 0.1; done'");
    job.dir.wait_for("ready");
    job.node.kill();
    job.dir.write("stop", "");
    run.finish().ok();
    job.node.restart();
    wait_until("its end", || job.node.cli(&["events", "sweep"]).ok().contains("ended"));
}

#[test]
fn the_history_lists_a_users_own_jobs_and_survives_a_restart() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    job.finish("iostall run --name \"$(printf 'a\\033b')\" -- sh -c 'sleep $T; exit 3'").exits(3, "");
    job.finish("iostall run -t $T -- sleep 1000").exits(124, "stalled");
    Job::on(&job.node).owned_by(BOB).finish("iostall run -- true").ok();
    job.node.cli(&["disarm"]).ok();
    job.node.restart();

    let records = job.node.history(ANN, &[]);
    let fields =
        |it: &Value| json!([it["name"], it["command"], it["end"], it["exit_status"], it["suggested_timeout_seconds"]]);
    let expected = [
        json!(["a\x1bb", "sh -c sleep $T; exit 3", "exited", 3, 60.0]),
        json!([null, "sleep 1000", "killed", 137, 60.0]),
    ];
    assert_eq!(records.iter().map(fields).collect::<Vec<_>>(), expected);
    assert!(records.iter().all(|record| record["run_seconds"].as_f64() >= Some(timeout().as_secs_f64())));
    let table = job.node.cli_as(ANN, &["history"]).ok();
    assert!(table.contains("exit 3") && table.contains("killed") && !table.contains('\x1b'), "{table}");
}

#[test]
fn learning_kills_nothing_and_tells_a_slow_start_from_a_pause_in_the_middle() {
    let job = Job::on(&Node::with("policy.on-repeat = 'kill'"));
    let steps = "for step in $(seq $((20 * T))); do echo $step; sleep 0.2; done";
    let [start, middle] =
        [format!("sleep $((4 * T)); {steps}"), format!("{steps}; {steps}; sleep $((3 * T)); {steps}")]
            .map(|script| job.spawn(&format!("iostall run --learn -- sh -c 'echo loading; {script}'")));
    let short = job.spawn("iostall run --learn -t 0.5 -- sh -c 'sleep 1000 > /dev/null & echo $! > pid; sleep $T'");
    start.finish().exits(0, "use: iostall run --timeout 1m --startup 1m -- ...");
    middle.finish().exits(0, "use: iostall run --timeout 1m -- ...");
    short.finish().exits(0, "go on unwatched");
    assert!(is_alive(job.dir.pid_in("pid")));
}

#[test]
fn named_pauses_nest_beside_the_unnamed_one_and_survive_a_restart() {
    let job = Job::on(&Node::with(""));
    job.start("exec sleep 1000").watch(&["-t", "1h"]);
    let tell = |words: &str| job.node.cli(&[&words.split(' ').collect::<Vec<_>>()[..], &["--job", &job.name]].concat());
    ["pause 1h", "pause 1h --name outer", "pause 2h --name inner", "resume --name inner"]
        .iter()
        .for_each(|it| _ = tell(it).ok());
    job.watch(&[]).node.restart();
    tell("resume").exits(0, "still paused: `iostall resume --name 'outer'`");
    job.lives_for(1.5).dies_a_timeout_after(|| _ = tell("resume --name outer").ok());
}

#[test]
fn a_pause_by_name_holds_the_jobs_inside_and_around_and_its_end_leaves_their_own() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    job.watch(&["-t", "1h"]);
    let _run = job.spawn("exec iostall run -t 1h --name inner -- sh -c ': > ready; exec sleep 1000'");
    job.dir.wait_for("ready");
    let tell = |words: String| {
        job.node.cli_as(ANN, &words.split(' ').collect::<Vec<_>>()).ok();
        job.node.cli(&["status"]).ok().matches(" paused ").count()
    };
    for name in ["inner", &job.name] {
        assert_eq!([format!("pause 1h --job {name}"), format!("resume --job {name}")].map(tell), [2, 0]);
    }
    let words = [format!("pause 1h --job {}", job.name), "pause 1h --job inner".into(), "resume --job inner".into()];
    assert_eq!(words.map(tell), [2, 2, 2]);
}

#[test]
fn learning_also_spares_a_program_that_sets_its_own_policy() {
    let script = "sh -c 'iostall set -t $T --on-stall kill; sleep $((3 * T))'";
    Job::shared().finish(&format!("iostall run --learn --ignore top -- {script}")).exits(0, "add this run's");
    Job::shared().finish(&format!("iostall run -- {script}")).exits(124, "stalled");
}
