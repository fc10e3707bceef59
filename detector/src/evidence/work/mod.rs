//! Whether a job with little or no progress is working: on a processor or a GPU, by moving data, or somewhere else.
//! If not, whether it waits for something outside.
//!
//! It is measured in periods. The end of each gives the shares and the rates. If some threads were busy, their
//! instruction pointers are then sampled in the next period, to tell computing from spinning.

mod buffers;
mod collectives;
mod cpu;
mod files;
mod gpus;
mod inspection;
mod loops;
mod processor;
mod profile;
mod rdma;
mod traffic;
mod waiting;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result};
use buffers::OutputBuffers;
use collectives::Collective;
pub use collectives::RasListener;
use cpu::{Busy, Usage};
use files::OpenFiles;
pub use gpus::{check_nvml, print_readings as print_gpu_readings};
use loops::Loops;
use profile::Profile;
use waiting::Waiting;

use super::interface::{Buffer, Evidence, Findings, Listing, Subject, Unflushed, WorkDetails};
use super::launchers::reaches_other_jobs;
use crate::os;
use crate::probe::Standing;
use detector_core::{MonotonicTime, Reading, Work, WorkOrder};

const TRANSFER_PACKETS_PER_SECOND: f64 = 25.0;
/// Samples come a little early or late, and a period should not take two of them for that.
const LEEWAY: f64 = 0.75;
const ASLEEP: Reading<Work> = Reading::Known(Work::Asleep);

/// It holds nothing while no measurement is wanted.
#[derive(Default)]
pub struct Working(Option<Box<Measurement>>);

struct Measurement {
    started: MonotonicTime,
    period_started: MonotonicTime,
    usage: Usage,
    files: OpenFiles,
    buffers: OutputBuffers,
    loops: Loops,
    streak: processor::SpinningStreak,
    fabrics: rdma::Fabrics,
    gpus: gpus::Gpus,
    waiting: Waiting,
    profile: Option<Profile>,
    /// In the period before the profile.
    has_light_work_beside: bool,
    /// In how many processes the last profile found the proxy thread of a library for collectives polling.
    polling_proxies: usize,
    /// The last results for the processor, and for all else.
    on_processor: Option<Reading<Work>>,
    otherwise: Option<Reading<Work>>,
    details: WorkDetails,
}

impl Evidence for Working {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let Some(order) = subject.work else {
            if self.0.take().is_some() {
                subject.contacts.start_afresh(MonotonicTime::NEVER);
            }
            subject.tap.stop_metering();
            findings.sample.work = None;
            return;
        };
        if listing.processes.is_empty() {
            self.0 = None;
            return;
        }
        if self.0.as_ref().is_some_and(|it| it.started < order.since) {
            self.0 = None;
        }
        let measurement = self.0.get_or_insert_with(|| Box::new(Measurement::start(subject, listing, order)));
        measurement.advance(subject, listing, order);
        findings.sample.work = measurement.result();
        let (waits, hearing) = (measurement.waiting.chain(), measurement.waiting.hearing());
        findings.details.work = WorkDetails { waits, hearing, ..measurement.details.clone() };
    }
}

impl Measurement {
    fn start(subject: &Subject, listing: &Listing, order: WorkOrder) -> Self {
        let files = OpenFiles::of(subject, listing);
        let gpus = gpus::Gpus::start(subject.cgroup.clone(), &files.devices);
        let fabrics = rdma::Fabrics::start(&listing.pids(), &files.devices);
        // The others may work on for a while after a worker has died.
        subject.contacts.start_afresh(order.since - order.timeout);
        subject.tap.forget_lost_contact();
        subject.tap.meter_traffic(traffic::limit(order, listing));
        Self {
            started: os::now(),
            period_started: os::now(),
            usage: Usage::of(subject, listing, &Usage::default()),
            files,
            buffers: OutputBuffers::default(),
            loops: Loops::default(),
            streak: processor::SpinningStreak::default(),
            fabrics,
            gpus,
            waiting: Waiting::default(),
            profile: None,
            has_light_work_beside: false,
            polling_proxies: 0,
            on_processor: None,
            otherwise: None,
            details: WorkDetails::default(),
        }
    }

