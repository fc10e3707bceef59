//! A job's stacks as text, for its owner alone.

use std::collections::BTreeSet;

use detector_client::protocol::{Cause, Frame, RankBehind, Stack, StackGroup, Stacks, WaitLink};
use detector_client::text::printable;

use super::waits;

const GROUPS_IN_SUMMARY: usize = 6;
const HELPERS_IN_SUMMARY: usize = 2;
const RANKS_BEHIND_IN_SUMMARY: usize = 3;
const NOTES_IN_SUMMARY: usize = 3;
pub(super) const RANGES_IN_SUMMARY: usize = 6;
const NODES_NAMED: usize = 8;
/// A chain is cut to no fewer lines for the sake of other places.
pub const FEWEST_LINES_OF_CHAIN: usize = 4;

/// Whether the stacks say more than the kernel's view of the threads does.
pub fn are_telling(stacks: &Stacks) -> bool {
    let is_telling = |it: &StackGroup| !it.ranks.is_empty() || !it.stack.frames.is_empty() || !it.helpers.is_empty();
    stacks.groups.iter().any(is_telling)
}

/// The few lines that answer who hung.
pub fn summary(stacks: &Stacks) -> Vec<String> {
    let has_ranks = !stacks.missing_ranks.is_empty() || stacks.groups.iter().any(|group| !group.ranks.is_empty());
    let mut lines = match has_ranks || stacks.waits.is_empty() {
        true => [by_groups(stacks), beyond_ranks(&stacks.waits)].concat(),
        false => by_chain(stacks),
    };
    lines.extend(behind(&stacks.behind));
    lines.extend(stacks.left_out.iter().take(NOTES_IN_SUMMARY).map(|note| format!("left out: {note}")));
    lines.iter().map(|line| printable(line)).collect()
}

/// The chain, and then the user's lines that it does not pass.
fn by_chain(stacks: &Stacks) -> Vec<String> {
    let is_elsewhere = |group: &&StackGroup| {
        let place = place_of(&group.stack);
        !group.stack.frames.is_empty() && !stacks.waits.iter().any(|link| link.place.as_ref() == Some(&place))
    };
    let all = stacks.groups.iter().flat_map(|group| [group].into_iter().chain(&group.helpers));
    let rows: Vec<_> = all.filter(is_elsewhere).map(|group| row(who(group, RANGES_IN_SUMMARY), group, None)).collect();
    let mut lines = waits::lines(&stacks.waits, waits::MAX_LINES.saturating_sub(rows.len()).max(FEWEST_LINES_OF_CHAIN));
    lines.extend(table(&rows[..rows.len().min(waits::MAX_LINES - lines.len())]));
    lines
}

/// What the chain adds to the places of the ranks.
fn beyond_ranks(chain: &[WaitLink]) -> Vec<String> {
    let (collectives, own) = chain.split_at(chain.iter().take_while(|link| link.cause == Cause::Collective).count());
    if collectives.iter().any(|link| link.deadlock) {
        return vec!["every rank waits for another  <- deadlock".into()];
    }
    if waits::finding(own).is_some() { waits::lines(own, FEWEST_LINES_OF_CHAIN) } else { Vec::new() }
}

