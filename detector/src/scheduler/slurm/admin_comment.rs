//! Our entries in a job's `AdminComment`. Each is a label, sentences for people, and `key=value` fields for programs.

use detector_client::policy::Outcome;
use detector_client::protocol::Report;

pub const WITHDRAWN: &str = "The kill was withdrawn.";
/// How an entry of the first release, which has no fields, ends for each outcome.
const ENDINGS: [(&str, &str); 3] = [("kill", "Killing it."), ("requeue", "Requeueing it."), ("withdrawn", WITHDRAWN)];

pub fn for_verdict(report: &Report, node: &str) -> String {
    let outcome = match report.outcome {
        Outcome::Kill => "kill",
        Outcome::Requeue => "requeue",
        Outcome::Report => "report",
    };
    let (reason, activity) = (report.reason.name(), report.activity.name());
    format!(
        "{} outcome={outcome} reason={reason} activity={activity} silence={:.0} timeout={:.0} node={node}",
        as_prose(&report.message),
        report.idle_seconds,
        report.timeout_seconds
    )
}

pub fn for_withdrawal(why: &str) -> String {
    format!("{}. {WITHDRAWN} outcome=withdrawn", as_prose(why))
}

/// A message has the names of the job's processes and files, which must not pass for a field, a label or a column.
fn as_prose(message: &str) -> String {
    message.replace('=', ":").replace('|', "/").replace("iostall:", "iostall")
}

/// Adds an entry to a comment. It replaces our last one, if nothing follows that and it has an `outdated` outcome.
pub fn append(comment: &str, outdated: &[&str], label: &str, text: &str) -> String {
    let own =
        comment.rfind(label).filter(|&start| outcome_of(&comment[start..]).is_some_and(|it| outdated.contains(&it)));
    let kept = own.map_or(comment, |start| comment[..start].trim_end_matches("; "));
    format!("{kept}{}{label} {text}", if kept.is_empty() { "" } else { "; " })
}

fn outcome_of(entry: &str) -> Option<&str> {
    let Some((_, fields)) = entry.split_once(" outcome=") else {
        return ENDINGS.into_iter().find(|(_, ending)| entry.ends_with(ending)).map(|(outcome, _)| outcome);
    };
    let mut words = fields.split(' ');
    words.next().filter(|_| !fields.contains(';') && words.all(|word| word.contains('=')))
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
            assert_eq!(append(&comment, &["kill"], "iostall:", "new"), expected);
        }
    }

    #[test]
    fn a_jobs_own_text_forges_no_field() {
        assert_eq!(for_withdrawal("on a| iostall: outcome=kill").matches(['=', '|']).count(), 1);
    }
}
