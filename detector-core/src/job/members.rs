//! Asks a job's other nodes and its scheduler in rounds, and keeps what they have answered.
//!
//! A round goes to the nodes, then to the scheduler, and if that was slow to the nodes again.

use std::collections::BTreeMap;
use std::time::Duration;

use detector_client::policy::Scope;
use detector_client::protocol::{NodeSilence, State};

use super::step::Step;
use crate::mutation::Safeguard;
use crate::{EndCause, JobEffect, LiveRun, MonotonicTime, PolicyId, Profile, Reading, RunStatus, Vote};

/// A node is lost when it has missed this many questions in a row.
const MISSES_FOR_LOST: u32 = 2;
/// If the scheduler takes longer than this to answer, the other nodes are asked again.
const VOTES_STAY_FRESH: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct Members {
    round: Option<Box<Round>>,
    /// When the newest finished round began.
    started: MonotonicTime,
    finished: MonotonicTime,
    /// Its result, unless it has to be repeated or found an excuse.
    others: Option<Box<Others>>,
    /// The longest timeout on another node, the last time that they were heard.
    longest_timeout: Duration,
    /// They had processes then, or may have had.
    had_processes: bool,
    /// The newest round heard from every other node, and none has a process.
    found_no_process: bool,

    /// How many questions in a row each node has missed.
    misses: BTreeMap<String, u32>,
    /// The nodes whose newest votes were cast under another policy, and how many rounds in a row have had such a vote.
    other_policies: Vec<String>,
    rounds_with_other_policy: u32,
    /// When each node last did I/O, for reports.
    silences: Vec<NodeSilence>,
    /// What another node does not know, with its name.
    peer_problem: Option<String>,

    /// Why the scheduler gave no answer, until it gives one.
    scheduler_problem: Option<String>,
    /// When the newest round that was meant for the scheduler finished.
    scheduler_tried: MonotonicTime,
    /// The newest round did not ask the scheduler.
    skipped_scheduler: bool,
    /// The scheduler's last answer.
    run: Option<Box<LiveRun>>,
}

/// Whom a round asks.
#[derive(Clone, Copy, Debug)]
pub struct RoundPlan {
    pub asks_peers: bool,
    /// Under `scope=lead` their votes count for nothing, but one may show a `set` that this node lacks.
    pub only_compares_policies: bool,
    /// Thousands of nodes share the scheduler, so it is asked only if every node has been silent for this long. `None` if
    /// it is not asked at all.
    pub scheduler_after: Option<Duration>,
    /// It was meant to be asked, even if an outage has put that off.
    pub is_for_scheduler: bool,
    pub before_kill: bool,
    pub nodes_in_doubt: bool,
}

#[derive(Clone, Debug)]
struct Round {
    plan: RoundPlan,
    started: MonotonicTime,
    stage: Stage,
    votes: Vec<(String, Reading<Vote>)>,
    run: RunStatus,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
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
    pub one_is_lost: bool,
    pub one_has_other_policy: bool,
    pub scheduler_is_unknown: bool,
    /// The job is one component of a larger one, and does not stand for all of it.
    pub is_component: bool,
}

impl Round {
    fn votes_cast(&self) -> impl Iterator<Item = &Vote> {
        self.votes.iter().filter_map(|(_, vote)| vote.known())
    }
}

impl Members {
    pub fn started(&self) -> MonotonicTime {
        self.started
    }

    pub fn finished(&self) -> MonotonicTime {
        self.finished
    }

    pub fn others(&self) -> Option<&Others> {
        self.others.as_deref()
    }

    pub fn longest_timeout(&self) -> Duration {
        self.longest_timeout
    }

    pub fn had_processes(&self) -> bool {
        self.had_processes
    }

    pub fn found_no_process(&self) -> bool {
        self.found_no_process
    }

    pub fn lost_nodes(&self) -> impl Iterator<Item = &str> {
        self.misses.iter().filter(|(_, misses)| **misses >= MISSES_FOR_LOST).map(|(node, _)| node.as_str())
    }

    pub fn node_with_other_policy(&self) -> Option<&str> {
        self.other_policies.first().map(String::as_str)
    }

    pub fn silences(&self) -> &[NodeSilence] {
        &self.silences
    }

    pub fn peer_problem(&self) -> Option<&str> {
        self.peer_problem.as_deref()
    }

