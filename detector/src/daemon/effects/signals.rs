//! Signals that only chosen processes get: `warn-signal`, and `signal` with `signal-to`. A scheduler would send them to
//! every process, so each node's daemon sends them. So it does with any signal that no scheduler can send.

use std::time::Duration;

use detector_client::policy;
use detector_client::text::printable;
use detector_core::{MonotonicTime, Verdict};
use nix::sys::signal::Signal;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::JobContext;
use crate::cgroup::{Cgroup, Recipients};
use crate::cluster::{Answer, Order};
use crate::daemon::message::JobResult;
use crate::scheduler::{Notice, Task};

const PEERS_TIMEOUT: Duration = Duration::from_secs(8);

impl JobContext<'_> {
    pub(super) fn act_at_warning(&mut self, verdict: &Verdict, left: Duration, signal: Option<Signal>) {
        if let Some(signal) = signal.filter(|_| !self.is_protected()) {
            tokio::spawn(self.signal_all_nodes(signal, true, verdict.given));
        }
        self.run_warning_actions(verdict, left);
    }

    pub(super) fn signal_all_nodes(&self, signal: Signal, is_warning: bool, judged: MonotonicTime) -> Task<()> {
        let recipients = Recipients { named: self.decided.policy().signal_to.clone(), is_warning };
        let (here, report) = (self.signal_here(signal, recipients.clone()), self.reporter());
        let others = self.other_nodes();
        Box::pin(async move {
            let (mut count, mut unreached) = (here.await, Vec::new());
            let nobody = match (recipients.named.is_empty(), is_warning) {
                _ if recipients.would_end_job(signal) => {
                    "it ends most programs: name with signal-to the one that it is for"
                }
                (true, _) => "no process handles it",
                (false, true) => "no process that matches signal-to handles it",
                (false, false) => "no process matches signal-to",
            };
            let order = Order::Signal { signal: signal as i32, recipients, judged };
            let take = |node: &str, answer: anyhow::Result<Answer>| match answer.and_then(Answer::into_signalled) {
                Ok(there) => count += there,
                Err(cause) => unreached.push(format!("{node}, because {cause:#}")),
            };
            others.order(&order, Instant::now() + PEERS_TIMEOUT, take).await;
            let note = match unreached.first() {
                Some(first) => format!("{signal} did not reach {} of its nodes, such as {first}", unreached.len()),
                None if count == 0 => format!("{signal} was not sent, because {nobody}"),
                None => return,
            };
            report(JobResult::SignalNote(printable(&note)));
        })
    }

    pub(super) fn note_on_signal(&mut self, text: String) {
        self.record("signal-missed", "no-recipient", text.clone());
        self.tell(Notice::Warning { brief: text.clone(), text, outcome: policy::Outcome::Kill, is_unknown: false });
    }

    pub fn signal_here(&self, signal: Signal, recipients: Recipients) -> Task<usize> {
        let (cgroup, find_victims) = (self.job.cgroup.clone(), self.job.scheduled.victims());
        let send =
            move || cgroup.map_or(0, |cgroup| Cgroup::signal_chosen(&find_victims(&cgroup), signal, &recipients));
        Box::pin(async { spawn_blocking(send).await.unwrap_or(0) })
    }
}
