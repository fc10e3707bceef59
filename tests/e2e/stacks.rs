//! Reading stacks: whose, from where, and that it neither disturbs a job nor holds up its kill.

use std::time::Instant;

use iostall_tests::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::who_hung::places;

/// Rank 1 waits in line 3, and the others in line 4.
pub const RANK_SCRIPT: &str = "import os, time\nopen('ready-' + os.environ['RANK'], 'w')\n\
                               if os.environ['RANK'] == '1': time.sleep(1000)\ntime.sleep(1000)";

pub fn start_ranks(ranks: &str, size: u32) -> String {
    format!(
        "for rank in {ranks}; do RANK=$rank WORLD_SIZE={size} LOCAL_WORLD_SIZE={size} python3 secret.py & done; wait"
    )
}

pub fn stacks_of(job: &Job) -> Value {
    serde_json::from_str(&job.node.cli_as(job.uid, &["stacks", &job.name, "--json"]).ok()).unwrap()
}

pub fn lines(stack: &Value) -> Vec<u64> {
    stack["frames"].as_array().unwrap().iter().map(|frame| frame["line"].as_u64().unwrap()).collect()
}

/// Starts a job that has a long timeout, and waits until its main program is at these lines.
#[track_caller]
pub fn comes_to(job: &Job, script: &str, expected: &[u64]) -> Value {
    job.start(script).watch(&["-t", "1h"]).dir.wait_for("ready");
    wait_timeouts(0.5);
    let stacks = stacks_of(job);
    assert_eq!(lines(&stacks["groups"][0]), expected, "{stacks}");
    stacks
}

#[test]
fn the_summary_reaches_a_runs_output_and_the_rest_stays_in_its_report() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("secret.py", RANK_SCRIPT);
    let ran =
        job.finish(&format!("iostall run -t $((2 * T)) --name {} -- sh -c '{}'", job.name, start_ranks("0 1 2", 3)));
    ran.exits(
        124,
        "iostall: rank 1      secret.py:3  in <module>  <- differs from the other 2\niostall: ranks 0,2   secret.py:4",
    );
    assert_has(&job.node.cli_as(ANN, &["report", &job.name]).ok(), "> <module>  /");
    let elsewhere = job.node.cli(&["events", "--json"]).ok() + &job.node.log() + &job.node.cli(&["metrics"]).ok();
    assert!(!elsewhere.contains("secret.py:"), "{elsewhere}");
}

#[test]
fn a_rank_that_has_died_is_named_unless_it_may_be_elsewhere() {
    let job = Job::shared();
    job.dir.write("secret.py", RANK_SCRIPT);
    let [whole, part] =
        [start_ranks("0 1 2", 4), start_ranks("0 1 2", 4).replace("LOCAL_WORLD_SIZE=4", "LOCAL_WORLD_SIZE=3")]
            .map(|script| job.spawn(&format!("iostall run -t $((2 * T)) -- sh -c '{script}'")));
    let whole = whole.finish().exits(124, "iostall: rank 3 is missing: it has exited, or never started");
    assert!(!whole.stderr.contains("differs"), "{}", whole.stderr);
    assert!(!part.finish().exits(124, "left out: 1 of its 4 ranks, which are not in view").stderr.contains("missing"));
}

#[test]
fn a_rank_that_a_script_gives_itself_counts() {
    let job = Job::shared();
    let script = "import os, time\nrank = 0 if os.fork() else 1 if os.fork() else 2\n\
                  os.environ.update(RANK=str(rank), WORLD_SIZE='3')\nif rank == 2: time.sleep(1000)\ntime.sleep(1000)";
    job.dir.write("spawn.py", script);
    job.start("exec python3 spawn.py").watch(&["-t", "1h"]);
    wait_until("the ranks", || places(&stacks_of(&job)) == json!([[[2], 4, null, true], [[0, 1], 5, null, false]]));
}

#[test]
fn one_user_never_sees_anothers_stacks() {
    let (job, node) = (Job::shared().owned_by(ANN), Node::shared());
    job.dir.write("secret.py", RANK_SCRIPT);
    job.dir.write("bobs.py", "open('bob', 'w'); import time; time.sleep(1000)");
    let mut intruder = node.command("python3");
    let _bobs = Running::start(job.cgroup.enter("", BOB, intruder.arg("bobs.py").current_dir(job.dir.path())));
    // Bob's goes first, since the verdict names the file of the job's last I/O.
    job.dir.wait_for("bob");
    job.start("RANK=0 exec python3 secret.py").watch(&["--on-stall", "report"]);
    job.dir.wait_for("ready-0");
    wait_until("the stacks in the report", || job.report().to_string().contains("secret.py"));

    for command in ["stacks", "report"] {
        node.cli_as(BOB, &[command, &job.name]).exits(1, "you have no");
        assert!(!node.cli_as(BOB, &[command]).stdout.contains("secret.py"));
        let owners = node.cli_as(ANN, &[command, &job.name]).ok();
        assert!(owners.contains("secret.py") && !owners.contains("bobs.py"), "{owners}");
        assert_has(&owners, "left out: 1 of its processes, because they are another user's");
    }
}

