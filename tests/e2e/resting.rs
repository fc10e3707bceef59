//! Hooks are attached only while they are needed. The shortest timeout that rests is 50 s, so these tests are long.

use std::io::Write;
use std::time::{Duration, Instant};

use iostall_tests::*;

fn is_resting(node: &Node) -> bool {
    node.metric("iostall_hooks_attached") == Some(0.0)
}

#[test]
fn a_job_whose_only_write_falls_in_a_rest_lives_and_with_no_job_nothing_is_attached() {
    let node = Node::with("linger = 0");
    assert_eq!(node.attachments(), 0);

    let job = Job::on(&node);
    job.start("mkfifo go; exec <> go; echo > ready; while read -r line; do echo >> log; done").dir.wait_for("ready");
    let go = std::fs::File::options().write(true).open(job.dir.join("go")).unwrap();
    let write = || {
        let before = job.dir.read("log").len();
        writeln!(&go).unwrap();
        wait_until("the write", || job.dir.read("log").len() > before);
    };
    job.watch(&["-t", "50s"]);
    let all = node.attachments();
    // A write that leaves the last stamp as it was fell in a rest.
    let unseen_write = wait_for("a write in a rest", || {
        wait_until("a rest", || {
            write();
            is_resting(&node) && node.attachments() < all
        });
        std::thread::sleep(Duration::from_millis(300));
        let start = Instant::now();
        write();
        let stamp_age = job.status()["last_io"]["seconds_ago"].as_f64()?;
        (stamp_age > start.elapsed().as_secs_f64()).then_some(start)
    });
    // While this busy process could write to the pipe, the job is waiting for it.
    drop(go);
    job.is_killed();
    assert_has(&node.cli(&["status"]).ok(), " <=");
    assert!(unseen_write.elapsed() >= Duration::from_secs(50));

    node.cli(&["unwatch", &job.name]).ok();
    assert_has(job.wait_for_event("ended")["message"].as_str().unwrap(), "gap was at most");
    wait_until("the hooks to detach", || node.attachments() == 0);
}

/// Under the vfs back end no hook sees this write end, since it began while they rested.
#[test]
fn a_write_that_began_in_a_rest_and_ends_long_after_it_is_no_silence() {
    let (node, program) = (
        Node::with(""),
        "import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with open('ready', 'w') as file: print(os.getpid(), file=file)
while not signal.sigtimedwait([signal.SIGUSR1], 0.05): os.mkdir(str(os.urandom(8).hex()))
os.write(1, os.urandom(100_000))
signal.pause()",
    );
    let (job, reader) = (Job::on(&node), Job::on(&node));
    let pipe = reader.dir.join("pipe");
    reader.finish("mkfifo pipe go").ok();
    reader.start("exec < pipe; read -r line < go; head -c 100000 > /dev/null; exec sleep 1000");
    job.dir.write("job.py", program);
    job.start(&format!("exec python3 job.py > {}", pipe.display())).dir.pid_in("ready");
    // A job that is blocked on its reader is waiting, which would spare it.
    job.watch(&["-t", "50s", "--on-busy", "kill"]);
    wait_until("the hooks", || !is_resting(&node));
    wait_until("a rest", || is_resting(&node));
    std::thread::sleep(Duration::from_millis(1500));
    job.cgroup.signal(nix::sys::signal::Signal::SIGUSR1);
    std::thread::sleep(Duration::from_secs(30));

    let released = Instant::now();
    reader.finish("echo > go").ok();
    job.is_killed();
    assert!(released.elapsed() >= Duration::from_secs(50), "killed after {:?}", released.elapsed());
}

#[test]
fn the_hooks_rest_beside_a_job_that_computes_after_its_report_and_it_still_recovers_and_dies() {
    let (node, program) = (
        Node::with(""),
        "import os, signal
has_result = []
signal.signal(signal.SIGUSR1, lambda *_: has_result.append(True))
with open('ready', 'w') as file: print(os.getpid(), file=file)
steps = 0
while not has_result: steps += 1
os.write(1, b'the result')
signal.pause()",
    );
    let job = Job::on(&node);
    job.dir.write("job.py", program);
    job.start("exec nice python3 job.py > out").dir.pid_in("ready");
    assert_eq!(job.watch(&["-t", "50s"]).wait_for_event("stalled")["activity"], "computing");
    wait_until("a rest", || is_resting(&node));
    let (start, attached) = (Instant::now(), || node.metric("iostall_hooks_attached_seconds_total").unwrap());
    let before = attached();
    std::thread::sleep(Duration::from_secs(12));
    assert!(attached() - before < start.elapsed().as_secs_f64() / 2.0);

    let written = Instant::now();
    job.cgroup.signal(nix::sys::signal::Signal::SIGUSR1);
    job.wait_for_event("recovered");
    job.is_killed();
    assert!(written.elapsed() >= Duration::from_secs(50));
}

#[test]
fn the_hooks_stay_attached_from_one_job_to_the_next() {
    let node = Node::with("linger = '1h'");
    let links = || {
        fdinfo(node.pid())
            .concat()
            .lines()
            .filter(|line| line.starts_with("link_id:"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let after_a_hung_job = || {
        let job = Job::on(&node);
        job.start("exec sleep 1000").watch(&[]).is_killed();
        node.cli(&["unwatch", &job.name]).ok();
        wait_timeouts(0.5);
        links()
    };
    let first = after_a_hung_job();
    assert!(!first.is_empty());
    assert_eq!(after_a_hung_job(), first);

    node.dir.write("iostall.toml", "linger = '1s'");
    node.signal(nix::sys::signal::Signal::SIGHUP);
    wait_until("the hooks to detach", || node.attachments() == 0);
}
