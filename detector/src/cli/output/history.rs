use detector_client::duration::format_seconds;
use detector_client::protocol::JobRecord;
use detector_client::text::printable;

use super::table;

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
        Some(format_seconds(record.longest_survived_seconds())),
        Some(format_seconds(record.suggested_timeout_seconds)),
        record.command.as_ref().map(cut),
    ]
    .map(|cell| cell.map_or("-".into(), |text| printable(&text)))
}

/// Its rows as lines with tabs between the cells, which take a tenth of the records' memory.
#[derive(Default)]
pub struct HistoryTable(String);

impl HistoryTable {
    pub fn add(&mut self, record: &JobRecord) {
        self.0 += &row(record).join("\t");
        self.0.push('\n');
    }

    pub fn text(&self) -> String {
        if self.0.is_empty() {
            return "There is no record of such a job of yours that has ended.\n".into();
        }
        let rows = self.0.lines().map(|line| line.split('\t').collect());
        table(std::iter::once(HEADINGS.to_vec()).chain(rows), |_, _, cell| cell)
    }
}
