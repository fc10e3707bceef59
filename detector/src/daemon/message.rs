//! Everything that other threads can send to the engine.

use std::path::PathBuf;
use std::sync::mpsc;

use detector_client::protocol::{ActionResult, JobRecord, Request, Stacks};
use detector_core::{EndCheck, EndResult, JobId, MonotonicTime, Reading, RunStatus, Vote};
use nix::sys::inotify::InotifyEvent;
use tokio::sync::oneshot;

use super::config::Config;
use super::metrics::{ErrorKind, Reader, Snapshot};
use super::supervisor::Supervisor;
use crate::caller::{Caller, Handled};
use crate::cluster::{NodeAnswer, Order, Question};
use crate::evidence::{Findings, Sampler, mounts};
use crate::probe::Coverage;
use crate::scheduler::{HostCall, Task};

pub enum Message {
    Request {
        caller: Caller,
        request: Request,
        reply: oneshot::Sender<Handled>,
    },
    /// The reply comes at once, and the answer when the job has fresh readings.
    Question {
        question: Question,
        reply: oneshot::Sender<Task<NodeAnswer>>,
    },
    Order {
        question: Question,
        order: Order,
        /// When its ticket was issued.
        issued: MonotonicTime,
        reply: oneshot::Sender<Task<NodeAnswer>>,
    },
    Metrics(oneshot::Sender<(Snapshot, Reader)>),
    Reload(Box<Config>, oneshot::Sender<()>),
    /// The reply shows that the engine is not stuck.
    Heartbeat(oneshot::Sender<()>),
    SyncSchedulers,
    FromScheduler(HostCall),
    Error(ErrorKind),
    CgroupsChanged(Vec<InotifyEvent>, oneshot::Sender<()>),
    BrakeFile {
        path: PathBuf,
        holds: Option<super::brake::FileHold>,
    },
    /// A job's record, now that its scheduler has been asked how it ended.
    RecordSettled(Box<JobRecord>),
    /// The next step of a task that needs the jobs.
    Call(Box<dyn FnOnce(&mut Supervisor) + Send>),
    Node(NodeResult),
    Job(JobId, JobResult),
}

/// What has come of an effect on the node.
pub enum NodeResult {
    ProbesSet { request: u64, result: Reading<MonotonicTime> },
    Checked { started: MonotonicTime, mounts: mounts::Answers, proof: Proof },
    StuckMountAnswered,
}

/// Whether the probes saw I/O that was made for the purpose.
pub enum Proof {
    NotAttached,
    Passed,
    Failed(String),
    /// `vfs` has failed, and `syscall` has taken its place and passed.
    FellBack(Coverage),
}

/// What has come of an effect on a job.
pub enum JobResult {
    /// The sampler comes back with its findings, for the next sample.
    Sampled(Box<Findings>, Sampler),
    SampleStuck,
    Votes(Vec<(String, Reading<Vote>)>),
    Run(RunStatus),
    /// `verdict` is the number of the verdict that it is for, here and below.
    Stacks {
        verdict: u64,
        stacks: Box<Stacks>,
    },
    DaemonActions {
        verdict: u64,
        results: Vec<ActionResult>,
    },
    GuardTimedOut {
        verdict: u64,
    },
    /// What each JVM has said of its threads, or why it has said nothing.
    Jvms(Vec<Result<crate::inspect::jvm::JvmThreads, String>>),
    /// With what the owner should know of a signal, such as that nobody has got it.
    SignalNote(String),
    /// What NCCL has said just before the kill, or why it has said nothing.
    RanksBehind(Result<Vec<detector_client::protocol::RankBehind>, String>),
    SignalSent,
    LastCheck(EndCheck),
    Ended(EndResult),
}

#[derive(Clone)]
pub struct Mailbox(mpsc::Sender<Message>);

impl Mailbox {
    pub fn new() -> (Self, mpsc::Receiver<Message>) {
        let (sender, messages) = mpsc::channel();
        (Self(sender), messages)
    }

    pub fn send(&self, message: Message) {
        // The engine ends only with the process.
        let _ = self.0.send(message);
    }

    pub async fn ask<T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> T {
        let (reply, answer) = oneshot::channel();
        self.send(message(reply));
        answer.await.expect("the engine outlives its clients")
    }

    /// Runs `step` on the engine's thread, so it must not wait.
    pub async fn call<T: Send + 'static>(&self, step: impl FnOnce(&mut Supervisor) -> T + Send + 'static) -> T {
        self.ask(|reply| Message::Call(Box::new(|daemon| _ = reply.send(step(daemon))))).await
    }

    pub fn ask_blocking(&self, message: impl FnOnce(oneshot::Sender<()>) -> Message) {
        let (reply, done) = oneshot::channel();
        self.send(message(reply));
        let _ = done.blocking_recv();
    }

    pub fn count_error(&self, kind: ErrorKind) {
        self.send(Message::Error(kind));
    }
}
