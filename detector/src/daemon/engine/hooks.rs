//! Attaches, detaches and proves the hooks on a thread of its own, and knows since when they have missed nothing.

use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tracing::{error, warn};

use super::{Engine, EngineHandle};
use crate::core::{MonotonicTime, ProbeMode, RestPlanner};
use crate::daemon::metrics::ErrorKind;
use crate::os;
use crate::probe::{Coverage, Programs};

const RETRY_AFTER: Duration = Duration::from_secs(5);
const ATTACH_PATIENCE: Duration = Duration::from_secs(25);

enum Task {
    Set(u64, ProbeMode),
    Prove { may_fall_back: bool, reply: oneshot::Sender<Proof> },
}

pub enum Proof {
    NotAttached,
    Passed,
    Failed(String),
    /// `vfs` has failed, and `syscall` has taken its place and passed.
    FellBack(Coverage),
}

pub struct HookControl {
    pub planner: RestPlanner,
    pub seeing_since: Option<MonotonicTime>,
    /// Since when, and why, the hooks cannot be attached.
    pub failure: Option<(MonotonicTime, String)>,
    wanted: ProbeMode,
    /// Counts the orders, so that the answer to an outdated one is known for that.
    order: u64,
    orders: mpsc::Sender<Task>,
    attached: watch::Sender<bool>,
    attached_at: MonotonicTime,
    attached_before: Duration,
}

impl HookControl {
    pub fn start(programs: Programs, engine: EngineHandle) -> std::io::Result<Self> {
        let (orders, received) = mpsc::channel();
        std::thread::Builder::new().name("hooks".into()).spawn(move || attach_loop(programs, &received, &engine))?;
        Ok(Self {
            planner: RestPlanner::default(),
            seeing_since: None,
            failure: None,
            wanted: ProbeMode::Off,
            order: 0,
            orders,
            attached: watch::Sender::new(false),
            attached_at: MonotonicTime::default(),
            attached_before: Duration::ZERO,
        })
    }

    /// The hooks count as detached from the moment they are told to be.
    pub fn want(&mut self, hooks: ProbeMode, now: MonotonicTime) {
        if std::mem::replace(&mut self.wanted, hooks) != hooks {
            self.attached_before = self.attached_time(now);
            self.seeing_since = None;
            self.attached.send_replace(false);
            self.order += 1;
            let _ = self.orders.send(Task::Set(self.order, hooks));
        }
    }

    /// The proof is made when the result is awaited.
    pub fn prover(&self, may_fall_back: bool) -> impl Future<Output = Proof> + use<> {
        let orders = self.orders.clone();
        async move {
            let (reply, proof) = oneshot::channel();
            let _ = orders.send(Task::Prove { may_fall_back, reply });
            proof.await.unwrap_or(Proof::NotAttached)
        }
    }

    /// A job is new or has changed.
    pub fn wake(&mut self, now: MonotonicTime) {
        self.planner.wake(now);
        self.want(ProbeMode::On, now);
    }

    pub fn attached_time(&self, now: MonotonicTime) -> Duration {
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

fn attach_loop(mut programs: Programs, tasks: &mpsc::Receiver<Task>, engine: &EngineHandle) {
    let (mut wanted, mut retry_at) = ((0, ProbeMode::Off), None::<MonotonicTime>);
    loop {
        let first = match tasks.recv_timeout(retry_at.map_or(Duration::MAX, |at| at.since(os::now()))) {
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
            task => task.ok(),
        };
        let (mut is_due, mut provers) = (retry_at.is_some_and(|at| os::now() >= at), Vec::new());
        for task in first.into_iter().chain(tasks.try_iter()) {
            match task {
                Task::Set(order, hooks) => (wanted, is_due) = ((order, hooks), true),
                Task::Prove { may_fall_back, reply } => provers.push((may_fall_back, reply)),
            }
        }
        if is_due {
            let (order, result) = (wanted.0, programs.set(wanted.1));
            let done_at = os::now();
            retry_at = result.is_err().then_some(done_at + RETRY_AFTER);
            engine.tell(move |engine| engine.hooks_set(order, result.map(|()| done_at)));
        }
        for (may_fall_back, reply) in provers {
            let proof =
                if wanted.1 == ProbeMode::On { prove(&mut programs, may_fall_back) } else { Proof::NotAttached };
            if matches!(proof, Proof::FellBack(_)) {
                retry_at = retry_at.map(|_| os::now());
            }
            let _ = reply.send(proof);
        }
    }
}

fn prove(programs: &mut Programs, may_fall_back: bool) -> Proof {
    let why = match programs.prove() {
        Ok(()) => return Proof::Passed,
        Err(cause) => format!("{cause:#}"),
    };
    if !may_fall_back {
        return Proof::Failed(why);
    }
    match programs.fall_back(why.clone()) {
        Ok(coverage) => {
            warn!("the vfs back end has gone blind, so syscall takes over and clocks restart: {why}");
            Proof::FellBack(coverage)
        }
        Err(cause) => Proof::Failed(format!("{why}; and the syscall back end cannot take over: {cause:#}")),
    }
}

impl Engine {
    fn hooks_set(&mut self, order: u64, result: anyhow::Result<MonotonicTime>) {
        let hooks = &mut self.context.hooks;
        let failing_since = hooks.failure.take().map(|(since, _)| since);
        match result {
            Ok(done_at) if order == hooks.order && hooks.wanted == ProbeMode::On => {
                (hooks.seeing_since, hooks.attached_at) = (Some(done_at), done_at);
                hooks.attached.send_replace(true);
                self.scan();
            }
            Ok(_) => {}
            Err(cause) => {
                if failing_since.is_none() {
                    error!("{cause:#}. Nothing is killed until that works");
                }
                hooks.failure = Some((failing_since.unwrap_or_else(os::now), format!("{cause:#}")));
                self.context.counters.error(ErrorKind::Hooks);
            }
        }
    }
}
