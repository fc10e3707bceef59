//! What a job's lead has heard from its other nodes and its scheduler. `rounds.rs` does the asking.

use std::collections::BTreeMap;
use std::time::Duration;

use detector_client::protocol::{Activity, NodeSilence, State};

use crate::core::{LiveRun, MonotonicTime, Reading, Restraint, RunStatus, Vote};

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
    pub others: Option<Others>,
    /// The longest timeout on another node, the last time that they were heard.
    pub others_timeout: Duration,
    /// Whether one of them would only report a job that works, and one that repeats itself.
    pub others_spare_work: bool,
    pub others_spare_repeats: bool,
    pub others_had_processes: bool,
    /// The newest round heard from every other node, and none has a process.
    pub found_no_process: bool,

    /// How many questions in a row each node has missed.
    misses: BTreeMap<String, u32>,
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
#[derive(Clone, Copy, Debug)]
pub enum Finding {
    /// Something excuses the silence, such as a pause on another node.
    Excused,
    /// An answer is missing, and is worth asking for again.
    Unanswered,
    Heard(Others),
}

/// The rest of the job, as its other nodes and the scheduler see it.
#[derive(Clone, Copy, Debug)]
pub struct Others {
    /// The shortest time among them without what the lead counts as progress.
    pub silence: Duration,
    /// The shortest times without any I/O, without new I/O, and without work.
    pub since_io: Duration,
    pub since_new_io: Duration,
    pub since_work: Duration,
    pub since_unread_text: Duration,
    pub since_fatal_line: Option<Duration>,
    pub since_pause: Duration,
    pub activity: Activity,
    pub pattern_matched: bool,
    pub spares_work: bool,
    pub spares_repeats: bool,
    /// The longest timeout among them.
    pub timeout: Duration,
    pub have_processes: bool,
    pub one_has_no_process: bool,
    pub launched: bool,
    pub target_seen: bool,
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
    pub fn record(&mut self, round: &Round) -> Vec<(String, String)> {
        match &round.run {
            RunStatus::Live(run) => (self.run, self.scheduler_problem) = (Some(Box::new(run.clone())), None),
            RunStatus::Unknown(why) => self.scheduler_problem = Some(why.clone()),
            RunStatus::NotAsked | RunStatus::Over(_) | RunStatus::Exempt(_) => {}
        }
        self.skipped_scheduler = round.run == RunStatus::NotAsked;
        let (missed_before, mut newly_lost) = (std::mem::take(&mut self.misses), Vec::new());
        self.silences.clear();
        self.peer_problem = None;
        for (node, vote) in &round.votes {
            let (state, last_io) = match vote {
                Reading::Known(vote) => {
                    let problem = vote.unknown.as_ref().map(|unknown| format!("{node}: {unknown}"));
                    self.peer_problem = self.peer_problem.take().or(problem);
                    (vote.state.as_str(), vote.last_io)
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
        self.found_no_process = !self.has_missing_vote() && !round.votes_cast().any(|vote| vote.has_processes);
        newly_lost
    }

    pub fn has_missing_vote(&self) -> bool {
        !self.misses.is_empty()
    }

    /// A node has missed a question, but not yet enough of them to be lost.
    pub fn deserves_retry(&self) -> bool {
        self.misses.values().any(|&misses| misses < MISSES_FOR_LOST)
    }

    pub fn lost_nodes(&self) -> impl Iterator<Item = &str> {
        self.misses.iter().filter(|(_, misses)| **misses >= MISSES_FOR_LOST).map(|(node, _)| node.as_str())
    }

    pub fn restraint(&self) -> Option<Restraint> {
        self.others.and_then(|others| others.restraint)
    }
}
