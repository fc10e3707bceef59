use detector_client::duration::format_seconds;
use detector_client::policy::glob;
use detector_client::text::printable;

use super::table;
use crate::summary::{Row, Summary, Trial};

const TRIAL_HEADINGS: [&str; 7] =
    ["TIMEOUT", "ON-BUSY", "HEALTHY KILLED", "UNSURE", "HUNG KILLED", "SAVED", "HEALTHY, SUCH AS"];

fn hours(hours: f64) -> String {
    let digits = if hours < 10.0 { 2 } else { usize::from(hours < 1000.0) };
    format!("{hours:.digits$}")
}

fn examples(ids: &[String]) -> String {
    if ids.is_empty() { "-".into() } else { printable(&ids.join(" ")) }
}

pub fn summary(summary: &Summary) -> String {
    let caveats: String = summary.caveats.iter().map(|it| format!("  {}\n", printable(it))).collect();
    let caveats = if caveats.is_empty() { caveats } else { format!("\nNot known, or left out:\n{caveats}") };
    let (Some(from), Some(to), 1..) = (&summary.from, &summary.to, summary.total.jobs) else {
        return format!("There is no record of a job that has ended.\n{caveats}");
    };
    let label = |row: &Row| row.name.as_deref().map_or("(none)".into(), printable);
    let groups = summary.rows.iter().filter(|_| summary.by.is_some()).map(|row| (label(row), row));
    let mut rows: Vec<(String, &Row)> = groups.collect();
    if rows.len() != 1 {
        rows.push(("(all)".into(), &summary.total));
    }
    let first = summary.by.map_or(String::new(), |by| by.name().to_uppercase());

    let headings = [
        &first,
        "JOBS",
        "STALLED",
        "RECOVERED",
        "KILLED",
        "WATCHED",
        "WASTED",
        "SAVED",
        "MAX GAP",
        "RECOVERED, SUCH AS",
    ];
    let lines = rows.iter().map(|(name, row)| figures(name, row));
    let lines: Vec<_> = std::iter::once(headings.map(String::from)).chain(lines).collect();
    let mut text = format!("Jobs that ended from {from} to {to}\n\n{}", table(&lines, |_, _, cell| cell));
    text += "\nA kill of a recovered job would have been wrong. WATCHED, WASTED and SAVED are node-hours. SAVED takes it\n\
             that a killed job would have hung until its time limit. MAX GAP is the longest healthy silence.\n";
    if !summary.total.trials.is_empty() {
        let headings = std::array::from_fn(|at| at.checked_sub(1).map_or(&*first, |at| TRIAL_HEADINGS[at]).to_owned());
        let lines = rows.iter().flat_map(|(name, row)| row.trials.iter().map(|trial| outcome(name, trial)));
        let lines: Vec<_> = std::iter::once(headings).chain(lines).collect();
        text += &format!("\n{}", table(&lines, |_, _, cell| cell));
        text += "\nUNSURE jobs ended in a silence of that length, with an unknown exit status, or had a gap that\n\
                 may seem that long only because the probes rested.\n";
    }
    text + &caveats
        + &rules(summary).map_or(String::new(), |rules| {
            format!("\nFor iostall.toml. If it has such a table already, put the keys there:\n\n{rules}")
        })
}

fn figures(name: &str, row: &Row) -> [String; 10] {
    [
        name.to_owned(),
        row.jobs.to_string(),
        row.stalled.to_string(),
        row.recovered.to_string(),
        row.killed.to_string(),
        hours(row.node_hours),
        hours(row.wasted_node_hours),
        hours(row.saved_node_hours),
        format_seconds(row.longest_healthy_gap_seconds),
        examples(&row.recovered_examples),
    ]
}

fn outcome(name: &str, trial: &Trial) -> [String; 8] {
    [
        name.to_owned(),
        exact(trial.timeout_seconds),
        if trial.on_busy_report { "report" } else { "kill" }.into(),
        trial.healthy_killed.to_string(),
        trial.unsure_killed.to_string(),
        trial.hung_killed.to_string(),
        hours(trial.saved_node_hours),
        examples(&trial.healthy_examples),
    ]
}

/// The usual form drops the smallest unit, which would make a rule stricter than what was tried.
fn exact(seconds: f64) -> String {
    let usual = format_seconds(seconds);
    let is_whole = detector_client::duration::parse(&usual).is_ok_and(|it| it.as_secs_f64() == seconds);
    if is_whole { usual } else { format!("{seconds}s") }
}

/// TOML for each row. `None` if no timeout was tried.
pub fn rules(summary: &Summary) -> Option<String> {
    let rule = |row: &Row| {
        let whose = summary.by.map(|by| match &row.name {
            Some(name) => format!(" of {} {}", by.name(), printable(name)),
            None => format!(" with no {}", by.name()),
        });
        let jobs = format!("the {} job{}{}", row.jobs, if row.jobs == 1 { "" } else { "s" }, whose.unwrap_or_default());
        if row.healthy == 0 {
            return format!("# No healthy job is among {jobs}, so nothing shows which timeout is safe.\n");
        }
        let Some(trial) = row.safe_trial() else {
            return format!("# Each timeout may have killed a healthy job, going by {jobs}: try longer ones.\n");
        };
        let header = match (summary.by.zip(row.name.as_ref()), row.has_scheduled_jobs) {
            (Some((by, name)), true) => {
                let pattern = toml::Value::from(glob::escape(name));
                format!("[[slurm.rule]]\n{} = [{pattern}]\n[slurm.rule.policy]", by.name())
            }
            (None, true) if summary.by.is_none() => "[slurm.policy]".into(),
            (_, false) if summary.rows.len() == 1 => "[policy]".into(),
            _ => return format!("# No rule can name {jobs}.\n"),
        };
        let on_repeat = if row.counted_new_io == row.jobs { "on-repeat = \"kill\"\n" } else { "" };
        format!(
            "# The shortest of these timeouts that kills no healthy job, going by {jobs}. It has no margin.\n{header}\n\
             timeout = \"{}\"\non-stall = \"kill\"\non-busy = \"report\"\n{on_repeat}",
            exact(trial.timeout_seconds)
        )
    };
    let rules: Vec<String> = summary.rows.iter().filter(|row| !row.trials.is_empty()).map(rule).collect();
    (!rules.is_empty()).then(|| rules.join("\n"))
}
