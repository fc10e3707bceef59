//! Finds the ranks in a node's tree of processes, the process that stands for each, and the helpers below it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use detector_client::protocol::{Stack, StackGroup};

use super::group::{self, Inspected, NodeStacks, Numbering};
use super::python::python_wait;
use crate::explain::stacks::{call_of, place_of};
use crate::frameworks::Launcher;
use crate::waits::Place;

/// They must fit in the answer, beside the stacks.
const MAX_PLACES: usize = 512;
const MAX_LINE_CHARACTERS: usize = 80;

#[derive(Clone, Default)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub comm: String,
    pub script: Option<String>,
    pub waits_for_child: bool,
    pub runs_python: bool,
    pub variables: HashMap<String, u32>,
    pub main: Stack,
    /// Each with its thread, which is zero if that is not known.
    pub others: Vec<(u32, Stack)>,
}

impl Process {
    /// Its stacks say nothing about the job.
    pub fn make_monitor(&mut self) {
        self.main = Stack::default();
        self.others.clear();
    }

    fn variable(&self, name: Option<&String>) -> Option<u32> {
        self.variables.get(name?).copied()
    }

    /// On its node, if the launcher counts so.
    fn rank_by(&self, launcher: &Launcher) -> Option<u32> {
        // One task alone is no rank.
        let is_parallel = launcher.size.is_none() || self.variable(launcher.size.as_ref()) > Some(1);
        self.variable(Some(&launcher.rank)).filter(|_| is_parallel)
    }

    fn is_in_own_code(&self) -> bool {
        !self.main.frames.is_empty()
    }

    fn has_thread_in_own_code(&self) -> bool {
        self.is_in_own_code() || self.others.iter().any(|(_, stack)| !stack.frames.is_empty())
    }

    fn places(&self, rank: Option<u32>) -> impl Iterator<Item = Place> {
        let others = self.others.iter().filter(|(tid, stack)| *tid != 0 && !stack.frames.is_empty());
        let main = Some((self.pid, &self.main)).filter(|_| rank.is_some() || self.is_in_own_code());
        main.into_iter().chain(others.map(|(tid, stack)| (*tid, stack))).map(move |(tid, stack)| Place {
            pid: self.pid,
            tid,
            rank,
            line: if stack.frames.is_empty() {
                String::new()
            } else {
                place_of(stack).chars().take(MAX_LINE_CHARACTERS).collect()
            },
            call: call_of(stack),
            communicates: stack.communicates && rank.is_some(),
            python_wait: python_wait(stack).filter(|_| self.runs_python),
        })
    }

    fn alone(&self, stack: &Stack, rank: Option<u32>) -> StackGroup {
        let (ranks, comm, stack) = (Vec::from_iter(rank), self.comm.clone(), stack.clone());
        StackGroup { count: 1, ranks, pid: self.pid, comm, script: self.script.clone(), stack, ..StackGroup::default() }
    }
}

struct Tree<'a> {
    processes: BTreeMap<u32, &'a Process>,
    children: HashMap<u32, Vec<&'a Process>>,
    launcher: Option<&'a Launcher>,
    /// How many ranks each node has, if the launcher counts from 0 on each.
    ranks_per_node: u32,
}

pub fn group(processes: &[Process], launchers: &[Launcher]) -> Inspected {
    // An inner launcher starts more processes than the one that has started it.
    let distinct = |launcher| processes.iter().filter_map(|it| it.rank_by(launcher)).collect::<BTreeSet<_>>().len();
    // A script that is run alone is often given the option for a rank all the same.
    let fewest = |launcher: &Launcher| if launcher.node.is_some() && launcher.size.is_none() { 2 } else { 1 };
    let in_use = launchers.iter().enumerate().filter(|&(_, launcher)| distinct(launcher) >= fewest(launcher));
    let chosen = in_use.min_by_key(|&(precedence, launcher)| (Reverse(distinct(launcher)), precedence));
    let tree = Tree::new(processes, chosen.map(|(_, launcher)| launcher));

    let mut groups = Vec::new();
    for member in tree.members() {
        group::add(&mut groups, member, usize::MAX);
    }
    let numbering = chosen.map(|(precedence, launcher)| {
        let ranked = || processes.iter().filter(|process| process.rank_by(launcher).is_some());
        let largest = |name: &Option<String>| ranked().filter_map(|it| it.variable(name.as_ref())).max();
        let (world_size, local_size) = (largest(&launcher.size), largest(&launcher.local_size));
        let has_launcher = ranked().any(|it| tree.parent(it).is_some_and(|parent| tree.rank(parent) != tree.rank(it)));
        Numbering { precedence, world_size, is_whole: has_launcher && local_size.is_some() && local_size == world_size }
    });
    let places = processes.iter().flat_map(|process| process.places(tree.rank(process))).take(MAX_PLACES).collect();
    Inspected { stacks: NodeStacks { groups, numbering, ..NodeStacks::default() }, places }
}

