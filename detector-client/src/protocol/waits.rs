//! Who waits for whom in a job. This is its owner's, as its stacks are.

use serde::{Deserialize, Serialize};

/// One line of a chain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WaitLink {
    /// Its name, with the thread unless that is the main one. Empty for a group of ranks.
    pub process: String,
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<u32>,
    /// Only in a job on several nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Its innermost line in the user's own code, such as `job.py:4`.
    pub place: Option<String>,
    pub cause: Cause,
    /// What it waits for, for people.
    pub text: String,
    /// This link closes a cycle that nothing else can break.
    pub deadlock: bool,
}

/// A stable keyword for what a link waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// A peer outside the job keeps sending to it.
    Answered,
    /// The reader of the job's output, outside the job.
    Output,
    Stopped,
    Terminal,
    FileLock,
    InheritedLock,
    Mutex,
    FullPipe,
    NamedPipe,
    /// A peer outside the job that sends nothing.
    Server,
    NoConnection,
    /// A JVM's main thread has ended, and another keeps the process alive.
    MainEnded,
    /// A child has died of a signal.
    Died,
    Running,
    PolledPath,
    /// A lock, an event or a queue that records no owner, or a thread's end.
    Thread,
    EmptyPipe,
    /// A peer inside the job.
    Socket,
    /// It is not known which of the events that it watches would let it go on.
    EventLoop,
    Sleep,
    Listening,
    Child,
    Collective,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Cause {
    /// Sort key: how much such a wait says about why a job stands still. Idle helpers are in the light ones.
    pub const fn weight(self) -> u8 {
        match self {
            Self::Answered | Self::Output => 100,
            Self::Stopped => 80,
            Self::Terminal | Self::FileLock | Self::InheritedLock => 70,
            Self::Mutex | Self::FullPipe | Self::NamedPipe => 60,
            Self::Server | Self::NoConnection | Self::MainEnded => 50,
            Self::Died => 45,
            Self::Running => 40,
            Self::PolledPath => 35,
            Self::Thread => 30,
            Self::EmptyPipe | Self::Socket => 25,
            Self::EventLoop => 22,
            Self::Sleep => 20,
            Self::Listening => 10,
            Self::Child => 1,
            Self::Collective | Self::Unknown => 0,
        }
    }

    /// Whether it is a fault or an obstacle, and not only a place at which the job stands.
    pub const fn is_specific(self) -> bool {
        self.weight() >= Self::Died.weight()
    }
}
