use std::panic::{AssertUnwindSafe, catch_unwind};

use super::cluster::{Cluster, JOBS_PER_SEED, NODES};
use super::facts::Kind;
use super::log::Entry;
use super::oracle::Harm;
use super::tally::Tally;
use crate::Core;
use crate::mutation::{SWITCHED_OFF, Safeguard};

const SEED_VARIABLE: &str = "IOSTALL_SIMULATION_SEED";
const SEEDS: u64 = (100_000 / JOBS_PER_SEED) as u64;

/// What must have happened besides every kind of fact, or the simulation has stopped reaching it.
const REQUIRED: &[&str] = &[
    "role Alone",
    "role Scheduled",
    "role Lead",
    "role Follower",
    "role Isolated",
    "answers after their poll",
    "answers out of order",
    "changes of back end",
    "node lists corrected",
    "requeues",
    "rests",
    "stale runs dropped",
    "fatal lines of an earlier run",
    "I/O while the probes were detached",
    "I/O provoked by actions",
    "warnings",
    "verdict NoIo",
    "verdict FailedToStart",
    "verdict BlockedInStorage",
    "verdict Repeating",
    "verdict NoProgress",
    "verdict FatalOutput",
    "verdict Idle",
    "notices of idleness",
    "notice Repeating",
    "notice Delegating",
    "notice Waiting",
    "notice Unknown",
    "report Busy",
    "report PatternUnmatched",
    "report Unknown(Output)",
    "report Policy",
    "report DryRun",
    "report Disarmed",
    "report TargetUnmatched",
    "report TargetOverflows",
    "report PartOfJob",
    "report NodeRestrained",
    "report Unknown(Route)",
    "report Unknown(Probes)",
    "report Unknown(Mount)",
    "report Unknown(Processes)",
    "report Unknown(RemoteProcesses)",
    "report Unknown(Scheduler)",
    "report Unknown(NodeLost)",
    "report Unknown(OtherNode)",
    "report Unknown(Policy)",
    "verdicts on leftovers",
    "orders obeyed",
    "orders declined",
    "withdrawn Busy",
    "withdrawn Recovered",
    "withdrawn ClockRestarted",
    "withdrawn DaemonLapsed",
    "withdrawn SchedulerFailed",
    "signals",
    "last check Protected",
    "last check RunIsOver",
    "last check SchedulerUnreachable",
    "ended by Kill",
    "ended by Requeue",
    "left to run out of time",
];

/// A panic counts as a violation too, so that its seed is named.
fn play(seed: u64, prepare: impl FnOnce(&mut Cluster)) -> Cluster {
    let mut cluster = Cluster::new(seed);
    prepare(&mut cluster);
    if catch_unwind(AssertUnwindSafe(|| cluster.play())).is_err() {
        cluster.violation = Some("a panic".into());
    }
    cluster.violation = cluster.violation.map(|what| format!("{SEED_VARIABLE}={seed} fails: {what}"));
    cluster
}

fn play_with_log(seed: u64) -> (Vec<Entry>, Option<String>) {
    let cluster = play(seed, |cluster| cluster.log = Some(Vec::new()));
    (cluster.log.unwrap(), cluster.violation)
}

fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

#[test]
fn no_healthy_job_is_killed_and_no_hung_one_is_missed() {
    if let Some(seed) = number_in(SEED_VARIABLE) {
        let (log, violation) = play_with_log(seed);
        log.iter().for_each(|entry| println!("{entry}"));
        return assert_eq!(violation, None);
    }
    let (mut tally, mut violations) = (Tally::default(), Vec::new());
    for seed in 0..number_in("IOSTALL_SIMULATION_SEEDS").unwrap_or_default().max(SEEDS) {
        let cluster = play(seed, |_| {});
        tally.add(cluster.tally);
        violations.extend(cluster.violation);
    }
    println!("{tally}");
    assert!(violations.is_empty(), "{} seeds fail:\n{}", violations.len(), violations.join("\n"));
    assert!(tally.jobs >= 100_000);
    for kind in Kind::ALL {
        assert!(tally.facts[*kind as usize] >= 10, "too few facts of the kind {kind:?}");
    }
    for what in REQUIRED {
        assert!(tally.of(what) >= 10, "too few of: {what}");
    }
}

/// The worst that comes of doing without a safeguard.
fn harm_without(safeguard: Safeguard) -> Harm {
    match safeguard {
        // The confirmation before the first signal withdraws these verdicts.
        Safeguard::PeerTimeout | Safeguard::NodesInDoubt => Harm::WrongVerdict,
        // Work that has not been measured counts as work, so a job that has none is reported as busy.
        Safeguard::FreshWork => Harm::WrongReport,
        _ => Harm::WrongKill,
    }
}

#[test]
fn it_fails_without_any_one_safeguard() {
    let goes_unnoticed = |&safeguard: &Safeguard| {
        let violation_in = |seed| play(seed, |it| it.looks_only_for = Some(harm_without(safeguard))).violation;
        SWITCHED_OFF.set(Some(safeguard));
        let found = (0..SEEDS).find_map(|seed| Some((seed, violation_in(seed)?)));
        SWITCHED_OFF.set(None);
        let Some((seed, violation)) = found else { return true };
        println!("without {safeguard:?}: {violation}");
        assert_eq!(violation_in(seed), None, "it fails with {safeguard:?} too");
        false
    };
    let unnoticed: Vec<_> = Safeguard::ALL.iter().copied().filter(goes_unnoticed).collect();
    assert!(unnoticed.is_empty(), "the simulation passes without {unnoticed:?}");
}

#[test]
fn a_seed_always_gives_the_same_log() {
    let text = |seed| play_with_log(seed).0.iter().map(Entry::to_string).collect::<Vec<_>>();
    let first = text(1);
    assert!(first == text(1));
    assert!(first != text(2));
}

#[test]
fn logged_events_give_a_new_core_the_same_effects() {
    for seed in 0..10 {
        let mut cores = [const { None }; NODES];
        for entry in play_with_log(seed).0 {
            match entry {
                Entry::Boot { now, node, config, coverage, disarmed } => {
                    cores[node] = Some(Core::new(config, coverage, disarmed, now));
                }
                Entry::Handled { now, node, event, effects } => {
                    assert_eq!(cores[node].as_mut().unwrap().handle(event, now), effects, "seed {seed} at {now:?}");
                }
                Entry::Fact { .. } => {}
            }
        }
    }
}

#[test]
#[ignore = "prints a digest of all effects, to compare two builds"]
fn print_digest() {
    use std::hash::{DefaultHasher, Hash, Hasher};
    for seed in 0..number_in("IOSTALL_SIMULATION_SEEDS").unwrap_or(SEEDS) {
        let mut digest = DefaultHasher::new();
        for entry in play_with_log(seed).0 {
            if let Entry::Handled { now, node, effects, .. } = entry {
                (now.0, node, format!("{effects:?}")).hash(&mut digest);
            }
        }
        println!("seed {seed}: {:016x}", digest.finish());
    }
}
