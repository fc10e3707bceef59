use std::fmt::Write;

use detector_client::protocol::{Report, ThreadGroup};
use detector_client::text::printable;

use super::Palette;
use crate::daemon::explain::{describe_failure, describe_io, describe_node};

const GROUPS_IN_SUMMARY: usize = 6;
const FRAMES_SHOWN: usize = 6;
const TIDS_SHOWN: usize = 4;

fn doing(group: &ThreadGroup) -> String {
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
    let mut parts: Vec<String> = report.threads.iter().map(doing).collect();
    if parts.len() > GROUPS_IN_SUMMARY {
        parts.splice(GROUPS_IN_SUMMARY / 2..parts.len() - GROUPS_IN_SUMMARY / 2, ["...".to_owned()]);
    }
    format!("threads: {}", if parts.is_empty() { "none that could be looked at".into() } else { parts.join(", ") })
}

pub fn report(report: &Report, palette: Palette) -> String {
    let title = printable(&format!("Job {} stalled at {}: {}", report.job, report.time, report.reason.name()));
    let mut text = format!("{}\n{}\n\n", palette.bold(&title), printable(&report.message).replace(". ", ".\n"));
    let mut fact = |name: &str, value: String| text += &format!("{name:14}{value}\n");
    fact("cgroup", printable(&report.cgroup));
    fact("last I/O", report.last_io.as_ref().map_or("none".into(), describe_io));
    report.last_failure.iter().for_each(|failure| fact("last failure", describe_failure(failure)));
    report.mount.iter().for_each(|mount| fact("mount", printable(mount)));
    report.nodes.iter().for_each(|node| fact("node", describe_node(node)));

    let _ = writeln!(text, "\n{}", palette.bold(&summarise_threads(report)));
    for group in &report.threads {
        let mut tids: Vec<String> = group.tids.iter().take(TIDS_SHOWN).map(u32::to_string).collect();
        tids.extend((group.count > TIDS_SHOWN).then(|| "...".into()));
        let cpu = group.cpu_percent.map_or(String::new(), |percent| format!(", {percent}% CPU"));
        let _ = writeln!(text, "  {} (state {}{cpu}; {})", doing(group), group.state, tids.join(" "));
        text.extend(group.stack.iter().take(FRAMES_SHOWN).map(|frame| format!("      {}\n", printable(frame))));
    }
    if report.truncated {
        text += "  (not every thread is shown)\n";
    }
    for action in &report.actions {
        let _ =
            writeln!(text, "\n{}", palette.bold(&printable(&format!("action {}: {}", action.action, action.result))));
        text.extend(action.output.lines().map(|line| format!("  {}\n", printable(&line.replace('\t', "  ")))));
    }
    text
}
