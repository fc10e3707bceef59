//! One job, played against a small model of its node. `core/simulation` plays whole clusters.

mod doubt;
mod idle;
mod lines;
mod orders;
mod properties;
mod repeats;
mod rests;
mod timeouts;
mod votes;
mod warnings;
mod work;

use std::time::Duration;

use detector_client::policy::{Outcome, Policy, Settings};
use detector_client::protocol::{Activity, Reason, State};

use super::Job;
use super::members::{Finding, Others};
use super::step::Step;
use crate::node::{Demand, RestPlanner, SlowAnswer};
use crate::{
    AsyncIo, EndCheck, EndResult, JobEffect, JobEvent, JobSpec, Launchers, LiveRun, MonotonicTime, NodeView,
    PersistedState, Placement, PolicyId, Presence, ProbeMode, Profile, Reading, Restraint, Role, Route, RunStatus,
    Sample, Stamps, StorageWait, Unknown, Verdict, Vote, Work,
};

const TICK: Duration = Duration::from_millis(100);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn policy(text: &str) -> Policy {
    Policy::default().with(&Settings::parse(text).unwrap())
}

fn new_job(policy: Policy, role: Role, persisted: PersistedState, presence: Presence, now: MonotonicTime) -> Job {
    let placement = (role != Role::Alone).then_some(Placement {
        node_count: Some(if role == Role::Scheduled { 1 } else { 2 }),
        membership: 0,
        nodes_in_doubt: false,
        leads: role != Role::Follower,
        is_component: role == Role::Isolated,
    });
    let profile = Profile { placement, ..Profile::default() };
    let spec = JobSpec { policy, profile, persisted, presence, has_cgroup: true, had_cgroup: true, is_starting: false };
    let job = Job::new(spec, &mut Step::new(&NodeView { can_ask_peers: true, ..NodeView::default() }, now));
    assert_eq!(job.view().role(), role);
    job
}

/// A round whose answers give this restraint.
fn heard(mut vote: Vote, restraint: Option<Restraint>) -> Finding {
    let is_unknown = |what| restraint == Some(Restraint::Unknown(what));
    vote.unknown = is_unknown(Unknown::OtherNode).then(|| "blind".into());
    Finding::Heard(Box::new(Others {
        one_has_no_process: is_unknown(Unknown::RemoteProcesses),
        one_is_lost: is_unknown(Unknown::NodeLost),
        one_has_other_policy: is_unknown(Unknown::Policy),
        scheduler_is_unknown: is_unknown(Unknown::Scheduler),
        is_component: false,
        vote,
    }))
}

/// One job, and a world that answers its questions at once.
struct World {
    job: Job,
    now: MonotonicTime,
    node: NodeView<'static>,
    planner: RestPlanner,
    may_rest: bool,
    /// The last check before the end gets no answer.
    last_check_hangs: bool,
    /// Another job, which is silent and so keeps the probes attached.
    neighbour: Option<Job>,
    stamps: Stamps,
    presence: Presence,
    in_storage: bool,
    waiter_counts: bool,
    has_written: bool,
    /// What each round of questions comes to. With `None`, the test answers them itself.
    finding: Option<Finding>,
    actions_finish: bool,
    checks_finish: bool,
    incomplete: bool,
    mapped_more: bool,
    /// For the next sample only.
    missed_open_call: bool,
    last_write_call: MonotonicTime,
    has_remote_shell: bool,
    work: Option<Reading<Work>>,
    /// The other node's vote, in place of `finding`. The scheduler then answers at once too.
    peer: Option<Vote>,
    scheduler_is_down: bool,
    log: Vec<(MonotonicTime, JobEffect)>,
}

