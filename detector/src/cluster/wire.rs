//! The messages between nodes.

use anyhow::anyhow;
use detector_client::policy::Settings;
use detector_client::protocol::{Reply, Request};
use detector_core::{MonotonicTime, Vote};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::changes::Changes;
use crate::cgroup::Recipients;
use crate::os;
use crate::stacks::NodeStacks;

/// It holds the protocol's version, and every signature covers it. Raise it with any change that another build could
/// misread: nodes of different versions take each other for unknown.
pub const QUESTION_PATH: &str = "/v2/question";
pub const SIGNATURE_HEADER: &str = "iostall-signature";
/// A question can hold a request of the control socket.
pub const MAX_MESSAGE_BYTES: usize = 64 * 1024;
const MAX_REPLY_BYTES: usize = 8 << 20;

/// How a scheduler names one run of a job. Only that scheduler can read it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobKey(Value);

impl JobKey {
    pub fn new(fields: &impl Serialize) -> Self {
        Self(serde_json::json!(fields))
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
    #[serde(default)]
    pub job: JobKey,
    /// Without one it asks for the node's vote.
    pub order: Option<Order>,
    /// An order without one is only answered with a ticket.
    pub ticket: Option<String>,
    /// On the sender's clock.
    pub sent: MonotonicTime,
}

impl Question {
    pub fn new(job: JobKey, node: &str) -> Self {
        Self { nonce: os::random_hex::<16>(), node: node.to_owned(), job, order: None, ticket: None, sent: os::now() }
    }
}

/// `judged` is the time of the lead's warning or verdict, on its own clock. The order is for the run of that time.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    ReadStacks {
        within_ms: u64,
    },
    Signal {
        signal: i32,
        recipients: Recipients,
        judged: MonotonicTime,
    },
    /// Kills the job's processes there.
    End {
        judged: MonotonicTime,
    },
    /// To the job's lead, which makes the change on all nodes.
    ChangePolicy {
        uid: u32,
        settings: Settings,
        /// How many nodes have passed it on. One may not know yet which node leads.
        hops: u8,
    },
    /// The node takes those that are later than its own, and answers with all that it then has.
    SharePolicy(Changes),
    /// As if this user had sent it to the node's socket.
    Request {
        uid: u32,
        request: Box<Request>,
    },
}

impl Order {
    pub fn max_answer_bytes(&self) -> usize {
        if matches!(self, Self::Request { .. }) { MAX_REPLY_BYTES } else { MAX_MESSAGE_BYTES }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Vote(Box<Vote>),
    /// Repeat the order with this.
    Ticket(String),
    Stacks(NodeStacks),
    /// How many processes have got the signal.
    Signalled(usize),
    Changes(Changes),
    /// The lead has made a change. `notes` are for whoever asked for it.
    Changed {
        changes: Changes,
        notes: Vec<String>,
    },
    Reply(Box<Reply>),
    NotWatched,
    Refusal(String),
}

impl Answer {
    pub fn into_signalled(self) -> anyhow::Result<usize> {
        if let Self::Signalled(count) = self { Ok(count) } else { Err(self.into_error()) }
    }

    /// For an answer that is not the one that was wanted.
    pub fn into_error(self) -> anyhow::Error {
        match self {
            Self::NotWatched => anyhow!("it does not watch the job"),
            Self::Refusal(why) => anyhow!(why),
            _ => anyhow!("its answer makes no sense"),
        }
    }
}

/// An answer, with the name of the node that gives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeAnswer {
    pub node: String,
    pub answer: Answer,
}
