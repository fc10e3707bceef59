//! Orders the fresh readings that a warning, a verdict, a signal or a vote is waiting for.

use std::time::Duration;

use super::Job;
use super::safeguards::{Missing, Suspicion, is_about_timeout};
use crate::{JobEffect, MonotonicTime, NodeView, Role};

const RETRIES_PER_TIMEOUT: u32 = 10;
const LONGEST_WAIT_TO_ASK_AGAIN: Duration = Duration::from_secs(10);
/// Another node gets its answer after this long even if readings are missing. It waits a little longer than that.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);

impl Job {
    /// Orders the next reading that is missing. Returns true if none is.
    pub(super) fn confirm(&mut self, suspicion: Suspicion, node: &NodeView, now: MonotonicTime) -> bool {
        match self.missing_reading(suspicion, node) {
            None => return true,
            Some(Missing::Consultation) => self.consult_about(suspicion, node, now),
            Some(Missing::NodeCheck(after)) => {
                return self.use_node_check(after, node, now) && self.confirm(suspicion, node, now);
            }
            Some(Missing::Sample) => self.take_sample(suspicion.is_final),
            // `sample_if_due` goes on taking them.
            Some(Missing::Sightings | Missing::Work) => {}
        }
        false
    }

    fn consult_about(&mut self, suspicion: Suspicion, node: &NodeView, now: MonotonicTime) {
        // A round that left a question unanswered is repeated, but not at once.
        let wait = (self.policy.timeout / RETRIES_PER_TIMEOUT).min(LONGEST_WAIT_TO_ASK_AGAIN);
        let retry = self.consultation.scheduler_tried + wait;
        if self.consultation.started >= suspicion.due && now < retry {
            return self.step_again_by(retry);
        }
        // The node is checked first, so that the scheduler is not asked during an outage.
        if self.use_node_check(suspicion.due, node, now) {
            let silence = if is_about_timeout(suspicion.reason) { suspicion.silence } else { Duration::ZERO };
            let before_kill = suspicion.is_final && self.restraint(suspicion.reason, node).is_none();
            self.consult(Some(silence), before_kill, node, now);
        }
    }

    /// Returns whether a node check has begun at `after` or later and finished, and requests one if not.
    ///
    /// The job keeps the first such check. If it went by the newest, other jobs' checks could outdate its sample again
    /// and again.
    pub(super) fn use_node_check(&mut self, after: MonotonicTime, node: &NodeView, now: MonotonicTime) -> bool {
        if self.node_check.0 < after {
            if node.checked < after {
                self.request_node_check(after);
                return false;
            }
            self.node_check = (node.checked, now);
        }
        true
    }

    pub(super) fn take_sample(&mut self, for_report: bool) {
        if std::mem::replace(&mut self.samples.is_running, true) {
            return;
        }
        self.samples.is_wanted = false;
        let is_urgent = for_report || !self.questions.is_empty();
        // On a job's only node, a missing or empty cgroup already stops the clock.
        let has_other_nodes = !matches!(self.role, Role::Alone | Role::Scheduled);
        let search_outside = has_other_nodes && (is_urgent || self.samples.problem.is_some());
        self.emit(JobEffect::Sample { for_report, is_urgent, search_outside });
    }

    pub(super) fn answer_questions(&mut self, node: &NodeView, now: MonotonicTime) {
        while let Some(&(question, asked)) = self.questions.first() {
            if self.missing_for_vote(asked, node).is_some() && now < asked + ANSWER_WITHIN {
                return self.step_again_by(asked + ANSWER_WITHIN);
            }
            self.emit(JobEffect::Answer(question, Box::new(self.vote(asked, node, now))));
            self.questions.remove(0);
        }
    }
}
