//! The `io-watchdog` program, row by row of its interface.

use iostall_tests::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Its `record` action appends its variables to `fired`, and its `end` action ends the command.
fn job() -> Job {
    let job = Job::shared().owned_by(ANN);
    job.dir.script("record", "echo \"$(id -u) $IO_WATCHDOG_TIMEOUT $IO_WATCHDOG_TARGET $IO_WATCHDOG_PID\" >> fired");
    job.dir.script("end", "kill $IO_WATCHDOG_PID");
    job
}

/// What the options, variables and files come to.
fn plan(job: &Job, line: &str) -> String {
    job.finish(line).exits(0, "").stderr
}

#[track_caller]
fn assert_nothing_left(job: &Job) {
    wait_until("the helpers to go", || job.cgroup.tree().len() == 1 && job.cgroup.processes().is_empty());
}

#[test]
fn the_command_takes_the_wrappers_place() {
    let job = job();
    let ran = job.finish("echo $$; exec io-watchdog -m exact sh -c 'echo $$ \"$1\"; wait; exit 9' - -t").exits(9, "");
    let pid = ran.stdout.lines().next().unwrap();
    assert_eq!(ran.stdout, format!("{pid}\n{pid} -t\n"));
    job.finish("io-watchdog /no/such/program").exits(127, "cannot run");
    job.finish("io-watchdog -a nothing true").exits(1, "'nothing' is not a known action");
    job.finish("io-watchdog -t soon true").exits(1, "'soon' is not a duration");
    job.finish("io-watchdog -m fast true").exits(1, "sloppy");
    assert_has(&job.finish("io-watchdog -h").ok(), "--persistent");
    assert_nothing_left(&job);
}

#[test]
fn it_fires_once_in_order_as_the_user_and_kills_nothing() {
    let job = job();
    job.dir.script("second", "echo second $MINE >> fired");
    let ran = job
        .finish("echo $$; MINE=mine exec io-watchdog -t 0.1 -a ./record:./second -a ./second sleep $((2 * T))")
        .exits(0, "timeout: sleep");
    assert_eq!(job.dir.read("fired"), format!("{ANN} 0.100 sleep {}second mine\nsecond mine\n", ran.stdout));
    assert_nothing_left(&job);
}

#[test]
fn persistent_fires_again() {
    for way in ["io-watchdog -p", "IO_WATCHDOG_PERSISTENT=1 io-watchdog"] {
        let job = job();
        let _run = job.spawn(&format!("{way} -t 0.2 -a ./record sleep 1000"));
        wait_until("three timeouts", || job.dir.read("fired").lines().count() >= 3);
    }
}

#[test]
fn any_write_counts_and_no_read_does() {
    let routes =
        [("write", false), ("pipe", false), ("socket", false), ("stderr", false), ("read", true), ("create", true)];
    let runs = routes.map(|(route, fires)| {
        let job = job();
        (job.spawn(&format!("exec io-watchdog -t $T -a ./record workload {route}")), job, fires)
    });
    runs.iter().filter(|(.., fires)| *fires).for_each(|(_, job, _)| job.dir.wait_for("fired"));
    wait_timeouts(1.0);
    for (_, job, fires) in &runs {
        assert_eq!(job.dir.has("fired"), *fires);
        job.dir.write("stop", "");
    }
    runs.iter().for_each(|(_, job, _)| job.dir.wait_for("fired"));
}

#[test]
fn printf_without_a_flush_counts() {
    let job = job();
    job.dir.compile("gcc", "printer.c", "printer", &[]);
    job.finish("io-watchdog -t $T -a ./record ./printer $((2 * T))").ok();
    assert!(!job.dir.has("fired"));
}

#[test]
fn the_target_is_matched_by_its_full_name_or_path() {
    for way in ["io-watchdog -T '*_long_name'", "IO_WATCHDOG_TARGET='./a_program*' io-watchdog"] {
        let job = job();
        job.dir.write("script", "ln -s $(command -v workload) a_program_with_a_long_name; ./a_program_with_a_long_name read & echo $! > pid; workload write");
        let _run = job.spawn(&format!("{way} -t $T -a ./record sh script"));
        wait_until("the action", || {
            job.dir.read("fired").ends_with(&format!("a_program_with_a_long_name {}\n", job.dir.pid_in("pid")))
        });
    }
}

#[test]
fn only_the_chosen_rank_is_watched() {
    let job = job();
    let cases = [
        ("SLURM_PROCID=0", "", true),
        ("SLURM_PROCID=1", "", false),
        ("SLURM_PROCID=1", "-r 1", true),
        ("SLURM_PROCID=0 IO_WATCHDOG_RANK=1", "", false),
        ("", "-r 3", true),
    ];
    for (variables, flags, watched) in cases {
        assert_eq!(
            plan(&job, &format!("{variables} io-watchdog -v {flags} true")).contains("watching"),
            watched,
            "{variables} {flags}"
        );
    }
}

