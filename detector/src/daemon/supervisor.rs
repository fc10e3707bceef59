//! The loop between the core and the world: an event goes in with the job's stamps and the time, and each effect that
//! comes out is performed.

use std::collections::VecDeque;

use anyhow::Result;
use detector_core::{
    Core, Effect, Event, JobEffect, JobEvent, JobId, MonotonicTime, Presence, QuestionId, Reading, Vote,
};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tracing::{trace, warn};

use super::effects::JobContext;
use super::message::{JobResult, Mailbox, NodeResult};
use super::registry::Registry;
use super::requests;
use super::resources::{Parts, Resources};
use super::store::Saved;
use crate::os;

pub struct Supervisor {
    pub core: Core,
    /// Holds the same jobs as the core.
    pub jobs: Registry,
    pub resources: Resources,
}

impl Supervisor {
    pub fn new(parts: Parts, saved: Saved, mailbox: Mailbox, tasks: &Handle) -> Result<Self> {
        let mut resources = Resources::new(parts, saved, mailbox)?;
        if let Some(path) = resources.config.brake_file.clone() {
            resources.brake.file = tasks.block_on(resources.brake.check_file(path, resources.config.mount_timeout.0));
        }
        if let Some(why) = resources.brake.describe() {
            warn!("the daemon is disarmed, and kills nothing: {why}");
        }
        let disarmed = resources.brake.is_on();
        let core = Core::new(resources.node_config(), resources.coverage.summary(), disarmed, os::now());
        Ok(Self { core, jobs: Registry::default(), resources })
    }

    /// Reads every job's stamps, and lets the core judge them.
    pub fn scan(&mut self) {
        let now = os::now();
        let stamps = self.jobs.iter_mut().map(|job| (job.id, job.stamps(&mut self.resources.table, now))).collect();
        let effects = self.decide(Event::Scan(stamps), now);
        self.perform(effects, now);
        for id in self.jobs.iter().filter(|job| job.scheduled.holds_notice()).map(|job| job.id).collect::<Vec<_>>() {
            if let Some(mut context) = self.context(id, now) {
                context.release_held_notice();
            }
        }
        self.resources.counters.scans += 1;
        self.resources.counters.scan_time += os::now().since(now);
    }

    /// Ends an order to disarm that has run out, and checks the brake file if that is due.
    pub fn attend_to_brake(&mut self) {
        if self.resources.brake.expire(os::now()) {
            self.order_changed("the time for which root disarmed the daemon is over");
        }
        if self.resources.brake.poll(self.resources.config.brake_file.is_some(), os::now()) {
            tokio::spawn(self.resources.check_brake_file());
        }
    }

    pub fn order_changed(&mut self, news: &str) {
        self.resources.store.save_disarmed(self.resources.brake.order());
        self.brake_changed(news);
    }

    pub fn brake_file_checked(&mut self, holds: Option<super::brake::FileHold>) {
        if std::mem::replace(&mut self.resources.brake.file, holds.clone()) != holds {
            self.brake_changed(if holds.is_some() { "the brake is on" } else { "the brake file is gone" });
        }
    }

    pub fn brake_changed(&mut self, news: &str) {
        let state = self.resources.brake.describe().map(|why| format!(", and nothing is killed: {why}"));
        warn!("{news}{}", state.unwrap_or_default());
        self.dispatch(Event::Disarmed(self.resources.brake.is_on()));
    }

    /// For an event that carries no stamps.
    pub fn dispatch(&mut self, event: Event) {
        let now = os::now();
        let effects = self.decide(event, now);
        self.perform(effects, now);
    }

    /// Does nothing if the job is no longer watched.
    pub fn dispatch_for(&mut self, id: JobId, event: JobEvent) {
        let now = os::now();
        let effects = self.decide_for(id, event, now);
        self.perform(effects, now);
    }

    pub fn take_node_result(&mut self, result: NodeResult) {
        let event = self.resources.event_for(result);
        self.dispatch(event);
        self.resources.probes.publish(self.core.node().probes().are_attached());
    }

    pub fn take_job_result(&mut self, id: JobId, result: JobResult) {
        // inotify may have no room, and no hook reports a step's end. These results can show either.
        let may_have_ended = match &result {
            JobResult::Sampled(findings, _) => findings.sample.presence == Reading::Known(Presence::Empty),
            result => matches!(result, JobResult::Votes(_) | JobResult::Run(_)),
        };
        let events = self.context(id, os::now()).map(|mut context| context.events_for(result));
        for event in events.into_iter().flatten() {
            self.dispatch_for(id, event);
        }
        if may_have_ended {
            self.track(id, false);
        }
    }

    /// `reply` is dropped if the job ends first.
    pub fn ask_for_vote(&mut self, id: JobId, reply: oneshot::Sender<Vote>) {
        self.track(id, false);
        let question = QuestionId(self.resources.next_number());
        if let Some(job) = self.jobs.get_mut(id) {
            job.questions.push((question, reply));
            self.dispatch_for(id, JobEvent::Asked(question));
        }
    }

    pub fn context(&mut self, id: JobId, now: MonotonicTime) -> Option<JobContext<'_>> {
        let (job, decided) = self.jobs.get_mut(id).zip(self.core.job(id))?;
        Some(JobContext { job, decided, core: &self.core, resources: &mut self.resources, now })
    }

    /// The only way into the core. `now` must be from before the event's stamps were read.
    pub fn decide(&mut self, event: Event, now: MonotonicTime) -> Vec<Effect> {
        trace!(now = now.0, ?event);
        self.core.handle(event, now)
    }

    pub fn decide_for(&mut self, id: JobId, event: JobEvent, now: MonotonicTime) -> Vec<Effect> {
        let Some(job) = self.jobs.get_mut(id) else { return Vec::new() };
        let stamps = job.stamps(&mut self.resources.table, now);
        self.decide(Event::Job { job: id, stamps, event }, now)
    }

    /// Also performs the effects of any result that is there at once.
    pub fn perform(&mut self, effects: Vec<Effect>, now: MonotonicTime) {
        let mut effects = VecDeque::from(effects);
        while let Some(effect) = effects.pop_front() {
            trace!(?effect);
            match effect {
                Effect::SetProbes { request, mode } => self.resources.probes.set(request, mode),
                Effect::CheckNode { not_before } => self.resources.check_node(not_before),
                Effect::SyncSchedulers => self.resources.wants_sync = true,
                Effect::Log(change) => self.resources.log(change),
                Effect::Job(id, JobEffect::Unwatch { cause, why }) => _ = self.remove(id, cause, why),
                Effect::Job(id, JobEffect::SharePolicy(nodes)) => requests::share_policy(self, id, nodes.as_deref()),
                Effect::Job(id, effect) => {
                    if let Some(result) = self.context(id, now).and_then(|mut context| context.perform(effect)) {
                        effects.extend(self.decide_for(id, result, os::now()));
                    }
                }
            }
        }
    }
}
