//! One round of asking a job's other nodes and the controller, and what the answers add up to.

use std::collections::BTreeMap;
use std::time::Duration;

use detector_client::protocol::{LastIo, NodeSilence, State};

use super::{Answer, Cluster, Controller, Record, Scheduler, SlurmJob};
use crate::core::{Finding, Others, Restraint, Unknown};
use crate::os;

const MISSES_FOR_LOST: u32 = 2;
/// If the controller takes longer, the nodes are asked again.
const ANSWERS_STAY_FRESH: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Round {
    answers: Vec<(String, Result<Answer, String>)>,
    pub controller: Controller,
    nodes_in_doubt: bool,
}

impl Round {
    /// The controller is asked only if there is a `scheduler`, and the nodes have all been silent for `silence`.
    pub async fn ask(
        job: &SlurmJob,
        scheduler: Option<&Scheduler>,
        cluster: Option<&Cluster>,
        silence: Duration,
    ) -> Self {
        let ask_nodes = async || match cluster.filter(|_| !job.nodes_in_doubt) {
            Some(cluster) => cluster.ask(job, job.other_nodes()).await,
            None => Vec::new(),
        };
        let mut round = Self { answers: ask_nodes().await, nodes_in_doubt: job.nodes_in_doubt, ..Self::default() };
        let is_silent =
            |it: &Answer| !it.holds_off && it.unknown.is_none() && Duration::from_millis(it.silence_ms) >= silence;
        let all_silent = silence != Duration::MAX && round.answers.iter().flat_map(|(_, answer)| answer).all(is_silent);
        if let Some(scheduler) = scheduler.filter(|_| all_silent || job.nodes_in_doubt) {
            let asked = os::now();
            round.controller = scheduler.query().await;
            if os::now().since(asked) > ANSWERS_STAY_FRESH {
                round.answers = ask_nodes().await;
            }
        }
        round
    }

    pub fn record(&self) -> Option<&Record> {
        if let Controller::Says(record) = &self.controller { Some(record) } else { None }
    }

    /// Whether the run that was registered is over, though no epilog has said so.
    pub fn finds_stale(&self, job: &SlurmJob) -> bool {
        matches!(self.controller, Controller::HasNoSuchJob)
            || self.record().is_some_and(|record| record.has_ended() || record.is_another_run_than(job))
    }
}

/// What a job's lead remembers between rounds.
#[derive(Default)]
pub struct Enquiries {
    misses: BTreeMap<String, u32>,
    silences: Vec<NodeSilence>,
    pub record: Option<Record>,
    pub found_no_process: bool,
    /// Why the controller gave no answer, until it gives one.
    pub scheduler_problem: Option<String>,
    /// What another node does not know, with its name.
    pub peer_problem: Option<String>,
}