#[test]
fn a_process_that_forbids_debugging_is_not_read() {
    let job = Job::shared().owned_by(ANN);
    job.dir
        .write("secret.py", "import ctypes, time\nctypes.CDLL(None).prctl(4, 0)\nopen('ready', 'w')\ntime.sleep(1000)");
    job.start("exec python3 secret.py").watch(&["-t", "1h"]).dir.wait_for("ready");
    let stacks = stacks_of(&job);
    assert_eq!(stacks["groups"], json!([]));
    assert_has(&stacks["left_out"].to_string(), "do not allow debugging");
}

#[test]
fn reading_neither_disturbs_a_job_nor_passes_for_its_progress_or_work() {
    let job = Job::shared().owned_by(ANN);
    job.dir.compile("gcc", "event_loop.c", "server", &["-g", "-O0"]);
    comes_to(&job, "exec ./server", &["inner", "outer"].map(|word| line_marked("event_loop.c", word)));
    job.watch(&[]);
    wait_until("the kill", || stacks_of(&job).is_object() && !job.events("killed").is_empty());
    assert_eq!(job.events("stalled").len(), 1);
    assert!(!job.dir.has("disturbed") && job.events("withdrawn").is_empty());
}

#[test]
fn a_threads_line_is_shown_and_not_that_of_a_header() {
    let [outer, inner] = ["outer", "inner"].map(|word| line_marked("two_locks.cpp", word));
    for flags in [["-g", "-O0"], ["-g", "-O2"]] {
        let job = Job::shared();
        job.dir.compile("g++", "two_locks.cpp", "server", &flags);
        let stacks = comes_to(&job, "exec ./server", &[outer]);
        assert_eq!(lines(&stacks["groups"][0]["helpers"][0]), [inner], "{stacks}");
    }
}

#[test]
fn programs_are_read_inside_a_container_and_after_they_are_replaced() {
    let job = Job::shared().owned_by(ANN);
    job.dir.compile("gcc", "event_loop.c", "server", &["-g", "-O2"]);
    job.dir.write("inside.py", "import time\ntime.sleep(1000)");
    job.dir.script(
        "container",
        "mkdir root; mount -t tmpfs root root; cp server inside.py root; cd root; mkdir old usr dev; mount --rbind /usr usr; mount --rbind /dev dev
         ln -s usr/lib usr/lib64 usr/bin .; pivot_root . old; python3 /inside.py & (cd /old/$OLDPWD; exec /server) & wait",
    );
    job.start("exec unshare --user --map-root-user --mount --pid --fork ./container").watch(&["-t", "1h"]);
    job.dir.wait_for("ready");
    std::fs::remove_file(job.dir.join("server")).unwrap();
    let inner = format!("event_loop.c:{}", line_marked("event_loop.c", "inner"));
    wait_until("both programs' lines", || {
        let text = job.node.cli_as(ANN, &["stacks", &job.name]).ok();
        text.contains("inside.py:2") && text.contains(&inner)
    });
}

#[test]
fn a_reader_that_is_stuck_or_crashes_does_not_hold_up_the_kill() {
    let limit = span(6.0);
    let node = Node::with(&format!("stack-timeout = {}", limit.as_secs()));
    for (signal, note) in [(Signal::SIGSTOP, "longer than stack-timeout"), (Signal::SIGKILL, "has crashed")] {
        let job = Job::on(&node);
        // With many processes to read, the reader lives for long enough to be caught.
        job.start("for copy in $(seq 300); do sleep 1000 & done; : > ready; wait").dir.wait_for("ready");
        job.watch(&[]);
        let is_reader =
            |pid: &u32| std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "io-stacks\n");
        let reader = loop {
            assert!(job.events("killed").is_empty(), "the reader was not seen");
            if let Some(pid) = job.cgroup.processes().into_iter().find(is_reader) {
                break pid;
            }
        };
        let seen = Instant::now();
        kill(Pid::from_raw(reader as i32), signal).unwrap();
        job.is_killed();
        assert!(seen.elapsed() < limit * 10);
        assert_has(&job.report()["left_out"].to_string(), note);
    }
}

#[test]
fn a_site_can_turn_reading_off() {
    let job = Job::on(&Node::with("stack-timeout = 0"));
    job.start("exec sleep 1000").watch(&[]);
    job.node.cli(&["stacks", &job.name]).exits(1, "this site reads no stacks");
    job.is_killed();
    assert_eq!(job.report()["groups"], json!([]));
}
