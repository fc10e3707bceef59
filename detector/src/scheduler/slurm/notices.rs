//! Tells a job's owner, through its output and its `AdminComment`.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::admin_comment::{self, LABEL};
use super::commands::{Commands, Controller};
use super::notify_input;
use super::record::Record;
use super::spool::Spool;
use crate::cgroup::Hierarchies;
use crate::scheduler::HostCall;
use crate::scheduler::rate_limit::jittered;

/// `scontrol notify` returns before the message has reached the job's output, which a kill would close.
const NOTIFY_DELAY: Duration = Duration::from_secs(3);
const OUTAGE_POLL: Duration = Duration::from_secs(10);
const START_POLL: Duration = Duration::from_millis(500);
/// The first node may never get a process, if the script runs on another.
const START_QUERY_EVERY: Duration = Duration::from_mins(1);
const CORRECTION_TRIES: u32 = 10;

impl Commands {
    fn label(&self) -> String {
        self.job.step.map_or_else(|| LABEL.to_owned(), |step| format!("{LABEL} step {step}:"))
    }

    /// Reaches the batch output or the allocating srun. slurmstepd writes it, so it is not the job's progress.
    pub async fn notify(&self, text: &str) {
        // The controller forwards each message by a thread of its own. A process for each keeps them apart, and in order.
        for command in notify_input::commands(self.job.id, &self.label(), text) {
            if !self.run_privately(&command).await {
                break;
            }
        }
    }

    /// For a job that is about to start, since a message sent before that would be lost. It need not be watched.
    pub async fn notify_once_started(self, text: String, hierarchies: Hierarchies, spool: Spool) {
        while self.remote.ask(HostCall::HasOutage).await {
            sleep(jittered(OUTAGE_POLL)).await;
        }
        if self.wait_for_start(&hierarchies, &spool).await {
            self.notify(&text).await;
        }
    }

    /// Returns false if this run is over instead.
    async fn wait_for_start(&self, hierarchies: &Hierarchies, spool: &Spool) -> bool {
        let mut next_query = Instant::now() + START_QUERY_EVERY;
        while spool.read(self.job.id).is_ok_and(|spooled| spooled.is_some_and(|it| it.run == self.job.run)) {
            if self.job.has_processes(hierarchies) {
                return true;
            }
            if Instant::now() >= next_query {
                match self.query().await {
                    Controller::Says(it) if it.has_ended() || it.is_another_run_than(&self.job) => return false,
                    Controller::Says(record) if record.is_running() => return true,
                    Controller::HasNoSuchJob => return false,
                    _ => next_query = Instant::now() + START_QUERY_EVERY + jittered(START_QUERY_EVERY),
                }
            }
            sleep(START_POLL).await;
        }
        false
    }

    /// Returns when the owner has had time to get the message, with whether the entry is in the `AdminComment`.
    pub async fn announce_kill(&self, entry: &str, for_output: Option<&str>, record: Option<&Record>) -> bool {
        if let Some(text) = for_output {
            self.notify(text).await;
        }
        let annotate = async {
            match record {
                Some(record) => self.note_verdict(record, entry).await,
                None => false,
            }
        };
        let (is_noted, ()) = tokio::join!(annotate, sleep(NOTIFY_DELAY));
        is_noted
    }

    /// Returns whether the entry was written.
    pub async fn note_verdict(&self, record: &Record, entry: &str) -> bool {
        self.may_annotate(record) && self.annotate(record, &["withdrawn", "report"], entry).await
    }

    pub fn may_annotate(&self, record: &Record) -> bool {
        self.shared.lock().config.admin_comment && !admin_comment::is_foreign_data(&record.admin_comment)
    }

    /// Takes the announcement of a kill out of the `AdminComment`. The controller may be why it was withdrawn.
    pub async fn retract_kill(&self, why: &str) {
        let (text, outdated) = (admin_comment::for_withdrawal(why), ["kill", "requeue", "withdrawn", "report"]);
        for tries in 0..CORRECTION_TRIES {
            match self.query().await {
                Controller::Says(record) if !self.may_annotate(&record) => return,
                Controller::Says(record) if self.annotate(&record, &outdated, &text).await => return,
                Controller::HasNoSuchJob => return,
                _ => sleep(jittered(Duration::from_secs(4 << tries))).await,
            }
        }
    }

    async fn annotate(&self, record: &Record, outdated: &[&str], text: &str) -> bool {
        let comment = admin_comment::append(&record.admin_comment, record.restarts, outdated, &self.label(), text);
        self.run("scontrol", &["update", &format!("JobId={}", record.handle), &format!("AdminComment={comment}")]).await
    }
}
