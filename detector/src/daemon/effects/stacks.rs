//! Gathers a job's stacks from all of its nodes, under one deadline.

use std::time::Duration;

use detector_client::protocol::{Activity, Stacks};
use tokio::time::Instant;

use super::JobContext;
use crate::cluster::{Answer, Order, short_host_name};
use crate::inspect::Queue;
use crate::scheduler::{CONVENTIONS, Task};
use crate::stacks::{Inspected, Merger, Movement, NodeStacks, ReadOrder, WaitsOrder};

/// The rest of the time is for their answers to arrive.
const PEERS_SHARE: f32 = 0.9;

impl JobContext<'_> {
    pub fn gather_stacks(&self, queue: Queue) -> Task<Stacks> {
        let within = self.resources.config.stack_timeout.0;
        let (deadline, here) = (Instant::now() + within, self.read_stacks_here(within, queue));
        let node = self.job.scheduled.describe().node_name.unwrap_or_else(short_host_name);
        let others = self.other_nodes();
        let placement = self.decided.profile().placement;
        let asked = Some(others.peers.len() + 1);
        let has_all_nodes =
            placement.is_some_and(|it| it.node_count == asked && !it.is_component && !it.nodes_in_doubt);
        let movement = self.movement();
        Box::pin(async move {
            let (mut merger, here) = (Merger::default(), tokio::spawn(here));
            let order = Order::ReadStacks { within_ms: within.mul_f32(PEERS_SHARE).as_millis() as u64 };
            // Without the node's address, so that all nodes with one fault make one note.
            let unread =
                |cause: anyhow::Error| NodeStacks::unread(format!("all stacks, because {}", cause.root_cause()));
            let take = |node: &str, answer| match answer {
                Ok(Answer::Stacks(stacks)) => merger.add(node, stacks),
                Ok(other) => merger.add(node, unread(other.into_error())),
                Err(cause) => merger.add(node, unread(cause)),
            };
            others.order(&order, deadline, take).await;
            merger.add(&node, here.await.expect("a panic ends the daemon"));
            merger.finish(has_all_nodes, movement)
        })
    }

    fn movement(&self) -> Movement {
        let is_idle =
            matches!(self.decided.activity(self.now), Activity::Spinning | Activity::Asleep | Activity::Repeating);
        match (is_idle, self.decided.has_lethal_verdict()) {
            (true, _) => Movement::GetsNowhere,
            (false, true) => Movement::IsEnded,
            (false, false) => Movement::MayBeWork,
        }
    }

    pub fn read_stacks_for_peer(&self, within: Duration) -> Task<NodeStacks> {
        let within = within.min(self.resources.config.stack_timeout.0);
        self.read_stacks_here(within, self.resources.stacks_for_verdicts.clone())
    }

    fn read_stacks_here(&self, within: Duration, queue: Queue) -> Task<NodeStacks> {
        if let Some(why) = self.obstacle_to_stacks(within) {
            return Box::pin(async move { NodeStacks::unread(format!("all stacks, because {why}")) });
        }
        let waits = WaitsOrder { filtering: self.job.filtering.clone(), contacts: self.job.content.contacts() };
        Box::pin(self.job.stack_readers.clone().read(self.read_order(within, queue), waits))
    }

    /// Returns a function by which a sample has the stacks on this node read.
    pub(super) fn stack_inspection(&self, queue: Queue) -> impl Fn() -> Task<anyhow::Result<Inspected>> + Send + use<> {
        let (within, readers) = (self.resources.config.stack_timeout.0, self.job.stack_readers.clone());
        let (obstacle, order) = (self.obstacle_to_stacks(within), self.read_order(within, queue));
        move || match obstacle {
            Some(why) => Box::pin(async move { anyhow::bail!(why) }),
            None => Box::pin(readers.clone().inspect(ReadOrder { deadline: Instant::now() + within, ..order.clone() })),
        }
    }

    fn obstacle_to_stacks(&self, within: Duration) -> Option<&'static str> {
        if within.is_zero() {
            return Some("stack-timeout is 0");
        }
        // The job's programs may be on that mount, and the reader would only get stuck there.
        self.node().outage.is_some().then_some("a network mount does not answer")
    }

    fn read_order(&self, within: Duration, queue: Queue) -> ReadOrder {
        let (cgroup, owner) = (self.job.cgroup.clone(), self.job.registration.uid);
        let queue = self.share_of(&queue);
        ReadOrder { cgroup, owner, conventions: CONVENTIONS, queue, deadline: Instant::now() + within }
    }
}