impl<'a> Tree<'a> {
    fn new(processes: &'a [Process], launcher: Option<&'a Launcher>) -> Self {
        let mut children: HashMap<u32, Vec<&Process>> = HashMap::new();
        for process in processes.iter() {
            children.entry(process.parent).or_default().push(process);
        }
        let highest = processes.iter().filter_map(|process| process.rank_by(launcher?)).max();
        let processes = processes.iter().map(|process| (process.pid, process)).collect();
        Self { processes, children, launcher, ranks_per_node: highest.unwrap_or(0).saturating_add(1) }
    }

    fn rank(&self, process: &Process) -> Option<u32> {
        let node = process.variable(self.launcher?.node.as_ref()).unwrap_or(0);
        process.rank_by(self.launcher?)?.checked_add(node.checked_mul(self.ranks_per_node)?)
    }

    fn parent(&self, process: &Process) -> Option<&'a Process> {
        self.processes.get(&process.parent).copied()
    }

    fn all_children(&self, process: &Process) -> &[&'a Process] {
        self.children.get(&process.pid).map_or(&[], Vec::as_slice)
    }

    /// Those with the same rank.
    fn children(&self, process: &Process) -> Vec<&'a Process> {
        self.all_children(process).iter().copied().filter(|child| self.rank(child) == self.rank(process)).collect()
    }

    /// The process and all below it that have its rank.
    fn family(&self, top: &'a Process) -> Vec<&'a Process> {
        let (mut family, mut next) = (vec![top], 0);
        while let Some(&process) = family.get(next) {
            family.extend(self.children(process));
            next += 1;
        }
        family
    }

    /// The first processes below any shells and launchers.
    fn programs(&self, top: &'a Process) -> Vec<&'a Process> {
        let children = self.children(top);
        let is_wrapper = match children.len() {
            0 => false,
            count if top.is_in_own_code() => top.waits_for_child && count == 1,
            _ => top.waits_for_child || self.family(top).into_iter().any(Process::is_in_own_code),
        };
        if is_wrapper { children.into_iter().flat_map(|child| self.programs(child)).collect() } else { vec![top] }
    }

    /// A group for each rank, and for each program that has none.
    fn members(&self) -> Vec<StackGroup> {
        let is_top = |process: &&Process| self.parent(process).is_none_or(|it| self.rank(it) != self.rank(process));
        let tops: Vec<&Process> = self.processes.values().copied().filter(is_top).collect();
        let has_own_code = |top: &'a Process| self.family(top).into_iter().any(Process::is_in_own_code);
        let with_own_code: BTreeSet<u32> =
            tops.iter().filter(|top| has_own_code(top)).filter_map(|top| self.rank(top)).collect();
        // Beside a process in the user's code, a pool's idle workers and a framework's services explain nothing.
        let any_in_own_code = self.processes.values().any(|process| process.has_thread_in_own_code());
        let is_service = |program: &&'a Process| {
            let has_no_stack = program.main == Stack::default();
            let is_idle = !self.family(program).into_iter().any(Process::has_thread_in_own_code);
            any_in_own_code && is_idle && (program.runs_python || has_no_stack)
        };
        let mut members = Vec::new();
        for top in tops {
            let (programs, family) = (self.programs(top), self.family(top));
            let Some(rank) = self.rank(top) else {
                members.extend(
                    programs
                        .into_iter()
                        .filter(|it| !is_service(it))
                        .map(|program| self.member(program, self.family(program))),
                );
                continue;
            };
            // A launcher can have a rank's variables, and so can a helper whose parent has exited.
            let starts_ranks = family.iter().any(|it| self.children(it).len() < self.all_children(it).len());
            if has_own_code(top) || !(starts_ranks || with_own_code.contains(&rank)) {
                let main = programs.iter().find(|program| program.is_in_own_code()).unwrap_or(&programs[0]);
                members.push(self.member(main, programs.iter().flat_map(|it| self.family(it)).collect()));
            }
        }
        members
    }

    fn member(&self, main: &Process, family: Vec<&Process>) -> StackGroup {
        let mut member = main.alone(&main.main, self.rank(main));
        for process in family {
            let threads = (process.pid != main.pid)
                .then_some(&process.main)
                .into_iter()
                .chain(process.others.iter().map(|(_, stack)| stack));
            for stack in threads {
                let is_shown =
                    !stack.frames.is_empty() && group::add_helper(&mut member, process.alone(stack, self.rank(main)));
                member.idle_helpers += u32::from(!is_shown);
            }
        }
        member
    }
}

