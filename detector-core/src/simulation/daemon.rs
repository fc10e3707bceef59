//! One node's daemon. It drives a core as the real one does: through events and effects alone.

use std::collections::BTreeMap;
use std::time::Duration;

use super::cluster::{Cluster, Task};
use super::facts::Kind;
use super::kills::OpenVerdict;
use super::log::Entry;
use super::meter::{Meter, Request};
use super::network::Poll;
use super::oracle::{self, Harm};
use super::run::RunId;
use crate::{
    Core, Effect, Event, JobEffect, JobEvent, JobId, JobSpec, MonotonicTime, NodeConfig, OrderedAction, PersistedState,
    Presence, ProbeMode, Profile, QuestionId, Reading, Stamps, Vote,
};

#[derive(Default)]
pub struct Daemon {
    /// `None` while the daemon is down.
    pub core: Option<Core>,
    /// Counts its starts.
    pub boot: u32,
    pub frozen_until: MonotonicTime,
    /// What outlives a restart.
    pub store: BTreeMap<RunId, Stored>,
    pub watched: BTreeMap<RunId, Watched>,
    pub is_dry_run: bool,

    pub probes_are_on: bool,
    /// The newest `Effect::SetProbes`.
    pub probe_request: u64,
    /// It can replace probes that have gone blind.
    pub has_other_back_end: bool,
    pub has_stuck_mount: bool,
}

pub struct Stored {
    pub profile: Profile,
    pub persisted: PersistedState,
}

/// What the daemon keeps in memory about a job.
#[derive(Default)]
pub struct Watched {
    pub is_sampling: bool,
    /// The time up to which mapped pages have been counted.
    pub last_sample: Option<MonotonicTime>,
    pub meter: Option<Meter>,
    pub poll: Option<Poll>,
    pub verdict: Option<OpenVerdict>,
    /// From the last order of its lead.
    pub order_judged: MonotonicTime,
}

/// What reaches a daemon from outside, or comes back from work that it has started.
pub enum Work {
    Register(RunId),
    CgroupCreated(RunId),
    Unregister(RunId),
    ReadSwitches,
    SetProbes {
        request: u64,
        mode: ProbeMode,
    },
    BeginCheck,
    FinishCheck {
        started: MonotonicTime,
        mount: Reading<Duration>,
    },
    StuckMountAnswers,
    FinishSample {
        run: RunId,
        request: Request,
        started: MonotonicTime,
    },
    SchedulerAnswers {
        run: RunId,
        before_kill: bool,
    },
    Question(QuestionId),
    Answer(QuestionId, Box<Vote>),
    TakePolicy(RunId),
    Order {
        run: RunId,
        action: OrderedAction,
        judged: MonotonicTime,
    },
    PollTimesOut {
        run: RunId,
        started: MonotonicTime,
    },
    /// These three belong to the verdict of the time `verdict`, and are dropped if that has been withdrawn.
    FinishActions {
        run: RunId,
        verdict: MonotonicTime,
    },
    FinishSignal {
        run: RunId,
        verdict: MonotonicTime,
    },
    FinishLastCheck {
        run: RunId,
        verdict: MonotonicTime,
    },
    Tell(RunId, JobEvent),
}

impl Daemon {
    pub fn next_scan(&self) -> MonotonicTime {
        self.core.as_ref().map_or(MonotonicTime::NEVER, |core| core.node().next_scan().max(self.frozen_until))
    }

    pub fn is_responsive(&self, now: MonotonicTime) -> bool {
        self.core.is_some() && now >= self.frozen_until
    }

    pub fn watches(&self, run: RunId) -> bool {
        self.watched.contains_key(&run)
    }
}

impl Cluster {
    pub fn is_listening(&self, node: usize, id: RunId) -> bool {
        self.daemons[node].is_responsive(self.now) && self.daemons[node].watches(id)
    }

    pub fn can_reach(&self, node: usize) -> bool {
        self.site.has_cluster_key && !self.conditions.on(node, self.now).has(Kind::Unreachable)
    }

    pub fn boot(&mut self, node: usize) {
        let (now, config, coverage) = (self.now, self.config(node), self.coverage(node));
        let disarmed = self.conditions.on(node, now).has(Kind::Disarmed);
        if let Some(log) = &mut self.log {
            log.push(Entry::Boot { now, node, config: config.clone(), coverage: coverage.clone(), disarmed });
        }
        let daemon = &mut self.daemons[node];
        daemon.is_dry_run = config.dry_run;
        daemon.core = Some(Core::new(config, coverage, disarmed, now));
        for id in daemon.store.keys().copied().collect::<Vec<_>>() {
            self.runs[id].part_mut(node).stamps = Stamps::default();
            self.register(node, id);
        }
    }

    /// The daemon dies without warning, and loses all but its store.
    pub fn restart_daemon(&mut self, node: usize, downtime: Duration) {
        let Daemon { boot, store, .. } = std::mem::take(&mut self.daemons[node]);
        self.daemons[node] = Daemon { boot: boot + 1, store, ..Daemon::default() };
        self.after(downtime, Task::Boot(node));
    }

