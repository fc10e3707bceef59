//! What a daemon finds when it sets its probes, checks its node, samples a job or asks the scheduler.

use std::time::Duration;

use super::cluster::Cluster;
use super::daemon::Work;
use super::facts::Kind;
use super::meter::{Meter, Request};
use super::run::{Quirk, Run, RunId};
use crate::{
    AsyncIo, Event, JobEvent, JobId, Launchers, LiveRun, MonotonicTime, NodeCheck, Presence, ProbeCoverage, ProbeMode,
    Reading, Route, RunStatus, Sample, StorageWait,
};

const ATTACH_RETRY: Duration = Duration::from_secs(2);
/// A sample that gets no further is said to be stuck this often.
const STUCK_AFTER: Duration = Duration::from_secs(3);

impl Cluster {
    pub fn coverage(&self, node: usize) -> ProbeCoverage {
        let unseen_routes = if node == self.site.old_kernel { vec![Route::IoUring] } else { Vec::new() };
        ProbeCoverage { can_rest: true, unseen_routes }
    }

    /// Detaching takes effect at once and attaching takes time, which is the worst case for both.
    pub fn order_probes(&mut self, node: usize, request: u64, mode: ProbeMode) {
        let daemon = &mut self.daemons[node];
        daemon.probes_are_on = false;
        daemon.probe_request = request;
        if mode == ProbeMode::Resting {
            self.tally.count("rests");
        }
        let delay = self.random.delay();
        self.spawn(node, delay, Work::SetProbes { request, mode });
    }

    pub fn set_probes(&mut self, node: usize, request: u64, mode: ProbeMode) {
        let is_newest = request == self.daemons[node].probe_request;
        let fails = mode != ProbeMode::Off && self.conditions.on(node, self.now).has(Kind::AttachFails);
        if is_newest && fails {
            self.spawn(node, ATTACH_RETRY, Work::SetProbes { request, mode });
        }
        if is_newest {
            self.daemons[node].probes_are_on = mode == ProbeMode::On && !fails;
            let result = if fails { Reading::Unknown("refused".into()) } else { Reading::Known(self.now) };
            self.tell(node, Event::ProbesSet { request, result });
        }
    }

    pub fn begin_check(&mut self, node: usize) {
        let outage_ends = self.conditions.end_of(&[Kind::Outage], Some(node), self.now);
        let outage_left = outage_ends.map(|end| end.since(self.now));
        let (took, answers) = match outage_left {
            _ if self.daemons[node].has_stuck_mount => (Duration::ZERO, false),
            Some(left) if left > self.site.mount_timeout => {
                self.daemons[node].has_stuck_mount = true;
                self.spawn(node, left, Work::StuckMountAnswers);
                (self.site.mount_timeout, false)
            }
            Some(left) => (left, true),
            None => (self.random.delay(), true),
        };
        let mount = if answers { Reading::Known(took) } else { Reading::Unknown("no answer".into()) };
        self.spawn(node, took, Work::FinishCheck { started: self.now, mount });
    }

    pub fn finish_check(&mut self, node: usize, started: MonotonicTime, mount: Reading<Duration>) {
        let daemon = &self.daemons[node];
        let is_blind = daemon.probes_are_on && self.conditions.on(node, self.now).has(Kind::BlindProbes);
        let falls_back = is_blind && daemon.has_other_back_end;
        let proof =
            if is_blind && !falls_back { Reading::Unknown("missed a write".into()) } else { Reading::Known(()) };
        let check = NodeCheck {
            started,
            mounts: [("/home".into(), mount)].into(),
            volumes_down: Default::default(),
            proof: daemon.probes_are_on.then_some(proof),
            new_coverage: falls_back.then(|| self.coverage(node)),
        };
        if falls_back {
            self.tally.count("changes of back end");
            let copies = self.runs.iter_mut().map(|run| &mut run.facts);
            for it in copies.chain([&mut self.conditions]) {
                it.end_early(Kind::BlindProbes, node, self.now);
            }
        }
        self.tell(node, Event::NodeChecked(check));
    }

    /// A job has one sample under way at most, even if that one is stuck.
    pub fn begin_sample(&mut self, node: usize, run: RunId, for_report: bool) {
        let daemon = &mut self.daemons[node];
        let order = daemon.core.as_ref().and_then(|core| core.job(JobId(run as u64))?.work_order(self.now));
        let Some(watched) = daemon.watched.get_mut(&run) else { return };
        if !std::mem::replace(&mut watched.is_sampling, true) {
            let (delay, request) = (self.random.delay(), Request { order, for_report });
            self.spawn(node, delay, Work::FinishSample { run, request, started: self.now });
        }
    }

