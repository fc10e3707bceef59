//! Two real daemons judge a job together.

use iostall_tests::*;

use crate::slurm_site::Site;

pub const BOTH: &str = "n[1-2]";

fn pair() -> [Site; 2] {
    Site::pair(["n1", "n2"], BOTH, || ())
}

/// Each test has job IDs and users of its own, because a node looks for a job among all of the machine's processes.
pub fn allocate(sites: &[Site; 2], id: u32, nodes: &str, comment: &str) {
    let uid = (70_000 + id).to_string();
    for site in sites {
        site.prolog(id, &[("SLURM_NODELIST", nodes), ("SLURM_JOB_COMMENT", comment), ("SLURM_JOB_UID", &uid)]);
    }
}

pub fn new_id() -> u32 {
    fastrand::u32(1000..1_000_000)
}

#[test]
fn the_batch_host_leads() {
    let sites @ [first, second] = &pair();
    let (whole, lead) = (new_id(), new_id());
    sites.iter().for_each(|site| _ = site.commands.write("BatchHost", "n2"));
    for (id, comment) in [(whole, "iostall"), (lead, "iostall:scope=lead")] {
        allocate(sites, id, BOTH, comment);
        first.start_step(id, "0", "exec sleep 1000");
        second.start_step(id, "batch", "exec workload write");
    }
    wait_timeouts(4.0);
    assert_eq!(first.calls("scancel") + first.calls("notify"), 0);
    assert_has(&first.node().cli(&["status", &lead.to_string()]).ok(), "n2 decides");
    assert!(first.node().status(&lead.to_string())["report_only"].is_null());
    second.job.dir.write("stop", "");
    [whole, lead].iter().for_each(|id| _ = second.node().wait_for_event(&id.to_string(), "killed"));
    assert_eq!(first.calls("scancel") + first.calls("notify"), 0);
}

#[test]
fn the_first_node_gives_no_report_of_its_own_while_the_batch_host_has_an_outage() {
    let (sites @ [first, second], id) = (&Site::pair(["n1", "n2"], BOTH, unshare_mounts), new_id());
    let mount = Fuse::of_node(&second.job.dir.join("network"));
    mount.set_down(true);
    for site in sites {
        site.commands.write("BatchHost", "n2");
    }
    allocate(sites, id, BOTH, "iostall");
    first.start_step(id, "0", "exec sleep 1000");
    second.start_step(id, "batch", "exec sleep 1000");
    let job = &id.to_string();
    wait_until("the first node to follow", || first.node().status(job)["decided_by"] == "n2");
    second.node().wait_for_event(job, "stalled");
    mount.set_down(false);
    second.node().wait_for_event(job, "killed");
    assert!(first.node().events(job, "stalled").is_empty());
}

#[test]
fn nodes_are_named_as_slurm_names_them() {
    for (names, list) in [(["gpu_a1", "gpu_a2"], "gpu_a[1-2]"), (["n099", "n100"], "n[099-100]")] {
        let (sites @ [first, second], id) = (&Site::pair(names, list, || ()), new_id());
        allocate(sites, id, list, "iostall");
        second.start_step(id, "0", "exec workload write");
        first.start_step(id, "batch", "exec sleep 1000");
        wait_timeouts(2.0);
        assert!(sites.iter().all(|site| site.node().events(&id.to_string(), "stalled").is_empty()));
        second.job.dir.write("stop", "");
        first.node().wait_for_event(&id.to_string(), "killed");
    }
}

#[test]
fn progress_on_another_node_during_the_notice_withdraws_the_kill() {
    let (sites @ [first, second], id) = (&pair(), new_id());
    allocate(sites, id, BOTH, "iostall");
    let record = first.commands.join(&format!("admin_comment-{id}"));
    second.start_step(id, "0", &format!("until [ -e {} ]; do sleep 0.1; done; exec workload write", record.display()));
    first.start_step(id, "batch", "exec sleep 1000");
    first.node().wait_for_event(&id.to_string(), "withdrawn");
    second.job.dir.write("stop", "");
    first.node().wait_for_event(&id.to_string(), "killed");
}

