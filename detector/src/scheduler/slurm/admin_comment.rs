//! Our entries in a job's `AdminComment`. Each is a label, sentences for people, and `key=value` fields for programs.
//!
//! Every user can read the comment, so an entry holds none of the job's own text.

use std::collections::BTreeSet;

use detector_client::policy::Outcome;
use detector_client::protocol::Report;

use super::job::SlurmJob;

pub const LABEL: &str = "iostall:";
pub const WITHDRAWN: &str = "The kill was withdrawn.";
/// How an entry of the first release, which has no fields, ends for each outcome.
const ENDINGS: [(&str, &str); 3] = [("kill", "Killing it."), ("requeue", "Requeueing it."), ("withdrawn", WITHDRAWN)];
/// How Jobstats begins its compressed JSON.
const JOBSTATS: &str = "JS1:";

/// `brief` is the verdict without the job's own text.
pub fn for_verdict(report: &Report, brief: &str, job: &SlurmJob) -> String {
    let outcome = match report.outcome {
        Outcome::Kill => "kill",
        Outcome::Requeue => "requeue",
        Outcome::Report => "report",
    };
    let (reason, activity) = (report.reason.name(), report.activity.name());
    format!(
        "{} outcome={outcome} reason={reason} activity={activity} silence={:.0} timeout={:.0} node={} restarts={}",
        as_prose(brief),
        report.idle_seconds,
        report.timeout_seconds,
        job.node,
        job.restarts
    )
}

pub fn for_withdrawal(why: &str) -> String {
    format!("{}. {WITHDRAWN} outcome=withdrawn", as_prose(why))
}

/// A message can quote a mount's name or an error, which must not pass for a field, a label or a column.
fn as_prose(message: &str) -> String {
    message.replace('=', ":").replace('|', "/").replace(LABEL, "iostall")
}

/// Whether the comment is another program's data, which added text would make unreadable.
pub fn is_foreign_data(comment: &str) -> bool {
    let comment = comment.trim_start();
    let is_list = comment.starts_with('[') && serde_json::from_str::<serde_json::Value>(comment).is_ok();
    comment.starts_with('{') || is_list || comment.starts_with(JOBSTATS)
}

/// Adds an entry to a comment. It replaces our last one, if nothing follows that and it has an `outdated` outcome.
/// The requeue of an earlier run is never replaced, because it counts against `max-requeues`.
pub fn append(comment: &str, restarts: u32, outdated: &[&str], label: &str, text: &str) -> String {
    let is_replaced = |&start: &usize| {
        Entry::parse(&comment[start..]).is_some_and(|entry| {
            let is_earlier_requeue = entry.outcome == "requeue" && entry.restarts.is_some_and(|it| it < restarts);
            entry.ends_comment && outdated.contains(&entry.outcome) && !is_earlier_requeue
        })
    };
    let kept =
        comment.rfind(label).filter(is_replaced).map_or(comment, |start| comment[..start].trim_end_matches("; "));
    format!("{kept}{}{label} {text}", if kept.is_empty() { "" } else { "; " })
}

/// How many of the job's `restarts` were our requeues. The others were preemptions, failed nodes and the like.
pub fn own_requeues(comment: &str, restarts: u32) -> u32 {
    let mut earlier_runs = BTreeSet::new();
    let mut unnumbered = 0;
    let entries = comment.split(LABEL).skip(1).filter_map(|text| Entry::parse(text.trim_end_matches("; ")));
    for entry in entries.filter(|entry| entry.outcome == "requeue") {
        match entry.restarts {
            Some(run) if run < restarts => _ = earlier_runs.insert(run),
            Some(_) => {}
            None => unnumbered += 1,
        }
    }
    restarts.min(earlier_runs.len() as u32 + unnumbered)
}

struct Entry<'a> {
    outcome: &'a str,
    /// Slurm's restart count in the run that was judged. Entries of older releases have none.
    restarts: Option<u32>,
    /// Nobody has added text after it.
    ends_comment: bool,
}

impl<'a> Entry<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let Some((_, fields)) = text.split_once(" outcome=") else {
            let (outcome, _) = ENDINGS.into_iter().find(|(_, ending)| text.ends_with(ending))?;
            return Some(Self { outcome, restarts: None, ends_comment: true });
        };
        let words: Vec<&str> = fields.split([' ', ';']).collect();
        Some(Self {
            outcome: words[0],
            restarts: words.iter().find_map(|word| word.strip_prefix("restarts=")?.parse().ok()),
            ends_comment: !fields.contains(';') && words[1..].iter().all(|word| word.contains('=')),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_outdated_entry_is_replaced() {
        let kill = "iostall: no I/O. outcome=kill node=n1";
        let cases = [
            (String::new(), "iostall: new".to_owned()),
            (format!("site; {kill}"), "site; iostall: new".into()),
            ("site; iostall: no I/O. Killing it.".into(), "site; iostall: new".into()),
            (format!("iostall: outcome=requeue; {kill}"), "iostall: outcome=requeue; iostall: new".into()),
            ("iostall: x outcome=requeue".into(), "iostall: x outcome=requeue; iostall: new".into()),
            (format!("{kill}; site=1"), format!("{kill}; site=1; iostall: new")),
            (format!("{kill} site"), format!("{kill} site; iostall: new")),
        ];
        for (comment, expected) in cases {
            assert_eq!(append(&comment, 0, &["kill"], "iostall:", "new"), expected);
        }
    }

    #[test]
    fn a_withdrawal_takes_back_only_its_own_runs_requeue() {
        let comment = "iostall: x outcome=requeue restarts=2";
        assert_eq!(append(comment, 2, &["requeue"], LABEL, "new"), "iostall: new");
        assert_eq!(append(comment, 3, &["requeue"], LABEL, "new"), format!("{comment}; iostall: new"));
    }

    #[test]
    fn each_earlier_run_that_we_requeued_counts_once() {
        let entry = |run: u32| format!("iostall: Requeueing it. outcome=requeue node=n1 restarts={run}");
        let cases = [
            ("site".to_owned(), 0),
            (format!("{}; site; {}", entry(0), entry(3)), 2),
            (format!("{}; {} site", entry(1), entry(1)), 1),
            (format!("{}; {}", entry(1), entry(4)), 1),
            ("iostall: x outcome=report restarts=0; iostall: x outcome=withdrawn".into(), 0),
            ("iostall: no I/O. Requeueing it.; iostall: x outcome=requeue node=n1".into(), 2),
            ("iostall: x outcome=requeue; ".repeat(9), 4),
        ];
        for (comment, expected) in cases {
            assert_eq!(own_requeues(&comment, 4), expected, "{comment}");
        }
    }

    #[test]
    fn json_is_foreign_data_and_prose_is_not() {
        assert!([r#" {"a": 1}"#, "[1, 2]", "JS1:H4sIACj7"].into_iter().all(is_foreign_data));
        assert!(!["", "[gpu] moved", "sku=a,region=b", "7"].into_iter().any(is_foreign_data));
    }

    #[test]
    fn quoted_text_forges_no_field() {
        assert_eq!(for_withdrawal("on a| iostall: outcome=kill").matches(['=', '|']).count(), 1);
    }
}
