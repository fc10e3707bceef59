use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

const HOUR: f64 = 3600.0;

fn stall(recovered: bool, killed: bool) -> Value {
    json!([{"reason": "no-io", "outcome": "report", "activity": "asleep", "after_seconds": 0, "silence_seconds": HOUR,
        "unknown": null, "killed": killed, "recovered": recovered}])
}

/// `gap` and `last` are in hours.
fn record(run: &str, gap: f64, last: f64, more: Value) -> JobRecord {
    let mut fields = json!({"format": 1, "time": "2026-01-02T00:00:00Z", "job": run, "run": run, "node": "n1",
        "leads": true, "run_seconds": 20.0 * HOUR, "longest_gap_seconds": gap * HOUR, "activity": "asleep",
        "final_silence_seconds": last * HOUR});
    more.as_object().unwrap().iter().for_each(|(key, value)| fields[key] = value.clone());
    serde_json::from_value(fields).unwrap()
}

fn summarise(records: impl IntoIterator<Item = JobRecord>, hours: &[u64]) -> Summary {
    let mut collector = Collector::new(Some(By::Partition), None);
    records.into_iter().for_each(|record| collector.add(record).unwrap());
    collector.finish(&hours.iter().map(|it| Duration::from_hours(*it)).collect::<Vec<_>>())
}

fn outcomes(row: &Row) -> Vec<(u64, u64, u64, f64)> {
    row.trials.iter().map(|it| (it.healthy_killed, it.hung_killed, it.unsure_killed, it.saved_node_hours)).collect()
}

#[test]
fn a_hang_a_long_gap_and_quiet_work_are_told_apart() {
    let records = [
        record("hung", 0.1, 10.0, json!({"verdicts": stall(false, false), "succeeded": false, "node_count": 2})),
        record("gap", 1.5, 0.0, json!({"verdicts": stall(true, false), "recovered": true})),
        record("computes", 0.1, 3.0, json!({"succeeded": true, "final_idle_seconds": 1, "longest_idle_seconds": 9})),
        record(
            "killed",
            0.1,
            1.0,
            json!({"verdicts": stall(false, true), "end": "killed", "time_left_seconds": 5.0 * HOUR}),
        ),
        record("unsure", 0.1, 1.2, json!({})),
        record("step", 9.0, 0.0, json!({"within": "gap"})),
    ];
    let Summary { total, caveats, .. } = summarise(records, &[1, 2]);
    assert_eq!([total.jobs, total.stalled, total.recovered, total.killed], [5, 3, 1, 1]);
    assert_eq!([total.wasted_node_hours, total.saved_node_hours], [21.0, 5.0]);
    assert_eq!(outcomes(&total), [(2, 2, 1, 23.0), (1, 2, 1, 23.0), (1, 2, 0, 20.0), (0, 2, 0, 20.0)]);
    assert_eq!(total.safe_trial().unwrap().timeout_seconds, 2.0 * HOUR);
    assert!(caveats.iter().any(|it| it.starts_with("1 job: left out")), "{caveats:?}");
}

#[test]
fn a_gap_that_a_rest_may_have_lengthened_is_unsure() {
    let records = [0, 30].map(|error| record(&error.to_string(), 1.001, 0.0, json!({"gap_error_seconds": error})));
    let total = summarise(records, &[1]).total;
    assert_eq!(outcomes(&total)[0], (1, 0, 1, 0.0));
    assert!(total.safe_trial().is_none());
}

#[test]
fn a_job_counts_once_whatever_its_nodes_copies_and_amendments() {
    let lead = record("7", 0.1, 3.0, json!({"verdicts": stall(false, false), "node_count": 2}));
    let amended = JobRecord { succeeded: Some(true), recovered: true, amends: true, ..lead.clone() };
    let follower = record("7", 0.0, 20.0, json!({"node": "n2", "leads": false, "node_count": 2}));
    let total = summarise([amended, follower.clone(), lead.clone(), follower], &[]).total;
    assert_eq!((total.jobs, total.recovered, total.node_hours, total.wasted_node_hours), (1, 1, 40.0, 0.0));
    let reused = JobRecord { time: "2026-01-02T05:00:00Z".into(), ..lead.clone() };
    assert_eq!(summarise([lead, reused], &[]).total.jobs, 2);
}

#[test]
fn a_record_that_makes_no_sense_is_refused_with_the_cause() {
    let cases = [
        (json!({"format": 0}), "not a job's record"),
        (json!({"format": 2}), "newer iostall"),
        (json!({"time": "noon"}), "'noon'"),
        (json!({"run": ""}), "no `run`"),
        (json!({"run_seconds": -1}), "impossible"),
    ];
    for (fields, cause) in cases {
        let error = Collector::new(None, None).add(record("1", 0.0, 0.0, fields)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// Each node writes in some hours of twenty. No timeout that would have killed the job may be called safe.
    #[test]
    fn joining_nodes_never_hides_a_gap(nodes in prop::collection::vec(prop::collection::btree_set(0..20u32, 0..8), 1..4)) {
        let figures = |hours: Vec<u32>| {
            let gap = [0].iter().chain(&hours).zip(&hours).map(|(a, b)| b - a).max().unwrap_or(0);
            (f64::from(gap), f64::from(20 - hours.last().unwrap_or(&0)))
        };
        let records = nodes.iter().enumerate().map(|(index, hours)| {
            let (gap, last) = figures(hours.iter().copied().collect());
            record("1", gap, last, json!({"node": index.to_string(), "leads": index == 0, "succeeded": true}))
        });
        let all: std::collections::BTreeSet<u32> = nodes.iter().flatten().copied().collect();
        let (gap, last) = figures(all.into_iter().collect());
        prop_assert!(summarise(records, &[]).total.longest_healthy_gap_seconds >= gap.max(last) * HOUR);
    }
}
