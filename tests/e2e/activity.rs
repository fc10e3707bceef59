//! Whether a silent job is working, and what it is told.

use std::os::unix::process::CommandExt;

use iostall_tests::*;
use serde_json::json;

fn started(script: &str) -> Job {
    let job = Job::shared();
    job.start(script).dir.wait_for("ready");
    job
}

/// The script must work until there is a file `stop`, and then hang.
#[track_caller]
fn lives_while_it_works(job: &Job, activity: &str) {
    let verdict = job.watch(&[]).is_only_reported();
    assert_eq!([&verdict["activity"], &job.report()["activity"]], [activity; 2], "{verdict}");
    job.dir.write("stop", "");
    assert_eq!(job.is_killed()["activity"], "asleep");
}

#[test]
fn computing_is_work() {
    let job = started("exec workload busy compute");
    let verdict = job.watch(&[]).is_only_reported();
    assert_has(verdict["message"].as_str().unwrap(), "on-busy=kill");
    assert_eq!(job.status()["activity"], "computing");
    assert_has(&job.node.cli(&["status", &job.name]).ok(), "computing");
    let series = format!(r#"iostall_job_activity{{job_id="{}",activity="computing"}}"#, job.name);
    assert_eq!(job.node.metric(&series), Some(1.0));
    job.dir.write("stop", "");
    assert_eq!(job.is_killed()["activity"], "asleep");
}

#[test]
fn copying_memory_in_libc_is_work() {
    lives_while_it_works(&started("exec workload busy copy"), "computing");
}

#[test]
fn short_lived_processes_are_work_together() {
    let task = "(i=0; while [ $i -lt 20000 ]; do i=$((i + 1)); done)";
    lives_while_it_works(
        &started(&format!(": > ready; until [ -e stop ]; do {task}; done; exec sleep 1000")),
        "computing",
    );
}

#[test]
fn short_lived_processes_that_hardly_get_a_processor_are_work() {
    let _turn = crate::who_hung::take_turn();
    let neighbours = Job::shared();
    neighbours.start("for copy in 1 2 3; do taskset -c 0 sh -c 'while :; do :; done' & done; wait");
    let jobs = [1, 10, 50, 100, 200, 400, 700, 1000, 1500, 2000].map(|steps| {
        let job = Job::shared();
        let task = format!("(i=0; while [ $i -lt {steps} ]; do i=$((i + 1)); done)");
        job.dir.script("tasks", &format!(": > ready; until [ -e stop ]; do {task}; done; exec sleep 1000"));
        job.start("exec taskset -c 0 nice -n 19 ./tasks");
        job
    });
    for job in &jobs {
        job.dir.wait_for("ready");
        job.watch(&[]);
    }
    jobs.iter().for_each(|job| _ = job.wait_for_event("stalled"));
    wait_timeouts(2.0);
    jobs.iter().for_each(Job::assert_alive);
    drop(neighbours);
    jobs.iter().for_each(|job| _ = job.dir.write("stop", ""));
    jobs.iter().for_each(|job| assert_eq!(job.is_killed()["activity"], "asleep"));
}

#[test]
fn a_spared_job_whose_work_comes_and_goes_is_told_once() {
    // Without the flag, `timeout` sends SIGCONT, which restarts the clock.
    let burst = "timeout --foreground $((T / 2)) workload busy compute";
    let job = started(&format!("until [ -e stop ]; do {burst}; sleep 0.$((3 * T)); done; exec sleep 1000"));
    job.watch(&["--count", "stdout"]).is_only_reported();
    wait_timeouts(4.0);
    // There is no warning if the job is first seen to work after its deadline.
    assert!(job.events("questionable").len() <= 1);
    assert_eq!(job.events("stalled").len(), 1);
    job.dir.write("stop", "");
    assert_eq!(job.is_killed()["activity"], "asleep");
}

#[test]
fn workers_that_take_turns_and_children_that_nobody_waits_for_are_work() {
    for way in ["pool", "fork"] {
        let script = format!("exec python3 {} {way}", source("tests/fixtures/pool.py").display());
        lives_while_it_works(&started(&script), "computing");
    }
}

#[test]
fn tasks_at_a_steady_pace_are_work() {
    let job = Job::shared();
    // A task that only read the clock would be a wait.
    let frame =
        "start = time.process_time()\n while time.process_time() < start + 0.012: sum(range(5000))\n time.sleep(0.06)";
    job.dir.write(
        "paced.py",
        format!("import os, time\nopen('ready', 'w')\nwhile not os.path.exists('stop'):\n {frame}\ntime.sleep(1000)"),
    );
    job.start("exec python3 paced.py").dir.wait_for("ready");
    lives_while_it_works(&job, "computing");
}

#[test]
fn one_short_burst_in_each_timeout_is_work() {
    let job = Job::shared();
    let burst = "end = time.time() + timeout / 6\n while time.time() < end: steps += 1\n time.sleep(timeout * 0.6)";
    let start = "import os, time\nsteps, timeout = 0, 2 * int(os.environ['T'])\nopen('ready', 'w')";
    job.dir.write("bursts.py", format!("{start}\nwhile not os.path.exists('stop'):\n {burst}\ntime.sleep(1000)"));
    job.start("exec python3 bursts.py").dir.wait_for("ready");
    job.watch(&["-t", &seconds(2 * timeout())]);
    wait_timeouts(10.0);
    job.assert_alive();
    job.dir.write("stop", "");
    assert_eq!(job.is_killed()["activity"], "asleep");
}

#[test]
fn a_download_is_work() {
    lives_while_it_works(&started("exec workload busy download"), "transferring");
}

#[test]
fn holding_a_remote_shell_is_work() {
    let job = started(
        "ln -s /bin/sleep ssh; ./ssh 1000 & : > ready; until [ -e stop ]; do sleep 0.2; done; kill $!; exec sleep 1000",
    );
    lives_while_it_works(&job, "delegating");
}

#[test]
fn asking_the_scheduler_again_and_again_is_work() {
    let job =
        started("ln -s /bin/true squeue; : > ready; until [ -e stop ]; do ./squeue; sleep 0.2; done; exec sleep 1000");
    lives_while_it_works(&job, "delegating");
}

#[test]
fn output_that_waits_in_a_buffer_is_unknown() {
    let job = Job::shared();
    job.dir.compile("gcc", "printer.c", "printer", &[]);
    job.start("./printer 1000 & until [ -e stop ]; do sleep 0.2; done; kill $!; exec sleep 1000");
    lives_while_it_works(&job, "unknown");
}

#[test]
fn spinning_and_heartbeats_are_not_work() {
    let jobs = [("yield", "spinning"), ("spin-lock", "spinning"), ("heartbeat", "asleep")].map(|(way, activity)| {
        let job = started(&format!("exec workload busy {way}"));
        job.watch(&[]);
        (job, activity)
    });
    for (job, activity) in jobs {
        assert_eq!(job.is_killed()["activity"], activity);
    }
}

#[test]
fn on_busy_kill_ends_a_job_though_it_works_and_first_tells_it_what_to_type() {
    let job = started("exec workload busy compute 3> solver.log");
    job.watch(&["-t", &seconds(3 * timeout()), "--on-busy", "kill"]).is_killed();
    let warning = job.wait_for_event("questionable");
    assert_has(
        warning["message"].as_str().unwrap(),
        "workload is computing, and solver.log is open but has not grown. If it is healthy, flush it, or add `--on-busy=report`",
    );
}

#[test]
fn a_verdict_names_the_file_of_the_last_io() {
    let job = Job::shared();
    job.watch(&[]).start("sleep 0.2; echo 1 > result.txt; exec sleep 1000");
    assert_has(job.is_killed()["message"].as_str().unwrap(), "on result.txt");
    assert_eq!(job.report()["last_io"]["file"], "result.txt");
}

#[test]
fn a_job_with_new_io_is_progressing_and_is_not_sampled() {
    let job = Job::on(&Node::with(""));
    job.start("workload busy compute & exec workload beat 50 100000 > log").dir.wait_for("ready");
    job.watch(&["-t", &seconds(5 * timeout())]);
    let is_sampled = || job.node.descriptors().iter().any(|it| it.to_string_lossy().contains("perf_event"));
    for _ in 0..20 {
        wait_timeouts(0.2);
        assert!(!is_sampled());
    }
    assert_eq!(job.status()["activity"], "progressing");
    job.watch(&["--count", "meta", "--on-stall", "report"]);
    wait_until("the silent job to be sampled", is_sampled);
}

#[test]
fn where_sampling_is_refused_a_busy_job_is_unknown_and_a_sleeping_one_still_dies() {
    let node = Node::down("");
    let mut command = node.daemon_command();
    // SAFETY: the function makes only system calls.
    let _daemon = Running::start(unsafe { command.pre_exec(refuse_perf_events) });
    wait_until("the daemon", || node.try_ask(&json!({"request": "metrics"})).is_ok());
    let job = Job::on(&node);
    job.start("exec workload busy compute").dir.wait_for("ready");
    lives_while_it_works(&job, "unknown");
    assert_has(job.events("stalled")[0]["message"].as_str().unwrap(), "the kernel refuses to sample it");
}

/// As a container's seccomp profile does.
fn refuse_perf_events() -> std::io::Result<()> {
    let step = |code: u32, skip, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_perf_event_open as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the filter outlives the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) };
    if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}
