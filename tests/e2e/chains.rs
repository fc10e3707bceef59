//! The chain of waits that explains a verdict.

use iostall_tests::*;
use serde_json::{Value, json};

use crate::stacks::stacks_of;
use crate::waiting::{Scene, causes};

const FULL_PIPE: &str = "import subprocess
child = subprocess.Popen(['seq', '1000000'], stdout=subprocess.PIPE)
open('ready', 'w')
child.wait()";

/// What follows the verdict in the job's output.
fn explanation(job: &Job, command: &str) -> Vec<String> {
    let stderr =
        job.finish(&format!("iostall run -t $((2 * T)) --name {} -- {command}", job.name)).exits(124, "no I/O").stderr;
    let lines = stderr.lines().skip_while(|line| !line.contains(" stalled: ")).skip(1);
    lines.filter_map(|line| line.strip_prefix("iostall: ")).map(String::from).collect()
}

fn copy_program(job: &Job, name: &str) {
    job.dir.write(name, std::fs::read(source("tests/jobs/programs").join(name)).unwrap());
}

fn deadlocks(chain: &Value) -> Vec<bool> {
    chain.as_array().unwrap().iter().map(|link| link["deadlock"] == true).collect()
}

#[test]
fn a_full_pipe_is_a_deadlock_in_the_output_the_warning_and_the_report() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("job.py", FULL_PIPE);
    let lines = explanation(&job, "python3 job.py");
    assert!(lines.len() == 2 && lines[0].starts_with("python3  job.py:4  waits for its child seq (pid "), "{lines:?}");
    assert!(
        lines[1].starts_with("seq                waits to write to a full pipe that only job.py (pid "),
        "{lines:?}"
    );
    assert!(lines[1].ends_with("can read  <- deadlock"), "{lines:?}");
    assert_has(&job.node.cli_as(ANN, &["report", &job.name]).ok(), &lines.join("\n"));
    let warning = job.wait_for_event("questionable")["message"].to_string();
    assert!(warning.contains("which is a deadlock") && !warning.contains("flush"), "{warning}");
    assert!(!job.node.log().contains("full pipe"));
}

#[test]
fn status_and_stacks_give_the_chain_of_a_live_job_also_in_a_pid_namespace() {
    for wrapper in ["", "unshare --pid --fork"] {
        let job = Job::shared();
        job.dir.write("job.py", FULL_PIPE);
        job.start(&format!("exec {wrapper} python3 job.py")).dir.wait_for("ready");
        job.watch(&["--on-stall", "report"]).wait_for_event("stalled");
        assert!(causes(&job.status()["waits"]).ends_with(&["child", "full-pipe"]), "{}", job.status());
        assert_has(&job.node.cli(&["status", &job.name]).ok(), "<- deadlock");
        let chain = &stacks_of(&job)["waits"];
        assert_eq!((&chain[0]["place"], deadlocks(chain)), (&json!("job.py:4"), vec![false, true]), "{chain}");
    }
}

#[test]
fn a_cycle_that_another_thread_could_break_is_no_deadlock() {
    let job = Job::shared();
    job.dir.write("job.py", format!("import threading; threading.Timer(1000, print).start()\n{FULL_PIPE}"));
    job.start("exec python3 job.py").dir.wait_for("ready");
    job.watch(&[]).is_killed();
    let chain = &job.report()["waits"];
    assert_eq!((causes(chain), deadlocks(chain)), (vec!["child", "full-pipe"], vec![false; 2]), "{chain}");
}

#[test]
fn a_worker_that_has_died_is_named_with_its_signal() {
    const POOL: &str = "import multiprocessing, signal, sys
multiprocessing.get_context('fork').Pool(2).map(signal.raise_signal, [int(sys.argv[1])])";
    for (number, name) in [(9, "SIGKILL"), (11, "SIGSEGV")] {
        let job = Job::shared();
        job.dir.write("pool.py", POOL);
        let lines = explanation(&job, &format!("python3 pool.py {number}"));
        assert!(
            lines[0].starts_with("python3  pool.py:2 ") && lines[0].contains(&format!("died of {name}")),
            "{lines:?}"
        );
    }
}

#[test]
fn mutexes_lead_to_their_owners_and_one_that_is_inherited_says_so() {
    for (way, expected, is_deadlock) in
        [("opposite", ["mutex", "mutex"], true), ("fork", ["child", "inherited-lock"], false)]
    {
        let job = Job::shared();
        copy_program(&job, "mutexes.c");
        job.finish("cc -g -pthread mutexes.c -o mutexes").ok();
        let lines = explanation(&job, &format!("./mutexes {way}"));
        let chain = &job.report()["waits"];
        assert_eq!((causes(chain), deadlocks(chain)), (expected.into(), vec![false, is_deadlock]), "{lines:?}");
        assert!(lines[..2].iter().all(|line| line.contains(" mutexes.c:")), "{lines:?}");
    }
}

#[test]
fn a_python_lock_is_called_inherited_and_an_event_is_not() {
    const FORK: &str = "import os, sys, threading
lock = threading.Lock(); lock.acquire()
os.wait() if os.fork() else lock.acquire() if sys.argv[1] == 'lock' else threading.Event().wait()";
    for (way, cause) in [("lock", "inherited-lock"), ("event", "thread")] {
        let job = Job::shared();
        job.dir.write("job.py", FORK);
        let lines = explanation(&job, &format!("python3 job.py {way}"));
        assert_eq!(causes(&job.report()["waits"]), ["child", cause], "{lines:?}");
    }
}

