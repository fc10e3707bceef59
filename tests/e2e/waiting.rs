//! A job that waits for something outside lives while that is alive, and dies when it is not.

use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use iostall_tests::*;
use serde_json::Value;

use crate::watch_nodes::{BOTH, all_die, pair};
use crate::who_hung::{MPIRUN, take_turn};

/// The guests' shared daemon kills busy jobs.
const SPARE: [&str; 2] = ["--on-busy", "report"];

/// A job, and beside it a cgroup that nobody watches. Both work in the job's folder.
pub struct Scene {
    pub outside: Job,
    pub job: Job,
}

impl Scene {
    pub fn new() -> Self {
        Self::around(Job::shared())
    }

    pub fn around(job: Job) -> Self {
        job.dir.copy("waits.py");
        Self { outside: Job::on(&job.node), job }
    }

    /// Returns once there is a file with the name `sign`.
    pub fn start_outside(&self, script: &str, sign: &str) -> &Self {
        self.outside.start(&format!("cd {}; umask 0; {script}", self.job.dir.path().display()));
        self.job.dir.wait_for(sign);
        self
    }

    pub fn start(&self, script: &str) -> &Self {
        self.job.start(script).dir.wait_for("ready");
        self
    }

    /// Returns the chain of the kill.
    #[track_caller]
    fn waits_until_stop(&self) -> Value {
        let verdict = self.job.watch(&SPARE).is_only_reported();
        assert_eq!(verdict["activity"], "waiting", "{verdict}");
        self.job.lives_on();
        assert_eq!(self.job.status()["activity"], "waiting");
        self.job.dir.write("stop", "");
        self.job.is_killed();
        self.job.report()["waits"].take()
    }

    #[track_caller]
    fn dies_unreported(&self) -> Value {
        self.job.watch(&SPARE).is_killed();
        assert_eq!(self.job.events("stalled").len(), 1, "{:?}", self.job.events("stalled"));
        self.job.report()["waits"].take()
    }
}

pub fn causes(chain: &Value) -> Vec<&str> {
    chain.as_array().into_iter().flatten().map(|link| link["cause"].as_str().unwrap()).collect()
}

fn address(kind: &str) -> String {
    if kind == "tcp" { free_port().to_string() } else { "server.socket".into() }
}

fn hears_from_a_server(kind: &str, way: &str) {
    let (scene, address) = (Scene::new(), address(kind));
    scene.start_outside(&format!("exec python3 waits.py serve {address} answer"), "listening");
    let chain = scene.start(&format!("exec python3 waits.py ask {address} {way}")).waits_until_stop();
    assert_eq!(causes(&chain), ["server"], "{chain}");
    assert_has(chain[0]["text"].as_str().unwrap(), "waits.py (pid ");
    assert_eq!(chain[0]["place"], format!("waits.py:{}", line_marked("waits.py", "answer")));
}

fn talks_to_itself(kind: &str, way: &str) {
    let (scene, address) = (Scene::new(), address(kind));
    scene.job.start(&format!("exec python3 waits.py serve {address} answer")).dir.wait_for("listening");
    scene.start(&format!("exec python3 waits.py ask {address} {way}")).dies_unreported();
}

fn waits_for_a_lock(kind: &str, way: &str) {
    let scene = Scene::new();
    scene.start_outside(&format!("exec python3 waits.py hold cache.lock {kind}"), "held");
    let chain = scene.start(&format!("exec python3 waits.py want cache.lock {kind} {way}")).waits_until_stop();
    assert_eq!(causes(&chain), ["file-lock"], "{chain}");
    assert_has(chain[0]["text"].as_str().unwrap(), "a lock on cache.lock, held by waits.py (pid ");
}

macro_rules! cases {
    ($($name:ident: $test:ident $arguments:tt,)+) => {
        $(#[test]
        fn $name() {
            $test$arguments;
        })+
    };
}