#[cfg(test)]
mod tests {
    use detector_client::protocol::Frame;

    use super::*;

    fn launchers() -> [Launcher; 3] {
        let on_node = Launcher { node: Some("NODE".into()), ..Launcher::new("LOCAL", None) };
        [Launcher::new("RANK", Some("SIZE")), Launcher::new("TASK", Some("TASKS")), on_node]
    }

    /// Each process is `PID PARENT LINE VARIABLES...`. Line 0 is outside the user's code, and `wait` waits for a child.
    fn groups(processes: &[&'static str]) -> Vec<String> {
        let process = |text: &&'static str| {
            let words: Vec<&str> = text.split(' ').collect();
            let frames =
                words[2].parse().ok().filter(|&line| line > 0).map(|it| Frame { line: Some(it), ..Frame::default() });
            let variables = words[3..].iter().filter_map(|it| it.split_once('='));
            Process {
                pid: words[0].parse().unwrap(),
                parent: words[1].parse().unwrap(),
                waits_for_child: words.contains(&"wait"),
                variables: variables.map(|(name, value)| (name.into(), value.parse().unwrap())).collect(),
                main: Stack { frames: Vec::from_iter(frames), ..Stack::default() },
                ..Process::default()
            }
        };
        let line = |group: &StackGroup| group.stack.frames.first().and_then(|frame| frame.line).unwrap_or(0);
        let found = group(&processes.iter().map(process).collect::<Vec<_>>(), &launchers()).stacks;
        let shown = found.groups.iter().filter(|it| !it.ranks.is_empty() || line(it) > 0);
        let helpers = |group: &StackGroup| group.helpers.iter().map(line).collect::<Vec<_>>();
        shown
            .map(|it| format!("{:?} at {}, helpers {:?} + {}", it.ranks, line(it), helpers(it), it.idle_helpers))
            .collect()
    }

    #[test]
    fn workers_belong_to_the_rank_above_them_and_the_inner_launcher_counts() {
        let found = groups(&[
            "1 0 0 TASK=1 TASKS=2",
            "2 1 20 TASK=1 TASKS=2 RANK=2 SIZE=4",
            "3 1 18 TASK=1 TASKS=2 RANK=3 SIZE=4",
            "4 2 0 TASK=1 TASKS=2 RANK=2 SIZE=4",
            "5 3 0 TASK=1 TASKS=2 RANK=3 SIZE=4",
            "6 3 7 TASK=1 TASKS=2 RANK=3 SIZE=4",
        ]);
        assert_eq!(found, ["[2] at 20, helpers [] + 1", "[3] at 18, helpers [7] + 1"]);
    }

    #[test]
    fn a_wrapper_does_not_stand_for_its_rank() {
        let found = groups(&[
            "1 0 0 TASK=0 TASKS=2 wait",
            "2 1 0 TASK=0 TASKS=2",
            "3 1 20 TASK=0 TASKS=2",
            "4 0 5 TASK=1 TASKS=2 wait",
            "5 4 20 TASK=1 TASKS=2",
        ]);
        assert_eq!(found, ["[0, 1] at 20, helpers [] + 1"]);
    }

    #[test]
    fn neither_a_launcher_nor_an_orphan_with_a_ranks_variables_is_a_rank() {
        let found =
            groups(&["1 0 0 RANK=1 SIZE=2", "2 1 9 RANK=2 SIZE=4", "3 1 9 RANK=3 SIZE=4", "4 0 0 RANK=3 SIZE=4"]);
        assert_eq!(found, ["[2, 3] at 9, helpers [] + 0"]);
    }

    #[test]
    fn ranks_that_count_from_0_on_each_node_follow_those_of_the_nodes_before() {
        let found = groups(&["1 0 20 TASK=1 TASKS=2 NODE=1 LOCAL=0", "2 1 18 TASK=1 TASKS=2 NODE=1 LOCAL=1"]);
        assert_eq!(found, ["[2] at 20, helpers [] + 0", "[3] at 18, helpers [] + 0"]);
        assert_eq!(groups(&["1 0 20 LOCAL=0"]), ["[] at 20, helpers [] + 0"]);
    }

    #[test]
    fn a_single_task_is_a_program_with_helpers() {
        let found = groups(&["1 0 0 TASK=0 TASKS=1 wait", "2 1 20 TASK=0 TASKS=1", "3 2 7 TASK=0 TASKS=1"]);
        assert_eq!(found, ["[] at 20, helpers [7] + 0"]);
    }
}
