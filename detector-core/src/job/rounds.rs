//! Asks a job's other nodes and its scheduler, and applies what they answer.

use std::time::Duration;

use super::Job;
use super::activity::LastSeen;
use super::consultation::{Finding, Round, Stage};
use super::phase::{Acting, Phase};
use super::safeguards::is_about_timeout;
use crate::{JobEffect, MonotonicTime, NodeView, Reading, Restraint, Role, RunStatus, Unknown, Verdict, Vote};

impl Job {
    /// Starts a round, unless one is under way. Thousands of nodes share the scheduler, so it is asked only if the
    /// other nodes have all been silent for `silence`, and with `None` not at all.
    pub(super) fn consult(
        &mut self,
        silence: Option<Duration>,
        before_kill: bool,
        node: &NodeView,
        now: MonotonicTime,
    ) {
        if self.consultation.round.is_some() {
            return;
        }
        let nodes_in_doubt = self.profile.nodes_in_doubt();
        let silence = if nodes_in_doubt { Some(Duration::ZERO) } else { silence };
        self.consultation.round = Some(Box::new(Round {
            started: now,
            stage: Stage::AskingPeers,
            // In an outage every verdict is a report, whatever the scheduler says. But only it can tell whom to ask.
            scheduler_after: silence.filter(|_| before_kill || nodes_in_doubt || node.outage.is_none()),
            is_for_scheduler: silence.is_some(),
            before_kill,
            nodes_in_doubt,
            votes: Vec::new(),
            run: RunStatus::NotAsked,
        }));
        if self.role == Role::Lead && !nodes_in_doubt {
            self.emit(JobEffect::AskPeers);
        } else {
            self.take_votes(Vec::new(), now);
        }
    }

    /// Has a lead ask the other nodes alone, if `spacing` has passed since it last did.
    pub(super) fn poll_peers(&mut self, spacing: Duration, node: &NodeView, now: MonotonicTime) {
        // That would outdate the readings that a verdict is waiting for.
        let is_confirming = || self.phase == Phase::Watching && now >= self.deadline().at;
        if self.role == Role::Lead && now >= self.consultation.finished + spacing && !is_confirming() {
            self.consult(None, false, node, now);
        }
    }

    pub(super) fn peers_answered(&mut self, votes: Vec<(String, Reading<Vote>)>, now: MonotonicTime) {
        self.take_votes(votes, now);
        self.conclude_round(now);
    }

    fn take_votes(&mut self, votes: Vec<(String, Reading<Vote>)>, now: MonotonicTime) {
        let Some(round) = &mut self.consultation.round else { return };
        round.votes = votes;
        for (_, vote) in &mut round.votes {
            if let Reading::Known(vote) = vote {
                vote.allow_for_other_policy(self.policy_id);
            }
        }
        let others = Vote::combine(round.votes_cast());
        let all_are_silent = round
            .scheduler_after
            .is_some_and(|silence| !others.is_excused && others.unknown.is_none() && others.since_progress >= silence);
        if round.stage == Stage::AskingPeers && all_are_silent {
            round.stage = Stage::AskingScheduler { since: now };
            let before_kill = round.before_kill;
            self.emit(JobEffect::AskScheduler { before_kill });
        } else {
            round.stage = Stage::Finished;
        }
    }

    pub(super) fn scheduler_answered(&mut self, run: RunStatus, node: &NodeView, now: MonotonicTime) {
        let Some(round) = &mut self.consultation.round else { return };
        let Stage::AskingScheduler { since } = round.stage else { return };
        // The round stays open, so nothing more is decided before the job is removed.
        if let Some((cause, why)) = Self::reason_to_drop(&run) {
            return self.emit(JobEffect::Unwatch { cause, why });
        }
        let correction = if let RunStatus::Live(run) = &run { run.correction.clone() } else { None };
        let asks_again = correction.is_none() && !round.votes.is_empty() && Self::votes_are_stale(now.since(since));
        (round.run, round.stage) = (run, if asks_again { Stage::AskingPeersAgain } else { Stage::Finished });
        if let Some(profile) = correction {
            self.set_profile(profile, node, now);
        }
        if asks_again {
            self.emit(JobEffect::AskPeers);
        }
        self.conclude_round(now);
    }

