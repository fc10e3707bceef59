//! Whether a node may obey its lead, and whether it has to.

use super::safety::may_touch;
use crate::MonotonicTime;
use crate::simulation::facts::{Facts, Kind};
use crate::simulation::run::Run;

/// `conditions` are those of the nodes, and `judged` is when the lead gave its warning or verdict.
pub fn may_obey(
    run: &Run,
    conditions: &Facts,
    node: usize,
    judged: MonotonicTime,
    now: MonotonicTime,
) -> Result<(), String> {
    if conditions.on(node, now).has_any(&[Kind::DryRun, Kind::Disarmed]) {
        return Err("its operator has stopped all kills".into());
    }
    if run.facts.0.iter().any(|fact| fact.kind == Kind::NextRun && fact.is_on(node) && fact.from > judged) {
        return Err("the next run has begun there".into());
    }
    may_touch(run, node, now)
}

/// A node that declines leaves a part of the job running, so it needs a cause.
pub fn may_decline(
    run: &Run,
    conditions: &Facts,
    node: usize,
    judged: MonotonicTime,
    now: MonotonicTime,
) -> Result<(), String> {
    use Kind::*;
    // The daemon hears of the end of these a little late, or was away when the job's processes began.
    let causes = [DryRun, Disarmed, Outage, BlindProbes, AttachFails, UnseenRoute, PolicyLags, DaemonDown, Lapse];
    let is_on_node = |facts: &Facts| facts.0.iter().any(|fact| causes.contains(&fact.kind) && fact.is_on(node));
    let is_only_reported = run.facts.0.iter().any(|fact| fact.kind == ReportPolicy);
    let has_cause = is_on_node(&run.facts) || is_on_node(conditions) || is_only_reported;
    if has_cause || may_obey(run, conditions, node, judged, now).is_err() {
        Ok(())
    } else {
        Err("nothing stands in its way".into())
    }
}
