//! Any scheduler's hooks get one verdict across nodes from `iostall watch --nodes`, here with two real daemons.

use iostall_tests::*;

/// The same job on the nodes n1 and n2.
pub fn pair() -> [Job; 2] {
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

pub const BOTH: [&str; 2] = ["--nodes", "n[1-2]"];

/// A command line that notes what it is told in the file `told`.
fn recorder(job: &Job) -> String {
    let line = "$IOSTALL_EVENT $IOSTALL_OUTCOME $IOSTALL_JOB: $IOSTALL_MESSAGE";
    format!("echo \"{line}\" >> {}", job.dir.join("told").display())
}

#[track_caller]
pub fn all_die(jobs: &[Job; 2]) {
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
    follower.finish("iostall set -t $T").ok();
    all_die(jobs);
    assert!(jobs.iter().all(|job| job.dir.has("saved")));
}

fn timeouts(jobs: &[Job; 2]) -> [f64; 2] {
    jobs.each_ref().map(|job| job.status()["timeout_seconds"].as_f64().unwrap())
}

fn silent_pair(flags: &[&str]) -> [Job; 2] {
    let jobs = pair();
    for job in &jobs {
        job.start("exec sleep 1000").watch(&[&BOTH[..], flags].concat());
    }
    jobs
}

#[test]
fn a_set_on_either_node_holds_on_both() {
    for setter in [0, 1] {
        let jobs = &silent_pair(&["-t", "1h"]);
        assert_eq!(jobs[1 - setter].finish("iostall set -t 2h --on-busy report").exits(0, "").stderr, "");
        assert_eq!(timeouts(jobs), [7200.0; 2]);
        assert_eq!(jobs[setter].finish("iostall set -t $T --ignore top --signal TERM").exits(0, "").stderr, "");
        all_die(jobs);
    }
}

#[test]
fn so_does_a_pattern() {
    let jobs @ [lead, follower] = &silent_pair(&["-t", "1h"]);
    lead.finish("iostall set -t $((20 * T)) --fatal 'lost rank'").ok();
    follower.start("echo lost rank 3 > log; exec sleep 1000");
    all_die(jobs);
    assert_eq!(lead.report()["reason"], "fatal-output");
}

#[test]
fn the_longest_timeout_from_the_library_holds_until_that_node_gives_it_up() {
    let jobs @ [lead, follower] = &silent_pair(&["--startup", &seconds(4 * timeout())]);
    for job in jobs {
        crate::library::build_user(&job.dir);
    }
    // A program that was written for io-watchdog does not look whether the call has worked.
    lead.node.kill();
    assert_eq!(follower.finish("./user set 5000 get").ok(), "set 0\nget 0 5000\n");
    lead.node.start(&[]);
    lead.finish("./user set 5000 set 1; iostall set --grace 1s").ok();
    lead.lives_for(6.0);
    follower.finish("./user set 1").ok();
    all_die(jobs);
}

#[test]
fn only_a_set_that_lowers_the_timeout_takes_the_place_of_the_librarys_on_another_node() {
    let jobs @ [lead, follower] = &silent_pair(&["-t", "1h"]);
    crate::library::build_user(&follower.dir);
    follower.finish("./user set 9000").ok();
    for (longer, shared) in [("1h", 3600.0), ("2h", 7200.0)] {
        lead.finish(&format!("iostall set -t {longer}")).ok();
        assert_eq!(timeouts(jobs), [shared, 9000.0]);
    }
    lead.finish("iostall set -t $T").ok();
    all_die(jobs);
    assert_has(follower.wait_for_event("changed")["message"].as_str().unwrap(), "have been set: timeout");
}

#[test]
fn a_set_that_cannot_reach_the_lead_is_refused() {
    let jobs @ [lead, follower] = &silent_pair(&["-t", "1h"]);
    follower.finish("iostall set --action /bin/true").exits(1, "action must be set on the job's lead, n1");
    lead.finish("iostall set --action /bin/true").ok();
    follower.finish("iostall set --scope lead").ok();
    follower.finish("iostall set -t 2h").ok();
    assert_eq!(timeouts(jobs), [7200.0; 2]);
    lead.node.kill();
    follower.finish("iostall set -t 3h --signal USR1").exits(1, "so nothing was changed");
    lead.node.start(&[]);
    assert_eq!(timeouts(jobs), [7200.0; 2]);
}

#[test]
fn a_node_that_was_down_or_joins_late_gets_the_changes() {
    let jobs @ [lead, follower] = &pair();
    let flags = [&BOTH[..], &["-t", "1h"]].concat();
    lead.start("exec sleep 1000").watch(&flags).finish("iostall set -t 2h").ok();
    follower.start("exec sleep 1000").watch(&flags);
    wait_until("the late node to have the change", || timeouts(jobs) == [7200.0; 2]);

    follower.node.kill();
    lead.finish("iostall set -t 3h").exits(0, "n2 did not answer, and gets the change later");
    follower.node.start(&[]);
    wait_until("the restarted node to have the change", || timeouts(jobs) == [10_800.0; 2]);

    // The follower cannot ask as it starts, so the lead gives it the change when that is back.
    follower.node.kill();
    lead.finish("iostall set -t $T").ok();
    lead.node.kill();
    follower.node.start(&[]);
    wait_timeouts(1.0);
    lead.node.start(&[]);
    all_die(jobs);
}

#[test]
fn a_lead_that_has_lost_a_change_only_reports_until_it_is_made_again() {
    let jobs @ [lead, follower] = &silent_pair(&["-t", "1h"]);
    follower.finish("iostall set -t 2h").ok();
    lead.node.cli(&["unwatch", &lead.name]).ok();
    lead.watch(&BOTH);
    lead.finish("iostall set --grace 1s").exits(0, "until you set timeout again");
    assert_eq!(timeouts(jobs), [timeout().as_secs_f64(), 7200.0]);
    lead.lives_for(3.0);
    lead.finish("iostall set -t $T").ok();
    all_die(jobs);
}

#[test]
fn so_does_one_that_judges_the_job_by_its_own_node() {
    let flags = ["--scope", "lead"];
    let jobs @ [lead, follower] = &silent_pair(&[&flags[..], &["-t", "1h"]].concat());
    follower.finish("iostall set -t 2h").ok();
    lead.node.cli(&["unwatch", &lead.name]).ok();
    lead.watch(&[&BOTH[..], &flags].concat()).is_only_reported();
    assert_eq!(lead.wait_for_event("unknown")["reason"], "policy");
    lead.finish("iostall set -t $T").ok();
    all_die(jobs);
}

#[test]
fn a_new_lead_takes_nothing_from_the_last_run_and_its_own_set_stays() {
    let jobs @ [lead, follower] = &silent_pair(&["-t", "1h"]);
    for shorter in ["30m", "20m", "10m"] {
        lead.finish(&format!("iostall set -t {shorter}")).ok();
    }
    lead.node.cli(&["unwatch", &lead.name]).ok();
    lead.watch(&[&BOTH[..], &["-t", "3h"]].concat()).finish("iostall set --grace 1s").ok();
    assert_eq!(timeouts(jobs), [10_800.0, 600.0]);

    follower.node.kill();
    lead.finish("iostall set -t 9h").exits(0, "n2 did not answer");
    lead.finish("iostall set -t 9h").exits(0, "n2 did not answer");
    follower.node.start(&[]);
    wait_until("the follower to have the later change", || timeouts(jobs) == [32_400.0; 2]);
}

#[test]
fn a_set_that_is_repeated_holds_on_a_node_that_was_watched_again() {
    let jobs @ [_, follower] = &silent_pair(&["-t", "1h"]);
    follower.finish("iostall set -t 2h").ok();
    follower.watch(&[&BOTH[..], &["-t", "5h"]].concat());
    assert_eq!(timeouts(jobs), [7200.0, 18_000.0]);
    follower.finish("iostall set -t 2h").ok();
    assert_eq!(timeouts(jobs), [7200.0; 2]);
}

#[test]
fn nodes_with_different_policies_only_report_until_the_key_is_set() {
    let jobs @ [lead, follower] = &pair();
    follower.start("exec sleep 1000").watch(&[&BOTH[..], &["--target", "sleep"]].concat());
    lead.start("exec sleep 1000").watch(&BOTH).is_only_reported();
    assert_eq!(lead.wait_for_event("unknown")["reason"], "policy");
    assert_has(lead.report()["message"].as_str().unwrap(), "different policies");
    follower.finish("iostall set --target none").ok();
    all_die(jobs);
}

#[test]
fn many_ranks_can_make_the_same_change_at_once() {
    let jobs = &silent_pair(&["-t", "1h"]);
    let script = "for rank in $(seq 32); do iostall set -t 2h || echo failed & done; wait";
    let running = jobs.each_ref().map(|job| job.spawn(script));
    assert_eq!(running.map(|ranks| ranks.finish().ok()), ["", ""]);
    assert_eq!(timeouts(jobs), [7200.0; 2]);
}

#[test]
fn a_leads_kill_does_not_reach_the_next_run_on_another_node() {
    for (is_watched_again, is_daemon_down) in [(true, false), (false, false), (false, true)] {
        let flags = ["--wait", "--signal", "TERM", "--grace", &seconds(5 * timeout())];
        let [lead, follower] = &silent_pair(&flags);
        lead.wait_for_event("killing");
        wait_until("the first run to end", || follower.cgroup.processes().is_empty());
        if is_daemon_down {
            follower.node.kill();
        } else if !is_watched_again {
            follower.wait_for_event("pending");
        }
        follower.start("exec workload write");
        if is_daemon_down {
            follower.node.start(&[]);
        }
        if is_watched_again {
            follower.watch(&[&BOTH[..], &flags].concat());
        }
        let note = lead.wait_for_event("signal-missed");
        assert_has(note["message"].as_str().unwrap(), "have started since the job was judged");
        follower.assert_alive();
    }
}

#[test]
fn a_follower_records_the_leads_kill_and_does_not_count_it() {
    let jobs @ [lead, follower] = &silent_pair(&[]);
    all_die(jobs);
    assert_eq!(follower.wait_for_event("killed")["reason"], "lead");
    let kills = [lead, follower].map(|job| job.node.metric("iostall_kills_total{reason=\"no-io\"}"));
    assert_eq!(kills, [Some(1.0), Some(0.0)]);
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
