//! The daemon's side of a reading: starts the reader, gives up on it at the deadline, and distrusts what it prints.

use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs_core::process::Stat;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::group::NodeStacks;
use super::reader::Task;
use crate::cgroup::Cgroup;
use crate::conventions::Conventions;
use crate::os::{self, lock};
use crate::process::{parse, process_name};

const READERS_AT_ONCE: usize = 8;
/// When many jobs stall together, some go without stacks instead of waiting longer for their kill.
const LONGEST_QUEUEING: Duration = Duration::from_secs(1);
const MAX_OUTPUT_BYTES: u64 = 64 * 1024;
const CPU_TICK: Duration = Duration::from_millis(10);

/// Bounds the readers on a node.
#[derive(Clone)]
pub struct Queue(Arc<Semaphore>);

impl Default for Queue {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(READERS_AT_ONCE)))
    }
}

pub struct ReadOrder {
    pub cgroup: Option<Arc<Cgroup>>,
    pub owner: u32,
    pub conventions: Conventions,
    pub queue: Queue,
    pub deadline: Instant,
}

/// One job's readers. Only one exists at a time, even if it is stuck.
#[derive(Clone, Default)]
pub struct Readers(Arc<(Arc<tokio::sync::Mutex<()>>, Mutex<Usage>)>);

#[derive(Default)]
struct Usage {
    running: Option<u32>,
    finished: Duration,
    starts_and_ends: u64,
}

impl Usage {
    fn total(&self) -> Duration {
        let stat = self.running.and_then(|pid| parse::<Stat>(format!("/proc/{pid}/stat")));
        self.finished + stat.map_or(Duration::ZERO, |it| CPU_TICK * (it.utime + it.stime) as u32)
    }
}

impl Readers {
    fn usage(&self) -> MutexGuard<'_, Usage> {
        lock(&self.0.1)
    }

    /// They run in the job's cgroup, where this time would pass for the job's work.
    pub fn cpu_time(&self) -> Duration {
        self.usage().total()
    }

    /// Changes whenever a reader starts or ends.
    pub fn starts_and_ends(&self) -> u64 {
        self.usage().starts_and_ends
    }

    pub async fn read(self, order: ReadOrder) -> NodeStacks {
        let read = self.try_read(order).await;
        read.unwrap_or_else(|cause| NodeStacks::unread(format!("all stacks, because {cause:#}")))
    }

    async fn try_read(
        &self,
        ReadOrder { cgroup, owner, conventions, queue, deadline }: ReadOrder,
    ) -> Result<NodeStacks> {
        let Some(cgroup) = cgroup else { return Ok(NodeStacks::default()) };
        let turn = timeout_at(deadline, self.0.0.clone().lock_owned()).await;
        let turn = turn.ok().context("an earlier reading of them is stuck")?;
        let place = timeout_at(deadline.min(Instant::now() + LONGEST_QUEUEING), queue.0.acquire()).await;
        let _place = place.ok().context("those of too many other jobs are being read")?;
        let listing = timeout_at(deadline, spawn_blocking(move || list(&cgroup, conventions))).await;
        let pids = listing.ok().context("its processes could not be listed in time")???;
        if pids.is_empty() {
            return Ok(NodeStacks::default());
        }

        let mut command = os::helper("stack-reader");
        command.env_clear().current_dir("/").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        os::unblock_signals(&mut command);
        let mut reader = tokio::process::Command::from(command).spawn().context("their reader does not start")?;
        self.usage().running = reader.id();
        self.usage().starts_and_ends += 1;
        // The reader stops early, so that it has time to say what it has.
        let task = Task { pids, owner, within: deadline.duration_since(Instant::now()).mul_f32(0.8) };
        let output = timeout_at(deadline, talk_to(&mut reader, &task)).await;
        let _ = reader.start_kill();
        {
            // Its times can be read only until it has been waited for.
            let mut usage = self.usage();
            *usage = Usage { running: None, finished: usage.total(), starts_and_ends: usage.starts_and_ends + 1 };
        }
        tokio::spawn(async move { (reader.wait().await, turn) });

        let output = output.ok().context("reading them took longer than stack-timeout")??;
        serde_json::from_slice(&output).ok().context("their reader has crashed, or has run out of memory")
    }
}

fn list(cgroup: &Cgroup, conventions: Conventions) -> Result<Vec<u32>> {
    let (mut pids, mut is_frozen) = (Vec::new(), false);
    cgroup.try_walk(&mut |cgroup| {
        is_frozen |= cgroup.is_freezing() && cgroup.is_populated();
        let is_jobs = |pid: &u32| process_name(*pid).is_some_and(|it| !conventions.is_bystander(cgroup.path(), &it));
        pids.extend(cgroup.own_processes().into_iter().filter(is_jobs));
    })?;
    ensure!(!is_frozen, "the job is frozen, and their reader would be too");
    Ok(pids)
}

async fn talk_to(reader: &mut Child, task: &Task) -> Result<Vec<u8>> {
    let (mut input, output) = reader.stdin.take().zip(reader.stdout.take()).context("their reader has no pipes")?;
    input.write_all(&serde_json::to_vec(task)?).await.context("their reader has crashed")?;
    drop(input);
    let mut bytes = Vec::new();
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await?;
    Ok(bytes)
}
