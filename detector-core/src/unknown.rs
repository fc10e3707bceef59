//! What could not be seen, read or asked. It is neither silence nor progress: the clock runs on, no kill is made, and
//! a verdict is given as a report that names it.

/// A value, or the reason why it could not be had.
#[derive(Clone, Debug, PartialEq)]
pub enum Reading<T> {
    Known(T),
    Unknown(String),
}

impl<T> Reading<T> {
    pub fn known(&self) -> Option<&T> {
        if let Self::Known(value) = self { Some(value) } else { None }
    }

    pub fn why_unknown(&self) -> Option<&str> {
        if let Self::Unknown(why) = self { Some(why) } else { None }
    }
}

impl Reading<bool> {
    pub fn is_true(&self) -> bool {
        *self == Self::Known(true)
    }
}

impl<T, E: std::fmt::Display> From<Result<T, E>> for Reading<T> {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(|cause| Self::Unknown(format!("{cause:#}")), Self::Known)
    }
}

/// The kinds of thing that can be unknown about a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unknown {
    /// The job can be doing I/O by a route that this kernel's probes do not see.
    Route,
    /// The probes are not attached, or have missed known I/O.
    Probes,
    /// A network mount does not answer, and any job may be waiting for it through some other process.
    Mount,
    /// Not all of the job's processes on this node could be read.
    Processes,
    /// The job may have started processes on its other nodes, outside its cgroups.
    RemoteProcesses,
    Scheduler,
    NodeLost,
    /// One of these holds on another of the job's nodes.
    OtherNode,
    /// The scheduler's record of a job on this node cannot be read.
    Spool,
    /// Some of what the job wrote was not matched against `progress`.
    Output,
    /// Another of the job's nodes has another policy for it.
    Policy,
}

impl Unknown {
    pub const ALL: [Self; 11] = [
        Self::Route,
        Self::Probes,
        Self::Mount,
        Self::Processes,
        Self::RemoteProcesses,
        Self::Scheduler,
        Self::NodeLost,
        Self::OtherNode,
        Self::Spool,
        Self::Output,
        Self::Policy,
    ];

    /// The word in events and metrics.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Route => "route",
            Self::Probes => "probes",
            Self::Mount => "mount",
            Self::Processes => "processes",
            Self::RemoteProcesses => "remote-processes",
            Self::Scheduler => "scheduler",
            Self::NodeLost => "node-lost",
            Self::OtherNode => "other-node",
            Self::Spool => "spool",
            Self::Output => "output",
            Self::Policy => "policy",
        }
    }

    pub const fn explanation(self) -> &'static str {
        match self {
            Self::Route => "this node cannot see every kind of I/O that the job may use",
            Self::Probes => "this node's probes do not see I/O",
            Self::Mount => "a mount of this node does not answer",
            Self::Processes => "not all of its processes can be seen",
            Self::RemoteProcesses => {
                "it runs a remote shell, and may have processes outside its cgroups on other nodes"
            }
            Self::Scheduler => "the scheduler cannot confirm that the job is running",
            Self::NodeLost => "one of its nodes does not answer",
            Self::OtherNode => "another of its nodes cannot tell what it is doing",
            Self::Spool => "the prolog's record of it cannot be read",
            Self::Output => "some of its output came too fast, or by a route that cannot be read, to be matched",
            Self::Policy => {
                "its nodes have different policies: give all the same one, or `iostall set` the keys that differ"
            }
        }
    }
}
