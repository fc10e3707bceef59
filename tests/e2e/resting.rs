//! Hooks are attached only while they are needed. The shortest timeout that rests is 50 s, so this test is long.

use std::io::Write;
use std::time::{Duration, Instant};

use iostall_tests::*;

#[test]
fn a_job_whose_only_write_falls_in_a_rest_lives_and_with_no_job_nothing_is_attached() {
    let node = Node::down("linger = 0");
    node.start(&["--backend", "syscall"]);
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
            node.attachments() == all - 1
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
    assert!(unseen_write.elapsed() >= Duration::from_secs(50));

    node.cli(&["unwatch", &job.name]).ok();
    wait_until("the hooks to detach", || node.attachments() == 0);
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
