//! Asks a job's other nodes and its scheduler, and answers or obeys its lead.

use std::time::Duration;

use detector_client::text::printable;

use super::JobContext;
use crate::cluster::{Answer, Order, Outcome, short_host_name};
use crate::core::{QuestionId, Reading, Vote};
use crate::daemon::message::JobResult;
use crate::daemon::metrics::ErrorKind;
use crate::scheduler::Task;

impl JobContext<'_> {
    pub(super) fn ask_peers(&self) {
        let (cluster, peers) = (self.resources.cluster.clone(), self.job.scheduled.peers());
        self.spawn(async move {
            JobResult::Votes(match cluster.zip(peers) {
                Some((cluster, peers)) => cluster.ask(peers.nodes).await,
                None => vec![("another node".into(), Reading::Unknown("its scheduler does not name it".into()))],
            })
        });
    }

    pub(super) fn ask_scheduler(&mut self, before_kill: bool) {
        let run = self.job.scheduled.confirm(before_kill);
        self.spawn(async { JobResult::Run(run.await) });
    }

    pub(super) fn answer(&mut self, question: QuestionId, vote: Vote) {
        let Some(index) = self.job.questions.iter().position(|(asked, _)| *asked == question) else { return };
        let last_io =
            self.job.last_io(&self.resources.table, self.now).map(|io| Duration::from_secs_f64(io.seconds_ago));
        let node = self.job.scheduled.node_name().unwrap_or_else(short_host_name);
        // The lead may have given up.
        let _ = self.job.questions.remove(index).1.send(Answer::new(node, Vote { last_io, ..vote }));
    }

    pub fn obey(&mut self, order: Order) -> Task<Outcome> {
        match order {
            Order::ReadStacks { within_ms } => {
                let stacks = self.read_stacks_for_peer(Duration::from_millis(within_ms));
                Box::pin(async { Outcome { stacks: Some(stacks.await), ..Outcome::default() } })
            }
            Order::Signal { signal, recipients } => self.signal_for_peer(signal, recipients),
            Order::End => self.end_for_lead(),
            Order::Request { .. } => Box::pin(async { Outcome::refused("a request is for a node, not for a job") }),
        }
    }

    /// Whether this node may do to the job what its lead orders.
    pub(super) fn may_obey(&mut self) -> bool {
        !self.core.node().is_disarmed() && !self.resources.config.dry_run && !self.is_protected()
    }

    pub(super) fn peer_lost(&mut self, node: &str, why: &str) {
        self.resources.counters.error(ErrorKind::Peer);
        self.record("node-lost", "no-answer", printable(&format!("{node} is lost: {why}")));
    }
}