#[test]
fn an_event_loop_that_watches_only_itself_is_no_deadlock() {
    let job = Job::shared();
    job.dir.write("job.py", "import asyncio\nasyncio.run(asyncio.Event().wait())");
    let lines = explanation(&job, "python3 job.py");
    let chain = &job.report()["waits"];
    assert_eq!((causes(chain), deadlocks(chain)), (vec!["event-loop"], vec![false]), "{lines:?}");
}

#[test]
fn a_loop_is_said_to_check_its_path_and_its_short_lived_children_are_its_owners() {
    let job = Job::shared().owned_by(ANN);
    job.dir.script("poll", ": > lock; while [ -e lock ]; do sleep 0.05; done");
    job.start("exec ./poll").dir.wait_for("lock");
    job.watch(&["--on-stall", "report"]).wait_for_event("stalled");
    wait_until("the path to be named", || causes(&job.status()["waits"]).contains(&"polled-path"));

    let job = Job::shared().owned_by(ANN);
    job.start("while :; do sleep 0.05; done").watch(&["--on-stall", "report"]).wait_for_event("stalled");
    let chain = stacks_of(&job)["waits"].to_string();
    assert!(chain.contains("cause") && !chain.contains("another user"), "{chain}");
}

#[test]
fn a_long_chain_takes_six_lines_and_ends_at_its_cause() {
    let job = Job::shared();
    job.dir.script("nest", r#"if [ "$1" = 0 ]; then kill -STOP $$; else ./nest $(($1 - 1)); fi; exit"#);
    let lines = explanation(&job, "./nest 10");
    assert!(lines.len() == 6 && lines[5].contains("is stopped"), "{lines:?}");
}

#[test]
fn the_owner_learns_only_that_another_users_process_exists() {
    for (holder, is_named) in [(BOB, false), (ANN, true)] {
        let mut scene = Scene::around(Job::shared().owned_by(ANN));
        scene.outside.uid = holder;
        scene.job.finish("cp waits.py secret.py").ok();
        scene.start_outside("exec python3 secret.py hold cache.lock flock", "held");
        scene
            .start("exec python3 waits.py want cache.lock flock wait")
            .job
            .watch(&["--on-busy", "report"])
            .is_only_reported();
        let Scene { job, outside } = &scene;
        let views =
            ["status", "stacks", "report", "events"].map(|it| job.node.cli_as(ANN, &[it, &job.name, "--json"]).ok());
        let pid = format!("pid {}", outside.cgroup.processes()[0]);
        for view in views {
            assert_eq!(
                [view.contains("secret"), view.contains(&pid), !view.contains("another user's")],
                [is_named; 3],
                "{view}"
            );
        }
    }
}

#[test]
fn the_waits_of_a_set_user_id_program_are_hidden_from_whoever_started_it() {
    for (mode, is_shown) in [("4755", false), ("755", true)] {
        let job = Job::shared();
        job.finish(&format!("cp /usr/bin/flock locker; chown {BOB} locker; chmod {mode} locker")).ok();
        let job = job.owned_by(ANN);
        job.start("umask 0; exec flock secret.lock ./locker secret.lock true");
        job.watch(&[]).is_killed();
        let report: Value = serde_json::from_str(&job.node.cli_as(ANN, &["report", &job.name, "--json"]).ok()).unwrap();
        assert_eq!(causes(&report["waits"]).contains(&"file-lock"), is_shown, "{}", report["waits"]);
    }
}

#[test]
fn a_jvm_says_which_threads_deadlock_as_it_is_killed_and_is_not_asked_before() {
    let job = Job::shared().owned_by(65_534);
    copy_program(&job, "Hangs.java");
    job.finish("javac Hangs.java").ok();
    let spared = job.spawn("exec java Hangs deadlock");
    job.watch(&["--on-stall", "report", "-t", &seconds(timeout() * 2)]).is_only_reported();
    assert_eq!(job.report()["jvm_threads"], Value::Null);
    job.node.cli(&["unwatch", &job.name]).ok();
    drop(spared);

    // The second has a /tmp and a PID namespace of its own, and ends at its first signal.
    let container = "--signal TERM -- unshare --mount --pid --fork --mount-proc sh -c 'mount -t tmpfs none /tmp; exec java Hangs deadlock'";
    for (uid, command) in [(65_534, "-- java Hangs deadlock"), (0, container)] {
        let runner = Job::shared().owned_by(uid);
        let script =
            format!("cd {}; iostall run -t $((2 * T)) --name {} {command}", job.dir.path().display(), runner.name);
        let stderr = runner.finish(&script).exits(124, "the JVM says:").stderr;
        assert_has(&stderr, "Hangs.java:16  waits for a lock that the thread main holds  <- deadlock");
        let report = runner.report();
        assert_eq!((causes(&report["waits"]).pop(), runner.events("recovered")), (Some("mutex"), vec![]), "{report}");
        assert_eq!(report["jvm_threads"][0]["frames"][0]["function"], "Hangs.lockBoth");
    }
}
