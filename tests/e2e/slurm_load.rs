//! What a node may cost the controller.

use std::time::Instant;

use iostall_tests::*;

use crate::slurm_site::Site;

#[test]
fn in_an_outage_the_controller_hears_nothing_and_afterwards_one_message() {
    unshare_mounts();
    let site = Site::new(|_| String::new());
    let mount = Fuse::of_node(&site.job.dir.join("network"));
    mount.set_down(true);
    site.prolog(1, &[("SLURM_JOB_COMMENT", "iostall:blocked-timeout=1x,on-idle=ignore")]);
    site.start_step(1, "batch", "sync network/file; exec workload write");
    site.node().wait_for_event("1", "stalled");
    site.hang(2, "iostall");
    site.reports(2, "mount", "network");
    assert_eq!(site.calls(""), 0);
    mount.set_down(false);
    wait_until("the message", || site.calls("notify 1 iostall: while storage did not answer: blocked") == 1);
    site.node().wait_for_event("2", "killed");
    assert_eq!(site.calls("notify 1") + site.calls("--jobs=1"), 1);
}

#[test]
fn nothing_is_written_to_an_output_file_that_may_be_stuck() {
    let site = Site::new(|_| String::new());
    let fuse = Fuse::dead(&site.job.dir.join("dead"));
    site.job.start("ln -s /bin/sleep slurmstepd");
    for (id, output) in [(1, "dead/out"), (2, "out")] {
        site.prolog(id, &[("SLURM_JOB_COMMENT", "iostall:blocked-timeout=1x")]);
        site.job.start_in(
            &format!("slurmstepd.scope/job_{id}/step_batch/slurm"),
            &format!("exec ./slurmstepd 1000 >> {output}"),
        );
        site.start_step(id, "batch", "sync dead/file 2> /dev/null; exec sleep 1000");
    }
    wait_until("the message", || site.calls("notify 2 iostall: blocked") == 1);
    site.node().wait_for_event("1", "stalled");
    wait_timeouts(0.5);
    assert_eq!(site.calls("notify 1"), 0);
    drop(fuse);
    site.node().wait_for_event("1", "killed");
}

#[test]
fn jobs_that_stall_again_and_again_stay_within_the_nodes_rate() {
    const JOBS: u32 = 7;
    let start = Instant::now();
    let site = Site::new(|_| String::new());
    for id in 1..=JOBS {
        site.prolog(id, &[("SLURM_JOB_COMMENT", "iostall:timeout=200ms,on-stall=report")]);
        site.start_step(id, "batch", "while :; do echo >> beats; sleep 0.5; done");
    }
    wait_timeouts(5.0);
    assert!(site.calls("") as u64 <= 61 + start.elapsed().as_secs(), "{} calls", site.calls(""));
    wait_until("a skipped call", || {
        site.node().metric("iostall_scheduler_calls_total{result=\"skipped\"}") > Some(0.0)
    });
    site.hang(99, "iostall");
    site.node().wait_for_event("99", "killed");
}

#[test]
fn a_site_can_refuse_short_timeouts() {
    let site = Site::new(|_| "[limits]\nmin-timeout = '1s'".into());
    site.hang(1, "iostall:timeout=200ms");
    site.hang(2, "iostall:timeout=1s");
    wait_until("the refusal", || site.calls("ask for at least 1s") == 1);
    assert!(site.node().status("1").is_null());
    site.node().wait_for_event("2", "killed");
}
