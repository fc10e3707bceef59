//! What iostall says to people. Names of processes, mounts and nodes in these texts are already made printable.

use std::time::Duration;

use detector_client::duration::{self, format, format_seconds};
use detector_client::policy::Outcome;
use detector_client::protocol::{Failure, LastIo, NodeSilence, Reason, Report, ThreadGroup};
use detector_client::text::printable;

use crate::core::Verdict;
use crate::evidence::Resource;

/// A verdict names this many nodes. The report has them all.
const NODES_NAMED: usize = 8;
const GROUPS_IN_SUMMARY: usize = 6;

/// Three times the longest gap, rounded up to a figure that someone would type.
pub fn suggested_timeout(longest_gap: Duration) -> Duration {
    let wanted = longest_gap.min(duration::LONGEST) * 3;
    let mut steps = [1, 2, 5, 10, 15, 30, 60].into_iter().map(Duration::from_mins);
    let hours = Duration::from_hours(wanted.as_secs().div_ceil(3600));
    steps.find(|&step| step >= wanted).unwrap_or(hours.min(duration::LONGEST))
}

pub fn ending(why: &str, longest_gap: Duration, suggested: Duration) -> String {
    format!("{why}; its longest gap was {}, which suggests a timeout of {}", format(longest_gap), format(suggested))
}

fn finding(verdict: &Verdict, resource: Option<&Resource>) -> String {
    let (silence, limit) = (format(verdict.silence), format(verdict.limit));
    match verdict.reason {
        Reason::NoIo => format!("no I/O for {silence} (timeout {limit})"),
        Reason::FailedToStart => format!("failed to start: no write or output in {silence} (launch-timeout {limit})"),
        Reason::BlockedInStorage => {
            let place = if resource == Some(&Resource::Memory) { "" } else { " in storage" };
            format!("blocked{place}{} for {silence} (blocked-timeout {limit})", on(resource))
        }
    }
}

pub fn on(resource: Option<&Resource>) -> String {
    match resource {
        Some(Resource::Mount(point)) => format!(" on {}", printable(point)),
        Some(Resource::Memory) => " on memory (throttled at memory.high, or swapping)".into(),
        None => String::new(),
    }
}

pub fn warning(verdict: &Verdict, left: Duration, resource: Option<&Resource>, unknown: Option<&str>) -> String {
    if let Some(unknown) = unknown {
        return format!("{}. It is not killed while {unknown}.", finding(verdict, resource));
    }
    let fate = match verdict.outcome {
        Outcome::Kill => "killed",
        Outcome::Requeue => "requeued",
        Outcome::Report => "reported as stalled",
    };
    format!(
        "{}. The job will be {fate} in {}. If it is healthy: run `iostall pause DURATION` before a silent phase, \
         unbuffer its output (PYTHONUNBUFFERED=1, GFORTRAN_UNBUFFERED_PRECONNECTED=y, stdbuf -oL), run `iostall ping` \
         for I/O that the kernel cannot see (RDMA, GPUDirect, user-space file systems, pages already mapped), or add \
         net to its count if it only talks to a server.",
        finding(verdict, resource),
        format(left)
    )
}

/// `why_not` is the reason that the outcome is not the one that the policy asks for.
pub fn verdict(
    verdict: &Verdict,
    why_not: Option<&str>,
    resource: Option<&Resource>,
    last_io: Option<&LastIo>,
    failure: Option<&Failure>,
    nodes: &[NodeSilence],
) -> String {
    let mut sentences = vec![finding(verdict, resource)];
    sentences.extend(last_io.map(|io| format!("Last I/O: {}", describe_io(io))));
    sentences.extend(failure.map(|failure| format!("Last failure: {}", describe_failure(failure))));
    if !nodes.is_empty() {
        let mut named: Vec<String> = nodes.iter().take(NODES_NAMED).map(describe_node).collect();
        named.extend((nodes.len() > NODES_NAMED).then(|| format!("and {} more", nodes.len() - NODES_NAMED)));
        sentences.push(format!("Nodes: {}", named.join(", ")));
    }
    sentences.push(match (why_not, verdict.outcome) {
        (Some(why), Outcome::Report) => format!("Only reported, because {why}"),
        (Some(why), _) => format!("Not requeued, because {why}. Killing it"),
        (None, Outcome::Requeue) => "Requeueing it".into(),
        (None, _) => "Killing it".into(),
    });
    sentences.join(". ") + "."
}

pub fn describe_io(io: &LastIo) -> String {
    printable(&format!("{} by {} (pid {}), {} ago", io.source, io.comm, io.pid, format_seconds(io.seconds_ago)))
}

pub fn describe_failure(failure: &Failure) -> String {
    let Failure { call, error, pid, comm, .. } = failure;
    printable(&format!("{call} by {comm} (pid {pid}), {} ago, with {error}", format_seconds(failure.seconds_ago)))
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
    printable(&format!("{} {} {activity}", group.count, group.comm))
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
