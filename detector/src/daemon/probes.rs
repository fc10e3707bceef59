//! Attaches, detaches and proves the probes. Each of these can take seconds, so they have a thread of their own.

use std::sync::mpsc;
use std::time::Duration;

use detector_core::{MonotonicTime, ProbeMode};
use tokio::sync::{oneshot, watch};
use tracing::warn;

use super::message::{Mailbox, Message, NodeResult, Proof};
use crate::os;
use crate::probe::Programs;

const RETRY_AFTER: Duration = Duration::from_secs(5);
const ATTACH_TIMEOUT: Duration = Duration::from_secs(25);

enum Task {
    Set { request: u64, mode: ProbeMode },
    Prove { may_fall_back: bool, reply: oneshot::Sender<Proof> },
}

pub struct ProbeThread {
    tasks: mpsc::Sender<Task>,
    attached: watch::Sender<bool>,
}

impl ProbeThread {
    pub fn start(programs: Programs, engine: Mailbox) -> std::io::Result<Self> {
        let (tasks, received) = mpsc::channel();
        std::thread::Builder::new().name("probes".into()).spawn(move || attach_loop(programs, &received, &engine))?;
        Ok(Self { tasks, attached: watch::Sender::new(false) })
    }

    pub fn set(&self, request: u64, mode: ProbeMode) {
        self.publish(false);
        let _ = self.tasks.send(Task::Set { request, mode });
    }

    /// Tells those who wait in `until_attached`.
    pub fn publish(&self, attached: bool) {
        self.attached.send_replace(attached);
    }

    /// The proof is made when the result is awaited.
    pub fn prove(&self, may_fall_back: bool) -> impl Future<Output = Proof> + use<> {
        let tasks = self.tasks.clone();
        async move {
            let (reply, proof) = oneshot::channel();
            let _ = tasks.send(Task::Prove { may_fall_back, reply });
            proof.await.unwrap_or(Proof::NotAttached)
        }
    }

    /// Gives a note for the caller if the probes are not attached in time.
    pub fn until_attached(&self) -> impl Future<Output = Option<String>> + use<> {
        let mut attached = self.attached.subscribe();
        async move {
            let in_time = tokio::time::timeout(ATTACH_TIMEOUT, attached.wait_for(|&attached| attached)).await.is_ok();
            (!in_time).then(|| "the hooks are not attached, so the job is not watched yet: see the daemon's log".into())
        }
    }
}

/// Of several waiting requests, only the newest is carried out.
fn attach_loop(mut programs: Programs, tasks: &mpsc::Receiver<Task>, engine: &Mailbox) {
    let (mut newest_request, mut wanted, mut retry_at) = (0, ProbeMode::Off, None::<MonotonicTime>);
    loop {
        let first = match tasks.recv_timeout(retry_at.map_or(Duration::MAX, |at| at.since(os::now()))) {
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
            task => task.ok(),
        };
        let (mut is_due, mut proofs) = (retry_at.is_some_and(|at| os::now() >= at), Vec::new());
        for task in first.into_iter().chain(tasks.try_iter()) {
            match task {
                Task::Set { request, mode } => (newest_request, wanted, is_due) = (request, mode, true),
                Task::Prove { may_fall_back, reply } => proofs.push((may_fall_back, reply)),
            }
        }
        if is_due {
            let result = programs.set(wanted).map(|()| os::now());
            retry_at = result.is_err().then(|| os::now() + RETRY_AFTER);
            engine.send(Message::Node(NodeResult::ProbesSet { request: newest_request, result: result.into() }));
        }
        for (may_fall_back, reply) in proofs {
            let proof = if wanted == ProbeMode::On { prove(&mut programs, may_fall_back) } else { Proof::NotAttached };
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
