//! Tests that would disturb any other. They run one at a time, in the order of their names.

use iostall_tests::*;

use super::shell;

guest_tests! {
    fn a_jump_of_the_wall_clock_neither_kills_nor_spares() {
        let (busy, hung) = (Job::shared(), Job::shared());
        busy.start("exec workload write").watch(&[]);
        hung.start("exec sleep 1000");
        hung.dies_a_timeout_after(|| {
            hung.watch(&[]);
            shell("date -s '+2 years'; sleep 1; date -s '-5 years'");
        });
        busy.lives_for(1.0);
    }

    fn a_job_that_may_use_an_unseen_route_is_only_reported_until_the_site_waives_it() {
        let node = Node::down("");
        node.start_on_kernel_without("btf_trace_io_uring_complete", &[]);
        let job = Job::on(&node);
        job.start("exec workload uring_write").dir.wait_for("ready");
        job.watch(&[]);
        Job::on(&node).start("exec sleep 1000").watch(&[]).is_killed();
        assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), "cannot see every kind of I/O");
        assert_has(&node.cli(&["doctor"]).exits(1, "").stdout, "io_uring_complete (io-uring): this kernel has no such tracepoint");
        assert_eq!(node.metric("iostall_hook_available{hook=\"io_uring_complete\",route=\"io-uring\"}"), Some(0.0));
        assert_eq!(node.metric("iostall_blind"), Some(1.0));
        node.dir.write("iostall.toml", "waive = ['io-uring']");
        job.dies_a_timeout_after(|| node.signal(nix::sys::signal::Signal::SIGHUP));
    }

    fn fexit_probes_stay_attached_if_the_site_turns_rests_off() {
        let job = Job::on(&Node::with("rest = false"));
        job.start("exec workload write").watch(&["-t", "10m"]).lives_for(1.0);
        assert_eq!(job.node.metric("iostall_hooks_attached"), Some(1.0));
        assert!(job.node.metric("iostall_hooks_attached_seconds_total") >= Some(timeout().as_secs_f64()));
    }

    fn io_watchdog_reads_the_system_file_and_scripts() {
        shell("mkdir -p /etc/io-watchdog/scripts; cd /etc/io-watchdog; install /bin/true scripts/mail; echo 'timeout = 5m; actions = mail' > io-watchdog.conf");
        let job = Job::shared().owned_by(ANN);
        job.finish("io-watchdog -v true").exits(0, "timeout of 5m and the actions [\"/etc/io-watchdog/scripts/mail\"]");
        job.finish("echo 'timeout = 6m' > .io-watchdogrc; io-watchdog -v true").exits(0, "timeout of 6m");
    }

    fn it_refuses_the_cgroup_of_process_1() {
        let job = Job::shared();
        shell(&format!("echo 1 > {}/cgroup.procs", job.cgroup.name()));
        let refused = job.node.cli(&["watch", "init", "--cgroup", job.cgroup.name()]);
        shell("echo 1 > /sys/fs/cgroup/cgroup.procs");
        refused.exits(1, "process 1");
    }

    /// Last, because only a reboot undoes it.
    fn lockdown_is_named() {
        shell("echo confidentiality > /sys/kernel/security/lockdown");
        finish(&mut Node::down("").daemon_command()).exits(1, "lockdown=confidentiality");
    }
}
