//! A pod speaks for itself, or its owner pauses it with an annotation.

use iostall_tests::*;
use serde_json::Value;

use super::cluster::{Cluster, HANGS, Pod, live_for};

const UNTIL_STOP: &str = "until [ -e stop ]; do sleep 0.2; done";

#[test]
fn a_pause_from_before_the_daemon_knows_the_pod_holds_its_whole_gang() {
    let python = format!(
        "PYTHONPATH={} python3 -B -c 'import iostall, os, time
with iostall.paused(\"1h\"):
    while not os.path.exists(\"stop\"): time.sleep(0.2)
time.sleep(1000)'",
        source("integrations/python").display()
    );
    for script in [format!("set -e; iostall ping; iostall pause 1h; {UNTIL_STOP}; iostall resume; {HANGS}"), python] {
        let cluster = Cluster::start(2, "");
        let pod =
            |name, node| cluster.pod(name, node).labelled("iostall/gang", "a").annotated("iostall/gang-size", "2");
        let (lead, quiet) = (pod("a", 0).run(HANGS), pod("b", 1).start(&script));
        wait_timeouts(2.0);
        quiet.apply();
        live_for(4.0, &[&lead, &quiet]);
        quiet.stop_writing();
        [lead, quiet].iter().for_each(Pod::dies);
    }
}

#[test]
fn a_set_from_a_process_that_ends_before_the_daemon_knows_the_pod_is_not_lost() {
    let cluster = Cluster::start(1, "");
    let set = "python3 -B -c 'import iostall, os; open(\"asked\", \"w\"); iostall.set(timeout=\"1h\"); os._exit(0)'";
    let pod = cluster
        .pod("trainer", 0)
        .start(&format!("PYTHONPATH={} {set}; {HANGS}", source("integrations/python").display()));
    pod.host.dir.wait_for(&pod.file("asked"));
    wait_timeouts(0.5);
    pod.apply();
    wait_until("the timeout", || pod.host.node.status(&pod.job_name())["timeout_seconds"] == 3600.0);
}

#[test]
fn pings_keep_a_pod_alive_also_after_a_restart_of_the_daemon() {
    let cluster = Cluster::start(1, "");
    let script = format!("until [ -e stop ]; do iostall ping 2> /dev/null; sleep 0.3; done; {HANGS}");
    let pod = cluster.pod("trainer", 0).asking("count=ping").run(&script);
    live_for(3.0, &[&pod]);
    pod.host.node.restart();
    live_for(3.0, &[&pod]);
    pod.stop_writing();
    pod.dies();
}

#[test]
fn root_in_a_pod_has_only_its_own_job_and_the_sites_limits() {
    let cluster = Cluster::start(1, "[limits]\nmax-pause = '1h'");
    let other = cluster.pod("other", 0).in_namespace("secret").asking("1h").run(HANGS);
    other.is_watched();
    let refused = "pause 2h,pause --job secret/other/main 1m,report secret/other/main,events,metrics,history,disarm,\
                   unwatch secret/other/main,set --action /bin/true";
    let tries: String =
        refused.split(',').map(|it| format!("iostall {it} >> said 2>&1 && echo {it} >> allowed\n")).collect();
    let script = format!("iostall set -t 2h; iostall status --json > status; : > allowed\n{tries}: > done; {HANGS}");
    let pod = cluster.pod("trainer", 0).asking("1h").run(&script);
    pod.host.dir.wait_for(&pod.file("done"));
    assert_eq!(pod.host.dir.read(&pod.file("allowed")), "");
    assert_has(&pod.host.dir.read(&pod.file("said")), "over this site's limit");
    let status: Value = serde_json::from_str(&pod.host.dir.read(&pod.file("status"))).unwrap();
    assert!(status.to_string().contains("7200") && !status.to_string().contains("secret"), "{status}");
}

#[test]
fn an_annotation_pauses_a_gang_until_it_is_removed() {
    let cluster = Cluster::start(2, "");
    let pod = |name, node| cluster.pod(name, node).labelled("iostall/gang", "a").annotated("iostall/gang-size", "2");
    let (lead, paused) = (pod("a", 0).run(HANGS), pod("b", 1).annotated("iostall/pause", " 1 h").run(HANGS));
    live_for(3.0, &[&lead, &paused]);
    paused.host.node.restart();
    live_for(3.0, &[&lead, &paused]);
    let paused = paused.not_asking().asking("on").annotated("iostall/gang-size", "2");
    paused.apply();
    [lead, paused].iter().for_each(Pod::dies);
}

#[test]
fn an_annotations_pause_ends_at_the_sites_limit_and_one_that_is_mistyped_is_a_pause_too() {
    let cluster = Cluster::start(1, "[limits]\nmax-pause = '6s'");
    let [long, mistyped] = [("long", "1h"), ("mistyped", "true")]
        .map(|(name, value)| cluster.pod(name, 0).annotated("iostall/pause", value).run(HANGS));
    live_for(2.0, &[&long, &mistyped]);
    assert_has(&long.wait_for_event("IOStallMistake"), "ends after 6s");
    long.dies();
    assert_has(&mistyped.wait_for_event("IOStallMistake"), "is paused for 6s");
}
