//! Attaches and detaches the hooks on a thread of its own, and knows since when they have missed nothing.

use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::watch;
use tracing::error;

use super::{Engine, EngineHandle};
use crate::daemon::metrics::ErrorKind;
use crate::os;
use crate::probe::Programs;
use crate::watchdog::{Hooks, Moment, RestPlanner};

const RETRY_AFTER: Duration = Duration::from_secs(5);
const ATTACH_PATIENCE: Duration = Duration::from_secs(25);

pub struct HookControl {
    pub planner: RestPlanner,
    pub seeing_since: Option<Moment>,
    pub failing: bool,
    wanted: Hooks,
    /// Counts the orders, so that the answer to an outdated one is known for that.
    order: u64,
    orders: mpsc::Sender<(u64, Hooks)>,
    attached: watch::Sender<bool>,
    attached_at: Moment,
    attached_before: Duration,
}

impl HookControl {
    pub fn start(programs: Programs, engine: EngineHandle) -> std::io::Result<Self> {
        let (orders, received) = mpsc::channel();
        std::thread::Builder::new().name("hooks".into()).spawn(move || obey(programs, &received, &engine))?;
        Ok(Self {
            planner: RestPlanner::default(),
            seeing_since: None,
            failing: false,
            wanted: Hooks::Off,
            order: 0,
            orders,
            attached: watch::Sender::new(false),
            attached_at: Moment::default(),
            attached_before: Duration::ZERO,
        })
    }

    /// The hooks count as detached from the moment they are told to be.
    pub fn want(&mut self, hooks: Hooks, now: Moment) {
        if std::mem::replace(&mut self.wanted, hooks) != hooks {
            self.attached_before = self.attached_time(now);
            self.seeing_since = None;
            self.attached.send_replace(false);
            self.order += 1;
            let _ = self.orders.send((self.order, hooks));
        }
    }

    /// A job is new or has changed.
    pub fn wake(&mut self, now: Moment) {
        self.planner.wake(now);
        self.want(Hooks::On, now);
    }

    pub fn attached_time(&self, now: Moment) -> Duration {
        self.attached_before + self.seeing_since.map_or(Duration::ZERO, |_| now.since(self.attached_at))
    }

    /// Gives a note for the caller if the hooks are not attached in time.
    pub fn until_attached(&self) -> impl Future<Output = Option<String>> + use<> {
        let mut attached = self.attached.subscribe();
        async move {
            let in_time = tokio::time::timeout(ATTACH_PATIENCE, attached.wait_for(|&attached| attached)).await.is_ok();
            (!in_time).then(|| "the hooks are not attached, so the job is not watched yet: see the daemon's log".into())
        }
    }
}

fn obey(mut programs: Programs, orders: &mpsc::Receiver<(u64, Hooks)>, engine: &EngineHandle) {
    let mut unfinished = None;
    while let Some(first) =
        if unfinished.is_some() { orders.recv_timeout(RETRY_AFTER).ok().or(unfinished) } else { orders.recv().ok() }
    {
        let (order, hooks) = orders.try_iter().last().unwrap_or(first);
        let result = programs.set(hooks);
        unfinished = result.is_err().then_some((order, hooks));
        let done_at = os::now();
        engine.tell(move |engine| engine.hooks_set(order, result.map(|()| done_at)));
    }
}

impl Engine {
    fn hooks_set(&mut self, order: u64, result: anyhow::Result<Moment>) {
        let hooks = &mut self.context.hooks;
        hooks.failing = result.is_err();
        match result {
            Ok(done_at) if order == hooks.order && hooks.wanted == Hooks::On => {
                (hooks.seeing_since, hooks.attached_at) = (Some(done_at), done_at);
                hooks.attached.send_replace(true);
                self.scan();
            }
            Ok(_) => {}
            Err(cause) => {
                error!("{cause:#}. No job is judged until that works");
                self.context.counters.error(ErrorKind::Hooks);
            }
        }
    }
}
