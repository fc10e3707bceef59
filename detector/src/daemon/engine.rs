//! The thread that owns the jobs. It waits for nothing but the next message, or the time of the next scan.

use std::sync::mpsc::{Receiver, RecvTimeoutError};

use anyhow::Result;
use detector_client::protocol::{RefusalKind, Reply, Request};
use detector_client::text::printable;
use detector_core::{Event, JobId, MonotonicTime, Reading, Vote};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::config::Config;
use super::message::{Mailbox, Message};
use super::metrics::{ErrorKind, Reader};
use super::requests;
use super::resources::Parts;
use super::store::Saved;
use super::supervisor::Supervisor;
use crate::caller::{Caller, Handled, Response, TENANT};
use crate::cluster::{Answer, NodeAnswer, Order, Question};
use crate::os;
use crate::scheduler::{Health, PeerJob, Scheduler, Task};

struct Engine {
    schedulers: Vec<Box<dyn Scheduler>>,
    supervisor: Supervisor,
}

/// Returns once the stored jobs are watched again. The engine spawns its tasks on `tasks`.
pub fn start(parts: Parts, mut saved: Saved, tasks: Handle) -> Result<Mailbox> {
    let (mailbox, messages) = Mailbox::new();
    let (schedulers, stored_jobs) = (parts.config.schedulers(), std::mem::take(&mut saved.jobs));
    let mut engine = Engine { schedulers, supervisor: Supervisor::new(parts, saved, mailbox.clone(), &tasks)? };
    let entered = tasks.enter();
    for stored in stored_jobs {
        match engine.schedulers.iter().find_map(|scheduler| scheduler.restore(&stored.origin, &engine.supervisor)) {
            Some(scheduled) => engine.supervisor.restore(stored.registration, scheduled),
            None => engine.supervisor.set_aside(&stored.registration),
        }
    }
    drop(entered);
    std::thread::Builder::new().name("engine".into()).spawn(move || {
        let _entered = tasks.enter();
        engine.run(&messages);
    })?;
    Ok(mailbox)
}

