//! `iostall run`. Each test's cgroup stands for the one that a scheduler would start it in.

use std::os::unix::process::{CommandExt, ExitStatusExt};

use iostall_tests::*;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

#[track_caller]
pub fn assert_nothing_left(job: &Job) {
    wait_until("the run's cgroup and processes to go", || {
        job.cgroup.tree().len() == 1 && job.cgroup.processes().is_empty()
    });
    let mentions_run = |entry: std::fs::DirEntry| {
        std::fs::read_to_string(entry.path().join("cmdline")).is_ok_and(|it| it.contains(job.cgroup.name()))
    };
    wait_until("the reaper to go", || !std::fs::read_dir("/proc").unwrap().flatten().any(mentions_run));
}

/// Returns what the healthy run has said.
fn kills_only_the_hung(job: &Job) -> String {
    let healthy = "iostall run -t $T --on-idle ignore -- sh -c 'for i in $(seq $((10 * T))); do echo $i; sleep 0.2; done; iostall ping; exit 7'";
    let said = job.finish(healthy).exits(7, "").stderr;
    let hung = job
        .finish("iostall run -t $T --warn-at 30% -- sh -c 'cat /proc/self/cgroup; sleep 1000'")
        .exits(124, "stalled: no I/O for");
    assert_eq!(hung.stderr.matches("warning").count(), 1);
    assert_has(&hung.stdout, &format!("{}/iostall-run-", job.cgroup.path.file_name().unwrap().display()));
    assert_eq!(job.cgroup.tree().len(), 1);
    assert_nothing_left(job);
    said
}

#[test]
fn a_user_runs_through_the_daemon() {
    assert_eq!(kills_only_the_hung(&Job::shared().owned_by(ANN)), "");
}

#[test]
fn root_runs_without_a_daemon_and_a_user_is_told_why_not() {
    let node = Node::down("");
    let said = kills_only_the_hung(&Job::on(&node));
    assert_has(&said, "without the site's policy");
    assert_eq!(said.lines().count(), 1);
    Job::on(&node).owned_by(ANN).finish("iostall run -- true").exits(125, "no daemon is listening");
}

#[test]
fn the_exit_status_is_the_commands() {
    let job = Job::shared().owned_by(ANN);
    job.finish("iostall run -- /no/such/program").exits(127, "cannot run");
    job.finish("iostall run -- /etc/passwd").exits(126, "cannot run");
    job.finish("iostall run -t soon -- true").exits(125, "'soon' is not a duration");
    assert_eq!(job.finish("echo in | iostall run cat -").ok(), "in\n");
    for signal in [libc::SIGSEGV, libc::SIGKILL, 40] {
        assert_eq!(job.finish(&format!("exec iostall run -- sh -c 'kill -{signal} $$'")).status.signal(), Some(signal));
    }
    let dispositions = "grep -E '^Sig(Ign|Blk)' /proc/self/status";
    assert_eq!(
        job.finish(&format!("trap '' HUP; iostall run -- {dispositions}")).ok(),
        job.finish(&format!("trap '' HUP; {dispositions}")).ok()
    );
    assert_nothing_left(&job);
}

#[test]
fn each_signal_arrives_once_however_it_is_sent() {
    let job = Job::shared().owned_by(ANN);
    let run = Running::start(job.command("", "iostall").args(["run", "--", "workload", "signals"]).process_group(0));
    let arrives = |name: &str| {
        wait_until(name, || run.stdout().contains(name));
        wait_timeouts(0.25);
    };
    arrives("ready");
    run.signal(Signal::SIGUSR1);
    arrives("SIGUSR1");
    killpg(Pid::from_raw(run.pid() as i32), Signal::SIGINT).unwrap();
    arrives("SIGINT");
    run.signal(Signal::SIGTERM);
    assert_eq!(run.finish().exits(3, "").stdout, "ready\nSIGUSR1\nSIGINT\nSIGTERM\n");
}

