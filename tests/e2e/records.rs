//! Figures, counts and messages say what happened.

use iostall_tests::*;

#[test]
fn a_suggestion_allows_the_silence_that_a_reported_run_ended_with() {
    let job = Job::on(&Node::with("")).owned_by(ANN);
    job.finish("iostall run -t $T --on-stall report -- sh -c 'echo a; sleep $((3 * T))'").exits(0, "Only reported");
    let events = job.node.cli(&["events", "--json"]).ok();
    let ended: serde_json::Value = serde_json::from_str(events.lines().last().unwrap()).unwrap();
    assert!(ended["longest_gap_seconds"].as_f64().unwrap() >= 2.9 * timeout().as_secs_f64(), "{ended}");
}

#[test]
fn a_rest_of_the_hooks_does_not_shorten_a_gap() {
    let node = Node::down("");
    node.start(&["--backend", "syscall"]);
    let job = Job::on(&node);
    // A single write could fall in another rest, and would leave the gap open.
    job.watch(&["-t", "50s"]).start("sleep 2; echo >> log; sleep 8; while :; do echo >> log; sleep 0.2; done");
    wait_until("the gap to end at its full length", || job.status()["longest_gap_seconds"].as_f64().unwrap() >= 7.9);
}

#[test]
fn doctors_trial_is_not_counted() {
    let node = Node::with("");
    let counts = || ["verdicts", "kills"].map(|name| node.metric(&format!("iostall_{name}_total{{reason=\"no-io\"}}")));
    assert_has(&node.cli(&["doctor"]).ok(), "was killed");
    assert_eq!(counts(), [Some(0.0); 2]);
    assert!(!node.cli(&["events"]).ok().contains("suggests"));
    Job::on(&node).start("exec sleep 1000").watch(&[]).is_killed();
    assert_eq!(counts(), [Some(1.0); 2]);
}

#[test]
fn a_run_that_cannot_be_requeued_says_that_it_is_killed() {
    let ran = Job::shared().finish("iostall run -t $T --on-stall requeue -- sleep 1000").exits(124, "Killing it");
    assert!(ran.stderr.contains("a stall will kill this one") && !ran.stderr.contains("Requeueing"), "{ran:?}");
}

#[test]
fn whatever_check_passes_works() {
    let names = |range: std::ops::Range<u32>| range.map(|it| format!("monitor-{it:02}")).collect::<Vec<_>>();
    let refused = [
        (format!("policy.ignore = {:?}", names(0..24)), "policy: "),
        (
            format!("policy.ignore = {:?}\n[[slurm.rule]]\npolicy.ignore = {:?}", names(0..12), names(12..24)),
            "slurm.rule 1: ",
        ),
        ("slurm.bin-dir = '/nowhere'".into(), "slurm.bin-dir: '/nowhere'"),
        ("policy.action = ['stakcs']".into(), "stakcs"),
    ];
    for (config, cause) in refused {
        Node::down(&config).cli(&["daemon", "--check", "--config", "iostall.toml"]).exits(1, cause);
    }
    let node = Node::with(&format!("policy.ignore = {:?}", names(0..20)));
    node.cli(&["daemon", "--check", "--config", "iostall.toml"]).ok();
    Job::on(&node).start("exec sleep 1000").watch(&[]).is_killed();
}