fn by_groups(stacks: &Stacks) -> Vec<String> {
    let mut nodes = stacks.groups.iter().flat_map(|group| &group.nodes);
    let names_nodes = nodes.next().is_some_and(|first| nodes.any(|node| node != first));
    let on = |group: &StackGroup| match &group.nodes[..] {
        [node] if names_nodes => format!(" on {node}"),
        _ => String::new(),
    };
    let ranked = |is_counted: fn(&StackGroup) -> bool| -> usize {
        stacks.groups.iter().filter(|group| is_counted(group)).map(|group| group.ranks.len()).sum()
    };
    let mut rows = Vec::new();
    for group in stacks.groups.iter().take(GROUPS_IN_SUMMARY) {
        let remark = group.suspect.then(|| format!("<- differs from the other {}", ranked(|it| !it.suspect)));
        rows.push(row(who(group, RANGES_IN_SUMMARY) + &on(group), group, remark));
        for helper in group.helpers.iter().take(HELPERS_IN_SUMMARY) {
            rows.push(row(format!("  {}", which_helpers(helper, group)), helper, None));
        }
    }

    let mut lines = Vec::new();
    if let [first, rest @ ..] = &stacks.missing_ranks[..] {
        lines.push(match rest {
            [] => format!("rank {first} is missing: it has exited, or never started"),
            _ => format!(
                "ranks {} are missing: they have exited, or never started",
                ranges(&stacks.missing_ranks, RANGES_IN_SUMMARY)
            ),
        });
    }
    lines.extend(table(&rows));
    let more = stacks.groups.len().saturating_sub(GROUPS_IN_SUMMARY);
    if more > 0 {
        lines.push(format!("and {more} more groups"));
    }
    let (ranks, places) = (ranked(|_| true), stacks.groups.iter().filter(|it| !it.ranks.is_empty()).count());
    if ranks > 1 && stacks.missing_ranks.is_empty() && ranked(|group| group.suspect) == 0 {
        lines.push(if places == 1 {
            format!("all {ranks} ranks are alike, so none stands out")
        } else {
            "no group stands out".into()
        });
    }
    lines
}

/// What NCCL has said.
pub fn behind(ranks: &[RankBehind]) -> Vec<String> {
    let line = |RankBehind { rank, size, host, pid, collective, launched, most_launched }: &RankBehind| {
        let finding = match collective {
            Some(collective) => format!("is behind: it has launched {launched} of {most_launched} {collective}"),
            None => "does not answer".into(),
        };
        printable(&format!("NCCL says that rank {rank} of {size} (pid {pid} on {host}) {finding}"))
    };
    let more = ranks.len().checked_sub(RANKS_BEHIND_IN_SUMMARY).filter(|&more| more > 0);
    ranks
        .iter()
        .take(RANKS_BEHIND_IN_SUMMARY)
        .map(line)
        .chain(more.map(|more| format!("and {more} more ranks")))
        .collect()
}

/// Who hung, without any of the job's own text. `None` if nobody stands out.
pub fn brief(stacks: &Stacks) -> Option<String> {
    let suspects = || stacks.groups.iter().filter(|group| group.suspect);
    let ranks = Vec::from_iter(suspects().flat_map(|group| group.ranks.iter().copied()).collect::<BTreeSet<_>>());
    let named = |ranks: &[u32], one: &str, several: &str| match ranks {
        [] => None,
        [rank] => Some(format!("Rank {rank}{one}.")),
        _ => Some(format!("Ranks {}{several}.", ranges(ranks, RANGES_IN_SUMMARY))),
    };
    let nodes = Vec::from_iter(suspects().flat_map(|group| group.nodes.clone()).collect::<BTreeSet<_>>());
    let place =
        if (1..=NODES_NAMED).contains(&nodes.len()) { format!(" on {}", nodes.join(", ")) } else { String::new() };
    let sentences = [
        named(&stacks.missing_ranks, " is missing", " are missing"),
        named(&ranks, &format!("{place} differs from the others"), &format!("{place} differ from the others")),
    ];
    Some(printable(&sentences.into_iter().flatten().collect::<Vec<_>>().join(" "))).filter(|text| !text.is_empty())
}