    pub fn finish_sample(&mut self, node: usize, id: RunId, request: Request, started: MonotonicTime) {
        let (run, now) = (&mut self.runs[id], self.now);
        let Some(watched) = self.daemons[node].watched.get_mut(&id) else { return };
        if let Some(end) = run.facts.end_of(&[Kind::StuckWait], Some(node), now) {
            self.spawn(node, end.since(now).min(STUCK_AFTER), Work::FinishSample { run: id, request, started });
            if now.since(started) >= STUCK_AFTER {
                self.tell_job(node, id, JobEvent::SampleStuck);
            }
            return;
        }

        // What it finds may be as old as its start.
        let read = self.random.pick(&[started, now]);
        watched.is_sampling = false;
        let mut sample = sample(run, node, started, watched.last_sample.replace(read), read);
        if request.order.is_none() || run.has_processes(node, read) {
            sample.work = Meter::read(&mut watched.meter, request, &run.facts, node, read);
        }
        let overflows = run.facts.on(node, read).has(Kind::TargetOverflow);
        // These two go first, since the sample may be all that a kill is waiting for.
        if run.part_mut(node).new_target_since.take_if(|since| *since <= read).is_some() {
            self.record(id, Kind::TargetAdded, Some(node), Duration::ZERO);
            self.tell_job(node, id, JobEvent::TargetsAdded);
        }
        if overflows {
            self.tell_job(node, id, JobEvent::TargetsOverflowed);
        }
        self.tell_job(node, id, JobEvent::Sampled(Box::new(Sample { cost: now.since(started), ..sample })));
    }

    pub fn scheduler_delay(&mut self, id: RunId) -> Duration {
        if !self.conditions.on(self.runs[id].lead(), self.now).has(Kind::SchedulerSlow) {
            return self.random.delay();
        }
        let delay = self.random.share(self.site.timeout, 10, 400);
        self.record(id, Kind::SlowAnswer, None, delay);
        self.maybe_add_incident(id, delay / 2);
        delay
    }

    pub fn scheduler_answers(&mut self, node: usize, id: RunId, before_kill: bool) {
        let run = &self.runs[id];
        let core = self.daemons[node].core.as_ref();
        let Some(believed) = core.and_then(|core| core.job(JobId(id as u64))).map(|job| job.profile()) else { return };
        let status = if !before_kill && self.random.percent(20) {
            self.record(id, Kind::RateLimited, None, Duration::ZERO);
            RunStatus::NotAsked
        } else if self.conditions.on(node, self.now).has(Kind::SchedulerDown) {
            RunStatus::Unknown("no answer".into())
        } else if self.live_runs[run.job] != Some(id) {
            RunStatus::Over("it is no longer the live run")
        } else {
            let correction = Some(run.profile(node)).filter(|profile| profile != believed);
            RunStatus::Live(LiveRun {
                is_running: !run.facts.on(node, self.now).has(Kind::NotRunning),
                is_component: matches!(run.quirk, Quirk::KnownComponent | Quirk::HiddenComponent),
                is_first_component: true,
                requeue_obstacle: (!run.can_requeue).then(|| "it was submitted with --no-requeue".into()),
                correction,
            })
        };
        if matches!(status, RunStatus::Live(LiveRun { correction: Some(_), .. })) {
            self.tally.count("node lists corrected");
            self.runs[id].nodes_corrected = self.now;
        }
        self.tell_job(node, id, JobEvent::SchedulerAnswered(status));
    }
}

/// The run's processes on `node` at the time `read`. The sample before was read at `previous`.
fn sample(
    run: &Run,
    node: usize,
    started: MonotonicTime,
    previous: Option<MonotonicTime>,
    read: MonotonicTime,
) -> Sample {
    let holding = run.facts.on(node, read);
    if !run.has_processes(node, read) {
        return Sample { is_being_prepared: Reading::Known(holding.has(Kind::Prolog)), ..Sample::empty(started) };
    }
    let mut mappings = run.facts.0.iter().filter(|fact| fact.kind == Kind::MappedIo && fact.is_on(node));
    let mapped_more = previous.is_some_and(|previous| mappings.any(|fact| previous < fact.from && fact.from <= read));
    let storage_wait = match holding.has_any(&[Kind::StorageWait, Kind::StuckWait]) {
        true => StorageWait::Counted,
        false if holding.has(Kind::HelperWait) => StorageWait::Uncounted,
        false => StorageWait::None,
    };
    let launchers =
        Launchers { task_launcher: run.quirk == Quirk::EscapingTasks, remote_shell: run.quirk == Quirk::RemoteShell };
    Sample {
        presence: Reading::Known(if holding.has(Kind::Suspended) { Presence::Suspended } else { Presence::Active }),
        storage_wait: Reading::Known(storage_wait),
        target_seen: Reading::Known(run.quirk == Quirk::HasTarget),
        mapped_more: Reading::Known(mapped_more),
        has_written: Reading::Known(run.part(node).has_written),
        launchers: Reading::Known(launchers),
        async_io: match holding.has(Kind::UnreadableProcesses) {
            true => Reading::Unknown("cut short".into()),
            false => Reading::Known(AsyncIo { aio: false, io_uring: run.quirk == Quirk::UsesIoUring }),
        },
        ..Sample::empty(started)
    }
}
