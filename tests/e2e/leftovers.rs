//! Processes that outlive the command of `iostall run`.

use std::sync::Arc;

use iostall_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::run::assert_nothing_left;

#[test]
fn output_that_is_still_being_compressed_is_whole() {
    let job = Job::shared().owned_by(ANN);
    for filter in ["gzip", "sleep 0.5; gzip"] {
        job.finish(&format!("iostall run -- bash -c 'exec > >({filter} > out.gz); seq 10000; exit 3'")).exits(3, "");
        assert_eq!(job.finish("gzip -dc out.gz | tail -1; rm out.gz").ok(), "10000\n");
    }
    assert_nothing_left(&job);
}

#[test]
fn pythons_resource_tracker_cleans_up() {
    let job = Job::shared().owned_by(ANN);
    let program = "from multiprocessing.shared_memory import SharedMemory as S; print(S(create=True, size=1).name)";
    let name = job.finish(&format!("iostall run -- python3 -c '{program}'")).ok();
    let removed = std::fs::remove_file(format!("/dev/shm/{}", name.trim()));
    assert_eq!(removed.map_err(|error| error.kind()), Err(std::io::ErrorKind::NotFound));
}

#[test]
fn a_leftover_lives_while_it_writes_and_is_named_when_it_hangs() {
    let job = Job::shared().owned_by(ANN);
    let run = job.spawn("iostall run -t $T -- sh -c 'workload write & echo $! > pid; exit 3'");
    let pid = job.dir.pid_in("pid");
    wait_timeouts(3.0);
    assert!(is_alive(pid));
    job.dir.write("stop", "");
    let ran = run.finish().exits(3, &format!("they were killed: workload (pid {pid})"));
    assert_eq!(ran.stderr.matches("waiting while").count(), 1);
    assert_nothing_left(&job);
}

#[test]
fn an_idle_leftover_is_killed_long_before_the_timeout() {
    let job = Job::shared().owned_by(ANN);
    let ran = job.finish("iostall run -t 1h -- sh -c 'sleep 1000 & echo $! > pid'");
    let named = format!("left 1 of its processes running, and they were killed: sleep (pid {})", job.dir.pid_in("pid"));
    ran.exits(0, &named);
    assert_nothing_left(&job);
}

#[test]
fn a_leftover_that_computes_in_silence_lives_unless_on_busy_kills() {
    let job = Job::shared().owned_by(ANN);
    let script = "sh -c 'workload busy compute & echo $! > pid'";
    let mut run = job.spawn(&format!("exec iostall run -t $T --on-busy report -- {script}"));
    let pid = job.dir.pid_in("pid");
    wait_timeouts(4.0);
    assert!(is_alive(pid) && !run.has_ended());
    run.signal(Signal::SIGTERM);
    run.finish().exits(0, &format!("they were killed: workload (pid {pid})"));
    job.finish(&format!("iostall run -t $T --on-busy kill -- {script}")).exits(0, "killed: workload (pid");
    assert_nothing_left(&job);
}

#[test]
fn a_leftover_that_works_lightly_finishes() {
    let compute = "start = time.process_time()\n while time.process_time() < start + 0.0015: pass";
    let upload = "near.send(bytes(120)); far.recv(120)";
    for step in [compute, upload] {
        let job = Job::shared().owned_by(ANN);
        let start =
            "import os, socket, time\nnear, far = socket.socketpair()\nend = time.time() + 4 * int(os.environ['T'])";
        let end = "open('done', 'w')\ntime.sleep(1000)";
        job.dir.write("light.py", format!("{start}\nwhile time.time() < end:\n {step}\n time.sleep(0.01)\n{end}"));
        job.finish("iostall run -t $T -- sh -c 'python3 light.py &'").exits(0, "they were killed: python3 (pid");
        assert!(job.dir.has("done"), "{step}");
    }
}

#[test]
fn a_leftover_is_killed_once_it_stops_working() {
    let job = Job::shared().owned_by(ANN);
    job.dir.script("work", "timeout $((3 * T)) workload busy compute; touch done; exec sleep 1000");
    job.finish("iostall run -t $T -- sh -c './work &'").exits(0, "they were killed: sleep (pid");
    assert!(job.dir.has("done"));
}

/// The command ends with status 3, and leaves a process that does nothing.
const LEAVES_ONE: &str = "sh -c 'sleep 1000 & echo $! > pid; exit 3'";

#[track_caller]
fn assert_spared(node: &Arc<Node>, run: &str, why: &str) {
    let job = Job::on(node).owned_by(ANN);
    let ran = job.finish(&format!("{run} -t $T -- {LEAVES_ONE}")).exits(3, "go on unwatched: sleep (pid");
    assert_has(&ran.stderr, &format!("are not killed, because {why}"));
    wait_timeouts(0.5);
    assert!(is_alive(job.dir.pid_in("pid")));
    assert_eq!(job.cgroup.tree().len(), 1);
}

#[track_caller]
fn assert_killed(node: &Arc<Node>, run: &str) {
    let job = Job::on(node).owned_by(ANN);
    job.finish(&format!("{run} -t $T -- {LEAVES_ONE}")).exits(3, "they were killed: sleep (pid");
    assert_nothing_left(&job);
}