/// Every group with its frames, to follow the summary.
pub fn details(stacks: &Stacks) -> Vec<String> {
    let mut lines = Vec::new();
    for group in &stacks.groups {
        lines.extend([String::new(), format!("{}, {}", who(group, usize::MAX), whereabouts(group))]);
        lines.extend(frames(group, "  "));
        for helper in &group.helpers {
            lines.push(format!("  {}, {}", which_helpers(helper, group), whereabouts(helper)));
            lines.extend(frames(helper, "    "));
        }
        let idle = group.idle_helpers;
        if idle > 0 {
            lines.push(format!("  not shown: {idle} helper processes and threads, outside your code"));
        }
    }
    for group in &stacks.jvm_threads {
        lines.extend([String::new(), format!("thread {} of the JVM with pid {}", who(group, usize::MAX), group.pid)]);
        lines.extend(frames(group, "  "));
    }
    lines.extend(stacks.left_out.iter().skip(NOTES_IN_SUMMARY).map(|note| format!("left out: {note}")));
    lines.iter().map(|line| printable(line)).collect()
}

fn who(group: &StackGroup, most_ranges: usize) -> String {
    let name = group.script.as_ref().unwrap_or(&group.comm);
    match (&group.ranks[..], group.count) {
        ([], 1) => name.clone(),
        ([], count) => format!("{count} x {name}"),
        ([rank], _) => format!("rank {rank}"),
        (ranks, _) => format!("ranks {}", ranges(ranks, most_ranges)),
    }
}

fn which_helpers(helper: &StackGroup, group: &StackGroup) -> String {
    let owners = (!helper.ranks.is_empty() && helper.ranks != group.ranks).then(|| who(helper, RANGES_IN_SUMMARY));
    let count = if helper.count == 1 { "1 helper".into() } else { format!("{} helpers", helper.count) };
    count + &owners.map_or(String::new(), |owners| format!(" of {owners}"))
}

fn whereabouts(group: &StackGroup) -> String {
    let Some((first, others)) = group.nodes.split_first() else { return format!("pid {}", group.pid) };
    let example = if group.count > 1 { "such as " } else { "" };
    let mut text = format!("{example}pid {} on {first}", group.pid);
    if !others.is_empty() {
        text += &format!("; also on {}", others[..others.len().min(NODES_NAMED)].join(", "));
        if others.len() > NODES_NAMED {
            text += &format!(" and {} more", others.len() - NODES_NAMED);
        }
    }
    text
}

/// Such as `0,2-3`. The ranks are in order.
pub(super) fn ranges(ranks: &[u32], most: usize) -> String {
    let runs: Vec<&[u32]> = ranks.chunk_by(|&a, &b| b - a <= 1).collect();
    let text = |run: &&[u32]| match (run[0], run[run.len() - 1]) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    let shown = runs.iter().take(most).map(text).collect::<Vec<_>>().join(",");
    if runs.len() > most { format!("{shown},... ({} in all)", ranks.len()) } else { shown }
}

fn frame_shown(stack: &Stack) -> Option<&Frame> {
    stack.frames.first().or_else(|| stack.library_frames.iter().find(|frame| frame.line.is_some()))
}

/// Such as `train.py:18`. It may be empty.
pub fn place_of(stack: &Stack) -> String {
    let frame = frame_shown(stack);
    let place = frame.map_or(String::new(), |frame| source(frame, |file| file.rsplit('/').next().unwrap_or(file)));
    // A function of an earlier cell has no number, but the cell that has called it does.
    let cell = stack.frames.iter().find(|it| it.file.as_ref().is_some_and(|file| file.starts_with(Frame::CELL)));
    match cell.filter(|_| frame.is_some_and(|it| it.file.as_deref() == Some(Frame::EARLIER_CELL))) {
        Some(cell) => format!("{place}, from {}", source(cell, |file| file)),
        None => place,
    }
}

/// The library function that the user's code has called.
pub fn call_of(stack: &Stack) -> Option<String> {
    stack.call.as_deref().map(shortened)
}

fn shortened(function: &str) -> String {
    without_parameters(function).chars().take(60).collect()
}