#[test]
fn ranks_that_may_have_been_started_over_ssh_are_unknown() {
    let (sites @ [first, second], id) = (&pair(), new_id());
    allocate(sites, id, BOTH, "iostall:on-busy=kill");
    first.start_step(id, "batch", "ln -s /bin/sleep ssh; exec ./ssh 1000");
    first.reports(id, "remote-processes", "remote shell");
    second.start_step(id, "extern", "exec workload beat 0 0");
    first.node().wait_for_event(&id.to_string(), "killed");
}

#[test]
fn processes_of_the_job_outside_its_cgroup_on_another_node_are_unknown() {
    let sites @ [first, second] = &pair();
    for (program, cause) in [("orted", "outside Slurm's cgroups"), ("slurmstepd", "its cgroup cannot be found")] {
        let id = new_id();
        let stray = Job::on(second.node()).owned_by(if program == "orted" { 70_000 + id } else { 0 });
        // It is in a scope of that node, so that the first, on the same machine, does not take it for its own.
        let below = if program == "orted" { "" } else { "n2_slurmstepd.scope/elsewhere" };
        let start = format!("exec -a 'slurmstepd: [{id}.0]' ./{program} 1000");
        stray.start_in(below, &format!("ln -s /bin/sleep {program}; exec bash -c \"{start}\""));
        allocate(sites, id, BOTH, "iostall");
        first.start_step(id, "batch", "exec sleep 1000");
        first.node().wait_for_event(&id.to_string(), "stalled");
        assert_has(first.node().report(&id.to_string())["message"].as_str().unwrap(), cause);
        assert_eq!(first.node().report(&id.to_string())["outcome"], "report");
        drop(stray);
        first.node().wait_for_event(&id.to_string(), "killed");
    }
}

#[test]
fn an_outage_on_another_node_holds_the_kill_and_costs_the_controller_one_message() {
    let (sites @ [first, second], id) = (&Site::pair(["n1", "n2"], BOTH, unshare_mounts), new_id());
    let mount = Fuse::of_node(&second.job.dir.join("network"));
    mount.set_down(true);
    second.job.start("exec sleep 1000").watch(&["--on-stall", "report"]).wait_for_event("unknown");
    allocate(sites, id, BOTH, "iostall");
    second.start_step(id, "0", "exec sleep 1000");
    first.start_step(id, "batch", "exec sleep 1000");
    first.reports(
        id,
        "other-node",
        &format!("n2: a mount of this node does not answer ({})", mount.mounted.0.display()),
    );
    wait_timeouts(2.0);
    assert_eq!([first.calls(""), second.calls("")], [1, 0]);
    mount.set_down(false);
    first.node().wait_for_event(&id.to_string(), "killed");
}

#[test]
fn a_blocked_follower_tells_slurm_nothing() {
    let (sites @ [first, second], id) = (&pair(), new_id());
    let fuse = Fuse::dead(&second.job.dir.join("dead"));
    allocate(sites, id, BOTH, "iostall:blocked-timeout=1x");
    second.start_step(id, "0", "sync dead/file 2> /dev/null; exec sleep 1000");
    first.start_step(id, "batch", "exec sleep 1000");
    second.node().wait_for_event(&id.to_string(), "stalled");
    wait_timeouts(1.0);
    assert_eq!(first.calls("notify") + second.calls(""), 0);
    drop(fuse);
    first.node().wait_for_event(&id.to_string(), "killed");
}