impl World {
    fn new(text: &str, role: Role) -> Self {
        let now = MonotonicTime::default() + seconds(1000);
        Self {
            job: new_job(policy(text), role, PersistedState::default(), Presence::Active, now),
            now,
            node: NodeView {
                seeing_since: Some(now),
                sample_spacing: seconds(1),
                can_ask_peers: true,
                ..NodeView::default()
            },
            planner: RestPlanner::default(),
            may_rest: false,
            last_check_hangs: false,
            neighbour: None,
            stamps: Stamps::default(),
            presence: Presence::Active,
            in_storage: false,
            waiter_counts: true,
            has_written: false,
            finding: Some(heard(Vote::abstention(), None)),
            actions_finish: true,
            checks_finish: true,
            incomplete: false,
            mapped_more: false,
            missed_open_call: false,
            last_write_call: MonotonicTime::default(),
            has_remote_shell: false,
            work: Some(Reading::Known(Work::Asleep)),
            peer: None,
            scheduler_is_down: false,
            log: Vec::new(),
        }
    }

    /// A lead whose other node has the same policy, and has been silent and asleep for ever.
    fn with_peer(text: &str) -> Self {
        let vote = Vote { has_processes: true, policy: Some(PolicyId::of(&policy(text))), ..Vote::abstention() };
        Self { peer: Some(vote), ..Self::new(text, Role::Lead) }
    }

    fn peer(&mut self) -> &mut Vote {
        self.peer.as_mut().unwrap()
    }

    fn repeat(&mut self) {
        self.stamps.last_progress = Some(self.now);
    }

    /// Does `action` at the start of each of the next `count` seconds.
    fn each_second(&mut self, count: u64, action: impl Fn(&mut Self)) {
        for _ in 0..count {
            if self.job.view().state() != State::Killed {
                action(self);
            }
            self.pass(seconds(1));
        }
    }

    fn is_killed(&self) -> bool {
        self.count(|effect| matches!(effect, JobEffect::End { .. })) > 0
    }

    fn findings(&self) -> Vec<(Reason, Option<Restraint>)> {
        self.verdicts().iter().map(|verdict| (verdict.reason, verdict.restraint)).collect()
    }

    fn write(&mut self) {
        self.has_written = true;
        self.last_write_call = self.now;
        if self.node.seeing_since.is_some() {
            self.stamps.has_output = true;
            self.read();
        }
    }

    fn read(&mut self) {
        (self.stamps.last_progress, self.stamps.last_new) = (Some(self.now), Some(self.now));
        self.stamps.last_bulk = Some(self.now);
        self.stamps.first_progress.get_or_insert(self.now);
    }

    fn set_policy(&mut self, text: &str) {
        self.tell(JobEvent::PolicyChanged(Box::new(policy(text))));
    }

    fn pause(&mut self, time: Duration) {
        self.tell(JobEvent::Paused { until: self.now + time });
    }

    fn finish_actions(&mut self) {
        self.tell(JobEvent::ActionsDone { any_ran: true, debugger_ran: false });
    }

