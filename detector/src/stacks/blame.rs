//! Which ranks stand out. Naming the wrong one is worse than naming none.

use detector_client::protocol::{StackGroup, Stacks};

/// Suspects are at most one in this many ranks.
const RARITY: u32 = 3;

/// What it means if a rank is running, and does not stay in one wait.
#[derive(Clone, Copy, PartialEq)]
pub enum Movement {
    /// The job may be healthy. Its ranks then differ by chance, or because one has more to do.
    MayBeWork,
    /// The job is being ended, whatever it does.
    IsEnded,
    /// The job has been found not to be working.
    GetsNowhere,
}

pub fn mark_suspects(groups: &mut [StackGroup], movement: Movement) {
    let ranked: Vec<usize> = (0..groups.len()).filter(|&index| !groups[index].ranks.is_empty()).collect();
    let suspects = choose(&ranked.iter().map(|&index| &groups[index]).collect::<Vec<_>>(), movement);
    for chosen in suspects {
        groups[ranked[chosen]].suspect = true;
    }
}

fn choose(groups: &[&StackGroup], movement: Movement) -> Vec<usize> {
    if movement == Movement::MayBeWork && groups.iter().any(|group| group.stack.moving) {
        return Vec::new();
    }
    let those = |is_wanted: &dyn Fn(&StackGroup) -> bool| -> Vec<usize> {
        (0..groups.len()).filter(|&index| is_wanted(groups[index])).collect()
    };
    let size = |chosen: &[usize]| chosen.iter().map(|&index| u64::from(groups[index].count)).sum::<u64>();
    let total = size(&those(&|_| true));
    let is_rare = |chosen: &[usize]| !chosen.is_empty() && size(chosen) * u64::from(RARITY) <= total;

    // Ranks that communicate wait for those that do not, wherever each of them has got to.
    let outside = those(&|group| !group.stack.communicates);
    // Those that come out of their calls again and again are not waiting for anyone.
    let some_wait = groups.iter().any(|group| group.stack.communicates && !group.stack.moving);
    if some_wait && (is_rare(&outside) || (size(&outside) == 1 && total == 2)) {
        return outside;
    }
    // Otherwise most must stand still at one place. A loop that polls is only caught at different points.
    let has_majority = groups.iter().any(|it| u64::from(it.count) * 2 > total && !it.stack.moving);
    let fewest = groups.iter().map(|group| group.count).min();
    // A rank that alone reads a result from its GPU waits at another line than the others, for the same collective.
    let is_only_elsewhere = |it: &StackGroup| it.stack.waits_for_gpu || (it.stack.moving && it.stack.communicates);
    let smallest = those(&|it| Some(it.count) == fewest && !is_only_elsewhere(it));
    if has_majority && smallest.len() == 1 && is_rare(&smallest) { smallest } else { Vec::new() }
}

/// The node that has all the suspects, in a job that has others too.
pub fn suspect_node(stacks: &Stacks) -> Option<&str> {
    let mut nodes = stacks.groups.iter().filter(|group| group.suspect).flat_map(|group| &group.nodes);
    let node = nodes.next().filter(|first| nodes.all(|other| other == *first))?;
    stacks.groups.iter().flat_map(|group| &group.nodes).any(|other| other != node).then_some(node)
}

#[cfg(test)]
mod tests {
    use detector_client::protocol::Stack;

    use super::*;

    /// Each group is its size, then `c` if it communicates, `g` if that is a wait for its GPU, and `m` if it moves.
    fn suspects(groups: &str, movement: Movement) -> String {
        let group = |text: &str| StackGroup {
            count: text.trim_end_matches(['c', 'g', 'm']).parse().unwrap(),
            stack: Stack {
                communicates: text.contains('c'),
                waits_for_gpu: text.contains('g'),
                moving: text.contains('m'),
                ..Stack::default()
            },
            ..StackGroup::default()
        };
        let (texts, groups): (Vec<_>, Vec<_>) = groups.split(' ').map(|text| (text, group(text))).unzip();
        choose(&groups.iter().collect::<Vec<_>>(), movement)
            .into_iter()
            .map(|index| texts[index])
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn only_a_group_that_stands_out_is_blamed() {
        let cases = [
            ("all alike", "4c", ""),
            ("one in another collective", "3c 1c", "1c"),
            ("one outside, and its neighbours waiting", "1c 2 61c", "2"),
            ("two stuck in different places", "1 1m 30c", "1 1m"),
            ("one of two outside", "1c 1", "1"),
            ("two that both communicate", "1c 1c", ""),
            ("an endless loop", "7c 1m", "1m"),
            ("halves", "8c 8c", ""),
            ("nearly halves", "5c 4", ""),
            ("two equally odd", "14c 1c 1c", ""),
            ("all computing, and one caught asleep", "7m 1", ""),
            ("a loop that polls", "7c 1cm", ""),
            ("a healthy solver, with one rank caught outside MPI", "1cm 1m", ""),
            ("one synchronizes with its GPU elsewhere", "7cg 1cg", ""),
            ("one never reached its GPU", "7cg 1", "1"),
            ("no MPI", "7 1", "1"),
            ("all different", "1 1 1 1", ""),
        ];
        for (name, groups, expected) in cases {
            assert_eq!(suspects(groups, Movement::GetsNowhere), expected, "{name}");
            let while_it_may_work = if groups.contains('m') { "" } else { expected };
            assert_eq!(suspects(groups, Movement::MayBeWork), while_it_may_work, "{name}");
        }
    }
}
