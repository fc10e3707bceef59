//! A job's chain of waits as text, for its owner alone.

use detector_client::protocol::{Cause, WaitLink};
use detector_client::text::printable;

use super::stacks::{RANGES_IN_SUMMARY, ranges};

pub const MAX_LINES: usize = 6;

/// A longer chain loses links after its first, since its start is the user's line and its end is the cause.
pub fn lines(chain: &[WaitLink], most: usize) -> Vec<String> {
    let left_out = if chain.len() > most { chain.len() - most + 1 } else { 0 };
    let shown = || chain.iter().take(1).chain(chain.iter().skip(1 + left_out));
    let who_width = shown().map(|link| who(link).chars().count()).max().unwrap_or(0);
    let place_width = shown().filter_map(|link| Some(link.place.as_ref()?.chars().count() + 2)).max().unwrap_or(0);
    let line = |link: &WaitLink| {
        let (place, mark) =
            (link.place.as_deref().unwrap_or_default(), if link.deadlock { "  <- deadlock" } else { "" });
        printable(&format!("{:who_width$}  {place:place_width$}{}{mark}", who(link), link.text))
    };
    let mut lines: Vec<String> = shown().map(line).collect();
    if left_out > 0 {
        lines.insert(1, format!("... and so on, through {left_out} more"));
    }
    lines
}

fn who(link: &WaitLink) -> String {
    let name = match (&link.ranks[..], link.process.as_str()) {
        ([], process) => process.into(),
        ([rank], "") => format!("rank {rank}"),
        ([rank], process) => format!("{process} of rank {rank}"),
        (ranks, _) => format!("ranks {}", ranges(ranks, RANGES_IN_SUMMARY)),
    };
    link.node.as_ref().map_or(name.clone(), |node| format!("{name} on {node}"))
}

/// The link that says most.
pub fn main_link(chain: &[WaitLink]) -> Option<&WaitLink> {
    chain
        .iter()
        .rev()
        .max_by_key(|link| (link.cause.weight(), link.deadlock))
        .filter(|link| link.cause != Cause::Unknown)
}

/// That link as a clause, if it is a fault or an obstacle.
pub fn finding(chain: &[WaitLink]) -> Option<String> {
    let is_deadlock = chain.iter().any(|link| link.deadlock);
    let link = main_link(chain).filter(|link| is_deadlock || link.cause.is_specific())?;
    Some(printable(&format!("{} {}{}", who(link), link.text, if is_deadlock { ", which is a deadlock" } else { "" })))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(process: &str, place: Option<&str>, text: &str) -> WaitLink {
        WaitLink { process: process.into(), place: place.map(String::from), text: text.into(), ..WaitLink::default() }
    }

    #[test]
    fn a_chain_is_a_table_with_its_deadlock_marked() {
        let chain = [
            link("python3", Some("job.py:4"), "waits for seq"),
            WaitLink { deadlock: true, ..link("seq", None, "waits") },
        ];
        assert_eq!(lines(&chain, 6), ["python3  job.py:4  waits for seq", "seq                waits  <- deadlock"]);
    }

    #[test]
    fn a_long_chain_keeps_its_start_and_its_end_and_stays_text() {
        let chain: Vec<WaitLink> = (0..10).map(|number| link("sh\x1b[2J\n", None, &number.to_string())).collect();
        let lines = lines(&chain, 6);
        assert_eq!(
            lines.iter().map(|line| line.rsplit(' ').next().unwrap()).collect::<Vec<_>>(),
            ["0", "more", "6", "7", "8", "9"]
        );
        assert!(lines[1].contains("5 more") && !lines.concat().contains(char::is_control));
    }
}
