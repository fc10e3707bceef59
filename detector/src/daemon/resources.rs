//! What effects are performed with. Nothing in here decides anything.

use std::sync::Arc;

use anyhow::{Context, Result};
use detector_core::NodeConfig;
use tokio::sync::Semaphore;
use tracing::warn;

use super::brake::Brake;
use super::config::Config;
use super::journal::Journal;
use super::message::Mailbox;
use super::metrics::{Counters, ErrorKind};
use super::probes::ProbeThread;
use super::reports::Reports;
use super::store::{Saved, Store};
use super::tracker::Tracker;
use crate::cgroup::Hierarchies;
use crate::cluster::{Cluster, short_host_name};
use crate::evidence::content::Listener;
use crate::evidence::mounts::MountChecker;
use crate::inspect::Queue;
use crate::probe::{Coverage, Programs, Skips, Table};
use crate::scheduler::CONVENTIONS;

/// These run in their jobs' cgroups.
const STACK_READERS: usize = 8;
/// These run in the daemon's, whose limit on memory must have room for them.
const WORK_INSPECTORS: usize = 4;

/// What has to work before the daemon can start.
pub struct Parts {
    pub config: Config,
    pub hierarchies: Hierarchies,
    pub programs: Programs,
    pub table: Table,
    pub coverage: Coverage,
    pub store: Store,
    pub cluster: Option<Cluster>,
}

pub struct Resources {
    pub config: Config,
    pub hierarchies: Hierarchies,
    pub boot_id: String,
    pub mailbox: Mailbox,
    pub cluster: Option<Cluster>,
    /// The core has asked for a sync of the schedulers, which only the engine can reach.
    pub wants_sync: bool,
    last_number: u64,
    pub brake: Brake,

    pub table: Table,
    pub listener: Listener,
    pub coverage: Coverage,
    pub skips: Skips,
    pub probes: ProbeThread,
    pub mounts: MountChecker,
    pub sample_queues: SampleQueues,
    /// A user who asks for stacks does not take a verdict's place.
    /// `None` until clients are served.
    pub tenant_sockets: Option<super::server::TenantSockets>,
    pub stacks_for_verdicts: Queue,
    pub stacks_on_request: Queue,
    pub inspectors_for_work: Queue,
    pub tracker: Tracker,

    pub store: Store,
    pub journal: Journal,
    pub reports: Reports,
    pub counters: Counters,
}

impl Resources {
    pub fn new(parts: Parts, saved: Saved, mailbox: Mailbox) -> Result<Self> {
        let Parts { config, hierarchies, programs, mut table, coverage, store, cluster } = parts;
        if !config.read_output {
            table.hide_output();
        }
        if !coverage.sees_programs_start() {
            warn!("the probes do not see programs start, so no job's I/O is taken for a repeat");
        }
        let ring = table.take_ring().context("the probes' ring is already being read")?;
        let listener = Listener::start(ring, CONVENTIONS, coverage.sees_programs_start())?;
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the boot ID")?;
        let mut counters = Counters::default();
        counters.errors[ErrorKind::State as usize] = saved.damaged;
        Ok(Self {
            config,
            hierarchies,
            boot_id: boot_id.trim().to_owned(),
            cluster,
            wants_sync: false,
            last_number: 0,
            brake: Brake::new(saved.disarmed, crate::os::now()),
            table,
            listener,
            coverage,
            skips: programs.skips(),
            probes: ProbeThread::start(programs, mailbox.clone())?,
            mounts: MountChecker::default(),
            sample_queues: SampleQueues::default(),
            tenant_sockets: None,
            stacks_for_verdicts: Queue::with_places(STACK_READERS),
            stacks_on_request: Queue::with_places(STACK_READERS),
            inspectors_for_work: Queue::with_places(WORK_INSPECTORS),
            tracker: Tracker::start(mailbox.clone())?,
            mailbox,
            journal: Journal::new(saved.events, store.clone()),
            reports: Reports::new(store.clone()),
            store,
            counters,
        })
    }

    /// For jobs, verdicts and questions. No number is given twice.
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// This node's name in the cluster.
    pub fn node_name(&self) -> String {
        self.config.cluster.as_ref().and_then(|it| it.node.clone()).unwrap_or_else(short_host_name)
    }

    pub fn node_config(&self) -> NodeConfig {
        let Config { dry_run, rest, linger, waive, .. } = &self.config;
        NodeConfig {
            dry_run: *dry_run,
            rest: *rest,
            linger: linger.0,
            waived_routes: waive.clone(),
            can_ask_peers: self.cluster.is_some(),
        }
    }
}

/// Samples that a verdict or another node waits for do not queue behind routine ones.
pub struct SampleQueues {
    pub routine: Arc<Semaphore>,
    pub urgent: Arc<Semaphore>,
}

impl Default for SampleQueues {
    fn default() -> Self {
        Self { routine: Arc::new(Semaphore::new(1)), urgent: Arc::new(Semaphore::new(4)) }
    }
}