#[test]
fn later_settings_override_earlier_ones() {
    let job = job();
    assert_has(&plan(&job, "IO_WATCHDOG_DEBUG=1 IO_WATCHDOG_EXACT=1 io-watchdog true"), "timeout of 1h");
    assert_eq!(plan(&job, "IO_WATCHDOG_DEBUG=1 io-watchdog -q true"), "");
    job.dir.write(".io-watchdogrc", "\u{feff}timeout\t= 2h # café\r\naction note = 'echo a; echo b'\r\nsearch ~/é\r\nactions = note\r\nprogram ech*\r\nactions = found");
    job.dir.write("other", "timeout = 3d");
    job.dir.write("é/placeholder", "");
    job.dir.script("é/found", "");
    let cases = [
        ("io-watchdog -v true", "timeout of 2h and the actions [\"echo a; echo b\"]"),
        ("io-watchdog -v echo", "/é/found\"]"),
        ("io-watchdog -v -f other true", "timeout of 3d and the actions []"),
        ("IO_WATCHDOG_CONFIG=other io-watchdog -v true", "timeout of 3d"),
        (
            "IO_WATCHDOG_TIMEOUT=1.5m IO_WATCHDOG_ACTION=note,note io-watchdog -v true",
            "1m30s and the actions [\"echo a; echo b\", \"echo",
        ),
        ("IO_WATCHDOG_TIMEOUT=1.5m io-watchdog -v --timeout=20s true", "timeout of 20s"),
    ];
    for (line, expected) in cases {
        assert_has(&plan(&job, line), expected);
    }
    let listed = job.finish("io-watchdog -l").ok();
    assert!(listed.starts_with("found ") && listed.contains("\nnote "), "{listed}");
    job.dir.write("other", "\ntimeout = 3x");
    job.finish("io-watchdog -f other true").exits(1, "other:2: '3x' is not a duration");
}

#[test]
fn what_the_command_leaves_behind_lives_on_in_its_old_cgroup() {
    let job = job();
    job.finish("io-watchdog sh -c 'sleep 1000 & echo $! > pid'").ok();
    wait_until("the helpers to go", || {
        job.cgroup.tree().len() == 1 && job.cgroup.processes() == [job.dir.pid_in("pid")]
    });
}

#[test]
fn without_a_daemon_root_has_the_embedded_detector_and_a_user_is_told() {
    let node = Node::down("");
    let job = Job::on(&node);
    job.dir.script("end", "kill $IO_WATCHDOG_PID");
    job.finish("io-watchdog -t 0.5 -a ./end sleep 1000; exit $?").exits(143, "timeout");
    assert_nothing_left(&job);
    Job::on(&node).owned_by(ANN).finish("io-watchdog true").exits(1, "only root can do without one");
}

#[test]
fn a_signal_for_the_guard_reaches_nobody_outside_the_run() {
    let job = job();
    job.start("exec workload signals > bystander");
    job.dir.script("linger", "echo $PPID > guard; kill $IO_WATCHDOG_PID; until [ -e go ]; do sleep 0.1; done");
    job.finish("io-watchdog -t 0.2 -a ./linger sleep 1000; exit $?").exits(143, "timeout");
    wait_until("the run's cgroup to go", || job.cgroup.tree().len() == 1 && job.dir.read("bystander") == "ready\n");
    job.finish(&format!("kill -USR1 {}", job.dir.pid_in("guard"))).ok();
    wait_timeouts(0.5);
    assert_eq!(job.dir.read("bystander"), "ready\n");
}

/// Starts a command that never writes, and returns it with its guard's PID once its slow action is running.
fn in_slow_action(job: &Job) -> (Running, Pid) {
    job.dir.script("slow", "echo $PPID > guard; until [ -e go ]; do sleep 0.1; done");
    let command = job.spawn("exec io-watchdog -t $T -a ./slow sleep 1000");
    (command, Pid::from_raw(job.dir.pid_in("guard") as i32))
}

#[track_caller]
fn assert_released(job: &Job, command: &mut Running) {
    job.dir.write("go", "");
    wait_until("the helpers to go", || job.cgroup.tree().len() == 1 && job.cgroup.processes().len() <= 1);
    assert!(!command.has_ended());
    assert_eq!(job.cgroup.processes(), [command.pid()]);
}

#[test]
fn the_command_is_released_if_the_daemon_stops_or_restarts_during_an_action() {
    for returns in [false, true] {
        let job = Job::on(&Node::with("")).owned_by(ANN);
        let (mut command, _) = in_slow_action(&job);
        if returns {
            job.node.restart()
        } else {
            job.node.kill()
        }
        assert_released(&job, &mut command);
    }
}

#[test]
fn the_command_is_released_and_told_if_its_guard_is_killed() {
    let job = job();
    let (mut command, guard) = in_slow_action(&job);
    kill(guard, Signal::SIGKILL).unwrap();
    assert_released(&job, &mut command);
    assert_has(&command.stderr(), "its guard process was killed, so the command goes on unwatched");
}

/// As Slurm before 25.05 does, which does not look into child cgroups.
#[test]
fn the_command_dies_when_the_scheduler_kills_the_original_cgroup() {
    for node in [Node::shared(), Node::down("")] {
        let job = Job::on(&node);
        let (command, _) = in_slow_action(&job);
        for pid in std::fs::read_to_string(job.cgroup.path.join("cgroup.procs")).unwrap().lines() {
            let _ = kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL);
        }
        assert!(!command.finish().stderr.contains("unwatched"));
        assert_nothing_left(&job);
    }
}