#[test]
fn every_brake_holds_for_leftovers() {
    let shared = Scratch::default();
    let node = Node::with(&format!("brake-file = '{}'", shared.join("brake").display()));
    node.cli(&["disarm"]).ok();
    assert_spared(&node, "iostall run", "the daemon is disarmed");
    node.cli(&["arm"]).ok();
    assert_killed(&node, "iostall run");
    let brake = shared.write("brake", "");
    assert_spared(&node, "iostall run", "the daemon is disarmed");
    std::fs::remove_file(brake).unwrap();
    node.kill();
    node.start(&["--dry-run"]);
    assert_spared(&node, "iostall run", "the daemon is in a dry run");
}

#[test]
fn every_restraint_holds_for_leftovers() {
    let node = Node::shared();
    assert_spared(&node, "iostall run --on-stall report", "its policy says to report");
    assert_spared(&node, "iostall run --learn", "its policy says to report");
    assert_spared(&node, "iostall run --target nothing", "no process has matched its target");
    assert_spared(&node, "RANK=0 WORLD_SIZE=4 iostall run", "only part of the job");
    assert_spared(&node, "RANK=1 WORLD_SIZE=4 iostall run --scope lead", "only part of the job");
    assert_killed(&node, "RANK=0 WORLD_SIZE=4 iostall run --scope lead");
}

#[test]
fn leftovers_are_spared_while_the_probes_miss_a_route() {
    let node = Node::down("");
    node.start_on_kernel_without("btf_trace_io_uring_complete", &["--backend", "syscall"]);
    let job = Job::on(&node);
    let ran =
        job.finish("iostall run -t $T -- sh -c 'workload uring_write & echo $! > pid'").exits(0, "go on unwatched");
    assert_has(&ran.stderr, "io-uring");
    assert!(is_alive(job.dir.pid_in("pid")));
    assert_killed(&node, "iostall run");
}

#[test]
fn leftovers_are_killed_only_once_the_daemon_is_back() {
    for is_down_first in [true, false] {
        let job = Job::on(&Node::with("")).owned_by(ANN);
        job.dir.script("command", "workload write & echo $! > pid; until [ -e go ]; do sleep 0.1; done; exit 3");
        let mut run = job.spawn("exec iostall run -t $T -- ./command");
        let pid = job.dir.pid_in("pid");
        if !is_down_first {
            job.dir.write("go", "");
            wait_until("the command to end", || run.stderr().contains("waiting while"));
        }
        job.node.kill();
        job.dir.write("go", "");
        job.dir.write("stop", "");
        wait_timeouts(3.0);
        assert!(is_alive(pid) && !run.has_ended());
        job.node.start(&[]);
        run.finish().exits(3, "they were killed: workload (pid");
        assert_eq!(job.node.history(ANN, &[])[0]["end"], "exited");
    }
}

#[test]
fn ending_leftovers_is_no_stall_of_the_command() {
    let site = Scratch::default();
    let act = site.script("act", &format!("touch {}", site.join("acted").display()));
    let node = Node::with(&format!("[policy]\naction = ['{act}']\non-warn = ['{act}']"));
    let job = Job::on(&node).owned_by(ANN);
    let flags = format!("--name it --retries 2 --action {act} --on-warn {act}");
    let counts = || ["verdicts", "kills"].map(|it| node.metric(&format!("iostall_{it}_total{{reason=\"no-io\"}}")));

    let ran = job.finish(&format!("iostall run -t 1h {flags} -- {LEAVES_ONE}")).exits(3, "they were killed");
    assert!(!ran.stderr.contains("stalled") && !ran.stderr.contains("again"), "{ran:#?}");
    assert!(!site.has("acted"));
    assert_eq!(counts(), [Some(0.0); 2]);
    let record = &node.history(ANN, &[])[0];
    let fields = ["end", "exit_status", "verdicts", "timeout_seconds"].map(|field| &record[field]);
    assert_eq!(json!(fields), json!(["exited", 3, [], 3600.0]));
    assert_eq!(["stalled", "killed", "leftovers"].map(|kind| node.events("it", kind).len()), [0, 0, 1]);
    node.cli_as(ANN, &["report"]).exits(1, "none of your jobs has stalled");

    job.finish("iostall run -t $T -- sleep 1000").exits(124, "stalled");
    assert!(site.has("acted"));
    assert_eq!(counts(), [Some(1.0); 2]);
}

#[test]
fn a_leftover_that_waits_for_storage_finishes() {
    let job = Job::shared().owned_by(ANN);
    let _fuse = Fuse::slow(&job.dir.join("slow"), timeout() * 4);
    job.finish("iostall run -t 1h -- sh -c '(echo x > slow/file && touch finished) &'").ok();
    assert!(job.dir.has("finished"));
}

#[test]
fn a_signal_that_ends_the_command_ends_the_run() {
    let job = Job::shared().owned_by(ANN);
    let run = job.spawn("exec iostall run -t $T -- sh -c 'workload write; true'");
    job.dir.wait_for("ready");
    run.signal(Signal::SIGTERM);
    assert_has(&run.finish().stderr, "they were killed: workload (pid");
    assert_nothing_left(&job);
}
