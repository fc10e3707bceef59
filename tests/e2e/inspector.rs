//! The process that parses what a job controls: it is confined, and the daemon does not grow by it.

use std::fs;
use std::os::unix::process::CommandExt;

use iostall_tests::*;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::stacks::stacks_of;
use crate::who_hung::take_turn;

/// Half of what the unit and the DaemonSet allow.
const MEMORY_CAP: u64 = 1 << 30;

/// The first word of a line in `/proc/PID/status`. `None` if the process has gone.
fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(String::from)
}

#[test]
fn all_the_runs_of_one_user_with_a_huge_symbol_table_do_not_make_the_daemon_grow() {
    let _turn = take_turn();
    let node = Node::down("");
    let mut command = node.daemon_command();
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(setrlimit(Resource::RLIMIT_DATA, MEMORY_CAP, MEMORY_CAP)?)) };
    let mut daemon = Running::start(&mut command);
    wait_until("the daemon", || node.try_ask(&json!({"request": "metrics"})).is_ok());
    let job = Job::on(&node).owned_by(ANN);
    job.dir.compile("gcc", "many_symbols.c", "program", &["-s", "-Wl,-z,lazy"]);
    let program_bytes = fs::metadata(job.dir.join("program")).unwrap().len();
    assert!(program_bytes > 240 << 20, "{program_bytes}");
    let peak_bytes = || status_field(daemon.pid(), "VmHWM").expect("the daemon has died").parse::<u64>().unwrap() << 10;
    let before = peak_bytes();

    // Beside Fortran's library, the inspector reads every name.
    job.dir.script(
        "one",
        "[ $(($1 % 16)) = 0 ] && library=libgfortran.so.5
         iostall run -t 1h -- sh -c \"echo >&3; LD_PRELOAD=$library exec ./program 3>&-\"; echo $? >> codes",
    );
    job.start(
        "mkfifo started; exec 3<> started; for run in $(seq 256); do ./one $run & read line <&3; done; : > ready; wait",
    );
    job.dir.wait_for("ready");
    for run in node.ask(&json!({"request": "status"}))["jobs"].as_array().unwrap() {
        node.cli(&["set", "-t", &seconds(5 * timeout()), "--job", run["job"].as_str().unwrap()]).ok();
    }
    wait_until("the runs to end", || {
        peak_bytes() - before > program_bytes || job.dir.read("codes").lines().count() == 256
    });
    let growth = peak_bytes() - before;
    println!("the daemon has grown by {} MiB", growth >> 20);
    assert!(growth < program_bytes, "the daemon has grown by {growth} bytes");
    assert_eq!(job.dir.read("codes"), "124\n".repeat(256));
    assert!(!daemon.has_ended());
}

#[test]
fn it_keeps_no_capability_for_a_job_that_runs_as_root() {
    let job = Job::shared();
    // With many processes to read, it lives for long enough to be caught.
    job.start("for copy in $(seq 300); do sleep 1000 & done; : > ready; wait").dir.wait_for("ready");
    job.watch(&["-t", "1h"]);
    let _asking =
        Running::start(job.node.command("sh").args(["-c", &format!("while iostall stacks {}; do :; done", job.name)]));
    let has_mapped_program =
        |pid: u32| fs::read_to_string(format!("/proc/{pid}/maps")).is_ok_and(|it| it.contains("/sleep"));
    let capabilities = wait_for("the inspector to parse a program", || {
        let inspector = job
            .cgroup
            .processes()
            .into_iter()
            .find(|pid| status_field(*pid, "Name").as_deref() == Some("io-stacks"))?;
        kill(Pid::from_raw(inspector as i32), Signal::SIGSTOP).ok()?;
        let is_parsing = has_mapped_program(inspector);
        let sets = ["CapEff", "CapPrm", "CapInh", "CapAmb"].map(|set| status_field(inspector, set));
        kill(Pid::from_raw(inspector as i32), Signal::SIGCONT).ok()?;
        sets.into_iter().collect::<Option<Vec<String>>>().filter(|_| is_parsing)
    });
    assert_eq!(capabilities, ["0000000000000000"; 4]);
}

/// The program's lines are in a debug file, behind an absolute link. Outside the container, that path has one too.
#[test]
fn a_containers_absolute_link_leads_into_the_container_and_not_out_of_it() {
    for is_inside in [true, false] {
        let job = Job::shared();
        job.dir.compile("gcc", "event_loop.c", "server", &["-g", "-O0"]);
        let copy = if is_inside { "mkdir -p root/$PWD; cp lines root/$PWD" } else { ":" };
        job.dir.script(
            "container",
            &format!(
                "objcopy --only-keep-debug server lines; strip --strip-debug server; ln -s $PWD/lines server.debug
                 objcopy --add-gnu-debuglink=server.debug server
                 mkdir root; mount -t tmpfs root root; cp -P server server.debug root; {copy}
                 cd root; mkdir old usr; mount --rbind /usr usr; ln -s usr/lib usr/lib64 .; pivot_root . old
                 cd /old/$OLDPWD; exec /server"
            ),
        );
        job.start("exec unshare --mount ./container").watch(&["-t", "1h"]).dir.wait_for("ready");
        wait_timeouts(0.5);
        let frames = stacks_of(&job)["groups"][0]["frames"].take();
        let expected = if is_inside { json!(line_marked("event_loop.c", "inner")) } else { json!(null) };
        assert!(frames[0]["function"].is_string() && frames[0]["line"] == expected, "{frames}");
    }
}
