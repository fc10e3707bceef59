//! What one node finds, and when two stacks count as the same place.

use std::cmp::Reverse;

use detector_client::protocol::{Frame, Stack, StackGroup};
use serde::{Deserialize, Serialize};

use crate::waits::{Chain, Place};

/// Leaves room for the rest of an answer to another node.
const MAX_NODE_BYTES: usize = 60 * 1024;
const MAX_HELPER_GROUPS: usize = 8;

/// The inspector's answer.
#[derive(Default, Serialize, Deserialize)]
pub struct Inspected {
    pub stacks: NodeStacks,
    /// Of the threads that are in the user's code or are a rank's.
    pub places: Vec<Place>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStacks {
    pub groups: Vec<StackGroup>,
    pub numbering: Option<Numbering>,
    /// Some ranks may be here, and not in `groups`.
    pub is_partial: bool,
    pub left_out: Vec<String>,
    /// The daemon adds them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chains: Vec<Chain>,
}

/// How the ranks on a node are numbered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Numbering {
    /// Of the launcher whose variables were used. An inner launcher has a lower number.
    pub precedence: usize,
    pub world_size: Option<u32>,
    /// Their launcher is part of the job, and has started all ranks on this node.
    pub is_whole: bool,
}

impl NodeStacks {
    pub fn unread(why: impl ToString) -> Self {
        Self { is_partial: true, left_out: vec![why.to_string()], ..Self::default() }
    }

    /// Drops detail until it fits in one message.
    pub fn shrink(&mut self) {
        let fits = |this: &Self| serde_json::to_vec(this).is_ok_and(|it| it.len() <= MAX_NODE_BYTES);
        if fits(self) {
            return;
        }
        self.chains.truncate(1);
        self.left_out.push("helpers and library frames, for want of room".into());
        for group in &mut self.groups {
            group.helpers.clear();
            // Without frames of its own, these are its place.
            if !group.stack.frames.is_empty() {
                group.stack.library_frames.clear();
            }
        }
        if !fits(self) {
            self.is_partial = true;
            self.left_out.push("some groups, for want of room".into());
            self.groups.sort_by_key(|group| (group.ranks.is_empty(), Reverse(group.count)));
            while !fits(self) && !self.groups.is_empty() {
                self.groups.truncate(self.groups.len() * 3 / 4);
            }
        }
    }
}

fn is_same_place(a: &Stack, b: &Stack) -> bool {
    if a.moving || b.moving {
        return a.moving == b.moving && a.communicates == b.communicates;
    }
    // Inside a call that polls, the library's frames differ from one moment to the next.
    let goes_by_library = a.frames.is_empty() && !a.communicates;
    are_same_lines(&a.frames, &b.frames)
        && a.communicates == b.communicates
        && (!a.communicates || a.call == b.call)
        && (!goes_by_library || are_same_lines(&a.library_frames, &b.library_frames))
}

/// Folders do not count, since each node or rank may run its own copy of the program.
fn are_same_lines(a: &[Frame], b: &[Frame]) -> bool {
    fn line(frame: &Frame) -> impl PartialEq {
        (frame.line, &frame.function, &frame.address, frame.file.as_ref().and_then(|file| file.rsplit('/').next()))
    }
    a.iter().map(line).eq(b.iter().map(line))
}

/// Adds `new` to the group that is at the same place, or as another if there are fewer than `limit`. Returns whether it
/// was added.
pub fn add(groups: &mut Vec<StackGroup>, new: StackGroup, limit: usize) -> bool {
    let is_alike = |group: &&mut StackGroup| {
        group.ranks.is_empty() == new.ranks.is_empty()
            && (!new.ranks.is_empty() || (&group.comm, &group.script) == (&new.comm, &new.script))
            && is_same_place(&group.stack, &new.stack)
    };
    let has_room = groups.len() < limit;
    match groups.iter_mut().find(is_alike) {
        Some(group) => absorb(group, new),
        None if has_room => groups.push(new),
        None => return false,
    }
    true
}

/// Returns whether there was room for it.
pub fn add_helper(group: &mut StackGroup, helper: StackGroup) -> bool {
    add(&mut group.helpers, helper, MAX_HELPER_GROUPS)
}

fn absorb(group: &mut StackGroup, new: StackGroup) {
    group.count = group.count.saturating_add(new.count);
    group.idle_helpers = group.idle_helpers.saturating_add(new.idle_helpers);
    group.ranks.extend(new.ranks);
    group.nodes.extend(new.nodes);
    // Nodes are added one after another, so the same one can only be next to itself.
    group.nodes.dedup();
    for helper in new.helpers {
        let count = helper.count;
        if !add_helper(group, helper) {
            group.idle_helpers = group.idle_helpers.saturating_add(count);
        }
    }
}
