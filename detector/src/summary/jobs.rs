//! Joins the records of a job's nodes into one job.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, ensure};
use detector_client::protocol::JobRecord;
use jiff::Timestamp;

/// Records with one `run` that are further apart are of two jobs: schedulers reuse their IDs.
const SAME_RUN_MS: i64 = 24 * 3600 * 1000;
const LONGEST_SECONDS: f64 = 1e9;
/// A lead that could not ask the others has given a wrong verdict if they were silent for less than this share.
const SILENT_TOGETHER: f32 = 0.6;

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quiet {
    /// The longest that the job came back from.
    pub longest: f32,
    pub last: f32,
}

/// What is needed of one node's record.
pub struct Part {
    run: u64,
    node: u64,
    pub time_ms: i64,
    amends: bool,
    pub id: Box<str>,
    pub group: u32,
    pub leads: bool,
    pub is_left_out: bool,
    pub is_scheduled: bool,
    pub node_count: u32,
    run_time: f32,
    pub time_left: Option<f32>,
    silence: Quiet,
    idle: Quiet,
    gap_error: f32,
    is_interrupted: bool,
    has_end: bool,
    pub succeeded: Option<bool>,
    pub was_killed: bool,
    pub was_busy: bool,
    pub has_stalled: bool,
    recovered: bool,
    ended_hung: bool,
    pub has_doubtful_verdict: bool,
    pub counts_new_io: bool,
    pub counts_matches: bool,
}

impl Part {
    pub fn new(record: JobRecord, time: Timestamp, group: u32) -> Result<Self> {
        let hash = |text: &str| {
            let mut hasher = DefaultHasher::new();
            text.hash(&mut hasher);
            hasher.finish()
        };
        let (gap, last) = (record.longest_gap_seconds, record.final_silence_seconds);
        let (idle, last_idle) = (record.longest_idle_seconds, record.final_idle_seconds);
        let times = [Some(gap), last, idle, last_idle, record.run_seconds, record.time_left_seconds];
        ensure!(times.iter().flatten().all(|it| (0.0..LONGEST_SECONDS).contains(it)), "it has an impossible duration");
        let silence = Quiet { longest: gap as f32, last: last.unwrap_or(0.0) as f32 };
        let at_most = |idle: Option<f64>, silence: f32| idle.map_or(silence, |it| silence.min(it as f32));
        Ok(Self {
            run: hash(&record.run),
            node: hash(&record.node),
            time_ms: time.as_millisecond(),
            amends: record.amends,
            group,
            leads: record.leads,
            is_left_out: record.is_left_out(),
            is_scheduled: record.partition.is_some() || record.run.starts_with("slurm:"),
            node_count: record.node_count.max(1),
            run_time: record.run_seconds.unwrap_or(0.0) as f32,
            time_left: record.time_left_seconds.map(|it| it as f32),
            // Work can end an idle time inside the final silence.
            idle: Quiet {
                longest: idle.map_or(silence.longest, |_| at_most(idle, silence.longest.max(silence.last))),
                last: at_most(last_idle, silence.last),
            },
            silence,
            gap_error: record.gap_error_seconds.unwrap_or(0.0) as f32,
            is_interrupted: record.interrupted,
            has_end: last.is_some(),
            succeeded: record.succeeded,
            was_killed: record.was_killed(),
            was_busy: record.activity.is_busy(),
            has_stalled: record.has_stalled(),
            recovered: record.recovered,
            ended_hung: record.ended_hung(),
            has_doubtful_verdict: record.verdicts.iter().any(|it| !it.is_stall()),
            counts_new_io: record.counted.as_deref() == Some("new-io"),
            counts_matches: record.counted.as_deref() == Some("matches"),
            id: record.alias.unwrap_or(record.job).into(),
        })
    }
}

pub struct RecordedJob<'a> {
    /// Or any other node, if that record is missing.
    pub lead: &'a Part,
    pub run_time: f32,
    /// Without progress, and with neither progress nor work. `None` if its end was not observed.
    pub silence: Option<Quiet>,
    pub idle: Option<Quiet>,
    /// What is known even then.
    pub longest_gap: f32,
    /// By how much its silences can be too long.
    pub gap_error: f32,
    pub recovered: bool,
    pub is_hung: bool,
    pub is_interrupted: bool,
    pub lacks_nodes: bool,
}

/// A record that is there twice counts once, and an amended one as amended.
pub fn for_each(parts: &mut Vec<Part>, mut take: impl FnMut(RecordedJob)) {
    parts.sort_unstable_by_key(|it| (it.run, it.time_ms, it.node, !it.amends));
    parts.dedup_by_key(|it| (it.run, it.time_ms, it.node));
    let mut nodes = HashSet::new();
    for mut rest in parts.chunk_by(|a, b| a.run == b.run && b.time_ms - a.time_ms < SAME_RUN_MS) {
        while !rest.is_empty() {
            let (run, later) = rest.split_at(rest.iter().take_while(|it| nodes.insert(it.node)).count());
            for it in run.iter() {
                nodes.remove(&it.node);
            }
            take(join(run));
            rest = later;
        }
    }
}

fn join(parts: &[Part]) -> RecordedJob<'_> {
    let lead = parts.iter().max_by_key(|it| (it.was_killed, it.has_stalled, it.leads)).expect("a run has a record");
    let run_time = parts.iter().map(|it| it.run_time).fold(0.0, f32::max);
    // An interrupted node understates its silences, which would hide a gap that the others have seen.
    let is_interrupted = parts.iter().all(|it| it.is_interrupted);
    let complete_parts = || parts.iter().filter(|it| it.has_end && (is_interrupted || !it.is_interrupted));
    let together = |of: fn(&Part) -> Quiet| {
        let last = complete_parts().map(|it| of(it).last).reduce(f32::min)?;
        // A gap of the whole job is within a gap of each node. A node says nothing of the time before it took part.
        let bound =
            |it: &Part| of(it).longest.max(of(it).last - last) + if it.leads { 0.0 } else { run_time - it.run_time };
        Some(Quiet { longest: complete_parts().map(bound).reduce(f32::min)?, last })
    };
    let silence = together(|it| it.silence);
    let went_on = !lead.was_killed && silence.is_some_and(|it| it.last < lead.silence.last * SILENT_TOGETHER);
    RecordedJob {
        lead,
        run_time,
        silence,
        idle: together(|it| it.idle),
        longest_gap: silence.unwrap_or(lead.silence).longest,
        gap_error: parts.iter().map(|it| it.gap_error).fold(0.0, f32::max),
        recovered: lead.recovered || (lead.ended_hung && went_on),
        is_hung: lead.ended_hung && !went_on,
        is_interrupted: is_interrupted && silence.is_some(),
        lacks_nodes: parts.len() < lead.node_count as usize,
    }
}
