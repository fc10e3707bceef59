//! Work, repeats and patterns in Slurm's jobs, on one node and on two.

use iostall_tests::*;

use crate::repeats::looping;
use crate::slurm_nodes::{BOTH, allocate, new_id};
use crate::slurm_site::Site;

/// A job whose script runs on the first of two nodes, with a step on the second.
struct Spread {
    sites: [Site; 2],
    id: String,
}

impl Spread {
    fn start(comment: &str, script: &str, step: &str) -> Self {
        let (sites, id) = (Site::pair(["n1", "n2"], BOTH, || ()), new_id());
        allocate(&sites, id, BOTH, comment);
        sites[1].start_step(id, "0", step);
        sites[0].start_step(id, "batch", script);
        Self { sites, id: id.to_string() }
    }

    /// Returns the verdict that kills it once its step has been told to stop.
    #[track_caller]
    fn lives_until_the_step_stops(&self) -> serde_json::Value {
        let lead = self.sites[0].node();
        wait_timeouts(5.0);
        assert_eq!(lead.events(&self.id, "killing").len(), 0, "{:?}", lead.events(&self.id, "stalled"));
        self.sites[1].job.dir.write("stop", "");
        lead.wait_for_event(&self.id, "killed");
        lead.wait_for_event(&self.id, "stalled")
    }
}

#[test]
fn work_on_another_node_spares_a_silent_job() {
    let job = Spread::start("iostall", "exec sleep 1000", "exec workload busy compute");
    let lead = job.sites[0].node();
    assert_has(lead.wait_for_event(&job.id, "stalled")["message"].as_str().unwrap(), "it may be working");
    // On a crowded machine the other node's measurement can end after the verdict.
    wait_until("the other node's work", || lead.status(&job.id)["activity"] == "computing");
    assert_eq!(job.lives_until_the_step_stops()["activity"], "asleep");
}

#[test]
fn new_io_or_work_on_another_node_spares_a_job_that_repeats_itself() {
    for step in [looping("echo step $i"), "exec workload busy compute".into()] {
        let job = Spread::start("iostall:on-repeat=kill", &looping("echo waiting"), &step);
        assert_eq!(job.lives_until_the_step_stops()["reason"], "repeating");
    }
}

#[test]
fn a_match_on_another_node_is_progress() {
    let job = Spread::start(r"iostall:progress='step \d{1,9}'", &looping("echo $i"), &looping("echo step $i"));
    assert_eq!(job.lives_until_the_step_stops()["reason"], "no-progress");
}

#[test]
fn a_fatal_line_on_another_node_ends_the_job_and_reaches_no_record_of_slurms() {
    let step = looping("echo step $i; [ ! -e stop ] || echo NCCL failed: secret");
    let job = Spread::start(r#"iostall:fatal="NCCL failed"; my note"#, &looping("echo $i"), &step);
    assert_eq!(job.lives_until_the_step_stops()["reason"], "fatal-output");
    assert_eq!(job.sites.each_ref().map(|site| site.calls("secret")), [0, 0]);
}

#[test]
fn working_jobs_are_spared_unless_a_sites_rule_or_their_owner_sets_on_busy() {
    let site = Site::new(|_| {
        "watch = 'all'\npolicy.on-stall = 'kill'\nrule = [{ partition = ['strict'], policy.on-busy = 'kill' }]".into()
    });
    for (id, partition, comment) in
        [(1, "cpu", ""), (2, "strict", ""), (3, "cpu", "iostall:on-busy=kill"), (4, "cpu", "iostall")]
    {
        site.prolog(id, &[("SLURM_JOB_COMMENT", comment), ("SLURM_JOB_PARTITION", partition)]);
        site.start_step(id, "batch", "exec workload busy compute");
    }
    ["2", "3"].iter().for_each(|id| _ = site.node().wait_for_event(id, "killed"));
    for id in ["1", "4"] {
        assert_eq!(site.node().wait_for_event(id, "stalled")["activity"], "computing");
        assert_eq!(site.node().report(id)["outcome"], "report");
    }
    site.job.dir.write("stop", "");
    ["1", "4"].iter().for_each(|id| _ = site.node().wait_for_event(id, "killed"));
}
