//! What truly happens to a job. The simulated evidence is made from these facts, and the oracle judges by them.

use std::time::Duration;

use crate::MonotonicTime;

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($(#[$doc])* $name),*
        }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

kinds! {
    // What the job does.
    /// New I/O.
    Io,
    Ping,
    /// The `Io` of this time was a line that a `MATCHING` pattern for `progress` matches.
    Match,
    /// I/O that it has done before.
    Repeat,
    /// A new line that matches no pattern, and that a hung job writes too. It is the only new I/O that is a mere trickle.
    Chatter,
    /// New text that came too fast to be matched.
    UnreadText,
    /// A new line that a `MATCHING` pattern for `fatal` matches.
    FatalLine,
    Computing,
    Transferring,
    Delegating,
    Waiting,
    /// Nothing shows whether it works.
    UnknownWork,
    Spinning,
    /// I/O that attached probes miss.
    HiddenIo,
    MappedIo,
    /// It has written its first output.
    Launched,
    /// No process has started yet, on any node.
    NoProcess,
    Startup,
    Suspended,
    StorageWait,
    /// A wait for storage that also blocks whoever reads the process in `/proc`.
    StuckWait,
    /// A wait for storage, in a process whose I/O does not count.
    HelperWait,
    /// A step with a longer timeout runs.
    Step,

    // What its owner, the operator and the scheduler do.
    Paused,
    TimeoutShortened,
    TimeoutLengthened,
    /// `on-busy`, `on-repeat`, `on-idle` or `progress` has been set, in a way that could bring a kill nearer.
    RulesTightened,
    /// Any other change of those, or of `fatal`.
    RulesChanged,
    ReportPolicy,
    DryRun,
    Disarmed,
    /// Process 1 has come into its cgroup.
    Protected,
    /// The scheduler has it in some other state than running.
    NotRunning,
    Prolog,
    /// The job has given up this node.
    Released,
    /// The scheduler has requeued it, and told its first node nothing.
    Replaced,
    /// A hook has registered the job again on this node, for its next run.
    NextRun,
    /// Its command has ended, and what runs is left over.
    CommandEnded,

    // What keeps it out of sight.
    UnseenRoute,
    UnreadableProcesses,
    /// It works outside its cgroups on another node.
    RemoteShell,
    /// Part of it is on nodes that cannot be asked, in another component, or in tasks outside its cgroup.
    PartlyVisible,
    Unwatched,
    /// This node's site ignores processes that the lead's counts.
    OtherPolicy,
    /// This node has yet to get a change of the policy.
    PolicyLags,
    MistypedTarget,
    TargetOverflow,
    /// The daemon has found another name that matches `target`.
    TargetAdded,

    // Faults.
    /// The whole machine stands still.
    Lapse,
    DaemonDown,
    /// No question reaches the node.
    Unreachable,
    LostMessage,
    LateMessage,
    Outage,
    BlindProbes,
    AttachFails,
    SchedulerDown,
    SchedulerSlow,
    /// One answer from a slow scheduler is on its way.
    SlowAnswer,
    /// A rate limit has skipped a question to the scheduler.
    RateLimited,
    /// The scheduler's command to end the job has failed.
    CommandFailed,
}

pub const NEW_IO: &[Kind] =
    &[Kind::Io, Kind::Ping, Kind::Chatter, Kind::UnreadText, Kind::FatalLine, Kind::HiddenIo, Kind::MappedIo];

/// Something that holds from `from` until just before `to`. The two are equal for what takes no time.
#[derive(Clone, Copy, Debug)]
pub struct Fact {
    pub kind: Kind,
    /// `None` if it holds on all nodes.
    pub node: Option<usize>,
    pub from: MonotonicTime,
    pub to: MonotonicTime,
}

impl Fact {
    pub fn holds_at(&self, time: MonotonicTime) -> bool {
        self.from.0 <= time.0 && time.0 < self.to.0
    }

    /// It works, or may.
    pub fn is_work(&self) -> bool {
        use Kind::{Computing, Delegating, Transferring, UnknownWork, Waiting};
        matches!(self.kind, Computing | Transferring | Delegating | Waiting | UnknownWork)
    }

    pub fn is_on(&self, node: usize) -> bool {
        self.node.is_none_or(|own| own == node)
    }
}

/// In the order in which they began.
#[derive(Default)]
pub struct Facts(pub Vec<Fact>);

impl Facts {
    pub fn add(&mut self, fact: Fact) {
        self.0.insert(self.0.partition_point(|it| it.from <= fact.from), fact);
    }

    /// The kinds that hold on `node` at `time`.
    pub fn on(&self, node: usize, time: MonotonicTime) -> Kinds {
        let holding = self.0.iter().filter(|fact| fact.holds_at(time) && fact.is_on(node));
        Kinds(holding.fold(0, |set, fact| set | 1 << fact.kind as u64))
    }

    /// When the last of the `kinds` that hold at `time` ends: on `node`, or with `None` on any.
    pub fn end_of(&self, kinds: &[Kind], node: Option<usize>, time: MonotonicTime) -> Option<MonotonicTime> {
        let holding = self.0.iter().filter(|fact| fact.holds_at(time) && node.is_none_or(|node| fact.is_on(node)));
        holding.filter(|fact| kinds.contains(&fact.kind)).map(|fact| fact.to).max()
    }

    /// For how long `kind` has held on `node` between two times.
    pub fn time_of(&self, kind: Kind, node: usize, from: MonotonicTime, to: MonotonicTime) -> Duration {
        let facts = self.0.iter().filter(|fact| fact.kind == kind && fact.is_on(node));
        facts.map(|fact| fact.to.min(to).since(fact.from.max(from))).sum()
    }

    pub fn end_early(&mut self, kind: Kind, node: usize, now: MonotonicTime) {
        let is_meant = |fact: &&mut Fact| fact.kind == kind && fact.node == Some(node) && fact.holds_at(now);
        for fact in self.0.iter_mut().filter(is_meant) {
            fact.to = now;
        }
    }
}

#[derive(Clone, Copy)]
pub struct Kinds(u64);

impl Kinds {
    pub fn has(self, kind: Kind) -> bool {
        self.0 & 1 << kind as u64 != 0
    }

    pub fn has_any(self, kinds: &[Kind]) -> bool {
        kinds.iter().any(|&kind| self.has(kind))
    }
}
