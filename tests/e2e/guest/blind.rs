//! With ftrace switched off, fexit programs stay attached and never run. The tests run one at a time.

use iostall_tests::*;

use super::shell;

struct FtraceOff;

impl FtraceOff {
    fn now() -> Self {
        shell("echo 0 > /proc/sys/kernel/ftrace_enabled");
        Self
    }
}

impl Drop for FtraceOff {
    fn drop(&mut self) {
        shell("echo 1 > /proc/sys/kernel/ftrace_enabled");
    }
}

fn busy_and_hung(backend: &str) -> (Job, Job) {
    let node = Node::down("");
    node.start(&["--backend", backend]);
    assert_has(&node.cli(&["metrics"]).ok(), "backend=\"vfs\"");
    let (busy, hung) = (Job::on(&node), Job::on(&node));
    busy.start("exec workload write").watch(&[]);
    hung.start("exec sleep 1000");
    (busy, hung)
}

guest_tests! {
    fn the_default_back_end_gives_way_to_the_other() {
        let (busy, hung) = busy_and_hung("auto");
        let _off = FtraceOff::now();
        hung.watch(&[]).is_killed();
        assert_has(&busy.node.cli(&["metrics"]).ok(), "backend=\"syscall\"");
        busy.lives_for(1.0);
    }

    fn a_chosen_back_end_only_reports_until_it_sees_again() {
        let (busy, hung) = busy_and_hung("vfs");
        let off = FtraceOff::now();
        hung.watch(&[]);
        for job in [&busy, &hung] {
            assert_has(job.wait_for_event("stalled")["message"].as_str().unwrap(), "probes do not see I/O");
        }
        assert_eq!(busy.node.metric("iostall_blind"), Some(1.0));
        assert_has(&busy.node.cli(&["doctor"]).exits(1, "").stdout, "FAIL  probes");
        hung.dies_a_timeout_after(|| drop(off));
        busy.wait_for_state("running");
        assert_eq!(busy.node.metric("iostall_blind"), Some(0.0));
    }
}
