//! Any scheduler's hooks get one verdict across nodes from `iostall watch --nodes`, here with two real daemons.

use iostall_tests::*;

/// The same job on the nodes n1 and n2.
fn pair() -> [Job; 2] {
    let (ports, name) = ([free_port(), free_port()], unique("job"));
    [0, 1].map(|index| {
        let node = Node::down("");
        let table = format!(
            "[cluster]\nkey-file = '{}'\nnode = 'n{}'\nlisten = '127.0.0.1:{}'\naddresses.n{} = '127.0.0.1:{}'",
            node.dir.cluster_key(),
            index + 1,
            ports[index],
            2 - index,
            ports[1 - index]
        );
        node.dir.write("iostall.toml", table);
        node.start(&[]);
        let mut job = Job::on(&node);
        job.name.clone_from(&name);
        job
    })
}

const BOTH: [&str; 2] = ["--nodes", "n[1-2]"];

/// A command line that notes what it is told in the file `told`.
fn recorder(job: &Job) -> String {
    let line = "$IOSTALL_EVENT $IOSTALL_OUTCOME $IOSTALL_JOB: $IOSTALL_MESSAGE";
    format!("echo \"{line}\" >> {}", job.dir.join("told").display())
}

#[track_caller]
fn all_die(jobs: &[Job; 2]) {
    jobs[0].is_killed();
    wait_until("the other node's processes to die", || jobs[1].cgroup.processes().is_empty());
}

#[test]
fn one_writer_keeps_both_nodes_alive_and_then_they_end_together() {
    let jobs @ [lead, follower] = &pair();
    follower.start("exec workload write").watch(&[&BOTH[..], &["--notify", &recorder(follower)]].concat());
    lead.start("exec sleep 1000").watch(&[&BOTH[..], &["--notify", &recorder(lead)]].concat());
    lead.lives_for(3.0);
    lead.node.restart();
    lead.lives_for(2.0);
    assert_eq!(follower.status()["decided_by"], "n1");
    follower.dir.write("stop", "");
    all_die(jobs);
    assert_has(&lead.dir.read("told"), &format!("verdict kill {}: ", lead.name));
    assert!(!follower.dir.has("told"));
}

#[test]
fn only_the_owners_message_names_the_jobs_file() {
    let job = Job::shared();
    let notify = format!(
        "cd {}; echo \"$IOSTALL_MESSAGE\" > message; echo \"$IOSTALL_BRIEF\" > brief",
        job.dir.path().display()
    );
    job.watch(&["--notify", &notify]).start("sleep 0.2; echo 1 > patient.csv; exec sleep 1000").is_killed();
    assert_has(&job.dir.read("message"), "patient.csv");
    let brief = job.dir.read("brief");
    assert!(brief.contains("no I/O for") && !brief.contains("patient"), "{brief}");
}

#[test]
fn the_first_signal_reaches_both_nodes() {
    let jobs = &pair();
    for job in jobs.iter().rev() {
        job.start("trap 'echo > saved' USR1; while :; do sleep 0.1; done");
        job.watch(&[&BOTH[..], &["--signal", "USR1", "--grace", "3s"]].concat());
    }
    all_die(jobs);
    assert!(jobs.iter().all(|job| job.dir.has("saved")));
}

#[test]
fn a_first_signal_that_is_set_on_the_follower_takes_effect() {
    let jobs @ [_, follower] = &pair();
    for job in jobs {
        job.start("trap 'echo > saved' USR1; while :; do sleep 0.1; done").watch(&[&BOTH[..], &["-t", "1h"]].concat());
    }
    assert_eq!(follower.finish("iostall set --signal USR1 --grace 3s").exits(0, "").stderr, "");
    jobs.iter().for_each(|job| _ = job.finish("iostall set -t $T").ok());
    all_die(jobs);
    assert!(jobs.iter().all(|job| job.dir.has("saved")));
}

#[test]
fn a_set_that_needs_every_node_says_so_and_works_when_each_runs_it() {
    let jobs @ [lead, follower] = &pair();
    for job in jobs {
        job.start("exec sleep 1000").watch(&[&BOTH[..], &["-t", "1h"]].concat());
    }
    assert_eq!(follower.finish("iostall set -t 2h --on-busy report").exits(0, "").stderr, "");
    let set = "iostall set -t $T --ignore top --signal TERM";
    lead.finish(set).exits(0, "timeout, ignore changed on this node only");
    lead.lives_for(2.0);
    follower.finish(set).exits(0, "timeout, ignore changed on this node only");
    all_die(jobs);
}

