//! A job that the memory controller holds back has not hung.

use iostall_tests::*;

use super::shell;

guest_tests! {
    fn a_job_throttled_at_memory_high_is_blocked_until_it_is_let_go() {
        let job = Job::shared();
        let high = format!("{}/memory.high", job.cgroup.name());
        // Run once outside the job, so that it is not the one to read the programs from the disk.
        shell(&format!("head --version; tail --version; echo +memory > /sys/fs/cgroup/cgroup.subtree_control; echo 12M > {high}"));
        job.start("head -c 60M /dev/zero | tail -n 1 > /dev/null && echo > finished; exec sleep 1000");
        // What trickles through the pipe would count as output. Once let go, it may compute for over a timeout.
        job.watch(&["--blocked-timeout", "2x", "--count", "write", "--on-busy", "report"]);
        let verdict = job.wait_for_event("stalled");
        assert_has(verdict["message"].as_str().unwrap(), "blocked on memory");
        assert_eq!(job.status()["waits_for_memory"], true);
        job.dies_a_timeout_after(|| _ = shell(&format!("echo max > {high}")));
        assert!(job.dir.has("finished"));
    }
}