impl Enquiries {
    /// Also returns the nodes that have just been lost, and why.
    pub fn conclude(&mut self, round: Round, lead_only: bool) -> (Finding, Vec<(String, String)>) {
        let mut others = Others::NONE;
        let (mut excused, mut newly_lost) = (round.record().is_some_and(|it| !it.is_running()), Vec::new());
        let is_undecided = round.nodes_in_doubt && matches!(round.controller, Controller::NotAsked);
        match round.controller {
            Controller::Says(record) => (self.record, self.scheduler_problem) = (Some(record), None),
            Controller::Unknown(problem) => self.scheduler_problem = Some(problem),
            Controller::NotAsked | Controller::HasNoSuchJob => {}
        }
        self.peer_problem = None;
        let missed_before = std::mem::take(&mut self.misses);
        self.silences.clear();
        for (node, answer) in round.answers {
            let (state, last_io_ms_ago) = match answer {
                Ok(answer) => {
                    excused |= answer.holds_off;
                    add(&mut others, &answer);
                    self.peer_problem = self.peer_problem.take().or(answer.unknown.map(|it| format!("{node}: {it}")));
                    (answer.state, answer.last_io_ms_ago)
                }
                Err(why) => {
                    let misses = missed_before.get(&node).map_or(1, |misses| misses.saturating_add(1));
                    self.misses.insert(node.clone(), misses);
                    newly_lost.extend((misses == MISSES_FOR_LOST).then(|| (node.clone(), why)));
                    (if misses < MISSES_FOR_LOST { State::Questionable.name() } else { "lost" }.to_owned(), None)
                }
            };
            self.silences.push(NodeSilence {
                node,
                state,
                last_io_seconds_ago: last_io_ms_ago.map(|ms| ms as f64 / 1000.0),
            });
        }
        if !self.misses.is_empty() {
            (others.restraint, others.have_processes) = (Some(Restraint::Unknown(Unknown::NodeLost)), true);
        } else if self.peer_problem.is_some() {
            others.restraint = Some(Restraint::Unknown(Unknown::OtherNode));
        } else if self.scheduler_problem.is_some() {
            others.restraint = Some(Restraint::Unknown(Unknown::Scheduler));
        } else if self.record.as_ref().is_some_and(|record| record.is_heterogeneous && !(lead_only && record.leads)) {
            others.restraint = Some(Restraint::PartOfJob);
        }
        self.found_no_process = !others.have_processes;
        let finding = match is_undecided || self.misses.values().any(|&misses| misses < MISSES_FOR_LOST) {
            _ if excused => Finding::Excused,
            true => Finding::Unanswered,
            false => Finding::Heard(others),
        };
        (finding, newly_lost)
    }

    pub fn lost(&self) -> impl Iterator<Item = &str> {
        self.misses.iter().filter(|(_, misses)| **misses >= MISSES_FOR_LOST).map(|(node, _)| node.as_str())
    }

    /// When each node last did I/O, this one first. Nothing for a job on one node.
    pub fn nodes(&self, job: &SlurmJob, state: State, last_io: Option<&LastIo>) -> Vec<NodeSilence> {
        let own = NodeSilence {
            node: job.node.clone(),
            state: state.name().into(),
            last_io_seconds_ago: last_io.map(|io| io.seconds_ago),
        };
        (!self.silences.is_empty()).then_some(own).into_iter().chain(self.silences.iter().cloned()).collect()
    }
}

fn add(others: &mut Others, answer: &Answer) {
    others.silence = others.silence.min(Duration::from_millis(answer.silence_ms));
    others.timeout = others.timeout.max(Duration::from_millis(answer.timeout_ms));
    others.have_processes |= answer.has_processes;
    others.one_has_no_process |= !answer.has_processes;
    others.launched |= answer.launched;
    others.target_seen |= answer.target_seen;
    others.restraint = others.restraint.or(answer.only_reports.then_some(Restraint::NodeRestrained));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(answer: Result<Answer, String>) -> Round {
        Round { answers: vec![("n2".into(), answer)], ..Round::default() }
    }

    #[test]
    fn a_node_is_lost_after_two_misses_in_a_row() {
        let mut enquiries = Enquiries::default();
        let mut conclude = |answer| enquiries.conclude(round(answer), false);
        assert!(matches!(conclude(Err("down".into())), (Finding::Unanswered, lost) if lost.is_empty()));
        assert!(matches!(
            conclude(Ok(Answer::unknown("n2".into(), false))).0,
            Finding::Heard(Others { restraint: None, .. })
        ));
        assert!(matches!(conclude(Err("down".into())).0, Finding::Unanswered));
        let (finding, lost) = conclude(Err("down".into()));
        assert!(
            matches!(finding, Finding::Heard(Others { restraint: Some(Restraint::Unknown(Unknown::NodeLost)), .. }))
                && lost.len() == 1
        );
    }

    #[test]
    fn processes_that_nobody_watches_hold_the_kill_off() {
        let (finding, _) = Enquiries::default().conclude(round(Ok(Answer::unknown("n2".into(), true))), false);
        assert!(matches!(
            finding,
            Finding::Heard(Others { restraint: Some(Restraint::Unknown(Unknown::OtherNode)), .. })
        ));
    }
}
