//! Has an inspector read a job's stacks on this node.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs_core::process::Stat;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use crate::cgroup::Cgroup;
use crate::conventions::Conventions;
use crate::inspect::stacks::group::NodeStacks;
use crate::inspect::{Inspector, Queue, Task};
use crate::os::lock;
use crate::process::{credentials, parse, process_name};

/// When many jobs stall together, some go without stacks instead of waiting longer for their kill.
const LONGEST_QUEUEING: Duration = Duration::from_millis(500);
const CPU_TICK: Duration = Duration::from_millis(10);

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
        let listing = timeout_at(deadline, spawn_blocking(move || list(&cgroup, owner, conventions))).await;
        let (pids, user) = listing.ok().context("its processes could not be listed in time")???;
        if pids.is_empty() {
            return Ok(NodeStacks::default());
        }
        let place = queue.wait(user, deadline.min(Instant::now() + LONGEST_QUEUEING)).await;
        let mut inspector = Inspector::start(place.context("those of too many other jobs are being read")?)?;
        self.usage().running = inspector.pid();
        self.usage().starts_and_ends += 1;
        let stacks = inspector.ask(Task::Stacks(pids), deadline).await;
        {
            // Its times can be read only until it has been waited for.
            let mut usage = self.usage();
            *usage = Usage { running: None, finished: usage.total(), starts_and_ends: usage.starts_and_ends + 1 };
        }
        tokio::spawn(async move { (inspector.wait().await, turn) });
        stacks.context("reading them took longer than stack-timeout")?
    }
}

/// The job's processes, and the user as whom they are read.
fn list(cgroup: &Cgroup, owner: u32, conventions: Conventions) -> Result<(Vec<u32>, u32)> {
    let (mut pids, mut is_frozen) = (Vec::new(), false);
    cgroup.try_walk(&mut |cgroup| {
        is_frozen |= cgroup.is_freezing() && cgroup.is_populated();
        let is_jobs = |pid: &u32| process_name(*pid).is_some_and(|it| !conventions.is_bystander(cgroup.path(), &it));
        pids.extend(cgroup.own_processes().into_iter().filter(is_jobs));
    })?;
    ensure!(!is_frozen, "the job is frozen, and the inspector would be too");
    // Root's job may hold a user's processes, and what a user controls must not be parsed as root.
    let first_user = || pids.iter().filter_map(|&pid| credentials(pid)).map(|it| it.uid).find(|&uid| uid != 0);
    let user = if owner == 0 { first_user().unwrap_or(0) } else { owner };
    Ok((pids, user))
}
