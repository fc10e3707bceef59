//! The one thread that owns the jobs. Everything reaches it as a message, and it waits for nothing but the next one.

mod cgroups;
mod checks;
mod hooks;
mod kills;
mod owner;
mod peers;
mod policy;
mod queries;
mod registry;
mod requests;
mod runs;
mod samples;
mod scan;
mod slurm;
mod steering;
mod verdicts;
mod watches;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};

use anyhow::{Context as _, Result};
use detector_client::protocol::Report;
use hooks::HookControl;
use samples::Sampler;
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::config::Config;
use super::job::{Job, JobRef};
use super::journal::Journal;
use super::metrics::{Counters, ErrorKind};
use super::store::{Saved, Store};
use super::tracker::Tracker;
use crate::cgroup::Hierarchies;
use crate::core::MonotonicTime;
use crate::os;
use crate::probe::{Coverage, Programs, Table};
use crate::scheduler::slurm::Cluster;

type Message = Box<dyn FnOnce(&mut Engine) + Send>;

#[derive(Clone)]
pub struct EngineHandle(mpsc::Sender<Message>);

impl EngineHandle {
    pub fn tell(&self, message: impl FnOnce(&mut Engine) + Send + 'static) {
        // The engine ends only with the process.
        let _ = self.0.send(Box::new(message));
    }

    pub async fn ask<T: Send + 'static>(&self, question: impl FnOnce(&mut Engine) -> T + Send + 'static) -> T {
        let (sender, answer) = oneshot::channel();
        self.tell(|engine| drop(sender.send(question(engine))));
        answer.await.expect("the engine outlives its clients")
    }

    pub fn ask_blocking(&self, message: impl FnOnce(&mut Engine) + Send + 'static) {
        let (sender, done) = mpsc::channel::<()>();
        self.tell(move |engine| {
            message(engine);
            drop(sender);
        });
        let _ = done.recv();
    }

    pub fn count_error(&self, kind: ErrorKind) {
        self.tell(move |engine| engine.context.counters.error(kind));
    }

    /// Changes a job, if it is still there, and steps it.
    fn tell_job(&self, job: &JobRef, message: impl FnOnce(&mut Job, &mut Context) + Send + 'static) {
        let job = job.clone();
        self.tell(move |engine| engine.update(&job, message));
    }
}

pub struct Parts {
    pub config: Config,
    pub hierarchies: Hierarchies,
    pub programs: Programs,
    pub table: Table,
    pub coverage: Coverage,
    pub store: Store,
    pub work: tokio::runtime::Handle,
    pub cluster: Option<Cluster>,
}

pub struct Engine {
    jobs: BTreeMap<String, Box<Job>>,
    /// From each place where a job's cgroup is or may appear, to the job.
    places: BTreeMap<PathBuf, String>,
    context: Context,
}

/// Everything but the jobs, so that one job and this can be borrowed together.
struct Context {
    config: Config,
    hierarchies: Hierarchies,
    table: Table,
    coverage: Coverage,
    hooks: HookControl,
    checks: checks::Checks,
    sampler: Sampler,
    tracker: Tracker,
    store: Store,
    journal: Journal,
    /// The newest reports, which are there even if the disk is full.
    reports: VecDeque<Report>,
    counters: Counters,
    work: tokio::runtime::Handle,
    handle: EngineHandle,
    cluster: Option<Cluster>,
    slurm: slurm::Known,
    boot_id: String,
    disarmed: bool,
    job_count: usize,
    serials: u64,
    last_scan: MonotonicTime,
    next_scan: MonotonicTime,
}

impl Engine {
    pub fn start(parts: Parts, saved: Saved) -> Result<EngineHandle> {
        let Parts { config, hierarchies, programs, table, coverage, store, work, cluster } = parts;
        let (sender, messages) = mpsc::channel();
        let handle = EngineHandle(sender);
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the boot ID")?;
        let mut counters = Counters::default();
        counters.errors[ErrorKind::State as usize] = saved.damaged;
        if saved.disarmed {
            warn!("the daemon is disarmed, and kills nothing until `iostall arm`");
        }
        let context = Context {
            config,
            hierarchies,
            table,
            coverage,
            hooks: HookControl::start(programs, handle.clone())?,
            checks: checks::Checks::default(),
            sampler: Sampler::default(),
            tracker: Tracker::start(handle.clone())?,
            journal: Journal::new(saved.events, store.clone()),
            store,
            reports: VecDeque::new(),
            counters,
            work,
            handle: handle.clone(),
            cluster,
            slurm: slurm::Known::default(),
            boot_id: boot_id.trim().to_owned(),
            disarmed: saved.disarmed,
            job_count: 0,
            serials: 0,
            last_scan: os::now(),
            next_scan: os::now(),
        };
        let mut engine = Self { jobs: BTreeMap::new(), places: BTreeMap::new(), context };
        saved.jobs.into_iter().for_each(|registration| engine.restore(registration));
        std::thread::Builder::new().name("engine".into()).spawn(move || engine.run(&messages))?;
        Ok(handle)
    }

    fn run(&mut self, messages: &mpsc::Receiver<Message>) {
        let work = self.context.work.clone();
        let _keepers_are_reaped_there = work.enter();
        loop {
            let received = messages.recv_timeout(self.context.next_scan.since(os::now()));
            if os::now() >= self.context.next_scan {
                self.scan();
            }
            match received {
                Ok(message) => message(self),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn job_mut(&mut self, job: &JobRef) -> Option<(&mut Job, &mut Context)> {
        let found = self.jobs.get_mut(&job.name).filter(|found| found.serial == job.serial)?;
        Some((found, &mut self.context))
    }

    fn update(&mut self, job: &JobRef, change: impl FnOnce(&mut Job, &mut Context)) {
        if let Some((job, context)) = self.job_mut(job) {
            change(job, context);
            context.step(job);
        }
    }

    pub fn reload(&mut self, mut config: Config) {
        let fixed = config.keep_fixed_keys_of(&self.context.config);
        if !fixed.is_empty() {
            warn!("a change to {} takes a restart", fixed.join(", "));
        }
        self.context.config = config;
        self.sync_spool();
        for job in self.jobs.values_mut() {
            if let Err(refusal) = self.context.apply_policy(job) {
                warn!("job {} keeps its old policy: {refusal}", detector_client::text::printable(job.name()));
                self.context.counters.error(ErrorKind::Config);
            }
        }
        self.scan();
        info!("reloaded the configuration");
    }
}

impl Context {
    fn next_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }
}
