use std::hash::{BuildHasher, RandomState};

use detector_client::duration::format_seconds;
use detector_client::protocol::JobRecord;
use detector_client::text::printable;

use super::{gap, table};

const HEADINGS: [&str; 8] = ["ENDED", "JOB", "NAME", "RAN", "END", "MAX GAP", "SUGGESTED", "COMMAND"];
const COMMAND_SHOWN: usize = 60;

fn row(record: &JobRecord) -> [String; 8] {
    let cut = |text: &String| match text.char_indices().nth(COMMAND_SHOWN) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.clone(),
    };
    let end = match (record.end.as_str(), record.exit_status) {
        ("exited", Some(status)) => format!("exit {status}"),
        ("epilog" | "cgroup-removed", _) => "ended".into(),
        (end, _) => end.into(),
    };
    let stall = match (record.ended_hung(), record.recovered) {
        (true, _) if !record.was_killed() => ", stalled",
        (false, true) => ", recovered",
        _ => "",
    };
    [
        Some(format!("{}Z", record.time.split(['.', 'Z']).next().unwrap_or_default())),
        Some(record.alias.as_ref().unwrap_or(&record.job).clone()),
        record.name.as_ref().map(cut),
        record.run_seconds.map(format_seconds),
        Some(end + stall),
        Some(gap(record.longest_survived_seconds(), record.gap_error_seconds.unwrap_or(0.0))),
        Some(format_seconds(record.suggested_timeout_seconds)),
        record.command.as_ref().map(cut),
    ]
    .map(|cell| cell.map_or("-".into(), |text| printable(&text)))
}

#[derive(Default)]
pub struct HistoryTable {
    /// The hash of each record's identity, and its cells with tabs between them. That takes a tenth of a record's memory.
    rows: Vec<(u64, Box<str>)>,
    hasher: RandomState,
}

impl HistoryTable {
    /// An amendment replaces the row of its record.
    pub fn add(&mut self, record: &JobRecord) {
        let new = (self.hasher.hash_one(record.identity()), row(record).join("\t").into());
        match record.amends.then(|| self.rows.iter_mut().rfind(|(identity, _)| *identity == new.0)).flatten() {
            Some(earlier) => *earlier = new,
            None => self.rows.push(new),
        }
    }

    pub fn text(&self) -> String {
        if self.rows.is_empty() {
            return "There is no record of such a job of yours that has ended.\n".into();
        }
        let rows = self.rows.iter().map(|(_, cells)| cells.split('\t').collect());
        table(std::iter::once(HEADINGS.to_vec()).chain(rows), |_, _, cell| cell)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amendment_replaces_its_row_however_late_it_comes() {
        let record = |time: usize| JobRecord { time: time.to_string(), end: "exited".into(), ..JobRecord::default() };
        let mut table = HistoryTable::default();
        (0..10_000).for_each(|time| table.add(&record(time)));
        table.add(&JobRecord { amends: true, exit_status: Some(7), ..record(0) });
        let text = table.text();
        assert_eq!(text.lines().count(), 10_001);
        assert!(text.lines().nth(1).unwrap().contains("exit 7"));
    }
}
