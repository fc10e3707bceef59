//! Adds up job records: what hung, what would have been killed wrongly, and what other timeouts would have done.

mod jobs;
mod rows;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_client::protocol::JobRecord;
use detector_client::text::quoted;
use jiff::Timestamp;
use jobs::{Part, RecordedJob};
pub use rows::{Row, Trial};
use serde::Serialize;

use crate::explain::is_upper_bound;

/// With the time that it takes to attach the hooks again.
const ONE_REST_SECONDS: f32 = 65.0;
pub const MAX_RECORDS: usize = 20_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum By {
    Partition,
    Account,
    User,
}

impl By {
    pub fn name(self) -> &'static str {
        match self {
            Self::Partition => "partition",
            Self::Account => "account",
            Self::User => "user",
        }
    }
}

#[derive(Serialize)]
pub struct Summary {
    pub by: Option<By>,
    /// When the first and the last job ended.
    pub from: Option<String>,
    pub to: Option<String>,
    /// Without `by`, only the total.
    pub rows: Vec<Row>,
    pub total: Row,
    /// What the figures cannot know.
    pub caveats: Vec<String>,
}

/// Keeps under 100 bytes of each record, since a job's other nodes may come at any time.
pub struct Collector {
    by: Option<By>,
    since: Option<Timestamp>,
    groups: HashMap<Option<String>, u32>,
    user_names: HashMap<u32, String>,
    parts: Vec<Part>,
}

impl Collector {
    pub fn new(by: Option<By>, since: Option<Timestamp>) -> Self {
        Self { by, since, groups: HashMap::new(), user_names: HashMap::new(), parts: Vec::new() }
    }

    pub fn add(&mut self, mut record: JobRecord) -> Result<()> {
        ensure!(record.format != 0, "it is not a job's record: export them with `iostall history --json`");
        ensure!(record.format == JobRecord::FORMAT, "it has format {}, from a newer iostall", record.format);
        ensure!(!record.run.is_empty(), "it has no `run`, by which a job's nodes are matched");
        let time: Timestamp =
            record.time.parse().ok().with_context(|| format!("its time, {}, is not RFC 3339", quoted(&record.time)))?;
        if self.since.is_some_and(|since| time < since) {
            return Ok(());
        }
        ensure!(
            self.parts.len() < MAX_RECORDS,
            "there are over {MAX_RECORDS} records, which is the limit: use --since"
        );
        let label = match self.by {
            None => None,
            Some(By::Partition) => record.partition.take(),
            Some(By::Account) => record.account.take(),
            Some(By::User) => record.user.take().or_else(|| Some(self.user_name(record.uid))),
        };
        let next = self.groups.len() as u32;
        self.parts.push(Part::new(record, time, *self.groups.entry(label).or_insert(next))?);
        Ok(())
    }

    fn user_name(&mut self, uid: u32) -> String {
        let look_up = || nix::unistd::User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |it| it.name);
        self.user_names.entry(uid).or_insert_with(look_up).clone()
    }

    pub fn finish(mut self, timeouts: &[Duration]) -> Summary {
        let times = || self.parts.iter().map(|part| part.time_ms);
        let [from, to] = [times().min(), times().max()]
            .map(|time| time.and_then(|it| Timestamp::from_millisecond(it).ok()).map(|it| format!("{it:.0}")));
        let mut rows = vec![Row::new(timeouts); self.groups.len()];
        let (mut total, mut doubts) = (Row::new(timeouts), BTreeMap::<&str, u64>::new());
        jobs::for_each(&mut self.parts, |job| {
            for doubt in doubts_of(&job) {
                *doubts.entry(doubt).or_default() += 1;
            }
            if !job.lead.is_left_out {
                for row in [&mut rows[job.lead.group as usize], &mut total] {
                    row.add(&job);
                }
            }
        });
        for (label, index) in self.groups {
            rows[index as usize].name = label;
        }
        rows.retain(|row| row.jobs > 0);
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        let count = |jobs: u64| if jobs == 1 { "1 job".into() } else { format!("{jobs} jobs") };
        let caveats = doubts.into_iter().map(|(doubt, jobs)| format!("{}: {doubt}", count(jobs))).collect();
        Summary { by: self.by, from, to, rows, total, caveats }
    }
}

fn doubts_of(job: &RecordedJob) -> impl Iterator<Item = &'static str> {
    let (lead, counts) = (job.lead, !job.lead.is_left_out);
    let doubts = [
        (!lead.leads, "the deciding node's record is missing, and with it any verdict"),
        (lead.leads && job.lacks_nodes, "some nodes' records were not read, so gaps may have been shorter"),
        (job.is_interrupted, "the daemon restarted meanwhile, so gaps may have been longer"),
        (
            is_upper_bound(job.gap_error.into()) && job.gap_error < ONE_REST_SECONDS,
            "the probes rested, so gaps may be too long by a tenth of the timeout, or a minute at most",
        ),
        (
            job.gap_error >= ONE_REST_SECONDS,
            "the probes rested in a reported silence, so rare I/O may have gone unseen",
        ),
        (job.silence.is_none(), "the end was not observed, so a final silence is not known"),
        (job.is_hung && lead.succeeded.is_none(), "ended in a stall with an unknown exit status, and counted as hung"),
        (job.is_hung && lead.was_busy, "counted as hung, but computing, transferring or unclear at the end"),
        (lead.was_killed, "killed, so it is not known whether it would have recovered"),
        (lead.was_killed && lead.time_left.is_none(), "killed with an unknown time limit, so no saving is counted"),
        (lead.has_doubtful_verdict, "silent while storage was awaited or something was unknown, which is no stall"),
        (lead.counts_matches, "judged by a progress pattern, so gaps are between matches"),
    ];
    let left_out = (!counts).then_some("left out, as a step or run inside another watched job, or as exempt");
    doubts.into_iter().filter(move |(applies, _)| *applies && counts).map(|(_, doubt)| doubt).chain(left_out)
}
