//! The present daemon takes over from the released one, on the same state directory and spool.

use iostall_tests::*;

use crate::slurm_site::Site;

fn released_site() -> Site {
    let site = Site::named("n1", Version::Released, |_| String::new());
    site.node().assert_daemon_is(Version::Released);
    site
}

fn upgrade(node: &Node) {
    node.install(Version::Present);
    node.restart();
    node.assert_daemon_is(Version::Present);
}

#[test]
fn a_watched_cgroup_is_taken_over() {
    let site = released_site();
    site.job.start("exec workload write").watch(&[]);
    upgrade(site.node());
    assert_eq!(site.job.wait_for_event("watched")["reason"], "daemon-restarted");
    site.job.lives_for(3.0).dies_a_timeout_after(|| _ = site.job.dir.write("stop", ""));
}

#[test]
fn slurm_jobs_are_taken_over_from_the_state_and_from_the_spool() {
    let (site, registered, spooled) = (released_site(), "1", "2");
    site.prolog(1, &[]);
    site.start_step(1, "batch", "exec workload write");
    site.node().wait_for_state(registered, "running");
    site.node().kill();
    assert_has(&site.prolog(2, &[]), "noted for when the daemon returns");
    site.start_step(2, "batch", "exec workload write");

    upgrade(site.node());
    assert_eq!(site.node().wait_for_event(registered, "watched")["reason"], "daemon-restarted");
    assert_eq!(site.node().wait_for_event(spooled, "watched")["reason"], "slurm-asked");
    wait_timeouts(3.0);
    assert!([registered, spooled].iter().all(|job| site.node().events(job, "stalled").is_empty()));
    site.job.dir.write("stop", "");
    [registered, spooled].iter().for_each(|job| _ = site.node().wait_for_event(job, "killed"));
    assert_eq!(site.job.cgroup.processes(), Vec::<u32>::new());
}

#[test]
fn a_released_run_attaches_to_the_present_daemon() {
    let site = released_site();
    let job = Job::on(site.node()).owned_by(ANN);
    let mut run = job.spawn("exec iostall run -t $T --action 'touch acted' -- workload write");
    job.dir.wait_for("ready");
    upgrade(site.node());
    wait_until("the run to attach", || run.stderr().contains("the job is watched again"));
    wait_timeouts(3.0);
    assert!(!run.has_ended() && !job.dir.has("acted"));
    job.dir.write("stop", "");
    run.finish().exits(124, "stalled");
    assert!(job.dir.has("acted"));
    wait_until("the run's cgroup to go", || job.cgroup.tree().len() == 1);
}
