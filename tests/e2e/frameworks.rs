//! I/O that is not a job's own: that of monitors, and of ignored scripts and files. The scorecard has the real frameworks.

use std::net::TcpListener;

use iostall_tests::*;

/// Four times a second, appends a new record to the file `$1`: `$2` bytes of data, or a line if that is 0.
pub const LOGGER: &str = "import itertools, os, sys, time
with open(sys.argv[1], 'ab', buffering=0) as log:
    open('ready', 'w').close()
    for step in itertools.count():
        log.write(bytes(int(sys.argv[2])) or b'step %d\\n' % step)
        time.sleep(0.25)";

fn logging(node: &std::sync::Arc<Node>, script: &str, arguments: &str) -> Job {
    let job = Job::on(node);
    job.dir.write(script, LOGGER);
    job.start(&format!("exec python3 {script} {arguments}")).dir.wait_for("ready");
    job
}

#[test]
fn a_monitors_trickle_is_no_progress_unless_the_default_list_is_off() {
    let job = logging(&Node::shared(), "env/ray/_private/log_monitor.py", "run.bin 660");
    job.watch(&["--default-ignore", "no"]).lives_for(3.0);
    let verdict = job.watch(&["--default-ignore", "yes"]).is_killed();
    assert_eq!(verdict["reason"], "no-io");
    assert_has(verdict["message"].as_str().unwrap(), "Not counted: log_monitor.py writing to run.bin");
}

#[test]
fn a_monitor_that_moves_much_data_is_progress() {
    let [heavy, light] = ["model.bin 50000", "run.bin 660"].map(|it| logging(&Node::shared(), "tensorboard", it));
    light.watch(&[]);
    heavy.watch(&[]).lives_for(4.0);
    light.is_killed();
}

#[test]
fn ignore_matches_a_script_a_module_and_a_file_unless_it_is_broad() {
    for (ignored, command) in [("beat.py", "./beat.py"), ("beat", "-m beat"), ("*.log", "beat.py")] {
        let job = Job::shared();
        job.dir.write("beat.py", LOGGER);
        job.start(&format!("exec python3 {command} alive.log 0")).dir.wait_for("ready");
        assert_eq!(job.watch(&["--ignore", ignored]).is_killed()["reason"], "no-io", "{ignored}");
    }
    logging(&Node::shared(), "simon/monte_carlo.py", "monthly.csv 0").watch(&["--ignore", "*mon*"]).lives_for(3.0);
}

#[test]
fn a_script_that_is_ignored_or_no_target_hides_neither_the_progress_nor_the_hang_of_another() {
    for flags in [["--ignore", "beat.py"], ["--target", "train.py"]] {
        let job = logging(&Node::shared(), "beat.py", "alive.log 0");
        job.dir.write("train.py", LOGGER);
        let trainer = job.spawn("exec python3 train.py train.log 0");
        job.dir.wait_for("train.log");
        job.watch(&flags).lives_for(3.0);
        assert_eq!(job.status()["last_io"]["script"], "train.py");
        drop(trainer);
        job.is_killed();
    }
}

#[test]
fn a_site_adds_to_the_lists() {
    let node = Node::with("[frameworks]\nmonitors = ['site_agent.py']\nfiles = ['lease']");
    let jobs = [("site_agent.py", "a.log 0"), ("a.py", "lease 0"), ("a.py", "a.log 0")];
    let [monitor, lease, other] = jobs.map(|(script, arguments)| logging(&node, script, arguments));
    monitor.watch(&[]);
    lease.watch(&[]);
    other.watch(&[]).lives_for(3.0);
    monitor.is_killed();
    lease.is_killed();
}

/// A process that has the name `$1`, and sends `$3` bytes every 20 ms from a thread with the name `$2`, until `stop`.
const SENDER: &str = "import ctypes, os, socket, sys, threading, time
name = lambda text: ctypes.CDLL(None).prctl(15, text.encode())
def send():
    name(sys.argv[2])
    ours, theirs = socket.socketpair()
    while True:
        ours.send(bytes(8 if os.path.exists('stop') else int(sys.argv[3])))
        theirs.recv(65536)
        time.sleep(0.02)
name(sys.argv[1])
threading.Thread(target=send).start()
open('ready', 'w').close()";

