//! What a job's lead has heard from its other nodes and its scheduler. `rounds.rs` does the asking.

use std::collections::BTreeMap;
use std::time::Duration;

use detector_client::protocol::{NodeSilence, State};

use crate::{LiveRun, MonotonicTime, PolicyId, Reading, Restraint, RunStatus, Vote};

/// A node is lost when it has missed this many questions in a row.
const MISSES_FOR_LOST: u32 = 2;

#[derive(Clone, Debug, Default)]
pub struct Consultation {
    /// The round that is under way.
    pub round: Option<Box<Round>>,
    /// When the newest finished round began.
    pub started: MonotonicTime,
    pub finished: MonotonicTime,
    /// Its result, unless it has to be repeated or found an excuse.
    pub others: Option<Box<Others>>,
    /// The longest timeout on another node, the last time that they were heard.
    pub others_timeout: Duration,
    pub others_had_processes: bool,
    /// The newest round heard from every other node, and none has a process.
    pub found_no_process: bool,

    /// How many questions in a row each node has missed.
    misses: BTreeMap<String, u32>,
    /// The nodes whose votes in the newest round were cast under another policy.
    pub other_policies: Vec<String>,
    /// How many rounds in a row have had such a vote.
    rounds_with_other_policy: u32,
    /// When each node last did I/O, for reports.
    pub silences: Vec<NodeSilence>,
    /// What another node does not know, with its name.
    pub peer_problem: Option<String>,
    /// Why the scheduler gave no answer, until it gives one.
    pub scheduler_problem: Option<String>,
    /// When the newest round that was meant for the scheduler finished.
    pub scheduler_tried: MonotonicTime,
    /// The newest round did not ask the scheduler.
    pub skipped_scheduler: bool,
    /// The scheduler's last answer.
    pub run: Option<Box<LiveRun>>,
}

/// One round of questions: to the other nodes, then to the scheduler, and if that was slow to the nodes again.
#[derive(Clone, Debug)]
pub struct Round {
    pub started: MonotonicTime,
    pub stage: Stage,
    /// The scheduler is asked only if every node has been silent for this long. `None` if it is not asked at all.
    pub scheduler_after: Option<Duration>,
    /// It was meant to be asked, even if an outage has put that off.
    pub is_for_scheduler: bool,
    pub before_kill: bool,
    pub nodes_in_doubt: bool,
    pub votes: Vec<(String, Reading<Vote>)>,
    pub run: RunStatus,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    AskingPeers,
    AskingScheduler { since: MonotonicTime },
    AskingPeersAgain,
    Finished,
}

/// What a round comes to.
#[derive(Clone, Debug)]
pub enum Finding {
    /// Something excuses the silence, such as a pause on another node.
    Excused,
    /// An answer is missing, and is worth asking for again.
    Unanswered,
    Heard(Box<Others>),
}

/// The rest of the job, as its other nodes and the scheduler see it.
#[derive(Clone, Debug)]
pub struct Others {
    /// All of their votes combined.
    pub vote: Vote,
    pub one_has_no_process: bool,
    pub restraint: Option<Restraint>,
}

impl Round {
    /// The votes that came.
    pub fn votes_cast(&self) -> impl Iterator<Item = &Vote> + Clone {
        self.votes.iter().filter_map(|(_, vote)| vote.known())
    }
}

impl Consultation {
    /// Takes in a finished round. Returns the nodes that it has lost, and why.
    pub fn record(&mut self, round: &Round, policy: PolicyId) -> Vec<(String, String)> {
        match &round.run {
            RunStatus::Live(run) => (self.run, self.scheduler_problem) = (Some(Box::new(run.clone())), None),
            RunStatus::Unknown(why) => self.scheduler_problem = Some(why.clone()),
            RunStatus::NotAsked | RunStatus::Over(_) | RunStatus::Exempt(_) => {}
        }
        self.skipped_scheduler = round.run == RunStatus::NotAsked;
        let (missed_before, mut newly_lost) = (std::mem::take(&mut self.misses), Vec::new());
        self.silences.clear();
        self.peer_problem = None;
        self.other_policies.clear();
        for (node, vote) in &round.votes {
            let (state, last_io) = match vote {
                Reading::Known(vote) => {
                    let problem = vote.unknown.as_ref().map(|unknown| format!("{node}: {unknown}"));
                    self.peer_problem = self.peer_problem.take().or(problem);
                    if vote.is_under_other_policy(policy) {
                        self.other_policies.push(node.clone());
                    }
                    (vote.state.map_or("unknown", State::name), vote.last_io)
                }
                Reading::Unknown(why) => {
                    let misses = missed_before.get(node).map_or(1, |misses| misses.saturating_add(1));
                    self.misses.insert(node.clone(), misses);
                    newly_lost.extend((misses == MISSES_FOR_LOST).then(|| (node.clone(), why.clone())));
                    (if misses < MISSES_FOR_LOST { State::Questionable.name() } else { "lost" }, None)
                }
            };
            let last_io_seconds_ago = last_io.map(|ago| ago.as_secs_f64());
            self.silences.push(NodeSilence { node: node.clone(), state: state.to_owned(), last_io_seconds_ago });
        }
        self.rounds_with_other_policy =
            if self.other_policies.is_empty() { 0 } else { self.rounds_with_other_policy.saturating_add(1) };
        self.found_no_process = !self.has_missing_vote() && !round.votes_cast().any(|vote| vote.has_processes);
        newly_lost
    }

    pub fn has_missing_vote(&self) -> bool {
        !self.misses.is_empty()
    }

    /// A node has missed a question, but not yet enough of them to be lost. Or it is being given the policy.
    pub fn deserves_retry(&self) -> bool {
        self.rounds_with_other_policy == 1 || self.misses.values().any(|&misses| misses < MISSES_FOR_LOST)
    }

    pub fn lost_nodes(&self) -> impl Iterator<Item = &str> {
        self.misses.iter().filter(|(_, misses)| **misses >= MISSES_FOR_LOST).map(|(node, _)| node.as_str())
    }

    pub fn restraint(&self) -> Option<Restraint> {
        self.others.as_ref().and_then(|others| others.restraint)
    }
}
