//! What a node keeps of a job that has ended.

use serde::{Deserialize, Serialize};

use super::{Activity, Reason};
use crate::policy::Outcome;

/// One node's record of one run of a job. It is stored and exported in this form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobRecord {
    pub format: u32,
    /// When it ended. RFC 3339, in UTC.
    pub time: String,
    pub job: String,
    /// Another ID for it, such as `123_4` for the task of an array.
    pub alias: Option<String>,
    pub name: Option<String>,
    /// The same on all of the job's nodes.
    pub run: String,
    pub node: String,
    /// This node gave the job's verdicts.
    pub leads: bool,
    /// The watched job that it was a step or a run of.
    pub within: Option<String>,

    pub uid: u32,
    pub user: Option<String>,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub reservation: Option<String>,
    pub nodes: Option<String>,
    pub node_count: u32,
    pub command: Option<String>,

    /// `killed`, `unkillable`, or else the reason of its `ended` event.
    pub end: String,
    pub exit_status: Option<u8>,
    pub succeeded: Option<bool>,
    pub run_seconds: Option<f64>,
    /// What was left of its time limit when it was killed.
    pub time_left_seconds: Option<f64>,

    pub timeout_seconds: Option<f64>,
    /// What its policy took for progress: `any-io`, `new-io` or `matches`.
    pub counted: Option<String>,
    /// The longest silence that it came back from.
    pub longest_gap_seconds: f64,
    /// `None` if its end was not observed.
    pub final_silence_seconds: Option<f64>,
    /// The same two, for the time with neither progress nor work.
    pub longest_idle_seconds: Option<f64>,
    pub final_idle_seconds: Option<f64>,
    /// Each of those four can be too long by this much, because the probes rested. `None` in older records.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gap_error_seconds: Option<f64>,
    pub suggested_timeout_seconds: f64,
    /// What it was last seen doing.
    pub activity: Activity,
    pub verdicts: Vec<VerdictRecord>,
    /// It came back from a stall, so a kill would have been wrong.
    pub recovered: bool,
    /// The daemon restarted meanwhile, so its silences may have been longer.
    pub interrupted: bool,
    /// It replaces the record with the same `run`, `node` and `time`, now that the scheduler has told how it ended.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub amends: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VerdictRecord {
    pub reason: Reason,
    pub outcome: Outcome,
    pub activity: Activity,
    /// The time since the job's first process.
    pub after_seconds: f64,
    pub silence_seconds: f64,
    /// What could not be observed, if that is why it was only a report.
    pub unknown: Option<String>,
    pub killed: bool,
    pub recovered: bool,
}

impl JobRecord {
    pub const FORMAT: u32 = 1;

    /// From totals: it ran inside another job, or is of a kind that the site does not watch.
    pub fn is_left_out(&self) -> bool {
        self.within.is_some() || self.end == "exempt"
    }

    pub fn was_killed(&self) -> bool {
        matches!(self.end.as_str(), "killed" | "unkillable")
    }

    pub fn has_stalled(&self) -> bool {
        self.verdicts.iter().any(VerdictRecord::is_stall)
    }

    /// It was killed, or ended without success in a stall.
    pub fn ended_hung(&self) -> bool {
        let is_standing = self.verdicts.iter().any(|it| it.is_stall() && !it.recovered && !it.killed);
        self.was_killed() || (is_standing && self.succeeded != Some(true))
    }

    /// The longest silence that it outlived. If it succeeded, the last one counts too.
    pub fn longest_survived_seconds(&self) -> f64 {
        let last = self.final_silence_seconds.filter(|_| self.succeeded == Some(true));
        self.longest_gap_seconds.max(last.unwrap_or_default())
    }

    /// What it has in common with a record that amends it.
    pub fn identity(&self) -> impl std::hash::Hash + Eq {
        (&self.run, &self.node, &self.time)
    }

    /// Whether this is the job that someone calls `name`, or one of its steps.
    pub fn answers_to(&self, name: &str) -> bool {
        let has_id = |id: &str| id.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        has_id(&self.job) || self.alias.as_deref().is_some_and(has_id) || self.name.as_deref() == Some(name)
    }
}

impl VerdictRecord {
    /// A wait for storage is none, and nor is a silence during which something was unknown.
    pub fn is_stall(&self) -> bool {
        self.killed || (self.reason != Reason::BlockedInStorage && self.unknown.is_none())
    }
}
