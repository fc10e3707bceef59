use std::fmt::Write;

use detector_client::protocol::{Gpu, Report};
use detector_client::text::printable;

use super::Palette;
use crate::explain::{
    describe_failure, describe_io, describe_node, describe_output, describe_threads, summarise_threads,
};

const FRAMES_SHOWN: usize = 6;
const TIDS_SHOWN: usize = 4;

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
    let title = printable(&format!("Job {} stalled at {}: {}", report.job, report.time, report.reason.name()));
    let mut text = format!("{}\n{}\n\n", palette.bold(&title), printable(&report.message).replace(". ", ".\n"));
    let mut fact = |name: &str, value: String| text += &format!("{name:14}{value}\n");
    fact("cgroup", printable(&report.cgroup));
    fact("activity", report.activity.name().into());
    fact("last I/O", report.last_io.as_ref().map_or("none".into(), describe_io));
    report.last_failure.iter().for_each(|failure| fact("last failure", describe_failure(failure)));
    report.mount.iter().for_each(|mount| fact("mount", printable(mount)));
    report.nodes.iter().for_each(|node| fact("node", describe_node(node)));
    report.gpus.iter().for_each(|gpu| fact(&format!("GPU {}", gpu.index), describe_gpu(gpu)));
    report.output.iter().flat_map(describe_output).for_each(|line| fact("output", line));

    let _ = writeln!(text, "\n{}", palette.bold(&summarise_threads(report)));
    for group in &report.threads {
        let mut tids: Vec<String> = group.tids.iter().take(TIDS_SHOWN).map(u32::to_string).collect();
        tids.extend((group.count > TIDS_SHOWN).then(|| "...".into()));
        let cpu = group.cpu_percent.map_or(String::new(), |percent| format!(", {percent}% CPU"));
        let _ = writeln!(text, "  {} (state {}{cpu}; {})", describe_threads(group), group.state, tids.join(" "));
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