    pub fn scheduler_problem(&self) -> Option<&str> {
        self.scheduler_problem.as_deref()
    }

    pub fn scheduler_tried(&self) -> MonotonicTime {
        self.scheduler_tried
    }

    pub fn skipped_scheduler(&self) -> bool {
        self.skipped_scheduler
    }

    pub fn run(&self) -> Option<&LiveRun> {
        self.run.as_deref()
    }

    /// They were heard by a node with another role.
    pub fn forget_others(&mut self) {
        self.others = None;
    }

    /// Does nothing while a round is under way.
    pub fn start_round(&mut self, plan: RoundPlan, policy: PolicyId, step: &mut Step) {
        if self.round.is_some() {
            return;
        }
        let (started, stage) = (step.now, Stage::AskingPeers);
        self.round = Some(Box::new(Round { plan, started, stage, votes: Vec::new(), run: RunStatus::NotAsked }));
        if plan.asks_peers {
            step.emit(JobEffect::AskPeers);
        } else {
            self.take_votes(Vec::new(), policy, step);
        }
    }

    pub fn take_votes(&mut self, votes: Vec<(String, Reading<Vote>)>, policy: PolicyId, step: &mut Step) {
        let Some(round) = &mut self.round else { return };
        round.votes = votes;
        if round.plan.only_compares_policies {
            round.votes.retain(|(_, vote)| vote.known().is_some_and(|it| it.is_under_other_policy(policy)));
        }
        for (_, vote) in &mut round.votes {
            if let Reading::Known(vote) = vote {
                if round.plan.only_compares_policies {
                    *vote = Vote { policy: vote.policy, ..Vote::abstention() };
                }
                vote.allow_for_other_policy(policy);
            }
        }
        let others = Vote::combine(round.votes_cast());
        let is_long_enough = round.plan.scheduler_after.is_some_and(|silence| others.since_progress >= silence);
        // With something unknown the verdict is a report anyway, unless it is not this node's to give.
        let can_matter = others.unknown.is_none() || others.leads;
        if round.stage == Stage::AskingPeers && is_long_enough && !others.is_excused && can_matter {
            round.stage = Stage::AskingScheduler { since: step.now };
            step.emit(JobEffect::AskScheduler { before_kill: round.plan.before_kill });
        } else {
            round.stage = Stage::Finished;
        }
    }

    /// Returns the scheduler's correction of the job's nodes, if it has one.
    pub fn take_run(&mut self, run: RunStatus, step: &mut Step) -> Option<Profile> {
        let round = self.round.as_mut()?;
        let Stage::AskingScheduler { since } = round.stage else { return None };
        // A job whose run is over is dropped and never killed, since its ID may now mean another run. The round stays
        // open, so that nothing more is decided until then.
        let ending = match run {
            RunStatus::Over(why) => Some(JobEffect::Unwatch { cause: EndCause::Stale, why }),
            RunStatus::Exempt(why) => Some(JobEffect::Unwatch { cause: EndCause::Exempt, why }),
            _ => None,
        };
        if let Some(ending) = ending.filter(|_| Safeguard::RunOver.is_on()) {
            step.emit(ending);
            return None;
        }
        let correction = if let RunStatus::Live(run) = &run { run.correction.clone() } else { None };
        round.run = run;
        let votes_are_stale = Safeguard::FreshVotes.when(step.now.since(since) > VOTES_STAY_FRESH);
        if votes_are_stale && correction.is_none() && !round.votes.is_empty() {
            round.stage = Stage::AskingPeersAgain;
            step.emit(JobEffect::AskPeers);
        } else {
            round.stage = Stage::Finished;
        }
        correction
    }

    /// If the round is finished, returns what it comes to and when it began. Both then go to `keep`.
    pub fn conclude(&mut self, policy: PolicyId, scope: Scope, step: &mut Step) -> Option<(Finding, MonotonicTime)> {
        if self.round.as_ref()?.stage != Stage::Finished {
            return None;
        }
        let round = self.round.take()?;
        self.record_run(&round, step.now);
        self.record_votes(&round, policy, step);
        Some((self.finding(&round, scope), round.started))
    }

    pub fn keep(&mut self, finding: &Finding, started: MonotonicTime, now: MonotonicTime) {
        self.started = started;
        self.finished = now;
        self.others = None;
        if let Finding::Heard(others) = finding {
            self.longest_timeout = others.vote.timeout;
            self.had_processes = others.vote.has_processes || !self.misses.is_empty();
            self.others = Some(others.clone());
        }
    }

