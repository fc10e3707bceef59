use detector_client::duration::format_seconds;
use detector_client::protocol::{Ending, Event};
use detector_client::text::printable;
use serde::Serialize;

use super::table;

const HEADINGS: [&str; 8] = ["ENDED", "JOB", "NAME", "RAN", "END", "MAX GAP", "SUGGESTED", "COMMAND"];
const COMMAND_SHOWN: usize = 60;

/// A job that has ended.
#[derive(Serialize)]
pub struct Record {
    time: String,
    job: String,
    name: Option<String>,
    uid: u32,
    #[serde(flatten)]
    ending: Ending,
    longest_gap_seconds: f64,
    suggested_timeout_seconds: f64,
}

impl Record {
    /// `None` for other events, and for the end of `doctor`'s trial.
    pub fn of(event: Event) -> Option<Self> {
        let Event { time, job, name, uid, reason, ending, longest_gap_seconds, suggested_timeout_seconds, .. } = event;
        let from_older_release = || Ending { end: reason, command: None, run_seconds: None, exit_status: None };
        Some(Self {
            time,
            job,
            name,
            uid,
            ending: ending.map_or_else(from_older_release, |ending| *ending),
            longest_gap_seconds: longest_gap_seconds?,
            suggested_timeout_seconds: suggested_timeout_seconds?,
        })
    }

    fn row(&self) -> [String; 8] {
        let Ending { end, command, run_seconds, exit_status } = &self.ending;
        let cut = |text: &String| match text.char_indices().nth(COMMAND_SHOWN) {
            Some((end, _)) => format!("{}...", &text[..end]),
            None => text.clone(),
        };
        let end = match (end.as_str(), exit_status) {
            ("exited", Some(status)) => format!("exit {status}"),
            ("epilog" | "cgroup-removed", _) => "ended".into(),
            (end, _) => end.into(),
        };
        [
            Some(format!("{}Z", self.time.split(['.', 'Z']).next().unwrap_or_default())),
            Some(self.job.clone()),
            self.name.as_ref().map(cut),
            run_seconds.map(format_seconds),
            Some(end),
            Some(format_seconds(self.longest_gap_seconds)),
            Some(format_seconds(self.suggested_timeout_seconds)),
            command.as_ref().map(cut),
        ]
        .map(|cell| cell.map_or("-".into(), |text| printable(&text)))
    }
}

pub fn history(records: &[Record]) -> String {
    if records.is_empty() {
        return "None of your jobs has ended on this node.\n".into();
    }
    let rows: Vec<_> = std::iter::once(HEADINGS.map(String::from)).chain(records.iter().map(Record::row)).collect();
    table(&rows, |_, _, cell| cell)
}