cases! {
    heartbeats_over_tcp: hears_from_a_server("tcp", "keep"),
    short_connections_over_tcp: hears_from_a_server("tcp", "reconnect"),
    heartbeats_over_a_unix_socket: hears_from_a_server("unix", "keep"),
    short_connections_over_a_unix_socket: hears_from_a_server("unix", "reconnect"),
    own_heartbeats_over_tcp_excuse_nothing: talks_to_itself("tcp", "keep"),
    own_short_connections_over_tcp_excuse_nothing: talks_to_itself("tcp", "reconnect"),
    own_heartbeats_over_a_unix_socket_excuse_nothing: talks_to_itself("unix", "keep"),
    own_short_connections_over_a_unix_socket_excuse_nothing: talks_to_itself("unix", "reconnect"),
    an_flock: waits_for_a_lock("flock", "wait"),
    an_flock_that_is_polled: waits_for_a_lock("flock", "poll"),
    a_posix_lock: waits_for_a_lock("posix", "wait"),
    a_posix_lock_that_is_polled: waits_for_a_lock("posix", "poll"),
    an_ofd_lock: waits_for_a_lock("ofd", "wait"),
    an_ofd_lock_that_is_polled: waits_for_a_lock("ofd", "poll"),
}

#[test]
fn a_silent_server_that_works_on_the_answer_in_a_network_namespace() {
    for kind in ["tcp", "unix"] {
        let (scene, address) = (Scene::new(), address(kind));
        let server = format!("ip link set lo up; echo $$ > server; exec python3 waits.py serve {address} compute");
        scene.start_outside(&format!("exec unshare --net sh -c '{server}'"), "listening");
        let client = format!("exec nsenter --net --target $(cat server) python3 waits.py ask {address} keep");
        assert_eq!(causes(&scene.start(&client).waits_until_stop()), ["server"], "{kind}");
    }
}

#[test]
fn the_sibling_of_a_server_may_work_for_it_and_an_idle_servers_own_reads_are_no_work() {
    let ask = "exec python3 waits.py ask server.socket keep";
    let scene = Scene::new();
    scene.start_outside("exec python3 waits.py serve_with_sibling server.socket", "listening");
    scene.start(ask).waits_until_stop();
    let scene = Scene::new();
    scene.start_outside("exec python3 waits.py serve_idly server.socket", "listening");
    scene.start(ask).dies_unreported();
}

#[test]
fn data_that_comes_before_the_first_look_counts() {
    const SERVER: &str = "import socket, sys, time, os
listener = socket.create_server(('127.0.0.1', int(sys.argv[1])))
open('listening', 'w')
connection, _ = listener.accept()
while not os.path.exists('send'): time.sleep(0.05)
connection.send(b'!')
time.sleep(1000)";
    let (scene, port) = (Scene::new(), free_port());
    scene.job.dir.write("server.py", SERVER);
    scene.start_outside(&format!("exec python3 server.py {port}"), "listening");
    scene.start(&format!("exec python3 waits.py ask {port} keep")).job.watch(&["--on-busy", "report", "-t", "20"]);
    // The probes begin to listen after a fifth of the timeout.
    std::thread::sleep(Duration::from_secs(2));
    let sent = Instant::now();
    scene.job.dir.write("send", "");
    scene.job.wait_for_event("killed");
    assert!(sent.elapsed() >= Duration::from_secs(20), "{:?}", sent.elapsed());
}

#[test]
fn whoever_has_started_the_job_is_awaited_only_if_the_job_waits_for_nothing_else() {
    const STARTER: &str = "import os, subprocess, sys, waits
enter = lambda: open(sys.argv[1] + '/cgroup.procs', 'w', 1).write('0\\n')
job = subprocess.Popen(['python3', '-c', sys.argv[2]], stdin=subprocess.PIPE, preexec_fn=enter)
while not os.path.exists('stop'): waits.compute_a_little()
job.wait()";
    let start = |awaited: &str| {
        let scene = Scene::new();
        scene.job.dir.write("starter.py", STARTER);
        let job = format!(
            "import os, select; own = os.pipe(); os.fork() or select.select([], [], []); open('ready', 'w'); select.select({awaited}, [], [])"
        );
        scene.start_outside(&format!("exec python3 starter.py {} \"{job}\"", scene.job.cgroup.path.display()), "ready");
        scene
    };
    start("[0]").waits_until_stop();
    start("[0, own[0]]").dies_unreported();
}

