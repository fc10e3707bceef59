//! The daemon stays right when its disk, its configuration or its clients go wrong.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use iostall_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;

#[test]
fn a_bad_reload_changes_nothing_and_a_good_one_reaches_running_jobs() {
    let job = Job::on(&Node::with("[policy]\ntimeout = '2h'"));
    let node = &job.node;
    job.start("exec sleep 1000").node.cli(&["watch", &job.name, "--cgroup", job.cgroup.name()]).ok();
    node.dir.write("iostall.toml", "[policy]\ntimeout = 1\nnonsense");
    node.signal(Signal::SIGHUP);
    wait_until("the error", || node.metric("iostall_errors_total{kind=\"config\"}") == Some(1.0));
    assert_has(&node.log(), "iostall.toml:3");
    job.lives_for(1.5);
    node.dir.write("iostall.toml", format!("[policy]\ntimeout = {}", seconds(timeout())));
    job.dies_a_timeout_after(|| node.signal(Signal::SIGHUP));
}

#[test]
fn a_full_state_directory_is_told_and_caught_up_with() {
    let node = Node::down("");
    let disk = Mounted::tmpfs(&node.dir.join("state"), "256k");
    node.start(&[]);
    disk.fill();
    let (hung, kept) = (Job::on(&node), Job::on(&node));
    node.cli(&["watch", &kept.name, "--cgroup", kept.cgroup.name()]).exits(0, "No space left");
    hung.start("exec sleep 1000").watch(&[]).is_killed();
    assert!(hung.report().is_object() && node.metric("iostall_errors_total{kind=\"state\"}") > Some(0.0));

    std::fs::remove_file(disk.0.join("filler")).unwrap();
    wait_until("the disk to be written", || node.log().contains("can be written again"));
    node.restart();
    assert!(kept.status().is_object() && hung.report().is_object() && hung.events("killed").len() == 1);
}

#[test]
fn a_torn_file_costs_only_its_own_record() {
    let node = Node::with("");
    let jobs = [Job::on(&node), Job::on(&node)];
    jobs.iter().for_each(|job| _ = job.watch(&[]));
    node.kill();
    let registration = std::fs::read_dir(node.dir.join("state/jobs")).unwrap().next().unwrap().unwrap().path();
    for path in [&registration, &node.dir.join("state/events.jsonl")] {
        let file = std::fs::File::options().write(true).open(path).unwrap();
        file.set_len(file.metadata().unwrap().len() - 20).unwrap();
    }
    node.start(&[]);
    assert_eq!(jobs.iter().filter(|job| job.status().is_object()).count(), 1);
    assert_eq!(node.metric("iostall_errors_total{kind=\"state\"}"), Some(2.0));
    assert!(registration.with_extension("unreadable").exists() && node.log().contains("its job is not watched"));

    let later = Job::on(&node);
    later.watch(&[]).node.restart();
    assert_eq!((jobs[0].events("watched").is_empty(), later.events("watched").len()), (false, 2));
}

#[test]
fn no_acknowledged_registration_is_lost_to_kill_9() {
    let job = Job::on(&Node::with(""));
    let (mut random, mut acknowledged) = (fastrand::Rng::with_seed(1), Vec::new());
    for round in 0..4 {
        std::thread::scope(|scope| {
            let delay = span(0.05 + random.f64() / 5.0);
            let node = &job.node;
            scope.spawn(move || (std::thread::sleep(delay), node.kill()));
            for name in (0..2000).map(|index| format!("{round}-{index}")) {
                let request =
                    json!({"request": "watch", "job": name, "cgroup": job.cgroup.path.join(&name), "wait": true});
                let Ok(reply) = node.try_ask(&request) else { break };
                acknowledged.extend((reply["notes"] == json!([])).then_some(name));
            }
        });
        job.node.start(&[]);
    }
    assert!(!acknowledged.is_empty() && acknowledged.iter().all(|name| job.node.status(name).is_object()));
}

#[test]
fn a_full_map_refuses_the_next_job_and_users_cannot_fill_it() {
    let node = Node::with("[limits]\nmax-jobs = 4\nmax-user-jobs = 1");
    let users = [ANN, BOB, BOB + 1].map(|uid| Job::on(&node).owned_by(uid));
    let _runs =
        [&users[0], &users[1]].map(|job| (job.spawn("exec iostall run -- workload write"), job.dir.wait_for("ready")));
    users[0].finish("iostall run -- true").exits(125, "you have 1 runs on this node");
    users[2].finish("iostall run -- true").exits(125, "their half");
    let roots = [Job::on(&node), Job::on(&node), Job::on(&node)];
    roots[..2].iter().for_each(|job| _ = job.watch(&[]));
    node.cli(&["watch", "one-more", "--cgroup", roots[2].cgroup.name()]).exits(1, "raise limits.max-jobs");
    node.cli(&["unwatch", &roots[0].name]).ok();
    roots[2].start("exec sleep 1000").watch(&[]).is_killed();
}

#[test]
fn clients_that_flood_stall_or_babble_hold_up_no_verdict_or_hook() {
    let (metrics, peers, dir) = (free_port(), free_port(), Scratch::default());
    let key = dir.cluster_key();
    let node = Node::with(&format!(
        "listen = '127.0.0.1:{metrics}'\n[limits]\nmax-user-jobs = 2\n[cluster]\nkey-file = '{key}'\nlisten = '127.0.0.1:{peers}'"
    ));
    let done = AtomicBool::new(false);
    let rounds = || (0..200_000).take_while(|_| !done.load(Ordering::Relaxed));
    std::thread::scope(|scope| {
        let hoard = scope.spawn(|| {
            become_user_in_this_thread(ANN);
            let stalled: Vec<UnixStream> = (0..130).map(|_| UnixStream::connect(&node.socket).unwrap()).collect();
            let mut refusal = String::new();
            UnixStream::connect(&node.socket).unwrap().read_to_string(&mut refusal).unwrap();
            assert_has(&refusal, "too many connections");
            stalled
        });
        let _stalled = hoard.join().unwrap();
        scope.spawn(|| {
            become_user_in_this_thread(BOB);
            rounds().for_each(|_| _ = node.try_ask(&json!({"request": "metrics"})));
        });
        for port in [metrics, peers] {
            scope.spawn(move || {
                let connect = || TcpStream::connect(("127.0.0.1", port)).unwrap();
                let _stalled: Vec<TcpStream> = (0..100).map(|_| connect()).collect();
                for _ in rounds().take(2000) {
                    let mut stream = connect();
                    let _ = stream.write_all(b"\xff\x00 nonsense\r\n\r\n").and_then(|()| stream.read(&mut [0; 256]));
                }
            });
        }
        let tested = scope.spawn(|| {
            Job::on(&node).start("exec sleep 1000").watch(&[]).is_killed();
            crate::slurm_hooks::hook(&node, "prolog", 7, &[("SLURM_JOB_COMMENT", "iostall")]);
            node.wait_for_state("7", "pending");
        });
        let result = tested.join();
        done.store(true, Ordering::Relaxed);
        result.unwrap();
    });
}