    /// Returns whether there was a finished round to conclude.
    pub(super) fn conclude_round(&mut self, now: MonotonicTime) -> bool {
        let Some(round) = self.consultation.round.take_if(|round| round.stage == Stage::Finished) else { return false };
        for (node, why) in self.consultation.record(&round, self.policy_id) {
            self.emit(JobEffect::PeerLost { node, why });
        }
        if !self.consultation.other_policies.is_empty() {
            self.emit(JobEffect::SharePolicy(Some(self.consultation.other_policies.clone())));
        }
        if round.is_for_scheduler {
            self.consultation.scheduler_tried = now;
        }
        self.apply_finding(self.finding(&round), round.started, now);
        true
    }

    pub(super) fn apply_finding(&mut self, finding: Finding, started: MonotonicTime, now: MonotonicTime) {
        (self.consultation.started, self.consultation.finished) = (started, now);
        let restraint_before = self.consultation.others.take().and_then(|others| others.restraint);
        let others = match finding {
            Finding::Unanswered => return,
            Finding::Excused => return self.restart_clock(now),
            Finding::Heard(others) => others,
        };
        self.consultation.others = Some(others.clone());
        let (restraint, others) = (others.restraint, others.vote);
        self.consultation.others_timeout = others.timeout;
        self.persisted.launched |= others.launched;
        self.persisted.target_seen |= others.target_seen;
        self.persisted.pattern_matched |= others.pattern_matched && self.policy.progress.is_some();
        self.take_progress_of(&others, started, now);
        self.take_signs_of(&others, started, now);

        let was_restrained_by_peer =
            matches!(self.phase, Phase::Reported(Verdict { restraint: Some(Restraint::NodeRestrained), .. }));
        // While the scheduler was down, the job may have been waiting for it too.
        let scheduler_was_down = restraint_before == Some(Restraint::Unknown(Unknown::Scheduler));
        let restraint_has_ended = (was_restrained_by_peer || scheduler_was_down) && restraint.is_none();
        // With no process here, silence counts only between two rounds that both found processes elsewhere.
        let have_processes = others.has_processes || self.consultation.has_missing_vote();
        let had_processes = std::mem::replace(&mut self.consultation.others_had_processes, have_processes);
        let was_running = self.has_processes() || (had_processes && have_processes);
        if restraint_has_ended || !was_running {
            self.watch_afresh(now);
        }
    }

    fn take_signs_of(&mut self, others: &Vote, round_started: MonotonicTime, now: MonotonicTime) {
        let before = self.signs.elsewhere;
        self.signs.elsewhere = LastSeen {
            io: before.io.max(now - others.since_io),
            new_io: before.new_io.max(now - others.since_new_io),
            work: before.work.max(now - others.since_work),
            unread_text: now - others.since_unread_text,
        };
        // As with their progress, the times are late by up to the length of the round.
        let is_later = |at: MonotonicTime, than: MonotonicTime| at > than + now.since(round_started);
        self.signs.told_of_repeats &= !is_later(self.signs.elsewhere.new_io, before.new_io.max(self.signs.here.new_io));
        if let Phase::Acting(Acting { verdict, .. }) | Phase::Reported(verdict) = self.phase
            && others.since_io < verdict.limit
        {
            self.end_silent_verdict(self.signs.elsewhere.io);
        }
        // Dated early, so that a line that has been dealt with never passes for a later one.
        others.since_fatal_line.inspect(|&since| self.take_fatal_line(round_started - since, false));
        self.take_pause_elsewhere(now - others.since_pause, now);
    }

    fn take_progress_of(&mut self, others: &Vote, round_started: MonotonicTime, now: MonotonicTime) {
        // They measured their silence before now, so this is late by up to the length of the round, and never early.
        let their_progress = now - others.since_progress;
        if their_progress > self.clocks.silence + now.since(round_started) {
            self.clocks.progressed = true;
            self.book_progress_elsewhere(others.since_progress, now);
            self.reprieve(Restraint::Recovered, now);
        }
        self.clocks.silence = self.clocks.silence.max(their_progress);
        if let Phase::Acting(acting) = self.phase
            && is_about_timeout(acting.verdict.reason)
            && (others.timeout > acting.verdict.limit || others.since_progress < acting.verdict.limit)
        {
            self.reprieve(Restraint::ClockRestarted, now);
        }
    }
}
