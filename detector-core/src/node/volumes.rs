//! The network mounts that only some jobs have, such as a pod's volumes. The outage of one excuses only those jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::NodeView;
use crate::{Effect, MonotonicTime, NodeChange};

/// By then a scan has restarted the clock of every job that it concerns.
const RECOVERY_KEPT: Duration = Duration::from_mins(10);

/// By the name under which jobs hold them.
#[derive(Debug, Default)]
pub struct Volumes {
    down: BTreeSet<String>,
    recovered_at: BTreeMap<String, MonotonicTime>,
}

impl Volumes {
    pub fn checked(&mut self, down: BTreeSet<String>, now: MonotonicTime, effects: &mut Vec<Effect>) {
        effects.extend(down.difference(&self.down).map(|holder| Effect::Log(NodeChange::VolumeDown(holder.clone()))));
        self.recovered_at.retain(|_, at| now < *at + RECOVERY_KEPT);
        self.recovered_at.extend(self.down.difference(&down).map(|holder| (holder.clone(), now)));
        self.down = down;
    }

    /// The node as this holder's jobs find it. They are told no path, since that could name another's volume.
    pub fn add_to<'a>(&self, node: NodeView<'a>, holder: &str) -> NodeView<'a> {
        NodeView {
            outage: self
                .down
                .contains(holder)
                .then_some("one of its volumes")
                .or(node.outage.map(|_| "one of the node's")),
            recovered_at: node.recovered_at.max(self.recovered_at.get(holder).copied().unwrap_or_default()),
            ..node
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_and_its_end_concern_only_the_volumes_holders() {
        let (mut volumes, mut effects) = (Volumes::default(), Vec::new());
        let views = |volumes: &Volumes| {
            ["a", "b"]
                .map(|it| volumes.add_to(NodeView::default(), it))
                .map(|it| (it.outage.is_some(), it.recovered_at.0))
        };
        for now in [1, 2] {
            volumes.checked(["a".into()].into(), MonotonicTime(now), &mut effects);
            assert_eq!(views(&volumes), [(true, 0), (false, 0)]);
        }
        for now in [3, 4] {
            volumes.checked(BTreeSet::new(), MonotonicTime(now), &mut effects);
            assert_eq!(views(&volumes), [(false, 3), (false, 0)]);
        }
        assert_eq!(effects.len(), 1);
    }
}