    fn config(&self, node: usize) -> NodeConfig {
        let dry_run = self.conditions.on(node, self.now).has(Kind::DryRun);
        NodeConfig {
            dry_run,
            rest: true,
            linger: self.site.timeout,
            waived_routes: Vec::new(),
            can_ask_peers: self.site.has_cluster_key,
        }
    }

    /// Passes on what the operator has changed.
    pub fn read_switches(&mut self, node: usize) {
        let (config, disarmed) = (self.config(node), self.conditions.on(node, self.now).has(Kind::Disarmed));
        if self.daemons[node].core.as_ref().is_some_and(|core| core.node().is_disarmed() != disarmed) {
            self.tell(node, Event::Disarmed(disarmed));
        }
        if std::mem::replace(&mut self.daemons[node].is_dry_run, config.dry_run) != config.dry_run {
            self.tell(node, Event::Configured(config));
        }
    }

    /// Sends work to whichever daemon runs on `node` at that time.
    pub fn request(&mut self, node: usize, at: MonotonicTime, work: Work) {
        self.agenda.add(at, Task::Daemon { node, boot: None, work });
    }

    /// Starts work that dies with the present daemon.
    pub fn spawn(&mut self, node: usize, delay: Duration, work: Work) {
        self.after(delay, Task::Daemon { node, boot: Some(self.daemons[node].boot), work });
    }

    pub fn hand_to_daemon(&mut self, node: usize, boot: Option<u32>, work: Work) {
        let daemon = &self.daemons[node];
        if daemon.core.is_none() || boot.is_some_and(|boot| boot != daemon.boot) {
            return;
        }
        if self.now < daemon.frozen_until {
            return self.agenda.add(daemon.frozen_until, Task::Daemon { node, boot, work });
        }
        match work {
            Work::Register(run) => self.register(node, run),
            Work::CgroupCreated(run) if self.runs[run].has_processes(node, self.now) => {
                self.tell_job(node, run, JobEvent::CgroupChanged { lost: false, present: true });
            }
            Work::CgroupCreated(_) => {}
            Work::Unregister(run) => self.unregister(node, run),
            Work::ReadSwitches => self.read_switches(node),
            Work::SetProbes { request, mode } => self.set_probes(node, request, mode),
            Work::BeginCheck => self.begin_check(node),
            Work::FinishCheck { started, mount } => self.finish_check(node, started, mount),
            Work::StuckMountAnswers => {
                self.daemons[node].has_stuck_mount = false;
                self.tell(node, Event::StuckMountAnswered);
            }
            Work::FinishSample { run, request, started } => self.finish_sample(node, run, request, started),
            Work::SchedulerAnswers { run, before_kill } => self.scheduler_answers(node, run, before_kill),
            Work::Question(question) => self.receive_question(node, question),
            Work::Answer(question, vote) => self.receive_answer(node, question, *vote),
            Work::TakePolicy(run) => self.take_policy(node, run),
            Work::Order { run, action, judged } => self.receive_order(node, run, action, judged),
            Work::PollTimesOut { run, started } => self.close_poll(node, run, started),
            Work::FinishActions { run, verdict } => self.finish_actions(node, run, verdict),
            Work::FinishSignal { run, verdict } => self.finish_signal(node, run, verdict),
            Work::FinishLastCheck { run, verdict } => self.finish_last_check(node, run, verdict),
            Work::Tell(run, event) => self.tell_job(node, run, event),
        }
    }

    fn register(&mut self, node: usize, id: RunId) {
        let (daemon, run) = (&mut self.daemons[node], &self.runs[id]);
        let Some(stored) = daemon.store.get(&id).filter(|_| !daemon.watches(id)) else { return };
        let has_cgroup = run.has_processes(node, self.now);
        let spec = Box::new(JobSpec {
            policy: run.part(node).policy.clone(),
            profile: stored.profile.clone(),
            persisted: stored.persisted.clone(),
            presence: if has_cgroup { Presence::Active } else { Presence::Empty },
            has_cgroup,
            had_cgroup: has_cgroup,
            is_starting: self.now < run.starts,
        });
        daemon.watched.insert(id, Watched::default());
        self.tell(node, Event::Watch { job: JobId(id as u64), spec, stamps: Stamps::default() });
    }

    fn unregister(&mut self, node: usize, id: RunId) {
        let daemon = &mut self.daemons[node];
        let job = JobId(id as u64);
        let Some(role) = daemon.core.as_ref().and_then(|core| Some(core.job(job)?.role())) else { return };
        daemon.watched.remove(&id);
        daemon.store.remove(&id);
        self.tally.count_one_of("role", role);
        let stamps = self.runs[id].part_mut(node).read_stamps();
        self.tell(node, Event::Unwatch { job, stamps });
    }

