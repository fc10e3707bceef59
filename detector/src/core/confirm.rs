//! Nothing is concluded from old readings. Before a warning, a verdict or a signal, the node checks its probes and
//! mounts, the other nodes and the scheduler are asked, and the processes are looked at, in that order.

use std::time::Duration;

use detector_client::protocol::Reason;

use super::watch::Enquiry;
use super::{MonotonicTime, Node, Order, Role, Watch};

const LONGEST_WAIT_TO_ASK_AGAIN: Duration = Duration::from_secs(10);

/// What is to be confirmed.
#[derive(Clone, Copy)]
pub(super) struct Suspicion {
    pub reason: Reason,
    /// Readings from before this time do not count.
    pub due: MonotonicTime,
    /// The silence that the other nodes must show too.
    pub silence: Duration,
    /// A verdict or a signal follows, and not only a warning.
    pub is_final: bool,
}

impl Watch {
    /// Orders the next reading that is missing. Returns whether there is none.
    pub(super) fn is_confirmed(
        &mut self,
        it: Suspicion,
        node: &Node,
        now: MonotonicTime,
        orders: &mut Vec<Order>,
    ) -> bool {
        let mut fresh_after = it.due;
        if self.must_consult(it.reason, node) {
            if self.others.is_none() || self.consultation.asked < it.due {
                let was_unanswered = self.consultation.asked >= it.due;
                let may_ask = !was_unanswered || self.next_consultation().is_some_and(|next| now >= next);
                // The check comes first, so that the scheduler is not asked during an outage.
                if may_ask && self.is_node_checked(it.due, node, now, orders) {
                    let silence = if it.reason == Reason::NoIo { it.silence } else { Duration::ZERO };
                    self.consult(silence, it.is_final && self.restraint(it.reason, node).is_none(), orders);
                }
                return false;
            }
            fresh_after = self.consultation.answered;
        }
        if !self.is_node_checked(fresh_after, node, now, orders) {
            return false;
        }
        let doubts_launch = it.reason == Reason::FailedToStart && self.launch_in_doubt.is_some();
        if self.sample.asked < fresh_after.max(self.node_check.answered) || doubts_launch {
            self.take_sample(it.is_final, orders);
            return false;
        }
        !self.may_be_blocked()
    }

    /// Keeps the first check that is fresh enough. Waiting for a sample after each later one could go on for ever.
    pub(super) fn is_node_checked(
        &mut self,
        after: MonotonicTime,
        node: &Node,
        now: MonotonicTime,
        orders: &mut Vec<Order>,
    ) -> bool {
        if self.node_check.asked < after {
            if node.checked < after {
                orders.push(Order::CheckNode { after });
                return false;
            }
            self.node_check = Enquiry { open: false, asked: node.checked, answered: now };
        }
        true
    }

    fn must_consult(&self, reason: Reason, node: &Node) -> bool {
        // That this node waits on storage is worth reporting whatever the others do.
        let local_report = reason == Reason::BlockedInStorage && self.restraint(reason, node).is_some();
        matches!(self.role, Role::Scheduled | Role::Lead | Role::Isolated) && !local_report
    }

    pub(super) fn next_consultation(&self) -> Option<MonotonicTime> {
        let waiting = !self.consultation.open && self.others.is_none() && self.consultation.answered > self.clock;
        waiting.then(|| self.consultation.answered + (self.policy.timeout / 10).min(LONGEST_WAIT_TO_ASK_AGAIN))
    }

    pub(super) fn consult(&mut self, silence: Duration, before_kill: bool, orders: &mut Vec<Order>) {
        if !std::mem::replace(&mut self.consultation.open, true) {
            orders.push(Order::Consult { silence, before_kill });
        }
    }
}
