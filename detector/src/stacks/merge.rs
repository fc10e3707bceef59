//! Joins the stacks of a job's nodes, one at a time, in bounded memory.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use detector_client::protocol::{StackGroup, Stacks};

use super::blame::{self, Movement};
use super::waits::Chains;
use crate::inspect::stacks::group::{self, NodeStacks, Numbering};

const MAX_GROUPS: usize = 64;
const MAX_NOTES: usize = 16;
const NODES_NAMED: usize = 4;
/// A size comes from the job's environment, and can be anything.
const MAX_WORLD_SIZE: u32 = 1 << 20;

#[derive(Default)]
pub struct Merger {
    groups: Vec<StackGroup>,
    numbering: Option<Numbering>,
    chains: Chains,
    node_count: usize,
    is_partial: bool,
    /// Each with the nodes that it is true of.
    notes: Vec<(String, Vec<String>)>,
}

impl Merger {
    pub fn add(&mut self, node: &str, found: NodeStacks) {
        self.node_count += 1;
        self.is_partial |= found.is_partial;
        for note in found.left_out {
            self.note(node, note);
        }
        self.chains.add(node, found.chains);
        let keeps_ranks = found.numbering.is_some_and(|numbering| self.adopt(numbering));
        for mut group in found.groups {
            group.nodes = vec![node.to_owned()];
            for helper in &mut group.helpers {
                helper.nodes = vec![node.to_owned()];
            }
            if !keeps_ranks {
                forget_ranks(&mut group);
            }
            let has_ranks = !group.ranks.is_empty();
            if !group::add(&mut self.groups, group, MAX_GROUPS) {
                self.is_partial |= has_ranks;
                self.note(node, format!("the groups after the first {MAX_GROUPS}"));
            }
        }
    }

    /// Returns whether ranks with this numbering are the job's. Where all of MPI's ranks have died, its daemon would
    /// otherwise pass for a rank, by the number that the scheduler gave it.
    fn adopt(&mut self, new: Numbering) -> bool {
        match &self.numbering {
            Some(known) if known.precedence <= new.precedence => return known.precedence == new.precedence,
            Some(_) => self.groups.iter_mut().for_each(forget_ranks),
            None => {}
        }
        self.numbering = Some(new);
        true
    }

    fn note(&mut self, node: &str, note: String) {
        let has_room = self.notes.len() < MAX_NOTES;
        match self.notes.iter_mut().find(|(known, _)| *known == note) {
            Some((_, nodes)) if nodes.last().is_some_and(|last| last == node) => {}
            Some((_, nodes)) => nodes.push(node.to_owned()),
            None if has_room => self.notes.push((note, vec![node.to_owned()])),
            None => {}
        }
    }

    /// `has_all_nodes`: a scheduler has listed the job's nodes, so no rank can be on another.
    pub fn finish(self, has_all_nodes: bool, movement: Movement) -> Stacks {
        let Self { mut groups, numbering, chains, node_count, is_partial, notes } = self;
        let mut left_out: Vec<String> = notes.into_iter().map(|it| describe_note(it, node_count)).collect();
        let has_ranks = groups.iter().any(|group| !group.ranks.is_empty());
        // Beside ranks, the rest are their launchers.
        groups.retain(|group| !has_ranks || !group.ranks.is_empty() || !group.stack.frames.is_empty());
        for group in &mut groups {
            group.ranks.sort_unstable();
            for helper in &mut group.helpers {
                helper.ranks.sort_unstable();
                helper.ranks.dedup();
            }
            group.helpers.sort_by_key(|helper| helper.count);
        }

        let seen: BTreeSet<u32> = groups.iter().flat_map(|group| &group.ranks).copied().collect();
        let numbering = numbering.filter(|_| has_ranks).unwrap_or_default();
        let size = numbering.world_size.filter(|&size| size <= MAX_WORLD_SIZE).unwrap_or(0);
        let mut missing_ranks: Vec<u32> = (0..size).filter(|rank| !seen.contains(rank)).collect();
        let sees_all = !is_partial && (has_all_nodes || numbering.is_whole);
        if !sees_all && !missing_ranks.is_empty() {
            left_out.push(format!("{} of its {size} ranks, which are not in view", missing_ranks.len()));
            missing_ranks.clear();
        }
        // A rank that has gone explains why the others wait. The same rank twice means separate programs.
        if missing_ranks.is_empty() && seen.len() == groups.iter().map(|group| group.ranks.len()).sum::<usize>() {
            blame::mark_suspects(&mut groups, movement);
        }
        groups.sort_by_key(|it| (!it.suspect, it.ranks.is_empty(), Reverse(it.count), it.ranks.first().copied()));
        let is_closed = sees_all && node_count == 1 && missing_ranks.is_empty() && movement == Movement::GetsNowhere;
        let waits = chains.finish(&groups, node_count, is_closed);
        Stacks { groups, missing_ranks, left_out, waits, ..Stacks::default() }
    }
}

