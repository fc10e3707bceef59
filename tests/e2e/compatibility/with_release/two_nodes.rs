//! A released daemon and a present one judge a job together. The first node leads.

use iostall_tests::Version::{Present, Released};
use iostall_tests::*;

use crate::slurm_nodes::{BOTH, allocate, new_id};
use crate::slurm_site::Site;

fn pair(versions: [Version; 2]) -> [Site; 2] {
    let sites = Site::mixed_pair(versions, ["n1", "n2"], BOTH, || ());
    sites.iter().zip(versions).for_each(|(site, version)| site.node().assert_daemon_is(version));
    sites
}

/// Starts a job whose batch script is silent on the lead, and whose step runs `script` on the follower.
fn start(sites @ [lead, follower]: &[Site; 2], script: &str) -> u32 {
    let id = new_id();
    allocate(sites, id, BOTH, "iostall");
    follower.start_step(id, "0", script);
    lead.start_step(id, "batch", "exec sleep 1000");
    id
}

/// A lead that could not ask the follower would spare the job too, but with a `node-lost` event.
#[track_caller]
fn assert_lives(sites @ [lead, _]: &[Site; 2], id: u32) {
    wait_timeouts(3.0);
    for (site, kind) in sites.iter().flat_map(|site| ["stalled", "node-lost"].map(|kind| (site, kind))) {
        assert_eq!(site.node().events(&id.to_string(), kind), Vec::<serde_json::Value>::new());
    }
    assert!(lead.is_populated(&batch_script(id)));
}

#[track_caller]
fn assert_dies([lead, follower]: &[Site; 2], id: u32) {
    lead.node().wait_for_event(&id.to_string(), "killed");
    assert!(!lead.is_populated(&batch_script(id)));
    let nodes = &lead.node().report(&id.to_string())["nodes"];
    assert!(nodes.as_array().unwrap().iter().any(|node| node["node"] == "n2"), "{nodes}");
    assert_eq!(follower.calls("scancel") + follower.calls("notify"), 0);
}

/// A released follower may always be working, which by default keeps a present lead from killing.
fn make_strict([lead, _]: &[Site; 2], [version, _]: [Version; 2], id: u32) {
    if matches!(version, Present) {
        lead.node().cli(&["set", "--on-busy", "kill", "--job", &id.to_string()]).ok();
    }
}

fn batch_script(id: u32) -> String {
    format!("slurmstepd.scope/job_{id}/step_batch/user/task_0")
}

fn only_the_job_that_is_silent_on_both_nodes_dies(versions: [Version; 2]) {
    let sites @ [_, follower] = &pair(versions);
    let (writing, silent) = (start(sites, "exec workload write"), start(sites, "exec sleep 1000"));
    [writing, silent].into_iter().for_each(|id| make_strict(sites, versions, id));
    assert_dies(sites, silent);
    assert_lives(sites, writing);
    follower.job.dir.write("stop", "");
    assert_dies(sites, writing);
}

fn a_pause_on_the_follower_holds_off_the_kill(versions: [Version; 2]) {
    let sites @ [_, follower] = &pair(versions);
    let id = start(sites, "exec workload write");
    make_strict(sites, versions, id);
    follower.node().cli(&["pause", "5m", "--job", &id.to_string()]).ok();
    follower.job.dir.write("stop", "");
    assert_lives(sites, id);
    follower.node().cli(&["resume", "--job", &id.to_string()]).ok();
    assert_dies(sites, id);
}

#[test]
fn a_released_lead_hears_of_a_present_followers_io() {
    only_the_job_that_is_silent_on_both_nodes_dies([Released, Present]);
}

#[test]
fn a_present_lead_hears_of_a_released_followers_io() {
    only_the_job_that_is_silent_on_both_nodes_dies([Present, Released]);
}

#[test]
fn a_released_lead_hears_of_a_present_followers_pause() {
    a_pause_on_the_follower_holds_off_the_kill([Released, Present]);
}

#[test]
fn a_present_lead_hears_of_a_released_followers_pause() {
    a_pause_on_the_follower_holds_off_the_kill([Present, Released]);
}

/// The release has no field for what a node cannot see, so the answer must also say it in a way that it knows.
#[test]
fn a_released_lead_only_reports_while_a_present_follower_has_an_outage() {
    let sites @ [lead, follower] = &Site::mixed_pair([Released, Present], ["n1", "n2"], BOTH, unshare_mounts);
    let mount = Fuse::of_node(&follower.job.dir.join("network"));
    mount.set_down(true);
    follower.job.start("exec sleep 1000").watch(&["--on-stall", "report"]).wait_for_event("unknown");
    let id = start(sites, "exec sleep 1000");
    lead.node().wait_for_event(&id.to_string(), "stalled");
    assert_eq!(lead.node().report(&id.to_string())["outcome"], "report");
    wait_timeouts(2.0);
    assert!(lead.is_populated(&batch_script(id)));
    mount.set_down(false);
    assert_dies(sites, start(sites, "exec sleep 1000"));
}

#[test]
fn a_released_follower_may_be_working() {
    let sites @ [lead, follower] = &pair([Present, Released]);
    let id = new_id();
    allocate(sites, id, BOTH, "iostall");
    follower.start_step(id, "0", "exec workload busy compute");
    lead.start_step(id, "batch", "exec sleep 1000");
    assert_eq!(lead.node().wait_for_event(&id.to_string(), "stalled")["activity"], "unknown");
    assert_eq!(lead.node().report(&id.to_string())["outcome"], "report");
    lead.node().cli(&["set", "--on-busy", "kill", "--job", &id.to_string()]).ok();
    assert_dies(sites, id);
}
