//! Chooses the job's chain of waits among those of its nodes, and puts its ranks in front of it.

use detector_client::protocol::{Cause, StackGroup, WaitLink};

use crate::explain::stacks::place_of;
use crate::waits::Chain;

/// Of all nodes together.
const MAX_CHAINS: usize = 64;
const MAX_GROUPS: usize = 3;

/// The heaviest come first.
#[derive(Default)]
pub struct Chains(Vec<Chain>);

impl Chains {
    pub fn add(&mut self, node: &str, chains: Vec<Chain>) {
        for mut chain in chains {
            chain.links.iter_mut().for_each(|link| link.node = Some(node.to_owned()));
            self.0.push(chain);
        }
        self.0.sort_by_key(|chain| std::cmp::Reverse(chain.weight));
        self.0.truncate(MAX_CHAINS);
    }

    /// `is_closed`: all of the job's ranks are in view on one node, and it has been found not to be working.
    pub fn finish(self, groups: &[StackGroup], node_count: usize, is_closed: bool) -> Vec<WaitLink> {
        let ranked = || groups.iter().filter(|group| !group.ranks.is_empty());
        let suspects: Vec<u32> = ranked().filter(|it| it.suspect).flat_map(|it| it.ranks.iter().copied()).collect();
        let all_communicate = ranked().count() > 0 && ranked().all(|group| group.stack.communicates);
        let is_wanted = |chain: &Chain| match chain.rank {
            _ if chain.weight >= Cause::Answered.weight() => true,
            // What a launcher or a helper waits for then is no cause, unless a rank has died.
            _ if all_communicate => chain.links.iter().any(|link| link.cause == Cause::Died),
            rank => suspects.is_empty() || rank.is_some_and(|rank| suspects.contains(&rank)),
        };
        let mut own = self.0.into_iter().find(is_wanted).unwrap_or_default().links;
        if node_count == 1 {
            own.iter_mut().for_each(|link| link.node = None);
        }

        let mut links: Vec<WaitLink> =
            ranked().filter(|it| it.stack.communicates).take(MAX_GROUPS).map(in_collective).collect();
        // Between nodes or GPUs, a broken link looks the same.
        let is_deadlock = is_closed && all_communicate && own.is_empty() && ranked().all(|it| !it.stack.waits_for_gpu);
        if let Some(last) = links.last_mut() {
            last.deadlock = is_deadlock;
        }
        links.extend(own);
        links
    }
}

fn in_collective(group: &StackGroup) -> WaitLink {
    let verb = if group.ranks.len() == 1 { "waits" } else { "wait" };
    let call = group.stack.call.as_ref().map_or(String::new(), |call| format!(" in {call}"));
    let awaited = if group.stack.waits_for_gpu { "the GPU, or through it for another rank" } else { "another rank" };
    WaitLink {
        ranks: group.ranks.clone(),
        place: Some(place_of(&group.stack)).filter(|place| !place.is_empty()),
        cause: Cause::Collective,
        text: format!("{verb}{call} for {awaited}"),
        ..WaitLink::default()
    }
}