impl Engine {
    fn run(&mut self, messages: &Receiver<Message>) {
        loop {
            let due = self.supervisor.core.node().next_scan().min(self.supervisor.resources.brake.next_due());
            let received = messages.recv_timeout(due.since(os::now()));
            if os::now() >= self.supervisor.core.node().next_scan() {
                self.supervisor.scan();
            }
            self.supervisor.attend_to_brake();
            self.sync_if_wanted();
            match received {
                Ok(message) => self.handle(message),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.sync_if_wanted();
        }
    }

    /// Nobody needs a reply that cannot be sent: its client has left.
    fn handle(&mut self, message: Message) {
        match message {
            Message::Request { caller, request, reply } => _ = reply.send(self.request(&caller, request)),
            Message::Question { question, reply } => _ = reply.send(self.question(&question)),
            Message::Order { question, order: Order::Request { uid, request }, issued, reply } => {
                _ = reply.send(self.request_from_afar(&question, uid, *request, issued));
            }
            Message::Order { question, order, issued, reply } => _ = reply.send(self.order(&question, order, issued)),
            Message::Call(step) => step(&mut self.supervisor),
            Message::Metrics(reply) => {
                let health = self.health();
                let snapshot = requests::snapshot(&mut self.supervisor, health, 0);
                let has_tenants = self.schedulers.iter().any(|it| it.has_tenants());
                let names_jobs = self.supervisor.resources.config.job_metrics.unwrap_or(!has_tenants);
                _ = reply.send((snapshot, if names_jobs { Reader::Anyone } else { Reader::Tenant }));
            }
            Message::Reload(config, reply) => {
                self.reload(*config);
                _ = reply.send(());
            }
            Message::Heartbeat(reply) => _ = reply.send(()),
            Message::SyncSchedulers => self.sync_schedulers(),
            Message::FromScheduler(call) => self.supervisor.answer_scheduler(call),
            Message::Error(kind) => self.supervisor.resources.counters.error(kind),
            Message::CgroupsChanged(changes, reply) => {
                self.supervisor.cgroups_changed(&changes);
                _ = reply.send(());
            }
            Message::BrakeFile { path, holds } => {
                if self.supervisor.resources.config.brake_file == Some(path) {
                    self.supervisor.brake_file_checked(holds);
                }
            }
            Message::RecordSettled(record) => self.supervisor.resources.settle_record(&record),
            Message::Node(result) => self.supervisor.take_node_result(result),
            Message::Job(job, result) => self.supervisor.take_job_result(job, result),
        }
    }

    fn request(&mut self, caller: &Caller, request: Request) -> Handled {
        let request = if caller.uid == TENANT { requests::from_tenant(request)? } else { request };
        let by_scheduler = self.schedulers.iter_mut().find_map(|it| it.handle(&mut self.supervisor, caller, &request));
        by_scheduler.unwrap_or_else(|| {
            let health = self.health();
            requests::handle(&mut self.supervisor, health, caller, request)
        })
    }

    fn request_from_afar(
        &mut self,
        question: &Question,
        uid: u32,
        request: Request,
        issued: MonotonicTime,
    ) -> Task<NodeAnswer> {
        let node = self.supervisor.resources.node_name();
        let handled = if node != question.node || !requests::may_come_from_afar(&request) {
            Err(RefusalKind::Denied.because("this node takes no such request from another machine"))
        } else if matches!(request, Request::Arm) && issued < self.supervisor.resources.brake.ordered_at {
            // Otherwise someone on the network could hold an `arm` back until after a `disarm`.
            Err(RefusalKind::Denied.because("another order has overtaken this one"))
        } else {
            self.request(&Caller::remote(uid), request)
        };
        Box::pin(async {
            let reply = match handled {
                Ok(Response::Now(reply)) => reply,
                Ok(Response::Render(render)) => render(),
                Ok(Response::Later(reply)) => reply.await.unwrap_or_else(Reply::Error),
                Err(refusal) => Reply::Error(refusal),
            };
            NodeAnswer { node, answer: Answer::Reply(Box::new(reply)) }
        })
    }

    fn question(&mut self, question: &Question) -> Task<NodeAnswer> {
        let (reply, vote) = oneshot::channel();
        let job = self.find_for_peer(question);
        match self.id_of(&job) {
            Some(id) => self.supervisor.ask_for_vote(id, reply),
            None => _ = tokio::task::spawn_blocking(move || _ = reply.send(Vote::on_unwatched(&(job.search)()))),
        }
        Box::pin(async {
            let answer = vote.await.map_or(Answer::NotWatched, |vote| Answer::Vote(Box::new(vote)));
            NodeAnswer { node: job.node, answer }
        })
    }

    /// `issued` is when the order's ticket was.
    fn order(&mut self, question: &Question, order: Order, issued: MonotonicTime) -> Task<NodeAnswer> {
        let job = self.find_for_peer(question);
        let answer = match self.id_of(&job).filter(|_| job.node == question.node) {
            // The sender made the question after it had the ticket, so this errs only on the early side.
            Some(id) => requests::obey(&mut self.supervisor, id, order, |time| issued - question.sent.since(time)),
            None => Box::pin(async { Answer::NotWatched }),
        };
        Box::pin(async { NodeAnswer { node: job.node, answer: answer.await } })
    }

    fn id_of(&self, job: &PeerJob) -> Option<JobId> {
        Some(self.supervisor.jobs.named(job.watched_as.as_ref()?)?.id)
    }

    /// `None` unless the site has set one.
    fn node_name(&self) -> Option<&str> {
        self.supervisor.resources.config.cluster.as_ref()?.node.as_deref()
    }

    fn find_for_peer(&self, question: &Question) -> PeerJob {
        let found =
            self.schedulers.iter().find_map(|it| it.find_for_peer(&question.job, self.node_name(), &self.supervisor));
        found.unwrap_or_else(|| PeerJob {
            watched_as: None,
            node: self.supervisor.resources.node_name(),
            search: Box::new(|| Reading::Unknown("its build of iostall does not know the job's scheduler".into())),
        })
    }

    fn reload(&mut self, mut config: Config) {
        let fixed = config.keep_fixed_keys_of(&self.supervisor.resources.config);
        if !fixed.is_empty() {
            warn!("a change to {} takes a restart", fixed.join(", "));
        }
        config.configure(&mut self.schedulers);
        let old = std::mem::replace(&mut self.supervisor.resources.config, config);
        let resources = &mut self.supervisor.resources;
        if resources.config.brake_file != old.brake_file {
            resources.brake.use_another_file(resources.config.brake_file.as_deref(), os::now());
            self.supervisor.brake_changed("brake-file has changed");
        }
        self.supervisor.dispatch(Event::Configured(self.supervisor.resources.node_config()));
        self.sync_schedulers();
        for (id, name) in self.supervisor.jobs.iter().map(|job| (job.id, printable(job.name()))).collect::<Vec<_>>() {
            if let Err(refusal) = self.supervisor.apply_policy(id) {
                warn!("job {name} keeps its old policy: {refusal}");
                self.supervisor.resources.counters.error(ErrorKind::Config);
            }
        }
        info!("reloaded the configuration");
    }

    fn sync_if_wanted(&mut self) {
        if std::mem::take(&mut self.supervisor.resources.wants_sync) {
            self.sync_schedulers();
        }
    }

    fn sync_schedulers(&mut self) {
        for scheduler in &mut self.schedulers {
            scheduler.sync(&mut self.supervisor);
        }
    }

    fn health(&self) -> Health {
        let mut health = Health::default();
        for scheduler in &self.schedulers {
            scheduler.add_health(&mut health);
        }
        health
    }
}
