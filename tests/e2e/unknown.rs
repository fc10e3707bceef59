//! What cannot be seen is neither silence nor progress.

use iostall_tests::*;

/// The daemon's threads that wait in `statfs`.
fn stuck_probes(node: &Node) -> usize {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", node.pid())).unwrap().flatten();
    let calls = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("syscall")).ok());
    calls.filter(|call| call.starts_with(&format!("{} ", libc::SYS_statfs))).count()
}

#[test]
fn an_outage_holds_every_kill_on_the_node_and_clocks_restart_after_it() {
    unshare_mounts();
    let node = Node::with("mount-timeout = '1s'");
    let (waiting, server, hung) = (Job::on(&node), Job::on(&node), Job::on(&node));
    let fuse = Fuse::of_node(&server.dir.join("network"));
    let mount = fuse.mounted.0.to_str().unwrap();
    server.start(
        "mkfifo replies; exec 3<> replies; echo > ready; cd network; while sync file; do echo >&3; sleep 0.2; done",
    );
    server.dir.wait_for("ready");
    waiting.start(&format!("while read -r reply; do echo >> log; done < {}", server.dir.join("replies").display()));
    waiting.watch(&[]);
    fuse.set_down(true);
    hung.start("exec sleep 1000").watch(&[]);

    for job in [&waiting, &hung] {
        assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), &format!("does not answer ({mount})"));
        assert_eq!(
            (job.wait_for_event("unknown")["reason"].as_str(), &job.status()["unknown"]),
            (Some("mount"), &"mount".into())
        );
    }
    assert_eq!(node.metric(&format!("iostall_mount_responsive{{mount=\"{mount}\"}}")), Some(0.0));
    assert_has(&node.cli(&["doctor"]).exits(1, "").stdout, &format!("nothing is killed until {mount} answers"));
    nix::mount::umount2(mount, nix::mount::MntFlags::MNT_DETACH).unwrap();
    wait_timeouts(2.0);
    assert_eq!((stuck_probes(&node), node.metric("iostall_unknown_total{why=\"mount\"}")), (1, Some(2.0)));

    hung.dies_a_timeout_after(|| fuse.set_down(false));
    waiting.wait_for_state("running");
    assert!(waiting.events("killing").is_empty());
}

#[test]
fn an_outage_that_ends_before_the_deadline_restarts_the_clock() {
    unshare_mounts();
    let job = Job::on(&Node::with(""));
    let fuse = Fuse::of_node(&job.dir.join("network"));
    fuse.set_down(true);
    job.start("exec sleep 1000").watch(&[]);
    wait_until("a probe", || stuck_probes(&job.node) == 1 || !job.events("stalled").is_empty());
    wait_timeouts(0.4);
    job.dies_a_timeout_after(|| fuse.set_down(false));
}

#[test]
fn a_users_own_mount_and_a_disregarded_one_hold_no_other_job() {
    unshare_mounts();
    let job = Job::on(&Node::with("disregard-mounts = ['*/archive']"));
    let mounts = [Fuse::of_node(&job.dir.join("archive")), Fuse::dead(&job.dir.join("own"))];
    mounts.iter().for_each(|mount| mount.set_down(true));
    job.start("exec sleep 1000").watch(&[]).is_killed();
}

#[test]
fn the_last_of_very_many_threads_is_seen_to_wait_on_storage() {
    let job = Job::on(&Node::with(""));
    let fuse = Fuse::dead(&job.dir.join("dead"));
    job.dir.compile("gcc", "many_threads.c", "crowd", &["-pthread"]);
    job.start("exec ./crowd 8200 dead/file").dir.wait_for("ready");
    // The three looks at so many threads can take longer than the default.
    job.watch(&["--blocked-timeout", "1h"]).wait_for_state("blocked");
    job.lives_for(1.5);
    drop(fuse);
    assert_eq!(job.is_killed()["reason"], "no-io");
}

#[test]
fn a_look_that_is_cut_short_is_unknown() {
    let job = Job::on(&Node::with(""));
    let deepest = job.cgroup.make(&["d"; 257].join("/"));
    job.start("exec sleep 1000").watch(&[]);
    assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), "not all of its processes can be seen");
    assert_eq!(job.wait_for_event("unknown")["reason"], "processes");
    job.dies_a_timeout_after(|| std::fs::remove_dir(deepest).unwrap());
}

#[test]
fn a_wait_in_a_page_fault_or_in_close_is_blocked_and_names_its_mount() {
    for (code, is_named) in [("m = mmap.mmap(f, 4096, prot=mmap.PROT_READ); m[0]", true), ("os.close(f)", false)] {
        let (job, other) = (Job::shared(), Scratch::default());
        let (fuse, _other) = (Fuse::dead(&job.dir.join("dead")), Fuse::dead(&other.join("dead")));
        job.start(&format!("python3 -c 'import mmap, os; f = os.open(\"dead/cached\", 0); {code}'; exec sleep 1000"));
        job.watch(&["--startup", &seconds(timeout() * 2)]).wait_for_state("blocked");
        // Nothing tells on which of two mounts of one type a closed descriptor was. `guest::nfs` names that one.
        assert_eq!(job.status()["mount"].as_str(), fuse.mounted.0.to_str().filter(|_| is_named));
        drop(fuse);
        job.is_killed();
    }
}

#[test]
fn a_run_whose_launcher_starts_ranks_elsewhere_is_only_reported() {
    let job = Job::shared().owned_by(ANN);
    job.dir.script("mpirun", "./ssh $((2 * T)); true");
    job.finish("ln -s /bin/sleep ssh; iostall run -t $T --on-busy kill -- ./mpirun").exits(0, "only part of the job");
    job.finish("iostall run -t $T --on-busy kill -- ./ssh 1000").exits(124, "Killing it");
}

#[test]
fn what_a_command_leaves_waiting_on_storage_is_not_given_up_on_a_crowded_node() {
    let job = Job::on(&Node::with("rest = false")).owned_by(ANN);
    for index in 0..200 {
        let place = job.cgroup.path.join(index.to_string());
        job.node.ask(&serde_json::json!({"request": "watch", "job": index.to_string(), "cgroup": place, "wait": true}));
    }
    let _fuse = Fuse::slow(&job.dir.join("slow"), span(12.0));
    job.finish("iostall run -- sh -c '(echo > slow/file && echo > finished) &'").ok();
    assert!(job.dir.has("finished"));
}

#[test]
fn what_a_command_leaves_running_is_not_given_up_during_an_outage() {
    unshare_mounts();
    let job = Job::on(&Node::with("")).owned_by(ANN);
    let fuse = Fuse::of_node(&job.dir.join("network"));
    fuse.set_down(true);
    let mut run = job.spawn("exec iostall run -- sh -c 'sleep 1000 &'");
    std::thread::sleep(span(12.0));
    assert!(!run.has_ended(), "{}", run.stderr());
    fuse.set_down(false);
    run.finish().exits(0, "sleep (pid");
}
