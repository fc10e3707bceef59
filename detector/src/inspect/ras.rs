//! Asks NCCL's RAS listener which ranks are behind. The counts are of launches, so some hangs show no rank.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_client::protocol::RankBehind;
use nix::sched::{CloneFlags, setns};
use serde::Deserialize;

use super::confine::{Account, belongs_to};
use crate::evidence::RasListener;
use crate::process::namespace_ids;

const MAX_ANSWER_BYTES: u64 = 32 << 20;
const MAX_LINE_BYTES: u64 = 256;
const MAX_RANKS: usize = 64;
const MAX_NAME_CHARACTERS: usize = 64;

#[derive(Deserialize)]
struct Status {
    communicators: Vec<Communicator>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Communicator {
    size: u32,
    ranks: Vec<Rank>,
    missing_ranks: Vec<Rank>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rank {
    rank: u32,
    host: String,
    pid: u32,
    collective_counts: BTreeMap<String, u64>,
}

pub fn ask(listener: RasListener, pids: &[u32], user: u32, within: Duration) -> Result<Vec<RankBehind>> {
    ensure!(belongs_to(listener.pid, user) == Some(true), "its listener is another user's");
    // NCCL knows a process by its ID in its own namespace.
    let own: BTreeSet<u32> = pids.iter().filter_map(|&pid| namespace_ids(pid)?.pop()?.try_into().ok()).collect();
    let network = File::open(format!("/proc/{}/ns/net", listener.pid))?;
    if network.metadata()?.ino() != std::fs::metadata("/proc/self/ns/net")?.ino() {
        setns(network, CloneFlags::CLONE_NEWNET).context("the inspector cannot enter the job's network")?;
    }
    Account::of(user, [listener.pid])?.assume()?;

    let status = query(TcpStream::connect_timeout(&listener.address, within)?, within)?;
    let mut ranks = status.communicators.iter().flat_map(|it| &it.ranks).peekable();
    ensure!(ranks.peek().is_none() || ranks.any(|rank| own.contains(&rank.pid)), "the answer is about another job");
    Ok(behind(&status))
}

fn query(connection: TcpStream, within: Duration) -> Result<Status> {
    // NCCL needs the rest of the time to answer for the ranks that have not.
    let timeout = format!("TIMEOUT {}", (within.as_secs() / 2).max(1));
    let mut answers = BufReader::new(&connection);
    for (command, expected) in [("CLIENT PROTOCOL 2", "SERVER PROTOCOL"), (&timeout, "OK"), ("SET FORMAT json", "OK")] {
        (&connection).write_all(format!("{command}\n").as_bytes())?;
        let mut answer = String::new();
        answers.by_ref().take(MAX_LINE_BYTES).read_line(&mut answer)?;
        ensure!(answer.starts_with(expected), "NCCL does not take {command}: that needs 2.28.7 or later");
    }
    (&connection).write_all(b"VERBOSE STATUS\n")?;
    let mut documents = serde_json::Deserializer::from_reader(answers.take(MAX_ANSWER_BYTES)).into_iter();
    documents.next().and_then(Result::ok).context("NCCL's answer makes no sense")
}

/// A rank that holds one communicator up makes others late in theirs, so each is listed once, and the furthest first.
fn behind(status: &Status) -> Vec<RankBehind> {
    let mut found = Vec::new();
    let short = |name: &str| name.chars().take(MAX_NAME_CHARACTERS).collect::<String>();
    for Communicator { size, ranks, missing_ranks } in &status.communicators {
        let entry = |it: &Rank| RankBehind {
            rank: it.rank,
            size: *size,
            host: short(&it.host),
            pid: it.pid,
            ..RankBehind::default()
        };
        found.extend(missing_ranks.iter().map(entry));
        let mut most: BTreeMap<&str, u64> = BTreeMap::new();
        for (collective, &count) in ranks.iter().flat_map(|rank| &rank.collective_counts) {
            most.entry(collective).and_modify(|most| *most = count.max(*most)).or_insert(count);
        }
        // Where ranks have called different collectives, each lacks one and none is behind.
        let total = |rank: &Rank| rank.collective_counts.values().map(|&count| u128::from(count)).sum::<u128>();
        let (lowest, highest) = (ranks.iter().map(total).min(), ranks.iter().map(total).max());
        for rank in ranks.iter().filter(|rank| Some(total(rank)) == lowest && lowest < highest) {
            let launched = |collective: &str| rank.collective_counts.get(collective).copied().unwrap_or(0);
            let Some((&collective, &most_launched)) = most.iter().max_by_key(|(it, most)| **most - launched(it)) else {
                continue;
            };
            found.push(RankBehind {
                collective: Some(short(collective)),
                launched: launched(collective),
                most_launched,
                ..entry(rank)
            });
        }
    }
    found.sort_by_key(|it| (it.collective.is_some(), std::cmp::Reverse((it.most_launched - it.launched, it.size))));
    let mut seen = BTreeSet::new();
    found.retain(|it| seen.insert((it.host.clone(), it.pid, if it.pid == 0 { it.rank } else { 0 })));
    found.truncate(MAX_RANKS);
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each rank has its counts of `AllReduce` and of `Broadcast`.
    fn ranks_behind(counts: &[(u64, u64)]) -> Vec<(u32, u64, u64)> {
        let rank = |(rank, (all_reduce, broadcast))| json!({"rank": rank, "pid": 100 + rank, "collective_counts": {"AllReduce": all_reduce, "Broadcast": broadcast}});
        let ranks: Vec<_> = (0u32..).zip(counts.iter().copied()).map(rank).collect();
        let status = serde_json::from_value(json!({"communicators": [{"ranks": ranks}, {"ranks": ranks}]})).unwrap();
        behind(&status).iter().map(|it| (it.rank, it.launched, it.most_launched)).collect()
    }

    #[test]
    fn only_the_ranks_that_have_launched_least_are_behind() {
        assert_eq!(ranks_behind(&[(9, 1), (7, 1), (8, 1)]), [(1, 7, 9)]);
        assert_eq!(ranks_behind(&[(9, 1), (9, 1)]), []);
        assert_eq!(ranks_behind(&[(9, 1), (9, 1), (8, 2)]), []);
    }
}
