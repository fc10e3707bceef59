//! A lead's orders to signal or kill a job on its other nodes, and what they make of them.

use std::time::Duration;

use super::cluster::Cluster;
use super::daemon::Work;
use super::facts::Kind;
use super::oracle::{self, Harm};
use super::run::RunId;
use crate::{EndResult, JobEvent, LeadOrder, MonotonicTime, OrderedAction};

impl Cluster {
    pub fn give_orders(&mut self, id: RunId, action: OrderedAction, judged: MonotonicTime) {
        if !self.runs[id].is_ended_by_orders {
            return;
        }
        for node in self.runs[id].parts[1..].iter().map(|part| part.node).collect::<Vec<_>>() {
            if self.random.percent(10) {
                self.befall_follower(id, node);
            }
            if self.can_reach(node) {
                self.transmit(id, node, node, Work::Order { run: id, action, judged });
            }
        }
    }

    /// Something changes there while the order is on its way.
    fn befall_follower(&mut self, id: RunId, node: usize) {
        match self.random.pick(&[Kind::Disarmed, Kind::DryRun, Kind::Protected, Kind::NextRun]) {
            Kind::NextRun if self.is_listening(node, id) => {
                self.record(id, Kind::NextRun, Some(node), Duration::ZERO);
                self.tell_job(node, id, JobEvent::WatchedAgain);
            }
            Kind::NextRun => {}
            Kind::Protected => self.record(id, Kind::Protected, Some(node), Duration::MAX),
            brake => self.start_incident(node, brake),
        }
    }

    pub fn receive_order(&mut self, node: usize, id: RunId, action: OrderedAction, judged: MonotonicTime) {
        let Some(watched) = self.daemons[node].watched.get_mut(&id) else { return };
        watched.order_judged = judged;
        let is_protected = self.runs[id].facts.on(node, self.now).has(Kind::Protected);
        self.tell_job(node, id, JobEvent::Ordered(LeadOrder { action, judged, is_protected }));
    }

    pub fn obey(&mut self, node: usize, id: RunId, action: OrderedAction) {
        let judged = self.daemons[node].watched[&id].order_judged;
        let ruling = oracle::may_obey(&self.runs[id], &self.conditions, node, judged, self.now);
        self.enforce(id, Harm::WrongKill, ruling.map_err(|why| format!("node {node} obeys {action:?}, but {why}")));
        self.tally.count("orders obeyed");
        if action == OrderedAction::Kill {
            let delay = self.random.delay();
            self.spawn(node, delay, Work::Tell(id, JobEvent::Ended(EndResult::AllDead)));
        }
    }

    pub fn decline(&mut self, node: usize, id: RunId, why: &str) {
        let judged = self.daemons[node].watched[&id].order_judged;
        let ruling = oracle::may_decline(&self.runs[id], &self.conditions, node, judged, self.now);
        self.enforce(
            id,
            Harm::MissedHang,
            ruling.map_err(|but| format!("node {node} declines, since {why}, but {but}")),
        );
        self.tally.count("orders declined");
    }
}
