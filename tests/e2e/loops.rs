//! Under the default policy, a busy loop dies if it gets nowhere, and lives if anything in it moves on.

use iostall_tests::*;

use crate::who_hung::take_turn;

fn started(script: &str) -> Job {
    let job = Job::shared().owned_by(ANN);
    job.dir.compile("gcc", "loops.c", "loops", &["-O2", "-pthread"]);
    job.start(&format!("exec nice {script}")).dir.wait_for("ready");
    // That is the default, except in guests.
    job.watch(&["--on-busy", "report"]);
    job
}

fn python(code: &str) -> String {
    format!("python3 -c \"open('ready', 'w').close()\n{code}\"")
}

#[track_caller]
fn dies(script: &str) {
    let _turn = take_turn();
    let job = started(script);
    wait_until(&format!("the end of {script}"), || job.cgroup.processes().is_empty());
    assert_eq!(job.is_killed()["activity"], "spinning", "{script}");
}

#[track_caller]
fn lives(script: &str) {
    let _turn = take_turn();
    let job = started(script);
    let verdict = job.is_only_reported();
    // A loop is first seen to come back in its second period, so it is watched for longer than most.
    job.lives_on();
    assert_eq!([&verdict["activity"], &job.status()["activity"]], ["computing"; 2], "{script}");
}

#[test]
fn a_native_loop_that_gets_nowhere_dies() {
    for way in ["flag", "nan", "end-of-file"] {
        dies(&format!("./loops {way}"));
    }
}

#[test]
fn work_in_registers_alone_lives() {
    lives("./loops integrator");
    lives("./loops monte-carlo");
}

#[test]
fn work_in_one_word_of_memory_or_beside_the_loop_lives() {
    lives("./loops seldom");
    lives("./loops slow-worker");
    lives("./loops light-child");
}

#[test]
fn python_dies_in_an_empty_loop_and_lives_if_it_counts() {
    dies(&python("while True: pass"));
    lives(&python("count = 0\nwhile True: count += 1"));
}

#[test]
fn a_process_that_yields_dies_only_if_it_waits_on_shared_memory_and_changes_little() {
    let wait_for_peer = "import mmap, os, time\nflags = mmap.mmap(-1, 4096)\n\
                         while flags[0] == 0: os.sched_yield(); now = time.monotonic()";
    dies(&python(wait_for_peer));
    for way in ["yields-and-changes-much", "yields-and-shares", "yields-beside-thread"] {
        lives(&format!("./loops {way}"));
    }
}

#[test]
fn a_thread_that_sleeps_now_and_then_is_not_interrupted() {
    lives("./loops polls");
}