fn row(who: String, group: &StackGroup, remark: Option<String>) -> [String; 4] {
    let stack = &group.stack;
    let function = frame_shown(stack).map(|frame| &frame.function).filter(|name| *name != "?");
    let call = match (&stack.call, function) {
        (_, Some(function)) if stack.moving => format!("running in {function}"),
        (_, None) if stack.moving => "running".into(),
        (Some(call), _) => call.clone(),
        (None, Some(function)) => format!("in {function}"),
        (None, None) => String::new(),
    };
    [who, place_of(stack), shortened(&call), remark.unwrap_or_default()]
}

/// A C++ name can have other brackets before those of its parameters.
fn without_parameters(name: &str) -> &str {
    let is_outside_template = |at: usize| name[..at].matches('<').count() <= name[..at].matches('>').count();
    let mut brackets = name.match_indices('(').map(|(at, _)| at);
    &name[..brackets.find(|&at| is_outside_template(at) && !name[at..].starts_with("(anonymous")).unwrap_or(name.len())]
}

fn source(frame: &Frame, shorten: fn(&str) -> &str) -> String {
    match (&frame.file, frame.line) {
        (Some(file), Some(line)) => format!("{}:{line}", shorten(file)),
        (Some(file), None) => shorten(file).to_owned(),
        (None, _) => frame.address.clone().unwrap_or_default(),
    }
}

fn table(rows: &[[String; 4]]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let (first, second, third) = (width(0), width(1), width(2));
    let line = |[who, place, call, remark]: &[String; 4]| {
        format!("{who:first$}   {place:second$}  {call:third$}  {remark}").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// Innermost first. The user's own are marked.
fn frames(group: &StackGroup, indent: &str) -> Vec<String> {
    let inside_package: fn(&str) -> &str = |file| file.rsplit("-packages/").next().unwrap_or(file);
    let named = group.stack.library_frames.iter().filter(|frame| frame.function != "?");
    let libraries = named.map(|it| format!("{indent}  {}  {}", it.function, source(it, inside_package)));
    let own = group.stack.frames.iter().map(|it| format!("{indent}> {}  {}", it.function, source(it, |file| file)));
    libraries.chain(own).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(ranks: &[u32], nodes: &[&str], line: u32, call: &str) -> StackGroup {
        let frame = Frame { file: Some("/home/ann/train.py".into()), line: Some(line), ..Frame::default() };
        StackGroup {
            ranks: ranks.into(),
            nodes: nodes.iter().map(|node| node.to_string()).collect(),
            stack: Stack { frames: vec![frame], call: Some(call.into()), ..Stack::default() },
            ..StackGroup::default()
        }
    }

    #[test]
    fn the_summary_starts_with_the_answer() {
        let odd = StackGroup { suspect: true, ..group(&[1], &["n2"], 18, "barrier") };
        let stacks =
            Stacks { groups: vec![odd, group(&[0, 2, 3], &["n1", "n2"], 20, "all_reduce")], ..Stacks::default() };
        let expected = [
            "rank 1 on n2   train.py:18  barrier     <- differs from the other 3",
            "ranks 0,2-3    train.py:20  all_reduce",
        ];
        assert_eq!(summary(&stacks), expected);
        assert_eq!(brief(&stacks).unwrap(), "Rank 1 on n2 differs from the others.");
    }

    #[test]
    fn only_the_parameters_are_cut_from_a_name() {
        for name in ["solve", "(anonymous namespace)::solve", "run<void (*)(int)>"] {
            assert_eq!(without_parameters(&format!("{name}(int (*)(), char)")), name);
        }
    }

    #[test]
    fn a_jobs_names_stay_text_and_its_ranks_take_one_short_line() {
        let every_other: Vec<u32> = (0..10_000).map(|rank| 2 * rank).collect();
        let stacks = Stacks { groups: vec![group(&every_other, &["n1"], 1, "\x1b[2J\n")], ..Stacks::default() };
        let lines = summary(&stacks);
        assert!(lines[0].starts_with("ranks 0,2,4,6,8,10,... (10000 in all)"), "{lines:?}");
        assert!(!lines.concat().contains(char::is_control) && !details(&stacks).concat().contains(char::is_control));
    }
}