#[test]
fn a_look_that_is_cut_short_is_unknown() {
    Scene::new().start("exec python3 waits.py polls_many 2").dies_unreported();
    let scene = Scene::new();
    let verdict = scene.start("exec python3 waits.py polls_many 70").job.watch(&SPARE).is_only_reported();
    assert_eq!(verdict["activity"], "unknown", "{verdict}");
    scene.job.lives_on();
}

#[test]
fn a_pipe_whose_writer_works_or_sends_a_little() {
    for output in ["cache", "input"] {
        let scene = Scene::new();
        let writer =
            format!("exec 3> input; until [ -e stop ]; do echo x >> {output}; sleep 0.2; done; exec sleep 1000");
        scene.start_outside(&format!("mkfifo input; {writer}"), "input");
        let chain = scene.start("exec < input; : > ready; exec tail -n 1").waits_until_stop();
        assert_eq!(causes(&chain), ["empty-pipe"], "{output}: {chain}");
    }
}

#[test]
fn a_named_pipe_that_the_job_holds_open_too_and_datagrams() {
    for (sender, receiver) in [
        (
            "Path('input').write_text('x')",
            "mkfifo input; sleep 1000 <> input > input & exec <> input; : > ready; exec tail -c 1",
        ),
        ("socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', 'input')", "exec python3 waits.py receive input"),
    ] {
        let scene = Scene::new();
        let script = format!(
            "from socket import *; from pathlib import *; import time
while not Path('stop').exists(): {sender}; Path('sent').touch(); time.sleep(0.2)"
        );
        scene.job.dir.write("sender.py", script);
        scene.start(receiver).start_outside("exec python3 sender.py", "sent").waits_until_stop();
    }
}

#[test]
fn a_holder_that_only_downloads() {
    let (scene, port) = (Scene::new(), free_port());
    let server = Job::shared();
    server.dir.copy("waits.py");
    server.start(&format!("exec python3 waits.py serve {port} answer")).dir.wait_for("listening");
    scene.start_outside(&format!("exec flock cache.lock python3 waits.py ask {port} keep"), "ready");
    let job = &scene.start("exec flock cache.lock true").job;
    assert_eq!(job.watch(&SPARE).is_only_reported()["activity"], "waiting");
    job.lives_on();
    server.dir.write("stop", "");
    job.is_killed();
}

#[test]
fn the_jobs_own_pipes_terminals_and_daemons_are_not_outside() {
    for program in ["runs_commands", "fills_own_terminal", "asks_own_daemon"] {
        let scene = Scene::new();
        let job = &scene.start(&format!("exec python3 waits.py {program}")).job;
        job.watch(&["--on-busy", "report", "--on-repeat", "kill"]).is_killed();
        assert_eq!(job.events("stalled").len(), 1, "{program}: {:?}", job.events("stalled"));
    }
}

#[test]
fn output_that_a_pager_does_not_read_is_a_wait_and_another_full_pipe_is_not() {
    let pager = "mkfifo screen; exec < screen; until [ -e stop ]; do sleep 0.2; done; exec cat > /dev/null";
    let scene = Scene::new();
    scene.start_outside(pager, "screen").start(": > ready; seq 100000 > screen; exec sleep 1000").waits_until_stop();

    let scene = Scene::new();
    scene.start_outside("mkfifo screen; exec sleep 1000 < screen", "screen");
    let chain = scene.start(": > ready; exec cp /bin/bash screen").dies_unreported();
    assert_eq!(causes(&chain), ["full-pipe"], "{chain}");
}

#[test]
fn a_terminal_that_takes_no_output_is_a_wait_and_one_where_nobody_types_is_not() {
    const TERMINAL: &str = "import os, time
master, terminal = os.openpty()
os.symlink(os.ttyname(terminal), 'terminal')
while not os.path.exists('stop'): time.sleep(0.1)
while os.read(master, 65536): pass";
    let scene = Scene::new();
    scene.job.dir.write("terminal.py", TERMINAL);
    scene.start_outside("exec python3 terminal.py", "terminal");
    let chain = scene.start(": > ready; seq 20000 > terminal; exec head -n 1 < terminal").waits_until_stop();
    assert_eq!(causes(&chain), ["terminal"], "{chain}");
}