fn forget_ranks(group: &mut StackGroup) {
    group.ranks.clear();
    for helper in &mut group.helpers {
        helper.ranks.clear();
    }
}

fn describe_note((note, mut nodes): (String, Vec<String>), node_count: usize) -> String {
    if node_count == 1 {
        return note;
    }
    nodes.sort();
    let more = nodes.len().checked_sub(NODES_NAMED).filter(|&more| more > 0);
    nodes.truncate(NODES_NAMED);
    format!("on {}{}: {note}", nodes.join(", "), more.map_or(String::new(), |more| format!(" and {more} more")))
}

#[cfg(test)]
mod tests {
    use detector_client::protocol::{Frame, Stack};

    use super::*;

    fn node(places: &[(u32, u32)], world_size: u32) -> NodeStacks {
        let group = |&(rank, line): &(u32, u32)| {
            let stack = Stack { frames: vec![Frame { line: Some(line), ..Frame::default() }], ..Stack::default() };
            StackGroup { count: 1, ranks: vec![rank], stack, ..StackGroup::default() }
        };
        let numbering = Some(Numbering { precedence: 1, world_size: Some(world_size), is_whole: false });
        NodeStacks { groups: places.iter().map(group).collect(), numbering, ..NodeStacks::default() }
    }

    fn merged(nodes: Vec<NodeStacks>) -> Stacks {
        let mut merger = Merger::default();
        for (found, number) in nodes.into_iter().zip(1..) {
            merger.add(&format!("n{number}"), found);
        }
        merger.finish(true, Movement::MayBeWork)
    }

    fn has_suspect(stacks: &Stacks) -> bool {
        stacks.groups.iter().any(|group| group.suspect)
    }

    #[test]
    fn the_odd_rank_comes_first_with_its_node() {
        let stacks = merged(vec![node(&[(3, 20), (0, 20)], 4), node(&[(2, 20), (1, 18)], 4)]);
        let shown: Vec<_> = stacks.groups.iter().map(|it| (it.ranks.clone(), it.nodes.join(","), it.suspect)).collect();
        assert_eq!(shown, [(vec![1], "n2".into(), true), (vec![0, 2, 3], "n1,n2".into(), false)]);
        assert_eq!(blame::suspect_node(&stacks), Some("n2"));
    }

    #[test]
    fn a_rank_is_missing_only_if_every_node_was_read() {
        let first = || node(&[(0, 20), (1, 20), (2, 18)], 4);
        let gone = merged(vec![first(), NodeStacks::default()]);
        assert!(gone.missing_ranks == [3] && !has_suspect(&gone));
        let unseen = merged(vec![first(), NodeStacks::unread("no answer")]);
        assert!(unseen.missing_ranks.is_empty() && has_suspect(&unseen));
        assert_eq!(unseen.left_out, ["on n2: no answer", "1 of its 4 ranks, which are not in view"]);
    }

    #[test]
    fn a_launchers_daemon_does_not_pass_for_a_rank() {
        let mut daemon = node(&[(2, 7)], 3);
        daemon.numbering.as_mut().unwrap().precedence = 9;
        let ranks = || node(&[(0, 20), (1, 20)], 3);
        for nodes in [vec![daemon.clone(), ranks()], vec![ranks(), daemon]] {
            assert_eq!(merged(nodes).missing_ranks, [2]);
        }
    }

    #[test]
    fn separate_programs_are_not_compared() {
        assert!(!has_suspect(&merged(vec![node(&[(0, 20), (1, 20), (0, 20), (1, 18)], 2)])));
    }

    #[test]
    fn a_node_with_too_much_is_cut_to_fit_and_says_so() {
        let mut found = node(&(0..5000).map(|rank| (rank, rank)).collect::<Vec<_>>(), u32::MAX);
        found.shrink();
        assert!(serde_json::to_vec(&found).unwrap().len() <= 60 * 1024 && found.is_partial);
        let stacks = merged(vec![found]);
        assert_eq!((stacks.groups.len(), stacks.left_out.len()), (MAX_GROUPS, 3));
    }
}
