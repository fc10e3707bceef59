//! The messages between nodes. A cluster is upgraded node by node, so a field is never removed or given a new meaning.

use std::time::Duration;

use detector_client::protocol::{Activity, Reply, Request};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::cgroup::Recipients;
use crate::core::{Doing, Rules, Vote};
use crate::os;
use crate::stacks::NodeStacks;

pub const QUESTION_PATH: &str = "/v1/question";
pub const SIGNATURE_HEADER: &str = "iostall-signature";
/// A question can hold a request of the control socket.
pub const MAX_MESSAGE_BYTES: usize = 64 * 1024;
const MAX_REPLY_BYTES: usize = 8 << 20;

/// The fields by which a scheduler names a job. They stand in the question beside `nonce` and `node`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobKey(Map<String, Value>);

impl JobKey {
    pub fn new(fields: &impl Serialize) -> Self {
        Self(serde_json::to_value(fields).and_then(serde_json::from_value).expect("a job's key is a plain struct"))
    }

    /// For an order to the node itself. The first release refuses a question without these fields as a forgery.
    pub fn of_no_job() -> Self {
        Self::new(&serde_json::json!({ "job": 0, "uid": 0 }))
    }

    /// `None` if it is another scheduler's key.
    pub fn parse<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(&self.0).ok()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub(super) nonce: String,
    /// The node that is being asked.
    pub node: String,
    /// Without one it asks for the node's vote. So does any question to a release that knows no orders.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    /// An order without one is only answered with a ticket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ticket: Option<String>,
    #[serde(flatten)]
    pub job: JobKey,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    ReadStacks {
        within_ms: u64,
    },
    Signal {
        signal: i32,
        recipients: Recipients,
    },
    /// Kills the job's processes there.
    End,
    /// As if this user had sent it to the node's socket.
    Request {
        uid: u32,
        request: Box<Request>,
    },
}

impl Order {
    pub fn max_outcome_bytes(&self) -> usize {
        if matches!(self, Self::Request { .. }) { MAX_REPLY_BYTES } else { MAX_MESSAGE_BYTES }
    }
}

/// What has come of an `Order`. A vote reads as one that has nothing but `node`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub node: String,
    pub stacks: Option<NodeStacks>,
    /// Repeat the order with this.
    pub ticket: Option<String>,
    /// How many processes have got the signal.
    pub signalled: Option<usize>,
    pub reply: Option<Box<Reply>>,
    pub refusal: Option<String>,
}

impl Outcome {
    pub fn refused(why: &str) -> Self {
        Self { refusal: Some(why.into()), ..Self::default() }
    }
}

impl Question {
    pub fn new(job: JobKey, node: &str) -> Self {
        Self { nonce: os::random_hex::<16>(), node: node.to_owned(), order: None, ticket: None, job }
    }
}

/// A `Vote`, with the name of the node that casts it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub node: String,
    state: String,
    silence_ms: u64,
    timeout_ms: u64,
    last_io_ms_ago: Option<u64>,
    has_processes: bool,
    holds_off: bool,
    only_reports: bool,
    launched: bool,
    target_seen: bool,
    unknown: Option<String>,
    /// Releases that do not tell working from stuck neither send nor read this.
    doing: Option<DoingFields>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct DoingFields {
    activity: Activity,
    new_io_ms_ago: u64,
    progress_ms_ago: u64,
    work_ms_ago: u64,
    fatal_line_ms_ago: Option<u64>,
    unread_text_ms_ago: u64,
    pause_ms_ago: u64,
    pattern_matched: bool,
    rules: Rules,
    /// The outer `only_reports` includes `is_spared`, so that an older lead spares the job too. This one does not.
    only_reports: bool,
}

impl Answer {
    pub fn new(node: String, vote: Vote) -> Self {
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        Self {
            node,
            state: vote.state,
            silence_ms: millis(vote.silence),
            timeout_ms: millis(vote.timeout),
            last_io_ms_ago: vote.last_io.map(millis),
            has_processes: vote.has_processes,
            holds_off: vote.holds_off,
            only_reports: vote.only_reports || vote.doing.is_spared(),
            launched: vote.launched,
            target_seen: vote.target_seen,
            unknown: vote.unknown,
            doing: Some(DoingFields {
                activity: vote.doing.activity,
                new_io_ms_ago: millis(vote.doing.since_new_io),
                progress_ms_ago: millis(vote.doing.since_progress),
                work_ms_ago: millis(vote.doing.since_work),
                fatal_line_ms_ago: vote.doing.since_fatal_line.map(|since| millis(since).saturating_add(1)),
                unread_text_ms_ago: millis(vote.doing.since_unread_text),
                pause_ms_ago: millis(vote.doing.since_pause),
                pattern_matched: vote.doing.pattern_matched,
                rules: vote.doing.rules,
                only_reports: vote.only_reports,
            }),
        }
    }

    pub fn abstention(node: String) -> Self {
        Self::new(node, Vote::abstention())
    }

    pub fn into_vote(self) -> Vote {
        let silence = Duration::from_millis(self.silence_ms);
        let doing = self.doing.as_ref().map_or(Doing::assumed(silence, self.has_processes), |fields| Doing {
            activity: fields.activity,
            since_new_io: Duration::from_millis(fields.new_io_ms_ago),
            since_progress: Duration::from_millis(fields.progress_ms_ago),
            since_work: Duration::from_millis(fields.work_ms_ago),
            since_fatal_line: fields.fatal_line_ms_ago.map(Duration::from_millis),
            since_unread_text: Duration::from_millis(fields.unread_text_ms_ago),
            since_pause: Duration::from_millis(fields.pause_ms_ago),
            pattern_matched: fields.pattern_matched,
            rules: fields.rules,
        });
        Vote {
            state: self.state,
            silence,
            doing,
            timeout: Duration::from_millis(self.timeout_ms),
            last_io: self.last_io_ms_ago.map(Duration::from_millis),
            has_processes: self.has_processes,
            holds_off: self.holds_off,
            only_reports: self.doing.map_or(self.only_reports, |fields| fields.only_reports),
            launched: self.launched,
            target_seen: self.target_seen,
            unknown: self.unknown,
        }
    }
}
