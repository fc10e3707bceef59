//! Silent jobs on soft RDMA.

use iostall_tests::*;

use super::shell;

guest_tests! {
    fn a_job_that_streams_over_rdma_is_transferring_and_its_hung_twin_is_killed() {
        shell(
            "ip link add fabric type dummy; ip address add 192.0.2.1/24 dev fabric; ip link set fabric up
            rdma link add rxe0 type rxe netdev fabric",
        );
        let (streaming, hung) = (Job::shared(), Job::shared());
        streaming.dir.compile("gcc", "rdma_stream.c", "stream", &["-pthread", "-libverbs"]);
        for job in [&streaming, &hung] {
            job.start(&format!("exec {}", streaming.dir.join("stream").display())).dir.wait_for("ready");
        }
        hung.dir.write("hang", "");
        for job in [&streaming, &hung] {
            job.watch(&["--on-busy", "report"]);
        }
        hung.is_killed();
        let verdict = streaming.wait_for_event("stalled");
        assert_eq!(verdict["activity"], "transferring", "{verdict}");
        wait_timeouts(1.0);
        streaming.assert_alive();
    }
}
