//! What a job's owner can do, and what a site and other users keep them from.

use iostall_tests::*;

#[test]
fn a_pause_from_inside_holds_until_it_runs_out() {
    let job = Job::shared().owned_by(ANN);
    job.watch(&[]).start("iostall pause $((3 * T)); exec sleep 1000").wait_for_state("paused");
    job.lives_for(2.5).is_killed();
}

#[test]
fn resume_ends_a_pause_with_a_whole_timeout() {
    let job = Job::shared().owned_by(ANN);
    job.watch(&[]).start("iostall pause 1h; exec sleep 1000").wait_for_state("paused");
    job.lives_for(1.5).dies_a_timeout_after(|| _ = job.node.cli_as(ANN, &["resume", "--job", &job.name]).ok());
}

#[test]
fn a_shorter_timeout_restarts_the_clock() {
    let job = Job::shared().owned_by(ANN);
    job.watch(&[]).start("iostall set -t 1h; exec sleep 1000").lives_for(2.0);
    assert_eq!(job.status()["timeout_seconds"], 3600.0);
    job.dies_a_timeout_after(|| _ = job.node.cli_as(ANN, &["set", "--job", &job.name, "-t", &seconds(timeout())]).ok());
}

#[test]
fn one_user_can_neither_see_nor_change_anothers_job() {
    let job = Job::shared().owned_by(ANN);
    job.start("exec sleep 1000").watch(&["-t", "1h"]);
    let (node, name) = (&job.node, job.name.as_str());
    for listing in ["status", "events", "metrics"] {
        assert_has(&node.cli_as(ANN, &[listing]).ok(), name);
        assert!(!node.cli_as(BOB, &[listing]).ok().contains(name), "{listing}");
    }
    for change in [
        &["status", name][..],
        &["ping", "--job", name],
        &["pause", "1h", "--job", name],
        &["resume", "--job", name],
        &["set", "-t1", "--job", name],
    ] {
        node.cli_as(BOB, change).exits(1, "you have no job");
    }
    for roots in [&["unwatch", name][..], &["watch", "x", "--cgroup", job.cgroup.name()], &["arm"], &["disarm"]] {
        node.cli_as(ANN, roots).exits(1, "only root");
    }
    node.cli_as(ANN, &["ping"]).exits(1, "not in a watched job");
    assert_eq!(
        (job.status()["state"].as_str(), job.status()["timeout_seconds"].as_f64()),
        (Some("running"), Some(3600.0))
    );
}

#[test]
fn a_site_caps_times_and_forbids_opting_out() {
    let node = Node::with("[limits]\nmax-timeout = '2h'\nmax-pause = '10m'\nallow-opt-out = false");
    let job = Job::on(&node).owned_by(ANN);
    job.watch(&["-t", "1h"]);
    for over in ["set -t 3h", "set --startup 3h", "set --grace 1d", "pause 11m"] {
        job.finish(&format!("iostall {over}")).exits(1, "over this site's limit");
    }
    for opting_out in ["--on-stall report", "--target nothing"] {
        job.finish(&format!("iostall set {opting_out}")).exits(1, "does not let jobs opt out");
    }
    job.finish("iostall run -t 3h -- true").exits(125, "over this site's limit");
    job.finish("iostall set -t 2h && iostall pause 10m").ok();
    node.cli(&["set", "--job", &job.name, "-t", "5h"]).ok();
    assert_eq!(job.status()["timeout_seconds"], 18000.0);
}

#[test]
fn an_owner_may_go_back_to_what_the_site_grants_and_no_further() {
    let node = Node::with("[limits]\nallow-opt-out = false\nmax-timeout = '2h'");
    let job = Job::on(&node).owned_by(ANN);
    job.watch(&["-t", "5h"]);
    job.finish("iostall set --on-busy kill --on-repeat kill --on-blocked kill -t 1h").ok();
    node.restart();
    job.finish("iostall set --on-busy report --on-repeat notify --on-blocked report -t 5h").ok();
    job.finish("iostall set --progress never --launch-timeout 1h").ok();
    job.finish("iostall set --launch-timeout none").exits(1, "does not let jobs opt out");
}

#[test]
fn an_owner_cannot_drop_the_on_busy_of_the_site_or_of_root() {
    let [by_site, by_watch, by_set] = ["policy.on-busy = 'kill'", "", ""]
        .map(|policy| Job::on(&Node::with(&format!("{policy}\nlimits.allow-opt-out = false"))).owned_by(ANN));
    by_site.watch(&["-t", "1h"]);
    by_watch.watch(&["-t", "1h", "--on-busy", "kill"]);
    by_set.watch(&["-t", "1h"]).node.cli(&["set", "--job", &by_set.name, "--on-busy", "kill"]).ok();
    for job in [by_site, by_watch, by_set] {
        job.finish("iostall set --on-busy kill").ok();
        job.finish("iostall set --on-busy report").exits(1, "does not let jobs opt out");
    }
}

#[test]
fn a_pause_says_which_job_it_cannot_reach() {
    let mut job = Job::shared();
    job.watch(&["-t", "1h"]);
    job.uid = ANN;
    job.finish("iostall run -- iostall pause 1h").exits(0, "an enclosing job belongs to another user");
    assert_ne!(job.status()["state"], "paused");
}

#[test]
fn one_user_cannot_take_all_the_name_filters() {
    let node = Node::with("");
    let [ann, bob] = [ANN, BOB].map(|uid| Job::on(&node).owned_by(uid));
    for index in 0..16 {
        ann.start(&format!("exec iostall run --ignore n{index} -- sh -c 'touch {index}; sleep 1000'"));
        ann.dir.wait_for(&index.to_string());
    }
    ann.finish("iostall run --ignore other -- true").exits(125, "16 different");
    ann.finish("iostall run --ignore n3 -- true").ok();
    bob.finish("iostall run --ignore other -- true").ok();
}