    fn advance(&mut self, subject: &Subject, listing: &Listing, order: WorkOrder) {
        // A verdict should not miss work that has begun since the last period.
        let share = if subject.for_report { LEEWAY / 2.0 } else { LEEWAY };
        let mut has_profiled = false;
        if let Some(profile) = self.profile.take_if(|profile| profile.is_complete(share)) {
            let processes = profile.finish();
            let samples = processes.iter().flatten().map(|thread| thread.addresses.len()).sum();
            let has_collective = self.gpus.is_holding_one() && collectives::is_live(&self.usage, listing);
            let context = processor::Context {
                has_light_work_beside: self.has_light_work_beside,
                holds_gpu: self.gpus.is_holding_one(),
                has_collective,
            };
            let judged = processor::judge(subject, &processes, context, &mut self.loops);
            self.details.process = judged.as_ref().ok().and_then(|it| it.process.clone());
            self.polling_proxies = judged.as_ref().map_or(0, |it| it.polling_proxies);
            self.on_processor = Some(judged.map(|it| self.streak.add(it.work, samples)).into());
            has_profiled = true;
        }
        let elapsed = os::now().since(self.period_started);
        if elapsed >= order.period.mul_f64(share) && self.profile.is_none() {
            self.end_period(subject, listing, order, elapsed, has_profiled);
            self.look_at_waits(subject, listing, order);
        } else {
            self.waiting.listen(subject, listing, order);
        }
    }

    /// At the end of a period.
    fn look_at_waits(&mut self, subject: &Subject, listing: &Listing, order: WorkOrder) {
        match self.work() {
            Some(Reading::Known(work)) if work <= Work::Spinning => {
                self.waiting.end_period(subject, listing, order, work == Work::Spinning);
            }
            Some(_) => self.waiting.skip_period(),
            // What it has heard will matter if the profile finds no work.
            None => return self.waiting.skip_period(),
        }
        subject.contacts.end_period(self.period_started);
        subject.tap.forget_lost_contact();
    }

    fn end_period(
        &mut self,
        subject: &Subject,
        listing: &Listing,
        order: WorkOrder,
        elapsed: Duration,
        has_profiled: bool,
    ) {
        let (usage, files, traffic) =
            (Usage::of(subject, listing, &self.usage), OpenFiles::of(subject, listing), subject.tap.traffic());
        if order.debugger_left > self.period_started {
            self.usage.forget_ended_processes(&usage);
        }
        self.period_started = os::now();
        subject.tap.meter_traffic(traffic::limit(order, listing));
        let busy = usage.busy_since(&self.usage, elapsed);
        let is_light_work = subject.counts_light_work && usage.has_light_work_since(&self.usage, elapsed);
        let is_asleep = matches!(busy, Busy::Nobody) && !is_light_work;
        match busy {
            // The profile is all that shows a burst of work which has ended meanwhile, so its result stays.
            Busy::Nobody if is_asleep && has_profiled => {}
            Busy::Nobody | Busy::Diffuse => {
                self.on_processor = Some(if is_asleep { ASLEEP } else { Reading::Known(Work::Computing) });
                self.details.process = None;
                self.polling_proxies = 0;
            }
            Busy::Threads { threads, has_light_work_beside } => match Profile::start(threads, order.period) {
                Ok(profile) => {
                    self.profile = Some(profile);
                    self.has_light_work_beside = has_light_work_beside;
                    if self.on_processor == Some(ASLEEP) {
                        self.on_processor = None;
                    }
                }
                Err(why) => self.on_processor = Some(Reading::Unknown(why)),
            },
        }

        let seconds = elapsed.min(2 * order.period).as_secs_f64();
        let when = |applies: bool, work| Reading::Known(if applies { work } else { Work::Asleep });
        let mapped = |reading: Reading<bool>, work| match reading {
            Reading::Known(applies) => when(applies, work),
            Reading::Unknown(why) => Reading::Unknown(why),
        };
        let collective = || Collective::of(&usage, listing, self.polling_proxies);
        let accelerators = self.gpus.since_last(subject.cgroup.clone(), &files.devices, collective);
        subject.note_progress();
        let is_work = |packets| packets as f64 >= TRANSFER_PACKETS_PER_SECOND * seconds;
        let on_fabric = self.fabrics.is_transferring(&listing.pids(), &files.devices, is_work);
        let mut others = listing.processes.iter().filter(|it| !subject.follows_shell(it));
        let client = others.find(|it| reaches_other_jobs(&it.name.short, subject.conventions));
        let keeps_asking = subject.last_query > order.since.max(os::now() - order.timeout) + order.period / 4;
        let in_buffer = self.look_for_held_output(subject, listing, &usage, &files, is_asleep);
        let readings = [
            accelerators.work,
            when(traffic::is_work(traffic, seconds, subject, listing), Work::Transferring),
            mapped(on_fabric, Work::Transferring),
            when(client.is_some() || keeps_asking || traffic::serves_others(subject, listing), Work::Delegating),
            when(subject.surroundings.has_dependents, Work::Waiting),
            match in_buffer {
                Ok(Some(Buffer::Fortran)) => {
                    Reading::Unknown("a Fortran program runs, and may hold its output back".into())
                }
                Ok(Some(Buffer::Stdio)) => Reading::Unknown("a program prints into its own buffer".into()),
                Ok(None) => ASLEEP,
                Err(cause) => Reading::Unknown(format!("{cause:#}")),
            },
        ];
        self.otherwise = readings.into_iter().max_by_key(weight);
        self.details.main = usage.main_program();
        self.usage = usage;
        self.files = files;
        self.details.gpus = accelerators.gpus;
    }

