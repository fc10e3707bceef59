//! What the core can be told.

use std::time::Duration;

use detector_client::policy::Policy;

use super::{
    LeadOrder, MonotonicTime, NodeCheck, PersistedState, Presence, Profile, Reading, Route, RunStatus, Sample, Stamps,
    Vote,
};

/// Names one registration. A later job with the same name gets another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u64);

/// Names one question from another node, so that the answer finds its way back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QuestionId(pub u64);

/// An event about a job comes with the job's stamps, so that nothing is decided from old ones.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The time of `Node::next_scan` has come. A job that is not listed is not judged.
    Scan(Vec<(JobId, Stamps)>),
    Configured(NodeConfig),
    Disarmed(bool),
    /// The result of `Effect::SetProbes`: when it was done.
    ProbesSet {
        request: u64,
        result: Reading<MonotonicTime>,
    },
    /// The result of `Effect::CheckNode`.
    NodeChecked(NodeCheck),
    /// A mount that was too slow for an earlier check has answered it after all.
    StuckMountAnswered,
    Watch {
        job: JobId,
        spec: Box<JobSpec>,
        stamps: Stamps,
    },
    Job {
        job: JobId,
        stamps: Stamps,
        event: JobEvent,
    },
    Unwatch {
        job: JobId,
        stamps: Stamps,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobEvent {
    /// There is nothing new but the stamps and the time.
    Refresh,

    // From the job's owner, or the site.
    Pinged,
    Paused {
        until: MonotonicTime,
    },
    Resumed,
    PolicyChanged(Box<Policy>),
    /// The job has been registered once more, so what runs now may be its next run.
    WatchedAgain,
    /// A run's command has ended. From now on only the processes that it has left are judged.
    CommandEnded,

    // From the node.
    ProfileChanged(Profile),
    /// The job's cgroup has been created or removed, or may have been both. `lost`: the one that it had is gone.
    CgroupChanged {
        lost: bool,
        present: bool,
    },
    ProcessJoined,
    /// The probes have been told more names of processes that match `target`, or of a relay. Their earlier I/O went unseen.
    TargetsAdded,
    /// More names match `target` than the probes can be told.
    TargetsOverflowed,
    /// The job's lead wants this node's vote.
    Asked(QuestionId),
    Ordered(LeadOrder),

    // The results of effects.
    Sampled(Box<Sample>),
    /// The sample has stopped getting further. Its result may still come.
    SampleStuck,
    /// Each of the other nodes, with its vote.
    PeersAnswered(Vec<(String, Reading<Vote>)>),
    SchedulerAnswered(RunStatus),
    ActionsDone {
        any_ran: bool,
        debugger_ran: bool,
    },
    /// `is_protected`: process 1 or the daemon has come into the job's cgroup.
    SignalPrepared {
        is_protected: bool,
    },
    SignalSent,
    EndPrepared(EndCheck),
    Ended(EndResult),
}

/// What the last check before a kill has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndCheck {
    /// Process 1 or the daemon has come into the job's cgroup.
    Protected,
    /// Killing the cgroup on this node ends the job.
    LocalKillSuffices,
    /// It takes the scheduler, which still has the run that was judged.
    RunIsLive,
    /// That run has been cancelled or replaced. The job's ID may now mean another run.
    RunIsOver,
    SchedulerUnreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndResult {
    AllDead,
    Survivors,
    /// The scheduler's command failed, and nothing was killed.
    SchedulerFailed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobSpec {
    pub policy: Policy,
    pub profile: Profile,
    pub persisted: PersistedState,
    pub presence: Presence,
    pub has_cgroup: bool,
    /// It has had a cgroup, now or before the daemon restarted.
    pub had_cgroup: bool,
    /// It is about to start here, so its owner is to be told if no cgroup appears.
    pub is_starting: bool,
}

/// The part of the daemon's configuration that decisions depend on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeConfig {
    pub dry_run: bool,
    /// The probes may detach for a while when all jobs are making progress.
    pub rest: bool,
    /// How long the probes stay attached after the last job.
    pub linger: Duration,
    /// Routes that no job here relies on, so it does not matter if the probes miss them.
    pub waived_routes: Vec<Route>,
    pub can_ask_peers: bool,
}