#[test]
fn a_job_that_recovers_while_the_controller_is_slow_gets_neither_signal_nor_requeue() {
    for comment in ["iostall:signal=USR1,grace=1s", "iostall:on-stall=requeue"] {
        let (sites @ [first, second], id) = (&pair(), new_id());
        // The first query after the notice starts the job's work, and takes its time.
        first.commands.write("before", format!("[ ! -e admin_comment-{id} ] || [ -e go ] || {{ touch go; sleep 4; }}"));
        allocate(sites, id, BOTH, comment);
        let go = first.commands.join("go");
        second.start_step(id, "0", &format!("until [ -e {} ]; do sleep 0.1; done; exec workload write", go.display()));
        first.start_step(id, "batch", "exec sleep 1000");
        first.node().wait_for_event(&id.to_string(), "withdrawn");
        assert_eq!(first.calls("scancel") + first.calls("scontrol requeue"), 0);
        second.job.dir.write("stop", "");
        first.node().wait_for_event(&id.to_string(), "killed");
    }
}

#[test]
fn the_grace_time_starts_when_the_signal_has_been_delivered() {
    let (sites @ [first, _], id) = (&pair(), new_id());
    first.commands.script("scancel", "sleep 4");
    allocate(sites, id, BOTH, "iostall:signal=USR1,grace=3s");
    first.start_step(id, "batch", "trap 'echo > saved' USR1; while :; do sleep 0.1; done");
    first.node().wait_for_event(&id.to_string(), "killed");
    assert!(first.job.dir.has("saved"));
}

#[test]
fn a_node_that_knows_only_its_own_step_asks_slurm_who_leads_before_a_set() {
    let (sites @ [first, second], id) = (&pair(), new_id());
    let comment = ("SLURM_JOB_COMMENT", "iostall:1h");
    first.prolog(id, &[comment, ("SLURM_NODELIST", BOTH), ("SLURM_JOB_NUM_NODES", "2")]);
    second.prolog(id, &[comment, ("SLURM_NODELIST", "n2"), ("SLURM_JOB_NUM_NODES", "2")]);
    let set = || second.node().cli(&["set", "--job", &id.to_string(), "-t", "2h"]);
    let timeouts = || sites.each_ref().map(|site| site.node().status(&id.to_string())["timeout_seconds"].clone());
    second.commands.write("instead", "exit 1");
    set().exits(1, "nothing was changed");
    assert_eq!(timeouts(), [3600.0; 2]);
    std::fs::remove_file(second.commands.join("instead")).unwrap();
    wait_until("the daemon's pause after a failed call to be over", || set().status.success());
    assert_eq!(timeouts(), [7200.0; 2]);
}

#[test]
fn a_node_that_still_has_an_earlier_run_gives_the_next_none_of_its_changes() {
    let (sites @ [first, second], id) = (&pair(), new_id());
    allocate(sites, id, BOTH, "iostall:1h");
    first.node().cli(&["set", "--job", &id.to_string(), "-t", "2h"]).ok();
    let uid = (70_000 + id).to_string();
    let start_next_run = |site: &Site| {
        site.commands.write("RestartCnt", "1");
        site.prolog(id, &[("SLURM_NODELIST", BOTH), ("SLURM_JOB_UID", &uid), ("SLURM_JOB_RESTART_COUNT", "1")]);
    };
    start_next_run(first);
    first.start_step(id, "batch", "exec sleep 1000");
    assert_eq!(first.node().wait_for_event(&id.to_string(), "unknown")["reason"], "other-node");
    assert_eq!(second.node().status(&id.to_string())["timeout_seconds"], 7200.0);
    start_next_run(second);
    first.node().wait_for_event(&id.to_string(), "killed");
}

#[test]
fn only_the_first_component_of_a_heterogeneous_job_can_be_changed() {
    let site = Site::new(|_| String::new());
    site.commands.write("HetJobID", "1");
    for id in [1, 2] {
        site.prolog(id, &[("SLURM_HET_JOB_ID", "1"), ("SLURM_JOB_COMMENT", "iostall:timeout=1h,scope=lead")]);
        site.start_step(id, "batch", "exec sleep 1000");
    }
    site.node().cli(&["set", "--job", "2", "-t", "2h"]).exits(1, "only the first component");
    site.node().cli(&["set", "--job", "1", "-t", "2h"]).ok();
    assert_eq!(["1", "2"].map(|id| site.node().status(id)["timeout_seconds"].clone()), [7200.0, 3600.0]);
}