    /// Returns the kind of buffer in which a job that seems asleep may have new output. `usage` and `files` are from the
    /// end of the period.
    fn look_for_held_output(
        &mut self,
        subject: &Subject,
        listing: &Listing,
        usage: &Usage,
        files: &OpenFiles,
        is_asleep: bool,
    ) -> Result<Option<Buffer>> {
        let mut active = usage.active_since(&self.usage);
        let mut written: Vec<(u32, String)> = files.written_since(&self.files).collect();
        let is_monitor = |pid| listing.processes.iter().any(|it| it.pid == pid && it.standing == Standing::Monitor);
        written.retain(|(pid, file)| {
            active.iter().any(|it| it.pid == *pid) && !is_monitor(*pid) && !subject.filtering.ignores_file(file)
        });
        if !is_asleep {
            // It is needed only for advice then.
            active.retain(|program| written.first().is_some_and(|(pid, _)| program.pid == *pid));
        }
        let inspected = self.buffers.inspect(subject, &active, |program| usage.has(program));

        let counted: HashSet<u32> = listing.counted().map(|process| process.pid).collect();
        active.retain(|program| is_asleep && counted.contains(&program.pid));
        let in_stdout =
            self.buffers.find_growing(subject, &active).map(|pid| (pid, "stdout".into(), Some(Buffer::Stdio)));
        let in_fortran = written.iter().find(|(pid, _)| self.buffers.has_fortran_units(*pid));
        let in_fortran = in_fortran.map(|(pid, file)| (*pid, file.clone(), Some(Buffer::Fortran)));
        let in_any_file = written.into_iter().next().map(|(pid, file)| (pid, file, None));
        self.details.unflushed = in_stdout.or(in_fortran).or(in_any_file).and_then(|(pid, file, buffer)| {
            let process = listing.processes.iter().find(|process| process.pid == pid)?.name.shown().to_owned();
            Some(Unflushed { process, file, buffer })
        });
        if !is_asleep {
            return Ok(None);
        }
        inspected.context("its programs' buffers cannot be found")?;
        Ok(self.details.unflushed.as_ref().and_then(|it| it.buffer))
    }

    /// `None` while the answer depends on a profile that is still being taken, or on another look at its waits.
    fn result(&self) -> Option<Reading<Work>> {
        match self.work()? {
            work @ Reading::Known(Work::Asleep | Work::Spinning) => {
                [work, self.waiting.reading()?].into_iter().max_by_key(weight)
            }
            work => Some(work),
        }
    }

    /// Without its waits.
    fn work(&self) -> Option<Reading<Work>> {
        let otherwise = self.otherwise.clone()?;
        match self.on_processor.clone() {
            Some(on_processor) => [otherwise, on_processor].into_iter().max_by_key(weight),
            None => Some(otherwise).filter(|it| it.known().is_some_and(|work| *work > Work::Spinning)),
        }
    }
}

/// Sort key: asleep < spinning < unknown < working.
fn weight(reading: &Reading<Work>) -> (Work, bool) {
    reading.known().map_or((Work::Spinning, true), |work| (*work, false))
}
