//! Has an inspector read a job's stacks on this node.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs_core::process::Stat;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use crate::cgroup::Cgroup;
use crate::conventions::Conventions;
use crate::inspect::stacks::group::{Inspected, NodeStacks};
use crate::inspect::{Inspector, Queue, Task};
use crate::os::lock;
use crate::probe::Filtering;
use crate::process::{credentials, parse, process_name};
use crate::process_name::ProcessName;
use crate::sockets::LazySockets;
use crate::waits::{Contacts, Graph, Member, Viewer, chains};

/// When many jobs stall together, some go without stacks instead of waiting longer for their kill.
const LONGEST_QUEUEING: Duration = Duration::from_millis(500);
const CPU_TICK: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct ReadOrder {
    pub cgroup: Option<Arc<Cgroup>>,
    pub owner: u32,
    pub conventions: Conventions,
    pub queue: Queue,
    pub deadline: Instant,
}

/// What a look at the job's waits needs besides.
pub struct WaitsOrder {
    pub filtering: Filtering,
    pub contacts: Contacts,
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

    /// The stacks, with the chains of waits.
    pub async fn read(self, order: ReadOrder, waits: WaitsOrder) -> NodeStacks {
        let (for_look, viewer) = (order.clone(), Viewer(order.owner));
        let look = timeout_at(order.deadline, spawn_blocking(move || look(&for_look, &waits)));
        let (inspected, graph) = tokio::join!(self.inspect(order), look);
        let unread = |cause| Inspected {
            stacks: NodeStacks::unread(format!("all stacks, because {cause:#}")),
            places: Vec::new(),
        };
        let Inspected { mut stacks, places } = inspected.unwrap_or_else(unread);
        match graph.context("looking takes longer than stack-timeout").and_then(|looked| looked?) {
            Ok(graph) => {
                stacks.chains = spawn_blocking(move || chains(&graph, &places, viewer)).await.unwrap_or_default()
            }
            Err(cause) => stacks.left_out.push(format!("what it waits for, because {cause}")),
        }
        stacks.shrink();
        stacks
    }

    pub async fn inspect(
        self,
        ReadOrder { cgroup, owner, conventions, queue, deadline }: ReadOrder,
    ) -> Result<Inspected> {
        let Some(cgroup) = cgroup else { return Ok(Inspected::default()) };
        let turn = timeout_at(deadline, self.0.0.clone().lock_owned()).await;
        let turn = turn.ok().context("an earlier reading of them is stuck")?;
        let listing = timeout_at(deadline, spawn_blocking(move || list(&cgroup, owner, conventions))).await;
        let (pids, user) = listing.ok().context("its processes could not be listed in time")???;
        if pids.is_empty() {
            return Ok(Inspected::default());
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

fn look(ReadOrder { cgroup, conventions, .. }: &ReadOrder, waits: &WaitsOrder) -> Result<Graph> {
    let (mut members, mut scheduler) = (Vec::new(), Vec::new());
    let mut add = |cgroup: &Cgroup| {
        for (pid, name) in cgroup.own_processes().into_iter().filter_map(|pid| Some((pid, ProcessName::of(pid)?))) {
            if conventions.is_bystander(cgroup.path(), &name.short) {
                scheduler.push(pid);
            } else {
                members.push(Member::new(pid, name, &waits.filtering, *conventions));
            }
        }
    };
    cgroup.as_ref().map_or(Ok(()), |cgroup| cgroup.try_walk(&mut add))?;
    let sockets = LazySockets::of(members.iter().map(|member| member.pid).collect());
    Graph::look(members, &scheduler, &sockets, &waits.contacts, &|| {})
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
