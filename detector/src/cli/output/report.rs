use std::fmt::Write;

use detector_client::duration::format_seconds;
use detector_client::protocol::{Gpu, Reason, Report, Stacks};
use detector_client::text::printable;

use super::Palette;
use crate::explain::{describe_failure, describe_node, describe_output, describe_threads, stacks};

const FRAMES_SHOWN: usize = 6;
const TIDS_SHOWN: usize = 4;
/// The starts of the kernel functions that every system call or every sleep goes through.
const BOILERPLATE: [&str; 9] =
    ["entry_", "do_syscall", "x64_sys", "__x64_sys", "__arm64_sys", "invoke_syscall", "el0", "schedule", "__switch_to"];
/// A job that has done I/O since is likely to have moved on.
const SETTLED_SECONDS: f64 = 1.0;

fn lines(lines: Vec<String>) -> String {
    lines.into_iter().map(|line| line + "\n").collect()
}

pub fn live_stacks(job: &str, idle_seconds: f64, found: &Stacks, palette: Palette) -> String {
    let title = if idle_seconds < SETTLED_SECONDS {
        format!("Job {job} is doing I/O, so it may only be passing these places")
    } else {
        format!("Job {job} has been silent for {}", format_seconds(idle_seconds))
    };
    let body = lines([stacks::summary(found), stacks::details(found)].concat());
    format!("{}\n\n{}", palette.bold(&printable(&title)), if body.is_empty() { "It has no process.\n" } else { &body })
}

pub fn last_stacks(report: &Report, palette: Palette) -> String {
    let title = printable(&format!("Job {} has ended. When it stalled, at {}, it was here", report.job, report.time));
    let body = lines([stacks::summary(&report.stacks), stacks::details(&report.stacks)].concat());
    format!("{}\n\n{body}", palette.bold(&title))
}

fn describe_gpu(gpu: &Gpu) -> String {
    let figures = [
        gpu.use_percent.map(|percent| format!("{percent}% in use")),
        gpu.memory_traffic_percent.map(|percent| format!("{percent}% memory traffic")),
        gpu.power_watts.map(|watts| format!("{watts:.0} W")),
    ];
    Some(figures.into_iter().flatten().collect::<Vec<_>>().join(", "))
        .filter(|it| !it.is_empty())
        .unwrap_or("no figures".into())
}

pub fn report(report: &Report, palette: Palette) -> String {
    let name = report.name.as_ref().map_or(String::new(), |name| format!(" ({name})"));
    let title = printable(&format!("Job {}{name} stalled at {}: {}", report.job, report.time, report.reason.name()));
    let mut text = format!("{}\n\n", palette.bold(&title));
    let summary = stacks::summary(&report.stacks);
    if !summary.is_empty() {
        text += &(lines(summary) + "\n");
    }
    text += &format!("{}\n\n", printable(&report.message).replace(". ", ".\n"));
    let mut fact = |name: &str, value: String| text += &format!("{name:14}{value}\n");
    fact("cgroup", printable(&report.cgroup));
    fact("activity", report.activity.name().into());
    // The message has the last I/O, a recent failure, and the first nodes.
    let failure = report.last_failure.as_ref().map(describe_failure).filter(|it| !report.message.contains(it));
    if let Some(failure) = failure {
        fact("last failure", failure);
    }
    if let Some(mount) = &report.mount {
        fact("mount", printable(mount));
    }
    let nodes = report.nodes.iter().map(describe_node).filter(|node| !report.message.contains(node));
    for node in nodes {
        fact("node", node);
    }
    for gpu in &report.gpus {
        fact(&format!("GPU {}", gpu.index), describe_gpu(gpu));
    }
    for line in report.output.iter().flat_map(describe_output) {
        fact("output", line);
    }

    text += &lines(stacks::details(&report.stacks));
    let _ = writeln!(text, "\n{}", palette.bold("threads on this node"));
    for group in &report.threads {
        let mut tids: Vec<String> = group.tids.iter().take(TIDS_SHOWN).map(u32::to_string).collect();
        if group.count > TIDS_SHOWN {
            tids.push("...".into());
        }
        let cpu = group.cpu_percent.map_or(String::new(), |percent| format!(", {percent}% CPU"));
        let _ = writeln!(text, "  {} (state {}{cpu}; {})", describe_threads(group), group.state, tids.join(" "));
        // The kernel's side of an ordinary wait says no more than the call's name.
        let is_unusual = group.state == 'D' || group.syscall.is_none() || report.reason == Reason::BlockedInStorage;
        let frames =
            group.stack.iter().filter(|it| is_unusual && !BOILERPLATE.iter().any(|start| it.starts_with(start)));
        text.extend(frames.take(FRAMES_SHOWN).map(|frame| format!("      {}\n", printable(frame))));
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
