//! Asks a job's other nodes and its scheduler, and answers its lead.

use std::time::Duration;

use detector_client::text::printable;
use detector_core::{JobEvent, QuestionId, Reading, Vote, count_outside_peers};

use super::JobContext;
use crate::daemon::message::JobResult;
use crate::daemon::metrics::ErrorKind;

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

    pub(super) fn peers_answered(&mut self, mut votes: Vec<(String, Reading<Vote>)>) -> JobEvent {
        let sockets = count_outside_peers(&mut votes, &self.job.details.work.hearing, self.decided.work_period());
        self.job.member_sockets = Some((self.now, sockets.into()));
        JobEvent::PeersAnswered(votes)
    }

    pub(super) fn ask_scheduler(&mut self, before_kill: bool) {
        let run = self.job.scheduled.confirm(before_kill);
        self.spawn(async { JobResult::Run(run.await) });
    }

    pub(super) fn answer(&mut self, question: QuestionId, vote: Vote) {
        let Some(index) = self.job.questions.iter().position(|(asked, _)| *asked == question) else { return };
        let last_io =
            self.job.last_io(&self.resources.table, self.now).map(|io| Duration::from_secs_f64(io.seconds_ago));
        // The lead may have given up.
        let _ = self.job.questions.remove(index).1.send(Vote {
            last_io,
            hearing: self.job.details.work.hearing.clone(),
            ..vote
        });
    }

    pub(super) fn peer_lost(&mut self, node: &str, why: &str) {
        self.resources.counters.error(ErrorKind::Peer);
        self.record("node-lost", "no-answer", printable(&format!("{node} is lost: {why}")));
    }
}