    pub fn scan(&mut self, node: usize) {
        let with_stamps = |&id: &RunId| (JobId(id as u64), self.runs[id].part_mut(node).read_stamps());
        let stamps = self.daemons[node].watched.keys().map(with_stamps).collect();
        self.tell(node, Event::Scan(stamps));
    }

    pub fn tell_job(&mut self, node: usize, id: RunId, event: JobEvent) {
        if self.daemons[node].watches(id) {
            let stamps = self.runs[id].part_mut(node).read_stamps();
            self.tell(node, Event::Job { job: JobId(id as u64), stamps, event });
        }
    }

    pub fn tell(&mut self, node: usize, event: Event) {
        let Some(core) = &mut self.daemons[node].core else { return };
        let (now, logged) = (self.now, self.log.is_some().then(|| event.clone()));
        let effects = core.handle(event, now);
        self.tally.events += 1;
        if let Some((log, event)) = self.log.as_mut().zip(logged) {
            log.push(Entry::Handled { now, node, event, effects: effects.clone() });
        }
        for effect in effects {
            match effect {
                Effect::SetProbes { request, mode } => self.order_probes(node, request, mode),
                Effect::CheckNode { not_before } => self.spawn(node, not_before.since(now), Work::BeginCheck),
                Effect::Job(JobId(id), effect) => self.perform(node, id as RunId, effect),
                Effect::SyncSchedulers | Effect::Log(_) => {}
            }
        }
    }

    fn perform(&mut self, node: usize, id: RunId, effect: JobEffect) {
        match effect {
            JobEffect::Sample { for_report, .. } => self.begin_sample(node, id, for_report),
            JobEffect::AskPeers => self.ask_peers(node, id),
            JobEffect::AskScheduler { before_kill } => {
                let delay = self.scheduler_delay(id);
                self.spawn(node, delay, Work::SchedulerAnswers { run: id, before_kill });
            }
            JobEffect::Answer(question, vote) => self.send_answer(node, question, vote),
            JobEffect::Save => self.save(node, id),
            JobEffect::ForgetTarget => self.runs[id].part_mut(node).stamps.target_seen = false,
            JobEffect::SharePolicy(_) => self.share_policy(node, id),
            JobEffect::Verdict(verdict) => {
                self.open_verdict(node, id, verdict);
                self.start_actions(node, id);
            }
            JobEffect::LeftoversStalled(verdict) => {
                self.tally.count("verdicts on leftovers");
                self.open_verdict(node, id, verdict);
            }
            JobEffect::Obey(action) => self.obey(node, id, action),
            JobEffect::Decline(Some(why)) => self.decline(node, id, &why),
            JobEffect::Withdrawn(restraint) => self.withdraw(node, id, restraint),
            JobEffect::PrepareSignal => self.prepare_signal(node, id),
            JobEffect::Signal { signal, judged } => {
                self.signal(node, id);
                self.give_orders(id, OrderedAction::FirstSignal(signal), judged);
            }
            JobEffect::PrepareEnd { outcome, after_grace } => self.prepare_end(node, id, outcome, after_grace),
            JobEffect::End { outcome, through_scheduler, judged } => {
                if !through_scheduler {
                    self.give_orders(id, OrderedAction::Kill, judged);
                }
                self.end(node, id, outcome, through_scheduler);
            }
            JobEffect::Unwatch { .. } => {
                self.tally.count("stale runs dropped");
                self.spawn(node, Duration::ZERO, Work::Unregister(id));
            }
            JobEffect::Repeating { activity, .. } => {
                self.enforce(id, Harm::WrongReport, oracle::notice_fits(&self.runs[id], node, activity, self.now));
                self.runs[id].told_of_repeats = self.now;
                self.tally.count_one_of("notice", activity);
            }
            JobEffect::Idle { .. } => {
                self.enforce(id, Harm::WrongReport, oracle::idle_notice_fits(&self.runs[id], node, self.now));
                self.tally.count("notices of idleness");
            }
            JobEffect::ActAtWarning { verdict, signal: Some(signal), .. } => {
                self.give_orders(id, OrderedAction::WarningSignal(signal), verdict.given)
            }
            JobEffect::Warn { .. } | JobEffect::ActAtWarning { .. } => self.tally.count("warnings"),
            JobEffect::Entered(_)
            | JobEffect::Recovered
            | JobEffect::Decline(None)
            | JobEffect::PeerLost { .. }
            | JobEffect::CgroupMissing
            | JobEffect::UnreadText
            | JobEffect::Unwatched(_) => {}
        }
    }

    fn save(&mut self, node: usize, id: RunId) {
        let daemon = &mut self.daemons[node];
        let job = daemon.core.as_ref().and_then(|core| core.job(JobId(id as u64)));
        if let Some((stored, job)) = daemon.store.get_mut(&id).zip(job) {
            *stored = Stored { profile: job.profile().clone(), persisted: job.persisted().clone() };
        }
    }
}
