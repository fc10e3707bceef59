//! Linux 5.10 with the default configuration, and nodes on which the self-test must not pass.

use std::fs;

use iostall_tests::*;
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

use super::shell;
use crate::routes::counts_in;

const BTF: &str = "/sys/kernel/btf/vmlinux";

fn describe(node: &Node) -> Value {
    node.ask(&json!({"request": "node"}))
}

/// Only this test's thread, and what it starts, sees the mounts that it makes from here on.
fn use_own_mounts() {
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    shell("mount --make-rprivate /");
}

/// Exchanges two names of one length in the BTF that this test's daemons see.
fn swap_in_btf(dir: &Scratch, names: [&str; 2]) {
    let mut btf = fs::read(BTF).unwrap();
    let places = names.map(|name| {
        let name = format!("\0{name}\0");
        btf.windows(name.len()).position(|window| window == name.as_bytes()).unwrap() + 1
    });
    for (at, name) in places.into_iter().zip(names.into_iter().rev()) {
        btf[at..at + name.len()].copy_from_slice(name.as_bytes());
    }
    shell(&format!("mount --bind {} {BTF}", dir.write("btf", btf)));
}

guest_tests! {
    fn the_default_configuration_kills_a_hung_job_and_spares_one_that_uses_io_uring() {
        let node = Node::with("");
        let status = describe(&node);
        assert!(status["backend"] == "vfs" && status["unseen_routes"] == json!([]), "{status}");
        let (hung, plain, polled) = (Job::on(&node), Job::on(&node), Job::on(&node));
        hung.start("exec sleep 1000").watch(&[]).is_killed();
        counts_in(&plain, "exec workload uring_write", "default", Some("write"));
        counts_in(&polled, "exec workload uring_sqpoll", "default", Some("write"));
    }

    fn an_exercise_that_cannot_run_leaves_its_route_unseen() {
        use_own_mounts();
        shell("for dir in /dev/shm /run /tmp; do mount -t tmpfs -o ro none $dir; done");
        let node = Node::with("");
        assert_eq!(describe(&node)["unseen_routes"], json!(["listing", "meta"]));
        assert_has(&node.log(), "mkdir did not run: cannot write to /dev/shm, /run or /tmp");
    }

    fn a_hook_that_misses_mapped_writes_is_found_out() {
        use_own_mounts();
        let node = Node::down("");
        swap_in_btf(&node.dir, ["i_mmap_writable", "writeback_index"]);
        node.start(&["--backend", "syscall"]);
        assert_eq!(describe(&node)["unseen_routes"], json!(["mmap"]));
    }

    fn a_hybrid_node_starts_only_if_it_sees_both_hierarchies() {
        use_own_mounts();
        shell("mount -t tmpfs none /mnt; mkdir /mnt/freezer; mount -t cgroup -o freezer cgroup /mnt/freezer");
        let node = Node::down("");
        node.start(&["--backend", "syscall"]);
        let mut job = Job::on(&node);
        job.cgroup = TestCgroup { path: std::path::Path::new("/mnt/freezer").join(unique("iostall-test")) };
        counts_in(&job, "exec workload write", "write", Some("write"));

        let blind = Node::down("");
        swap_in_btf(&blind.dir, ["freezer_cgrp_id", "writeback_index"]);
        finish(blind.daemon_command().args(["--backend", "syscall"])).exits(1, "on the v1 freezer");
    }
}