#[test]
fn the_terminal_and_job_control_work() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("inner", "test -t 0 && echo > started; read -r line; echo \"$line\" > line; sleep 1000");
    let keys = "echo 'iostall run -- sh inner'; until [ -e started ]; do sleep 0.1; done; printf '\\032'; \
                until grep -q Stopped screen; do sleep 0.1; done; echo fg; sleep $T; echo typed; \
                until [ -s line ]; do sleep 0.1; done; sleep 1; printf '\\003'; sleep $T; echo 'echo $? > status; exit'; \
                until [ -s status ]; do sleep 0.1; done";
    job.finish(&format!("({keys}) | env --default-signal script -qfc 'bash --norc -i' screen")).ok();
    assert_eq!((job.dir.read("line").as_str(), job.dir.read("status").as_str()), ("typed\n", "130\n"));
}

#[test]
fn nothing_is_left_when_the_wrapper_is_killed_with_the_daemon_stopped_or_dead() {
    let node = Node::with("");
    let runs = [0, 1].map(|_| {
        let job = Job::on(&node).owned_by(ANN);
        let run = job.spawn("exec iostall run -- sh -c 'setsid sleep 1000 & echo > ready; wait'");
        job.dir.wait_for("ready");
        (run, job)
    });
    for ((run, job), signal) in runs.iter().zip([Signal::SIGSTOP, Signal::SIGKILL]) {
        node.signal(signal);
        run.signal(Signal::SIGKILL);
        assert_nothing_left(job);
    }
}

#[test]
fn nothing_is_left_when_the_scheduler_kills_only_the_original_cgroup() {
    let job = Job::on(&Node::down(""));
    let _run = job.spawn("exec iostall run -- sh -c 'echo > ready; sleep 1000'");
    job.dir.wait_for("ready");
    for pid in std::fs::read_to_string(job.cgroup.path.join("cgroup.procs")).unwrap().lines() {
        let _ = nix::sys::signal::kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL);
    }
    assert_nothing_left(&job);
}

#[test]
fn a_run_is_watched_again_after_the_daemon_restarts() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    let run = job.spawn("exec iostall run -t $T -- workload write");
    job.dir.wait_for("ready");
    job.node.restart();
    wait_until("the wrapper to reconnect", || run.stderr().contains("watched again"));
    job.dir.write("stop", "");
    run.finish().exits(124, "stalled");
}

#[test]
fn the_grace_time_outlasts_a_shell_that_dies_at_once() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("solver", "trap 'sleep 1; echo saved > checkpoint; exit' TERM; while :; do sleep 0.1; done");
    job.finish("iostall run -t $T --signal TERM --grace 1h -- sh -c 'sh solver; true'").exits(124, "stalled");
    assert_eq!(job.dir.read("checkpoint"), "saved\n");
}

#[test]
fn output_is_unbuffered() {
    let job = Job::shared().owned_by(ANN);
    let show = "iostall run -- sh -c 'echo $PYTHONUNBUFFERED $GFORTRAN_UNBUFFERED_PRECONNECTED'";
    assert_eq!(job.finish(&format!("{show}; GFORTRAN_UNBUFFERED_PRECONNECTED=n {show}")).ok(), "1 y\n1 n\n");
    job.dir.compile("gcc", "printer.c", "printer", &[]);
    job.finish("iostall run -t $T --line-buffered -- ./printer $((2 * T))").ok();
    // The advice needs two measurements before the warning, also on a crowded machine.
    job.finish("iostall run -t $((3 * T)) --on-busy kill -- ./printer 1000").exits(124, "stdbuf -oL");
}

#[test]
fn one_task_of_several_is_only_reported_unless_it_leads() {
    let job = Job::shared().owned_by(ANN);
    let task = |rank: u32, flags: &str| {
        job.spawn(&format!("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={rank} iostall run -t $T {flags} -- sleep $((4 * T))"))
    };
    let (first, other, lead) = (task(0, ""), task(1, "--scope lead"), task(0, "--scope lead"));
    first.finish().exits(0, "will only be reported");
    other.finish().ok();
    lead.finish().exits(124, "stalled");
}

const FIRST_OF_FOUR: &str = "RANK=0 WORLD_SIZE=4";