fn sending(module: &str, arguments: &str) -> Job {
    let job = Job::shared();
    job.dir.write(&format!("{module}.py"), SENDER);
    job.start(&format!("exec python3 -m {module} {arguments}")).dir.wait_for("ready");
    job.watch(&["--on-busy", "report"]);
    job
}

#[test]
fn what_a_kernel_relays_is_output_and_its_heartbeats_are_not() {
    let [kernel, other] = ["ipykernel_launcher", "client"].map(|module| sending(module, "python3 ZMQbg/IO/0 300"));
    kernel.lives_for(3.0).dies_a_timeout_after(|| _ = kernel.dir.write("stop", ""));
    other.is_killed();
}

/// Sends what `wandb.log` does until `stop`, and then polls. Its child has the name `$1`.
const WANDB_CLIENT: &str = r"import ctypes, os, socket, sys, time
ours, theirs = socket.socketpair()
if os.fork() == 0:
    ctypes.CDLL(None).prctl(15, sys.argv[1].encode())
    while True: theirs.recv(65536)
row = b'\n\x0c\n\x04loss\x82\x01\x031.0' * 30 + b'\n \n\n_timestamp\x82\x01\x111798840822.954824'
open('ready', 'w').close()
while True:
    ours.send((b'poll' if os.path.exists('stop') else row) + b'\xc2\x0c\n\n\x081zwq4490')
    time.sleep(0.2)";

#[test]
fn what_is_logged_to_wandb_is_output_and_its_polls_are_not() {
    let [logger, other] = ["wandb-core", "service"].map(|name| {
        let job = Job::shared();
        job.dir.write("logger.py", WANDB_CLIENT);
        job.start(&format!("exec python3 logger.py {name}")).dir.wait_for("ready");
        job.watch(&["--on-busy", "report"]);
        job
    });
    logger.lives_for(3.0).dies_a_timeout_after(|| _ = logger.dir.write("stop", ""));
    other.is_killed();
}

#[test]
fn a_rendezvous_traffic_is_no_work_and_the_same_traffic_of_a_program_is() {
    let [agent, program] = ["pt_elastic", "python3"].map(|name| sending("store", &format!("{name} store 8000")));
    assert_eq!(program.is_only_reported()["activity"], "transferring");
    agent.is_killed();
}

/// A process with the name `$1` and `$2` idle children. Every 20 ms it has `$3` bytes echoed by the server at port `$4`, or by
/// itself if that is 0.
const CALLER: &str = "import ctypes, os, socket, sys, threading, time
ctypes.CDLL(None).prctl(15, sys.argv[1].encode())
children, size, port = map(int, sys.argv[2:])
for _ in range(children):
    if os.fork() == 0: time.sleep(1000)
def echo(connection):
    while True: connection.sendall(connection.recv(65536))
own = socket.create_server(('127.0.0.1', 0))
inner = socket.create_connection(own.getsockname())
threading.Thread(target=echo, args=own.accept()[:1]).start()
server = socket.create_connection(('127.0.0.1', port)) if port else inner
open('ready', 'w').close()
while True:
    server.sendall(bytes(size))
    server.recv(65536)
    time.sleep(0.02)";

/// Returns a job that calls a server outside it, and one that calls itself.
fn calling(arguments: &str) -> [Job; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || listener.accept().and_then(|(caller, _)| std::io::copy(&mut &caller, &mut &caller)));
    [port, 0].map(|port| {
        let job = Job::shared();
        job.dir.write("caller.py", CALLER);
        job.start(&format!("exec python3 caller.py {arguments} {port}")).dir.wait_for("ready");
        job.watch(&["--on-busy", "report"]);
        job
    })
}

#[test]
fn a_large_jobs_heartbeats_are_no_work_and_the_same_traffic_with_a_server_is() {
    let [with_server, with_itself] = calling("python3 80 2500");
    assert_eq!(with_server.is_only_reported()["activity"], "transferring");
    with_itself.is_killed();
}

#[test]
fn the_head_of_a_cluster_lives_while_it_is_connected_to_the_outside() {
    let [head, whole_cluster] = calling("gcs_server 0 10");
    assert_eq!(head.is_only_reported()["activity"], "delegating");
    whole_cluster.is_killed();
}
