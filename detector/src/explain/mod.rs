//! What iostall says to people. Names of processes, mounts and nodes in these texts are already made printable.

mod advice;
pub mod stacks;
pub mod waits;

use std::time::Duration;

pub use advice::Situation;
use advice::list;
use detector_client::duration::{self, format, format_seconds};
use detector_client::policy::Outcome;
use detector_client::protocol::{Activity, Failure, LastIo, NodeSilence, Output, Reason, Report, ThreadGroup};
use detector_client::text::printable;

use crate::evidence::Resource;
use detector_core::Verdict;

/// A verdict names this many nodes. The report has them all.
const NODES_NAMED: usize = 8;
const GROUPS_IN_SUMMARY: usize = 6;
const CLOCKS_AGREE_WITHIN: Duration = Duration::from_secs(3);
const IDLE: &str = "no work and only a trickle of I/O";

/// Three times the longest gap, rounded up to a figure that someone would type.
pub fn suggested_timeout(longest_gap: Duration) -> Duration {
    let wanted = longest_gap.min(duration::LONGEST) * 3;
    let mut steps = [1, 2, 5, 10, 15, 30, 60].into_iter().map(Duration::from_mins);
    let hours = Duration::from_hours(wanted.as_secs().div_ceil(3600));
    steps.find(|&step| step >= wanted).unwrap_or(hours.min(duration::LONGEST))
}

/// `error_seconds` is how much of a gap the probes may have rested for. Less than a second is not worth a mention.
pub const fn is_upper_bound(error_seconds: f64) -> bool {
    error_seconds >= 1.0
}

#[derive(Clone, Copy)]
pub struct Gap {
    pub length: Duration,
    /// How much of it the probes may have rested for.
    pub error: Duration,
}

pub fn ending(why: &str, longest: Gap, suggested: Duration) -> String {
    let bound = if is_upper_bound(longest.error.as_secs_f64()) { "at most " } else { "" };
    let (gap, suggested) = (format(longest.length), format(suggested));
    format!("{why}; its longest gap was {bound}{gap}, which suggests a timeout of {suggested}")
}

fn finding(verdict: &Verdict, situation: &Situation) -> String {
    let (silence, limit) = (format(verdict.silence), format(verdict.limit));
    match verdict.reason {
        Reason::NoIo => format!("no I/O for {silence} (timeout {limit})"),
        Reason::FailedToStart => format!("failed to start: no write or output in {silence} (launch-timeout {limit})"),
        Reason::BlockedInStorage => {
            let place = if situation.waits_for == Some(&Resource::Memory) { "" } else { " in storage" };
            format!("blocked{place}{} for {silence} (blocked-timeout {limit})", on(situation.waits_for))
        }
        Reason::Repeating => {
            format!("nothing but repeated I/O for {silence} (timeout {limit}){}", list(&situation.io.repeats))
        }
        Reason::Idle => format!("{IDLE} for {silence} (timeout {limit}){}", list(&situation.io.counted)),
        Reason::NoProgress if situation.awaits_first_match(verdict) => {
            format!("no line has matched its progress pattern in {silence} (launch-timeout {limit})")
        }
        Reason::NoProgress => format!("no new line has matched its progress pattern for {silence} (timeout {limit})"),
        Reason::FatalOutput => "a line of its output has matched its fatal pattern".into(),
    }
}

pub fn on(resource: Option<&Resource>) -> String {
    match resource {
        Some(Resource::Mount(point)) => format!(" on {}", printable(point)),
        Some(Resource::Memory) => " on memory (throttled at memory.high, or swapping)".into(),
        None => String::new(),
    }
}

pub fn warning(verdict: &Verdict, left: Duration, situation: &Situation, unknown: Option<&str>) -> String {
    warning_with(finding(verdict, situation), verdict, left, situation.advice(verdict), unknown)
}

/// Without the job's own text, for where others than its owner can read it.
pub fn brief_warning(verdict: &Verdict, left: Duration, situation: &Situation, unknown: Option<&str>) -> String {
    warning_with(finding(verdict, situation), verdict, left, None, unknown)
}

fn warning_with(
    finding: String,
    verdict: &Verdict,
    left: Duration,
    advice: Option<String>,
    unknown: Option<&str>,
) -> String {
    if let Some(unknown) = unknown {
        return format!("{finding}. It is not killed while {unknown}.");
    }
    let consequence = match verdict.outcome {
        Outcome::Kill => "killed",
        Outcome::Requeue => "requeued",
        Outcome::Report => "reported as stalled",
    };
    let sentences = [Some(finding), Some(format!("The job will be {consequence} in {}", format(left))), advice];
    sentences.into_iter().flatten().collect::<Vec<_>>().join(". ") + "."
}

/// For repeats that get no verdict.
pub fn repeats(activity: Activity, duration: Duration, situation: &Situation) -> String {
    let advice = match activity {
        Activity::Repeating => {
            format!(
                "It is not working, and may be hung. To have such a job killed, add `{}on-repeat=kill`",
                situation.key_prefix
            )
        }
        _ => format!("It lives on, since {}", situation.describe_activity(activity)),
    };
    format!("nothing but repeated I/O for {}{}. {advice}.", format(duration), list(&situation.io.repeats))
}

/// For idleness that gets no verdict.
pub fn idleness(duration: Duration, situation: &Situation) -> String {
    let (sources, cure) = (list(&situation.io.counted), situation.cure_for_idleness());
    format!("{IDLE} for {}{sources}. It may be hung. To have such a job killed, {cure}.", format(duration))
}

/// Without the job's own text, for where others than its owner can read it.
pub fn brief_idleness(duration: Duration) -> String {
    format!("{IDLE} for {}.", format(duration))
}