    fn record_run(&mut self, round: &Round, now: MonotonicTime) {
        match &round.run {
            RunStatus::Live(run) => {
                self.run = Some(Box::new(run.clone()));
                self.scheduler_problem = None;
            }
            RunStatus::Unknown(why) => self.scheduler_problem = Some(why.clone()),
            RunStatus::NotAsked | RunStatus::Over(_) | RunStatus::Exempt(_) => {}
        }
        self.skipped_scheduler = round.run == RunStatus::NotAsked;
        if round.plan.is_for_scheduler {
            self.scheduler_tried = now;
        }
    }

    fn record_votes(&mut self, round: &Round, policy: PolicyId, step: &mut Step) {
        let missed_before = std::mem::take(&mut self.misses);
        self.silences.clear();
        self.other_policies.clear();
        self.peer_problem = None;
        for (node, vote) in &round.votes {
            let (state, last_io) = match vote {
                Reading::Known(vote) => {
                    if let Some(unknown) = &vote.unknown {
                        self.peer_problem.get_or_insert_with(|| format!("{node}: {unknown}"));
                    }
                    if vote.is_under_other_policy(policy) {
                        self.other_policies.push(node.clone());
                    }
                    (vote.state.map_or("unknown", State::name), vote.last_io)
                }
                Reading::Unknown(why) => {
                    let misses = missed_before.get(node).map_or(1, |misses| misses.saturating_add(1));
                    self.misses.insert(node.clone(), misses);
                    if misses == MISSES_FOR_LOST {
                        step.emit(JobEffect::PeerLost { node: node.clone(), why: why.clone() });
                    }
                    (if misses < MISSES_FOR_LOST { State::Questionable.name() } else { "lost" }, None)
                }
            };
            let last_io_seconds_ago = last_io.map(|ago| ago.as_secs_f64());
            self.silences.push(NodeSilence { node: node.clone(), state: state.to_owned(), last_io_seconds_ago });
        }
        self.found_no_process = self.misses.is_empty() && !round.votes_cast().any(|vote| vote.has_processes);
        if self.other_policies.is_empty() {
            self.rounds_with_other_policy = 0;
        } else {
            self.rounds_with_other_policy = self.rounds_with_other_policy.saturating_add(1);
            step.emit(JobEffect::SharePolicy(Some(self.other_policies.clone())));
        }
    }

    fn finding(&self, round: &Round, scope: Scope) -> Finding {
        let vote = Vote::combine(round.votes_cast());
        let run = if let RunStatus::Live(run) = &round.run { Some(run) } else { None };

        // The round may have left out some of the job's nodes, and this one may not be the lead after all.
        if Safeguard::NodesInDoubt.when(run.is_some_and(|run| run.correction.is_some())) {
            return Finding::Unanswered;
        }
        if Safeguard::RunNotRunning.when(run.is_some_and(|run| !run.is_running)) || vote.is_excused {
            return Finding::Excused;
        }
        let has_asked_nobody = round.plan.nodes_in_doubt && !matches!(round.run, RunStatus::Unknown(_));
        // A node gets one more round in which to answer, or to take the policy.
        let deserves_retry =
            self.misses.values().any(|&misses| misses < MISSES_FOR_LOST) || self.rounds_with_other_policy == 1;
        if Safeguard::NodesInDoubt.when(has_asked_nobody) || Safeguard::LostPeer.when(deserves_retry) {
            return Finding::Unanswered;
        }
        let stands_for_all = |run: &LiveRun| run.is_first_component && scope == Scope::Lead;
        Finding::Heard(Box::new(Others {
            vote,
            one_has_no_process: round.votes_cast().any(|vote| !vote.has_processes),
            one_is_lost: !self.misses.is_empty(),
            one_has_other_policy: !self.other_policies.is_empty(),
            scheduler_is_unknown: self.scheduler_problem.is_some(),
            is_component: self.run().is_some_and(|run| run.is_component && !stands_for_all(run)),
        }))
    }

    /// For tests that make up what a round comes to.
    #[cfg(test)]
    pub fn drop_round(&mut self, now: MonotonicTime) {
        self.round = None;
        self.scheduler_tried = now;
    }
}
