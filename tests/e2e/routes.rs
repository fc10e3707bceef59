//! Each row of the table in `docs/detection.md`.

use std::process::Command;

use iostall_tests::*;

/// The job lives while it does this I/O, and dies a timeout after it stops.
pub fn counts_in(job: &Job, script: &str, count: &str, source: Option<&str>) {
    job.start(script).dir.wait_for("ready");
    job.watch(&["--count", count]).lives_for(2.0);
    if let Some(source) = source {
        assert_eq!(job.status()["last_io"]["source"], source);
    }
    job.dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
}

fn dies_while_busy(script: &str, flags: &[&str]) {
    let job = Job::shared();
    job.start(script).dir.wait_for("ready");
    assert_eq!(job.watch(flags).is_killed()["reason"], "no-io");
}

macro_rules! routes_that_count {
    ($($route:ident $source:literal,)+) => {
        $(#[test]
        fn $route() {
            counts_in(&Job::shared(), concat!("exec workload ", stringify!($route)), $source, Some($source));
        })+
    };
}

routes_that_count! {
    write "write", writev "write", sendfile "write", copy_file_range "write",
    fsync "write", fdatasync "write", msync "write", syncfs "write", sync_file_range "write",
    aio_write "write", uring_write "write", uring_sqpoll "write", uring_no_completion "write", mmap_write "write",
    read "read", readv "read", splice "read", aio_read "read", uring_read "read", mmap_read "read", listing "read",
    new_paths "read",
    create "meta", mkdir "meta", rename "meta", remove "meta", truncate "meta", reopen_truncating "meta", touch "meta",
    rmdir "meta", link "meta", symlink "meta",
    stdout "stdout", stderr "stderr", socket "net", pipe "ipc", device "ipc",
}

mod never {
    macro_rules! routes_that_do_not {
        ($($route:ident)+) => {
            $(#[test]
            fn $route() {
                super::dies_while_busy(concat!("exec workload ", stringify!($route)), &[]);
            })+
        };
    }

    routes_that_do_not!(socket pipe device pseudo notifications nothing_moved failing looking mmap_same_page);
}

#[test]
fn stdout_counts_when_it_is_a_pipe() {
    for route in ["stdout", "vmsplice", "tee"] {
        counts_in(
            &Job::shared(),
            &format!("ln -s $(command -v workload) top; workload {route} | ./top drain"),
            "stdout",
            Some("stdout"),
        );
    }
}

#[test]
fn stdout_that_is_a_file_is_also_a_write() {
    counts_in(&Job::shared(), "exec workload stdout > log", "write", Some("write"));
}

#[test]
fn stderr_is_never_a_write() {
    dies_while_busy("exec workload stderr 2> log", &["--count", "write,read,stdout,meta"]);
}

#[test]
fn stderr_is_stdout_where_vfs_cannot_tell_them_apart() {
    let job = Job::shared();
    job.watch(&["-t", "1h", "--count", "stdout,stderr"]).start("exec workload stderr > log 2>&1");
    let is_vfs = job.node.ask(&serde_json::json!({"request": "node"}))["backend"] == "vfs";
    let source = wait_for("output", || job.status()["last_io"]["source"].as_str().map(String::from));
    assert_eq!(source, if is_vfs { "stdout" } else { "stderr" });
}

#[test]
fn a_source_that_is_left_out_does_not_count() {
    dies_while_busy("exec workload read", &["--count", "write"]);
}

#[test]
fn pseudo_files_are_no_source_at_all() {
    dies_while_busy("exec workload notifications", &["--count", "default,net,ipc"]);
}

#[test]
fn io_uring_on_sockets_is_net() {
    counts_in(&Job::shared(), "exec workload uring_no_file", "net", Some("net"));
}

#[test]
fn io_uring_without_a_file_counts_only_where_the_kernel_hides_the_request() {
    let job = Job::shared();
    let hooks = job.node.ask(&serde_json::json!({"request": "node"}))["hooks"].to_string();
    // The tracepoint got this name after it got the request.
    if hooks.contains("io_uring_complete") || hooks.contains("io_uring_submit_req") {
        dies_while_busy("exec workload uring_no_file", &[]);
    } else {
        counts_in(&job, "exec workload uring_no_file", "default", None);
    }
}

#[test]
fn a_call_that_was_only_tried_is_not_the_last_failure() {
    let job = Job::shared();
    job.start("exec workload trying").dir.wait_for("ready");
    job.watch(&[]).start("cat data >> log").is_killed();
    assert_eq!(job.report()["last_failure"], serde_json::Value::Null);
}