#[test]
fn a_refused_connection_is_no_answer() {
    const CLIENT: &str = "import socket, sys, time
open('ready', 'w')
while socket.socket().connect_ex(('127.0.0.1', int(sys.argv[1]))): time.sleep(0.2)";
    let scene = Scene::new();
    scene.job.dir.write("client.py", CLIENT);
    // Its port is taken, so that no other test listens there, and yet it accepts nothing.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let address = connection.local_addr().unwrap();
    let chain = scene.start(&format!("exec python3 client.py {}", address.port())).dies_unreported();
    assert_eq!(causes(&chain), ["no-connection"], "{chain}");
}

#[test]
fn what_a_monitor_or_a_name_service_says_is_no_answer() {
    for (client, server) in [("wandb-core", "server"), ("client", "nscd")] {
        let scene = Scene::new();
        for name in [client, server] {
            scene.job.dir.write(name, scene.job.dir.read("waits.py"));
        }
        scene.start_outside(&format!("exec python3 {server} serve server.socket answer"), "listening");
        scene.start(&format!("python3 {client} ask server.socket keep & wait")).dies_unreported();
    }
}

#[test]
fn on_busy_kill_ends_a_job_that_waits() {
    let scene = Scene::new();
    scene.start_outside("exec python3 waits.py serve server.socket answer", "listening");
    scene.start("exec python3 waits.py ask server.socket keep");
    let verdict = scene.job.watch(&["--on-busy", "kill", "-t", &seconds(timeout() * 2)]).is_killed();
    assert_eq!(verdict["activity"], "waiting");
    assert_has(scene.job.wait_for_event("questionable")["message"].as_str().unwrap(), "`--on-busy=report`");
}

#[test]
fn mpi_ranks_live_while_one_asks_a_server_and_die_if_only_a_side_thread_does() {
    let _turn = take_turn();
    let start = |thread: &str| {
        let (scene, port) = (Scene::new(), free_port());
        scene.start_outside(&format!("exec python3 waits.py serve {port} answer"), "listening");
        scene.start(&format!("exec {MPIRUN} -n 2 python3 waits.py ranks {port} {thread}"));
        scene
    };
    let scene = start("main");
    scene.job.watch(&SPARE);
    wait_until("it to be found waiting", || scene.job.status()["activity"] == "waiting");
    wait_timeouts(3.0);
    scene.job.assert_alive();
    scene.job.dir.write("stop", "");
    scene.job.is_killed();
    assert_eq!(causes(&scene.job.report()["waits"]), ["collective", "server"]);

    let scene = start("side");
    scene.job.watch(&SPARE).is_killed();
    assert_eq!(scene.job.report()["waits"][0]["deadlock"], true, "{}", scene.job.report()["waits"]);
}

#[test]
fn on_two_nodes_a_server_outside_counts_on_either_and_one_on_the_other_node_does_not() {
    for (client, server) in [(0, None), (1, None), (0, Some(1)), (1, Some(0))] {
        let (jobs, port) = (&pair(), free_port());
        let outside = Job::on(&jobs[0].node);
        let server_job = server.map_or(&outside, |index| &jobs[index]);
        server_job.dir.copy("waits.py");
        server_job.start(&format!("exec python3 waits.py serve {port} answer")).dir.wait_for("listening");
        jobs[client].dir.copy("waits.py");
        jobs[client].start(&format!("exec python3 waits.py ask {port} keep")).dir.wait_for("ready");
        for job in jobs.iter().rev() {
            job.start("exec sleep 1000").watch(&BOTH);
        }
        if server.is_none() {
            assert_eq!(jobs[0].is_only_reported()["activity"], "waiting", "on node {client}");
            wait_timeouts(2.0);
            jobs.iter().for_each(Job::assert_alive);
            outside.dir.write("stop", "");
        }
        all_die(jobs);
    }
}
