//! The figures of one group of jobs.

use std::time::Duration;

use serde::Serialize;

use super::ONE_REST_SECONDS;
use super::jobs::{Quiet, RecordedJob};

const EXAMPLES: usize = 5;

#[derive(Clone, Default, Serialize)]
pub struct Row {
    /// `None` for the total, and for the jobs that have no such thing.
    pub name: Option<String>,
    pub jobs: u64,
    pub stalled: u64,
    /// They came back from a stall, or succeeded in one: a kill would have been wrong.
    pub recovered: u64,
    pub recovered_examples: Vec<String>,
    pub killed: u64,
    pub node_hours: f64,
    /// The final silences of the jobs that ended hung.
    pub wasted_node_hours: f64,
    /// What was left of the killed jobs' time limits.
    pub saved_node_hours: f64,
    /// The longest silence of a job that went on or succeeded.
    pub longest_healthy_gap_seconds: f64,
    /// Two for each timeout: without `on-busy=report`, and with it.
    #[serde(rename = "try")]
    pub trials: Vec<Trial>,
    #[serde(skip)]
    pub has_scheduled_jobs: bool,
    /// Those that were neither killed nor hung.
    #[serde(skip)]
    pub healthy: u64,
    /// How many were measured with repeats not counting as progress.
    #[serde(skip)]
    pub counted_new_io: u64,
}

/// What one policy would have done.
#[derive(Clone, Default, Serialize)]
pub struct Trial {
    pub timeout_seconds: f64,
    pub on_busy_report: bool,
    pub healthy_killed: u64,
    pub healthy_examples: Vec<String>,
    pub hung_killed: u64,
    /// They ended in a silence of that length, and it is not known whether with success. Or a rest may have made
    /// their gap seem that long.
    pub unsure_killed: u64,
    pub saved_node_hours: f64,
}

fn node_hours(job: &RecordedJob, seconds: f32) -> f64 {
    f64::from(seconds) * f64::from(job.lead.node_count) / 3600.0
}

fn note_example(examples: &mut Vec<String>, job: &RecordedJob) {
    if examples.len() < EXAMPLES {
        examples.push(job.lead.id.to_string());
        examples.sort();
    }
}

impl Row {
    pub(super) fn new(timeouts: &[Duration]) -> Self {
        let pair = |timeout: &Duration| {
            [false, true].map(|on_busy_report| Trial {
                timeout_seconds: timeout.as_secs_f64(),
                on_busy_report,
                ..Trial::default()
            })
        };
        Self { trials: timeouts.iter().flat_map(pair).collect(), ..Self::default() }
    }

    pub(super) fn add(&mut self, job: &RecordedJob) {
        let (lead, last) = (job.lead, job.silence.map_or(0.0, |it| it.last));
        self.jobs += 1;
        self.stalled += u64::from(lead.has_stalled);
        self.killed += u64::from(lead.was_killed);
        self.healthy += u64::from(!job.is_hung && !lead.was_killed);
        if job.recovered {
            self.recovered += 1;
            note_example(&mut self.recovered_examples, job);
        }
        self.node_hours += node_hours(job, job.run_time);
        self.wasted_node_hours += node_hours(job, if job.is_hung { last } else { 0.0 });
        self.saved_node_hours += node_hours(job, lead.time_left.unwrap_or(0.0));
        let healthy_gap = job.longest_gap.max(if lead.succeeded == Some(true) { last } else { 0.0 });
        self.longest_healthy_gap_seconds = self.longest_healthy_gap_seconds.max(healthy_gap.into());
        self.has_scheduled_jobs |= lead.is_scheduled;
        self.counted_new_io += u64::from(lead.counts_new_io);
        for trial in &mut self.trials {
            trial.add(job);
        }
    }

    /// The shortest timeout that, with `on-busy=report`, kills no job that was or may have been healthy.
    pub fn safe_trial(&self) -> Option<&Trial> {
        let safe = self.trials.iter().filter(|it| it.on_busy_report && it.healthy_killed + it.unsure_killed == 0);
        safe.min_by(|a, b| a.timeout_seconds.total_cmp(&b.timeout_seconds))
    }
}

impl Trial {
    fn add(&mut self, job: &RecordedJob) {
        let (lead, timeout) = (job.lead, self.timeout_seconds as f32);
        let quiet = if self.on_busy_report { job.idle } else { job.silence };
        let Quiet { longest, last } = quiet.unwrap_or(Quiet { longest: job.longest_gap, last: 0.0 });
        // A job that was killed would have stayed as it was until its time limit.
        let is_spared = self.on_busy_report && lead.was_busy;
        let hang = last + lead.time_left.filter(|_| !is_spared).unwrap_or(0.0);
        let survived = longest.max(if lead.succeeded == Some(true) { last } else { 0.0 });
        // In a reported silence the kernel's counts show a write, so only the rest at its start is in doubt.
        if survived - job.gap_error.min(ONE_REST_SECONDS) >= timeout {
            self.healthy_killed += 1;
            note_example(&mut self.healthy_examples, job);
        } else if survived >= timeout {
            self.unsure_killed += 1;
        } else if hang >= timeout && (job.is_hung || lead.succeeded == Some(false)) {
            self.hung_killed += 1;
            self.saved_node_hours += node_hours(job, hang - timeout);
        } else if last >= timeout {
            self.unsure_killed += 1;
        }
    }
}
