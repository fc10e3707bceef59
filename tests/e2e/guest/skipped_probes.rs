//! This guest's kernel skips a probe while a preempted task is inside it, and it has one processor.

use iostall_tests::*;

/// One of these readers often waits for its turn inside the probe. With more, the daemon would fail its own proof.
const CROWD: &str = "for reader in $(seq 4); do nice dd if=/dev/zero of=/dev/null bs=1 & done; wait";

guest_tests! {
    fn a_job_whose_rare_reads_from_storage_are_missed_lives_until_it_stops() {
        let node = Node::with("");
        let (job, crowd) = (Job::on(&node), Job::on(&node));
        // One missed read makes a gap of over a timeout.
        job.start(&format!("exec workload read_disk {}", timeout().mul_f64(0.6).as_millis())).dir.wait_for("ready");
        job.watch(&[]);
        crowd.start(CROWD).watch(&["--on-stall", "report"]);
        wait_timeouts(8.0);
        job.assert_alive();
        drop(crowd);
        job.dir.write("stop", "");
        job.is_killed();
    }
}