/// `why_not` is the reason that the outcome is not the one that the policy asks for.
pub fn verdict(
    verdict: &Verdict,
    why_not: Option<&str>,
    situation: &Situation,
    last_io: Option<&LastIo>,
    failure: Option<&Failure>,
    nodes: &[NodeSilence],
) -> String {
    let mut sentences = vec![finding(verdict, situation)];
    if situation.has_activity(verdict) {
        sentences.push(format!("Activity: {}", situation.describe_activity(verdict.activity)));
    }
    sentences.extend(last_io.map(|io| {
        let is_from_before = io.seconds_ago > (verdict.silence + CLOCKS_AGREE_WITHIN).as_secs_f64();
        let caveat =
            if is_from_before && verdict.reason == Reason::NoIo { ", before its clock last restarted" } else { "" };
        format!("Last I/O: {}{caveat}", describe_io(io))
    }));
    sentences.extend(situation.uncounted(verdict));
    sentences.extend(failure.map(|failure| format!("Last failure: {}", describe_failure(failure))));
    if !nodes.is_empty() {
        let mut named: Vec<String> = nodes.iter().take(NODES_NAMED).map(describe_node).collect();
        if nodes.len() > NODES_NAMED {
            named.push(format!("and {} more", nodes.len() - NODES_NAMED));
        }
        sentences.push(format!("Nodes: {}", named.join(", ")));
    }
    sentences.push(consequence(verdict, why_not));
    sentences.join(". ") + "."
}

/// Without the job's own text, for where others than its owner can read it.
pub fn brief_verdict(verdict: &Verdict, why_not: Option<&str>, situation: &Situation) -> String {
    let activity = situation.has_activity(verdict).then(|| format!(" Activity: {}.", verdict.activity.name()));
    format!("{}.{} {}.", finding(verdict, situation), activity.unwrap_or_default(), consequence(verdict, why_not))
}

fn consequence(verdict: &Verdict, why_not: Option<&str>) -> String {
    match (why_not, verdict.outcome) {
        (Some(why), Outcome::Report) => format!("Only reported, because {why}"),
        (Some(why), _) => format!("Not requeued, because {why}. Killing it"),
        (None, Outcome::Requeue) => "Requeueing it".into(),
        (None, _) => "Killing it".into(),
    }
}

pub fn describe_io(io: &LastIo) -> String {
    let file = io.file.as_ref().map_or_else(String::new, |file| format!(", on {file}"));
    printable(&format!(
        "{} by {} (pid {}), {} ago{file}",
        io.source,
        io.script.as_ref().unwrap_or(&io.comm),
        io.pid,
        format_seconds(io.seconds_ago)
    ))
}

pub fn describe_failure(failure: &Failure) -> String {
    let Failure { call, error, pid, comm, script, .. } = failure;
    let name = script.as_ref().unwrap_or(comm);
    printable(&format!("{call} by {name} (pid {pid}), {} ago, with {error}", format_seconds(failure.seconds_ago)))
}

pub fn describe_node(node: &NodeSilence) -> String {
    let detail = match node.last_io_seconds_ago {
        Some(seconds) => format!("last I/O {} ago", format_seconds(seconds)),
        None if matches!(node.state.as_str(), "lost" | "unknown") => node.state.clone(),
        None => "no I/O".into(),
    };
    printable(&format!("{} {detail}", node.node))
}

pub fn describe_threads(group: &ThreadGroup) -> String {
    let place = group.syscall.as_deref().or(group.stack.first().map(String::as_str)).unwrap_or("the kernel");
    let activity = match group.state {
        'R' => "spinning".to_owned(),
        'T' | 't' => "stopped".to_owned(),
        'D' => format!("stuck in {place}"),
        _ => format!("waiting in {place}"),
    };
    printable(&format!("{} {} {activity}", group.count, group.script.as_ref().unwrap_or(&group.comm)))
}

/// A job's own lines, for its owner alone.
pub fn describe_output(output: &Output) -> Vec<String> {
    let mut lines =
        vec![output.last_match.as_ref().map_or("no line has matched".into(), |line| format!("last match: {line}"))];
    let left_out = output.lines_since.saturating_sub(output.since.len() as u64);
    if left_out > 0 {
        lines.push(format!("then {left_out} more, not shown"));
    }
    lines.extend(output.since.iter().map(|line| format!("then: {line}")));
    lines.iter().map(|line| printable(line)).collect()
}

/// The lines that follow a verdict in the job's output. None if the stacks say no more than the threads do.
pub fn who_hung(report: &Report) -> Vec<String> {
    let is_telling = stacks::are_telling(&report.stacks) || waits::main_link(&report.stacks.waits).is_some();
    if is_telling { stacks::summary(&report.stacks) } else { Vec::new() }
}

/// The verdict and who hung, in several lines.
pub fn for_owner(report: &Report) -> String {
    [vec![report.message.clone()], who_hung(report)].concat().join("\n")
}

/// Such as "threads: 63 solver spinning, 1 solver waiting in fsync".
pub fn summarise_threads(report: &Report) -> String {
    let mut parts: Vec<String> = report.threads.iter().map(describe_threads).collect();
    if parts.len() > GROUPS_IN_SUMMARY {
        parts.splice(GROUPS_IN_SUMMARY / 2..parts.len() - GROUPS_IN_SUMMARY / 2, ["...".to_owned()]);
    }
    format!("threads: {}", if parts.is_empty() { "none that could be looked at".into() } else { parts.join(", ") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggestion_is_round_and_at_least_three_gaps() {
        let suggested = [0, 20, 21, 1200, 1201].map(|gap| suggested_timeout(Duration::from_secs(gap)).as_secs());
        assert_eq!(suggested, [60, 60, 120, 3600, 7200]);
    }
}
