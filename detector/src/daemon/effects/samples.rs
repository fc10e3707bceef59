//! Samples jobs' processes, a few at a time. A sample that gets stuck keeps its thread and delays no other.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use detector_client::policy::{Scope, Source};
use detector_core::{JobEvent, Role, Route, Sample};
use tokio::time::timeout;

use super::JobContext;
use crate::daemon::message::JobResult;
use crate::evidence::{Details, Findings, OtherNodes, Sampler, Subject};
use crate::probe::Backend;
use crate::scheduler::CONVENTIONS;

/// After this long a sample lets the next one in its queue start.
const TURN: Duration = Duration::from_millis(100);
/// A sample that gets no further in this time is reported as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(3);
const MAX_MORE_TARGETS: usize = 32;
/// A sample comes this soon after the round that a verdict waits for.
const ROUND_STAYS_FRESH: Duration = Duration::from_secs(10);

impl JobContext<'_> {
    pub(super) fn take_sample(&mut self, for_report: bool, is_urgent: bool, search_outside: bool) {
        // The previous one is stuck, and goes on reporting that.
        let Some(mut sampler) = self.job.sampler.take() else { return };
        let (subject, ordered, report) = (self.subject(for_report), self.now, self.reporter());
        let outside = search_outside.then(|| self.job.scheduled.outside_evidence()).flatten();
        if subject.cgroup.is_none() && outside.is_none() {
            let nothing = Findings { sample: Sample::empty(ordered), details: Details::default() };
            return report(JobResult::Sampled(Box::new(nothing), Sampler::default()));
        }
        let readers = is_urgent.then(|| self.job.content.readers());
        let queues = &self.resources.sample_queues;
        let queue = if is_urgent { &queues.urgent } else { &queues.routine }.clone();
        tokio::spawn(async move {
            let (mut turn, progress, mut progress_before) =
                (queue.acquire_owned().await.ok(), subject.progress.clone(), 0);
            let mut sample = tokio::task::spawn_blocking(move || {
                let findings = sampler.sample(&subject, outside, ordered);
                // The stamps that come with this sample must not lag behind it.
                if let Some(readers) = readers {
                    readers.catch_up(|| subject.note_progress());
                }
                JobResult::Sampled(Box::new(findings), sampler)
            });
            loop {
                if let Ok(sampled) = timeout(if turn.is_some() { TURN } else { STUCK_AFTER }, &mut sample).await {
                    return report(sampled.expect("a panic ends the daemon"));
                }
                let progress = progress.load(Ordering::Relaxed);
                let has_moved = std::mem::replace(&mut progress_before, progress) != progress;
                if turn.take().is_none() && !has_moved {
                    report(JobResult::SampleStuck);
                }
            }
        });
    }

    fn subject(&self, for_report: bool) -> Subject {
        let (policy, node) = (self.decided.policy(), self.core.node());
        let readers = self.job.stack_readers.clone();
        Subject {
            cgroup: self.job.cgroup.clone(),
            owner: self.job.registration.uid,
            filtering: self.job.filtering.clone(),
            conventions: CONVENTIONS,
            counts_mappings: policy.count.contains(Source::Read) || policy.count.contains(Source::Write),
            counts_reads: policy.count.contains(Source::Read) && policy.progress.is_none(),
            counts_light_work: self.job.registration.has_leftovers(),
            is_whole_job: matches!(self.decided.role(), Role::Alone | Role::Scheduled) && policy.scope == Scope::Job,
            other_nodes: self.sockets_elsewhere(),
            doubts_launch: self.decided.doubts_launch(),
            for_report,
            work: self.decided.work_order(self.now),
            tap: self.job.content.tap().clone(),
            contacts: self.job.content.contacts(),
            inspect_stacks: Box::new(self.stack_inspection(self.resources.inspectors_for_work.clone())),
            stack_readings: readers.starts_and_ends(),
            own_cpu_time: Box::new(move || readers.cpu_time()),
            inspectors: self.share_of(&self.resources.inspectors_for_work),
            skips: self.resources.skips.clone(),
            seeing_since: self.node().seeing_since,
            misses_open_calls: self.resources.coverage.backend == Backend::Vfs,
            last_query: self.job.content.last_scheduler_query(),
            wants_async_io: node.unseen_routes().iter().any(|route| matches!(route, Route::Aio | Route::IoUring)),
            mounts_down: node.checks().mounts_down().cloned().collect(),
            has_outage: self.node().outage.is_some(),
            surroundings: self.job.scheduled.surroundings(),
            progress: Arc::default(),
        }
    }

    fn sockets_elsewhere(&self) -> OtherNodes {
        let fresh = self.job.member_sockets.as_ref().filter(|(at, _)| self.now < *at + ROUND_STAYS_FRESH);
        match (self.decided.role(), fresh) {
            _ if self.decided.policy().scope == Scope::Lead => OtherNodes::None,
            (Role::Lead, Some((_, sockets))) => OtherNodes::Known(sockets.clone()),
            (Role::Lead | Role::Follower, _) => OtherNodes::Unknown,
            _ => OtherNodes::None,
        }
    }

    /// The sample comes last, since it can complete a verdict that the other events would have held off.
    pub(super) fn sampled(&mut self, findings: Findings, sampler: Sampler) -> Vec<JobEvent> {
        let Findings { sample, mut details } = findings;
        let job = &mut *self.job;
        let has_learnt = job.cgroup.as_ref().is_some_and(|cgroup| job.scheduled.learn_from_cgroup(cgroup));
        let profile = has_learnt.then(|| JobEvent::ProfileChanged(job.scheduled.profile()));
        job.content.note_processes(std::mem::take(&mut details.names), sample.started);
        let targets = self.tell_probes(std::mem::take(&mut details.more_targets), details.has_relay);
        self.job.sampler = Some(sampler);
        self.job.details = details;
        [profile, targets, Some(JobEvent::Sampled(Box::new(sample)))].into_iter().flatten().collect()
    }

    pub(super) fn sample_stuck(&mut self) -> JobEvent {
        self.job.details.output_may_be_stuck = true;
        JobEvent::SampleStuck
    }

    /// The probes know only short names, so they are told what the processes' full names have shown.
    fn tell_probes(&mut self, mut targets: Vec<String>, has_relay: bool) -> Option<JobEvent> {
        let known = self.job.found.clone();
        targets.sort();
        targets.dedup();
        targets.retain(|name| !known.more_targets.contains(name));
        self.job.found.more_targets.extend(targets);
        self.job.found.has_relay |= has_relay;
        if self.job.found == known {
            return None;
        }
        let fits = self.job.found.more_targets.len() <= MAX_MORE_TARGETS;
        if fits && self.job.set_filter(self.decided.policy(), &mut self.resources.table).is_ok() {
            return Some(JobEvent::TargetsAdded);
        }
        self.job.found = known;
        Some(JobEvent::TargetsOverflowed)
    }
}
