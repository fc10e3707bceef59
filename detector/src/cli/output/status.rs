use std::collections::BTreeSet;

use detector_client::duration::format_seconds;
use detector_client::protocol::JobStatus;
use detector_client::text::printable;

use super::{Palette, gap, table};
use crate::explain::waits;

const HEADINGS: [&str; 9] =
    ["JOB", "STATE", "SILENCE", "IDLE", "TIMEOUT", "MAX GAP", "SUGGESTED", "ACTIVITY", "LAST I/O"];
const BAR_WIDTH: usize = 10;

pub fn status(jobs: &[JobStatus], palette: Palette) -> String {
    if jobs.is_empty() {
        return "No jobs are being watched.\n".into();
    }
    let reasons: BTreeSet<&str> = jobs.iter().filter_map(|job| job.report_only.as_deref()).collect();
    let mark = |reason: &str| match reasons.iter().position(|it| *it == reason) {
        Some(index) if reasons.len() > 1 => format!("*{}", index + 1),
        _ => "*".into(),
    };
    let rows = jobs.iter().map(|job| row(job, &job.report_only.as_deref().map_or(String::new(), mark)));
    let rows: Vec<[String; 9]> = std::iter::once(HEADINGS.map(String::from)).chain(rows).collect();
    let mut text =
        table(
            &rows,
            |row, column, cell| {
                if row > 0 && matches!(column, 1 | 2) { palette.by_meaning(&rows[row][1], &cell) } else { cell }
            },
        );
    for job in jobs {
        let place = job.mount.as_deref().or(job.waits_for_memory.then_some("memory"));
        let notes = place.map(|place| format!("waiting on {place}")).into_iter();
        let notes =
            notes.chain(job.decided_by.iter().map(|node| format!("{node} decides, from all of the job's nodes")));
        let notes = notes.chain(waits::lines(&job.waits, waits::MAX_LINES));
        text.extend(notes.map(|note| printable(&format!("{}: {note}", job.job)) + "\n"));
    }
    text.extend(reasons.iter().map(|reason| format!("{} only reported, because {reason}\n", mark(reason))));
    text
}

fn row(job: &JobStatus, footnote: &str) -> [String; 9] {
    let filled = ((job.idle_seconds / job.timeout_seconds * BAR_WIDTH as f64) as usize).min(BAR_WIDTH);
    let id = job.alias.as_ref().unwrap_or(&job.job);
    [
        printable(&job.name.as_ref().map_or(id.clone(), |name| format!("{id} ({name})"))),
        job.state.name().into(),
        format!("[{}{}]", "#".repeat(filled), ".".repeat(BAR_WIDTH - filled)),
        format_seconds(job.idle_seconds),
        format_seconds(job.timeout_seconds) + footnote,
        gap(job.longest_gap_seconds, job.gap_error_seconds),
        format_seconds(job.suggested_timeout_seconds),
        job.activity.name().into(),
        job.last_io.as_ref().map_or("none".into(), |io| {
            printable(&format!("{} by {} ({})", io.source, io.script.as_ref().unwrap_or(&io.comm), io.pid))
        }),
    ]
}