    /// Makes one of the node's own readings unknown, or none.
    fn set_unknown(&mut self, unknown: Option<Unknown>) {
        self.node.outage = (unknown == Some(Unknown::Mount)).then_some("/home");
        self.node.probe_problem = (unknown == Some(Unknown::Probes)).then_some("blind");
        self.node.unseen_routes = if unknown == Some(Unknown::Route) { &[Route::Mmap] } else { &[] };
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now = self.now + TICK;
            self.tell(JobEvent::Refresh);
            let mut demand = Demand::default();
            [&self.job].into_iter().chain(&self.neighbour).for_each(|it| it.view().add_to(&mut demand));
            let (mode, _) = self.planner.plan(
                demand,
                demand.shortest_timeout.unwrap(),
                self.may_rest,
                self.node.seeing_since,
                self.now,
            );
            self.node.seeing_since = (mode == ProbeMode::On).then(|| self.node.seeing_since.unwrap_or(self.now));
        }
    }

    /// Hands the job an event, and then the results of all that follows from it.
    fn tell(&mut self, event: JobEvent) {
        let mut events = std::collections::VecDeque::from([event]);
        while let Some(event) = events.pop_front() {
            let output = self.job.handle(event, &self.stamps, &self.node, self.now);
            (self.stamps.first_progress, self.node.lapse) = (None, Duration::ZERO);
            if self.checks_finish && output.check_node_after.is_some_and(|after| after > self.node.checked) {
                self.node.checked = self.now;
                events.push_back(JobEvent::Refresh);
            }
            for effect in output.effects {
                events.extend(self.perform(&effect));
                self.log.push((self.now, effect));
            }
        }
    }

    fn perform(&mut self, effect: &JobEffect) -> Option<JobEvent> {
        Some(match effect {
            JobEffect::Sample { .. } => JobEvent::Sampled(Box::new(self.sample())),
            JobEffect::AskPeers if self.peer.is_some() => {
                JobEvent::PeersAnswered(vec![("n2".into(), Reading::Known(self.peer.clone()?))])
            }
            JobEffect::AskScheduler { .. } if self.peer.is_some() => {
                JobEvent::SchedulerAnswered(match self.scheduler_is_down {
                    true => RunStatus::Unknown("down".into()),
                    false => RunStatus::Live(LiveRun { is_running: true, ..LiveRun::default() }),
                })
            }
            JobEffect::AskPeers | JobEffect::AskScheduler { .. } => {
                self.job.take_finding(self.finding.clone()?, self.now, &self.node, self.now);
                self.job.facts.members.drop_round(self.now);
                JobEvent::Refresh
            }
            JobEffect::Verdict(_) if self.actions_finish => {
                JobEvent::ActionsDone { any_ran: false, debugger_ran: false }
            }
            JobEffect::PrepareSignal => JobEvent::SignalPrepared { is_protected: false },
            JobEffect::Signal { .. } => JobEvent::SignalSent,
            JobEffect::PrepareEnd { .. } if self.last_check_hangs => return None,
            JobEffect::PrepareEnd { .. } => JobEvent::EndPrepared(EndCheck::LocalKillSuffices),
            JobEffect::End { .. } => {
                self.presence = Presence::Empty;
                JobEvent::Ended(EndResult::AllDead)
            }
            _ => return None,
        })
    }

    fn sample(&mut self) -> Sample {
        let previous = self.job.facts.samples.started();
        let wait = if self.waiter_counts { StorageWait::Counted } else { StorageWait::Uncounted };
        Sample {
            presence: Reading::Known(self.presence),
            storage_wait: Reading::Known(if self.in_storage { wait } else { StorageWait::None }),
            mapped_more: Reading::Known(self.mapped_more),
            has_written: Reading::Known(self.has_written),
            missed_open_call: Reading::Known(std::mem::take(&mut self.missed_open_call)),
            wrote_since: (self.last_write_call >= previous).then_some(previous),
            launchers: Reading::Known(Launchers { task_launcher: false, remote_shell: self.has_remote_shell }),
            async_io: if self.incomplete {
                Reading::Unknown("cut short".into())
            } else {
                Reading::Known(AsyncIo::default())
            },
            work: self.job.view().work_order(self.now).and(self.work.clone()),
            ..Sample::empty(self.now)
        }
    }

    /// What this node would tell the job's lead.
    fn vote(&mut self) -> Vote {
        self.tell(JobEvent::Asked(crate::QuestionId(0)));
        self.pass(TICK);
        let vote =
            |(_, effect): &(_, JobEffect)| if let JobEffect::Answer(_, it) = effect { Some(*it.clone()) } else { None };
        self.log.iter().rev().find_map(vote).unwrap()
    }

    fn verdicts(&self) -> Vec<Verdict> {
        let verdict = |(_, effect): &(_, JobEffect)| if let JobEffect::Verdict(it) = effect { Some(*it) } else { None };
        self.log.iter().filter_map(verdict).collect()
    }

    fn count(&self, wanted: impl Fn(&JobEffect) -> bool) -> usize {
        self.log.iter().filter(|(_, effect)| wanted(effect)).count()
    }

    /// The job has no verdict for nearly `time`, and is killed just after it.
    #[track_caller]
    fn is_killed_after(&mut self, time: Duration) {
        let before = self.verdicts().len();
        self.pass(time - TICK);
        assert_eq!(self.verdicts().len(), before, "too early");
        self.pass(seconds(2));
        assert_eq!(self.job.view().state(), State::Killed);
    }
}