#[test]
fn a_copy_that_really_fails_is_the_last_failure() {
    let job = Job::shared();
    let _mounted = Mounted::tmpfs(&job.dir.join("mount"), "64k");
    job.start("cd mount; exec workload copy_until_full").dir.wait_for("mount/ready");
    job.watch(&[]).is_killed();
    let failure = &job.report()["last_failure"];
    assert!(failure["call"] == "copy" && failure["errno"] == libc::ENOSPC, "{failure}");
}

#[test]
fn what_does_not_count_hides_nothing() {
    counts_in(&Job::shared(), "exec workload write_among_noise", "default", Some("write"));
}

fn counts_on(mount: fn(&std::path::Path) -> Mounted, route: &str, source: Option<&str>) {
    let job = Job::shared();
    let _mounted = mount(&job.dir.join("mount"));
    let script = format!("cd mount; ln -s ../ready ../stop .; exec workload {route}");
    counts_in(&job, &script, "write", source);
}

#[test]
fn tmpfs_is_storage() {
    counts_on(|path| Mounted::tmpfs(path, "2g"), "write", Some("write"));
}

/// No hook sees this one. The daemon sees the process's mapped pages grow.
#[test]
fn mmap_on_tmpfs() {
    let job = Job::shared();
    let _mounted = Mounted::tmpfs(&job.dir.join("mount"), "2g");
    job.start("cd mount; exec workload mmap_many").dir.wait_for("mount/ready");
    job.watch(&[]).lives_for(2.0).dies_a_timeout_after(|| _ = job.dir.write("mount/stop", ""));
}

#[test]
fn reflink_with_tools() {
    counts_on(Mounted::xfs, "reflink", Some("write"));
}

#[test]
fn block_device_with_tools() {
    let job = Job::shared();
    std::fs::File::create(job.dir.join("image")).unwrap().set_len(1 << 20).unwrap();
    let device = finish(Command::new("/sbin/losetup").args(["--find", "--show"]).arg(job.dir.join("image"))).ok();
    // Detaching a device that is open frees it at its last close.
    let _open = std::fs::File::open(device.trim()).unwrap();
    finish(Command::new("/sbin/losetup").args(["--detach", device.trim()])).ok();
    counts_in(&job, &format!("ln -s {} data; exec workload writev", device.trim()), "write", Some("write"));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn static_32_bit_program_with_tools() {
    let job = Job::shared();
    job.dir.compile("gcc", "bare32.c", "bare32", &["-m32", "-static", "-nostdlib", "-fno-pie", "-O1"]);
    counts_in(&job, "exec ./bare32", "write", Some("write"));
}

#[test]
fn own_namespaces_with_tools() {
    counts_in(&Job::shared(), "exec unshare --pid --mount --cgroup --fork workload write", "write", Some("write"));
}

#[test]
fn a_kernel_without_typed_tracepoints_gets_a_slower_program_with_tools() {
    const NOTE: &str = "using a slower program";
    assert!(!Node::shared().log().contains(NOTE), "this kernel should take the fast one");
    let node = Node::down("rest = false");
    node.start_on_kernel_without("btf_trace_sys_exit", &["--backend", "syscall"]);
    assert_has(&node.log(), NOTE);
    counts_in(&Job::on(&node), "exec workload write_among_noise", "default", Some("write"));
}

/// Early RHEL 8 is such a kernel.
#[test]
fn a_kernel_without_a_usable_array_of_ancestors_finds_the_job_by_parents_with_tools() {
    let btf = std::fs::read("/sys/kernel/btf/vmlinux").unwrap();
    let has_ids = btf.windows(14).any(|name| name == b"\0ancestor_ids\0");
    let node = Node::down("rest = false");
    node.start_on_kernel_without(if has_ids { "ancestor_ids" } else { "ancestors" }, &[]);
    let job = Job::on(&node);
    job.start_in(&"below/".repeat(40), "exec workload write").dir.wait_for("ready");
    job.watch(&[]).lives_for(2.0).dies_a_timeout_after(|| _ = job.dir.write("stop", ""));
}

#[test]
fn ping() {
    counts_in(
        &Job::shared(),
        "touch ready; until [ -e stop ]; do iostall ping; sleep 0.2; done; iostall ping; exec sleep 1000",
        "ping",
        Some("ping"),
    );
}

#[test]
fn asking_iostall_is_no_progress() {
    dies_while_busy("touch ready; while :; do iostall status; sleep 0.2; done", &["--count", "default,net"]);
}
