//! Programs that run at the verdict.

use iostall_tests::*;

#[test]
fn the_sites_actions_run_as_root_before_the_kill_and_cannot_prevent_it() {
    let dir = Scratch::default();
    let out = dir.path().display();
    let record = dir.script(
        "record",
        &format!(
            "env > {out}/env; id -u > {out}/uid; cp $IOSTALL_REPORT {out}/report; kill -0 $IOSTALL_PIDS && echo secret"
        ),
    );
    let hang = dir.script("hang", &format!("echo $$ > {out}/pid; exec sleep 1000"));
    let node = Node::with(&format!(
        "action-timeout = {}\n[policy]\naction = ['false', '/missing', '{record}', '{hang}']",
        span(3.0).as_secs()
    ));
    let mut job = Job::on(&node).owned_by(ANN);
    job.name = "$(touch owned); `x`".into();
    job.start("exec sleep 1000").watch(&[]).is_killed();

    let environment = dir.read("env");
    assert_has(&environment, "IOSTALL_JOB=$(touch owned); `x`\n");
    assert_has(&environment, "IOSTALL_REASON=no-io\n");
    assert!(!environment.contains("IOSTALL_SOCKET") && dir.read("uid") == "0\n");
    assert_has(&dir.read("report"), "\"threads\"");
    assert!(!is_alive(dir.pid_in("pid")));
    let results: Vec<String> =
        job.report()["actions"].as_array().unwrap().iter().map(|it| it["result"].as_str().unwrap().into()).collect();
    assert_eq!(results, ["failed with exit status: 1", "failed with exit status: 127", "ok", "killed at the deadline"]);
    assert!(node.log().contains("secret") && !job.report().to_string().contains("secret"));
}

#[test]
fn a_users_action_runs_as_that_user_and_cannot_prevent_the_kill() {
    let job = Job::shared().owned_by(ANN);
    job.dir
        .script("note", "id -u > uid; echo $IOSTALL_REASON $MINE; grep -q threads $IOSTALL_REPORT && exec sleep 1000");
    let ran = job.finish("MINE=mine iostall run -t $T --action ./note -- sleep 1000").exits(124, "no-io mine");
    assert_has(&ran.stderr, "killed at the deadline");
    assert_eq!(job.dir.read("uid"), format!("{ANN}\n"));
}

#[test]
fn a_user_cannot_give_the_daemon_an_action() {
    let job = Job::shared().owned_by(ANN);
    job.watch(&["-t", "1h"]).finish("iostall set --action /bin/true").exits(1, "iostall run --action");
}

#[test]
fn stacks_prefers_py_spy_for_python() {
    let job = Job::shared().owned_by(ANN);
    job.dir.script("py-spy", "echo py-spy was given $1 $2");
    let line = "PATH=$PWD:$PATH iostall run -t $T --action stacks -- python3 -c 'import time; time.sleep(1000)'";
    job.finish(line).exits(124, "py-spy was given dump --pid");
}

#[test]
fn stacks_are_dumped_as_the_owner_and_are_no_progress() {
    let job = Job::on(&Node::with("action-timeout = 100")).owned_by(ANN);
    job.start("exec sleep 1000").watch(&["--action", "stacks", "--on-stall", "report"]);
    let action = wait_for("the action", || Some(job.report()["actions"][0].clone()).filter(|it| !it.is_null()));
    assert_has(action["output"].as_str().unwrap(), &format!("as uid {ANN}"));
    assert_has(action["output"].as_str().unwrap(), "nanosleep");
    wait_timeouts(0.5);
    assert!(job.events("recovered").is_empty());
    job.assert_alive();
}

#[test]
fn a_stored_report_that_holds_a_whole_command_line_shows_only_the_program() {
    let job = Job::on(&Node::with("policy.action = ['true']")).owned_by(ANN);
    job.start("exec sleep 1000").watch(&[]).is_killed();
    let (short, whole) = (r#""action":"true""#, r#""action":"TOKEN=hunter2 true""#);
    let (path, text) = wait_for("the stored report", || {
        let path = job.node.dir.join("state/reports").read_dir().ok()?.next()?.ok()?.path();
        let text = std::fs::read_to_string(&path).ok()?;
        (text.contains(short) && path.extension()? == "json").then_some((path, text))
    });
    job.node.kill();
    std::fs::write(path, text.replace(short, whole)).unwrap();
    job.node.start(&[]);
    assert_has(&job.node.cli_as(ANN, &["report", "--json", &job.name]).ok(), short);
}