#[test]
fn part_of_a_job_is_only_reported_whichever_key_asks_for_the_kill() {
    let ways = [
        ("", "--on-repeat kill", "echo waiting"),
        ("", "--fatal waiting", "echo waiting"),
        ("policy.on-repeat = 'kill'", "", "echo waiting"),
        ("", "", "[ -e set ] || { iostall set --on-stall kill; touch set; }"),
    ];
    for (config, flags, step) in ways {
        let node = if config.is_empty() { Node::shared() } else { Node::with(config) };
        let [part, whole] = [(); 2].map(|()| Job::on(&node).owned_by(ANN));
        let command = format!("iostall run -t $T {flags} -- sh -c 'until [ -e go ]; do {step}; sleep 0.2; done'");
        let mut spared = part.spawn(&format!("{FIRST_OF_FOUR} {command}"));
        whole.finish(&command).exits(124, "stalled");
        wait_until("the verdict", || spared.stderr().contains("stalled"));
        wait_timeouts(1.0);
        assert!(!spared.has_ended(), "{config} {flags} {step}");
        part.dir.write("go", "");
        spared.finish().exits(0, "will only be reported, because only part of the job");
    }
}

#[test]
fn part_of_a_job_is_still_one_after_the_daemon_restarts() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    let command = "iostall run -t $T --on-repeat kill -- sh -c 'touch $0; until [ -e stop ]; do date +%N; sleep 0.2; done; \
                   while sleep 0.2; do echo waiting; done'";
    let mut part = job.spawn(&format!("{FIRST_OF_FOUR} {command} part"));
    let whole = job.spawn(&format!("{command} whole"));
    job.dir.wait_for("part");
    job.dir.wait_for("whole");
    job.node.restart();
    wait_until("both to attach", || [&part, &whole].iter().all(|run| run.stderr().contains("watched again")));
    job.dir.write("stop", "");
    whole.finish().exits(124, "stalled");
    wait_until("the verdict", || part.stderr().contains("stalled"));
    wait_timeouts(1.0);
    assert!(!part.has_ended());
}

#[test]
fn a_job_of_another_scheduler_is_only_reported_unless_it_has_one_node() {
    let job = Job::shared().owned_by(ANN);
    job.dir.write("one", "n1\nn1\n");
    job.dir.write("two", "n1\nn1\nn2\n");
    let start = |variables: &str| job.spawn(&format!("{variables} iostall run -t $T -- sleep $((4 * T))"));
    let several = ["PBS_NODEFILE=two", "PBS_NODEFILE=none", "LSB_MCPU_HOSTS='n1 2 n2 2'", "FLUX_URI=local", "NHOSTS=2"];
    let (several, one) = (several.map(start), ["PBS_NODEFILE=one", "LSB_HOSTS='n1 n1'", "NHOSTS=1"].map(start));
    for run in several {
        run.finish().exits(0, "will only be reported");
    }
    for run in one {
        run.finish().exits(124, "stalled");
    }
}

#[test]
fn a_command_that_the_brake_spares_keeps_its_exit_status() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    let command = "trap 'touch signalled' USR1; until [ -e go ]; do sleep 0.1; done; exit 5";
    let run = job.spawn(&format!("iostall run -t $T --signal USR1 --grace 1h -- sh -c \"{command}\""));
    job.dir.wait_for("signalled");
    job.node.cli(&["disarm"]).ok();
    job.dir.write("go", "");
    run.finish().exits(5, "not killed after all");
}

/// Slurm before 25.05 signals the processes of a step's own cgroup, and later releases also those below it.
#[test]
fn a_signal_for_the_whole_cgroup_reaches_every_process_once() {
    for (wrapper, looks_below) in
        [("iostall run --", false), ("iostall run --", true), ("io-watchdog", false), ("io-watchdog", true)]
    {
        let job = Job::shared().owned_by(ANN);
        let run = job.spawn(&format!("exec {wrapper} sh -c 'trap : USR1; workload signals & while :; do wait; done'"));
        wait_until("the command", || run.stdout().contains("ready"));
        let own = std::fs::read_to_string(job.cgroup.path.join("cgroup.procs")).unwrap();
        let pids =
            if looks_below { job.cgroup.processes() } else { own.lines().map(|it| it.parse().unwrap()).collect() };
        for pid in pids {
            nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), Signal::SIGUSR1).unwrap();
        }
        wait_until("the signal", || run.stdout().contains("SIGUSR1"));
        wait_timeouts(0.25);
        assert_eq!(run.stdout(), "ready\nSIGUSR1\n", "{wrapper} {looks_below}");
    }
}
