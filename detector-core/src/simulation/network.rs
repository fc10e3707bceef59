//! Messages between nodes. Each message has its own delay, so they overtake each other, and some never arrive.

use std::time::Duration;

use super::cluster::Cluster;
use super::daemon::Work;
use super::facts::Kind;
use super::run::RunId;
use crate::{JobEvent, JobId, MonotonicTime, QuestionId, Reading, UnwatchedJob, Vote};

const POLL_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub struct Question {
    run: RunId,
    asker: usize,
    asked: MonotonicTime,
    /// The answer's place in `Poll::votes`.
    index: usize,
}

/// The answers to one `JobEffect::AskPeers`, so far.
pub struct Poll {
    started: MonotonicTime,
    votes: Vec<(usize, Option<Vote>)>,
}

impl Cluster {
    pub fn ask_peers(&mut self, node: usize, run: RunId) {
        let daemon = &mut self.daemons[node];
        let job = daemon.core.as_ref().and_then(|core| core.job(JobId(run as u64)));
        let placement = job.and_then(|job| job.profile().placement);
        // A node that has replaced another would abstain.
        let believed = placement.and_then(|it| Some(it.node_count? - it.membership as usize)).unwrap_or(1);
        let peers: Vec<_> = self.runs[run].parts[1..believed].iter().map(|part| part.node).collect();
        let Some(watched) = daemon.watched.get_mut(&run) else { return };
        watched.poll = Some(Poll { started: self.now, votes: peers.iter().map(|&peer| (peer, None)).collect() });
        self.spawn(node, POLL_TIMEOUT, Work::PollTimesOut { run, started: self.now });
        for (index, peer) in peers.into_iter().enumerate() {
            let question = QuestionId(self.questions.len() as u64);
            self.questions.push(Question { run, asker: node, asked: self.now, index });
            if !self.conditions.on(peer, self.now).has(Kind::Unreachable) {
                self.transmit(run, peer, peer, Work::Question(question));
            }
        }
    }

    /// Sends a message of the exchange with `peer` to the node `to`.
    pub fn transmit(&mut self, run: RunId, peer: usize, to: usize, message: Work) {
        let delay = match self.random.below(150) {
            0 => return self.record(run, Kind::LostMessage, Some(peer), Duration::ZERO),
            1 => {
                self.record(run, Kind::LateMessage, Some(peer), Duration::ZERO);
                self.random.share(POLL_TIMEOUT, 25, 200)
            }
            _ => self.random.delay(),
        };
        self.request(to, self.now + delay, message);
    }

    pub fn receive_question(&mut self, node: usize, question: QuestionId) {
        let id = self.questions[question.0 as usize].run;
        if self.daemons[node].watches(id) {
            return self.tell_job(node, id, JobEvent::Asked(question));
        }
        let has_processes = self.runs[id].has_processes(node, self.now);
        let found = if has_processes { UnwatchedJob::HasProcesses } else { UnwatchedJob::Absent };
        self.send_answer(node, question, Box::new(Vote::on_unwatched(&Reading::Known(found))));
    }

    pub fn send_answer(&mut self, node: usize, question: QuestionId, vote: Box<Vote>) {
        let Question { run, asker, .. } = self.questions[question.0 as usize];
        self.transmit(run, node, asker, Work::Answer(question, vote));
    }

    pub fn receive_answer(&mut self, node: usize, question: QuestionId, vote: Vote) {
        let Question { run, asked, index, .. } = self.questions[question.0 as usize];
        let poll = self.daemons[node].watched.get_mut(&run).and_then(|watched| watched.poll.as_mut());
        let Some(poll) = poll.filter(|poll| poll.started == asked) else {
            return self.tally.count("answers after their poll");
        };
        if poll.votes[index + 1..].iter().any(|(_, vote)| vote.is_some()) {
            self.tally.count("answers out of order");
        }
        poll.votes[index].1 = Some(vote);
        if poll.votes.iter().all(|(_, vote)| vote.is_some()) {
            self.close_poll(node, run, asked);
        }
    }

    pub fn close_poll(&mut self, node: usize, run: RunId, started: MonotonicTime) {
        let watched = self.daemons[node].watched.get_mut(&run);
        let Some(poll) = watched.and_then(|watched| watched.poll.take_if(|poll| poll.started == started)) else {
            return;
        };
        let reading = |vote: Option<Vote>| vote.map_or_else(|| Reading::Unknown("no answer".into()), Reading::Known);
        let votes = poll.votes.into_iter().map(|(peer, vote)| (format!("n{peer}"), reading(vote))).collect();
        self.tell_job(node, run, JobEvent::PeersAnswered(votes));
    }
}