#[test]
fn a_set_that_cannot_reach_the_lead_is_refused() {
    let jobs @ [lead, follower] = &pair();
    for job in jobs {
        job.start("exec sleep 1000").watch(&[&BOTH[..], &["-t", "1h"]].concat());
    }
    follower.finish("iostall set --action /bin/true").exits(1, "action must be set on the job's lead, n1");
    lead.finish("iostall set --action /bin/true").ok();
    follower.finish("iostall set --scope lead").ok();
    follower
        .finish("iostall set -t 2h")
        .exits(1, "timeout must be set on the job's lead, n1, and the job has scope=lead");
    assert_eq!(follower.status()["timeout_seconds"], 3600.0);
    lead.node.kill();
    follower.finish("iostall set --signal USR1").exits(1, "lead, n1, and it did not answer");
}

#[test]
fn the_end_program_ends_the_job_in_the_schedulers_way() {
    let jobs @ [lead, follower] = &pair();
    for job in [follower, lead] {
        let processes = jobs.each_ref().map(|it| format!("{}/cgroup.procs", it.cgroup.name())).join(" ");
        let end = format!("{}; kill $(cat {processes})", recorder(job));
        job.start("trap 'sleep 1; echo > asked; exit' TERM; sleep 1000 & wait");
        job.watch(&[&BOTH[..], &["--on-stall", "requeue", "--end", &end]].concat());
    }
    all_die(jobs);
    assert_has(&lead.dir.read("told"), &format!("end requeue {}: ", lead.name));
    assert!(jobs.iter().all(|job| job.dir.has("asked")) && !follower.dir.has("told"));
}

#[test]
fn a_node_that_does_not_watch_the_same_job_holds_off_the_kill() {
    let jobs @ [lead, follower] = &pair();
    follower.start("exec sleep 1000");
    lead.start("exec sleep 1000").watch(&BOTH).is_only_reported();
    assert_has(lead.report()["message"].as_str().unwrap(), "n2");

    // Each takes itself for the lead.
    follower.watch(&["--nodes", "n2,n1"]).is_only_reported();
    lead.assert_alive();
    follower.watch(&BOTH);
    all_die(jobs);
}

#[test]
fn a_node_on_which_the_cgroup_has_not_appeared_holds_off_the_kill() {
    let jobs @ [lead, follower] = &pair();
    follower.cgroup.destroy();
    follower.watch(&[&BOTH[..], &["--wait"]].concat());
    lead.start("exec sleep 1000").watch(&BOTH).is_only_reported();
    follower.start("exec sleep 1000");
    all_die(jobs);
}

#[test]
fn a_disarmed_node_spares_the_whole_job() {
    let jobs @ [lead, follower] = &pair();
    follower.node.cli(&["disarm"]).ok();
    follower.start("exec sleep 1000").watch(&BOTH);
    lead.start("exec sleep 1000").watch(&BOTH).is_only_reported();
    follower.assert_alive();
    follower.node.cli(&["arm"]).ok();
    all_die(jobs);
}

#[test]
fn a_mistaken_list_or_program_is_refused() {
    let [job, _] = &pair();
    let mistakes = [
        (["--nodes", "n[2-3]"], "this node, 'n1', is not among the nodes"),
        (["--nodes", "n[1-"], "nodes: "),
        (["--end", " "], "end: give a program"),
        (["--notify", "no-such-program"], "notify: "),
    ];
    for (flags, text) in mistakes {
        job.node.cli(&[&["watch", &job.name, "--cgroup", job.cgroup.name()], &flags[..]].concat()).exits(1, text);
    }
    assert!(job.status().is_null());
}

#[test]
fn a_run_that_is_watched_during_the_last_ones_grace_time_does_not_get_its_kill() {
    let job = Job::shared();
    job.start("exec sleep 1000").watch(&["--wait", "--signal", "TERM", "--grace", "6s", "--end", &recorder(&job)]);
    job.wait_for_event("killing");
    wait_until("the first run to end", || job.cgroup.processes().is_empty());
    job.start("exec workload write").watch(&["--wait"]);
    wait_timeouts(5.0);
    job.assert_alive();
    job.dir.write("stop", "");
    wait_until("the second run to die", || job.cgroup.processes().is_empty());
}
