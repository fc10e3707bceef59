//! A job's own RDMA traffic, from the packet sequence numbers of the queue pairs that the kernel lists.

use std::collections::HashMap;

use anyhow::Context;
use detector_core::Reading;

use super::netlink::{self, Creator, QueuePair};
use crate::process;

/// Sequence numbers have 24 bits.
const SEQUENCE_NUMBERS: u32 = 1 << 24;

/// The sequence numbers of the job's queue pairs at the previous call, by device and number.
#[derive(Default)]
pub struct QueuePairs(HashMap<(u32, u32), [u32; 2]>);

impl QueuePairs {
    /// The packets sent and received, as a lower bound: the numbers wrap within seconds on a fast link, and a queue
    /// pair counts only from its second call.
    pub fn packets_since_last(&mut self, pids: &[u32]) -> Reading<u64> {
        let all = netlink::queue_pairs().context("cannot list the RDMA queue pairs");
        all.map(|all| self.advance(of_job(all, pids))).into()
    }

    fn advance(&mut self, pairs: Vec<QueuePair>) -> u64 {
        let now = pairs.into_iter().map(|pair| ((pair.device, pair.number), pair.sequence_numbers)).collect();
        let before = std::mem::replace(&mut self.0, now);
        let moves = self.0.iter().filter_map(|(key, now)| Some(before.get(key)?.iter().zip(now))).flatten();
        moves.map(|(&before, &now)| u64::from(distance(before, now))).sum()
    }
}

fn of_job(mut pairs: Vec<QueuePair>, pids: &[u32]) -> Vec<QueuePair> {
    let mut is_in_job = HashMap::new();
    pairs.retain(|pair| match pair.creator {
        Creator::Kernel => false,
        Creator::Thread(tid) => *is_in_job.entry(tid).or_insert_with(|| pids.contains(&process_of(tid))),
        // It may be this job's, and to miss its traffic could kill a healthy job.
        Creator::EndedThread => true,
    });
    pairs
}

/// Libraries such as NCCL create their queue pairs in threads of their own.
fn process_of(tid: u32) -> u32 {
    process::status(format!("/proc/{tid}")).map_or(tid, |status| status.tgid as u32)
}

/// The shorter way round, since a sender that retries for ever keeps stepping back by a few packets.
fn distance(before: u32, now: u32) -> u32 {
    let forward = now.wrapping_sub(before) % SEQUENCE_NUMBERS;
    forward.min(SEQUENCE_NUMBERS - forward)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(number: u32, sequence_numbers: [u32; 2]) -> QueuePair {
        QueuePair { device: 0, number, creator: Creator::Kernel, sequence_numbers }
    }

    #[test]
    fn packets_are_counted_from_the_second_sight_of_a_pair() {
        let mut pairs = QueuePairs::default();
        assert_eq!(pairs.advance(vec![pair(1, [100, 200])]), 0);
        assert_eq!(pairs.advance(vec![pair(1, [110, 205]), pair(2, [9000, 0])]), 15);
        assert_eq!(pairs.advance(vec![pair(2, [9000, 0])]), 0);
    }

    #[test]
    fn neither_a_wrap_nor_a_retry_is_a_flood() {
        assert_eq!((distance(SEQUENCE_NUMBERS - 2, 3), distance(10, 7)), (5, 3));
    }

    #[test]
    fn a_pair_belongs_to_the_process_of_the_thread_that_made_it() {
        let found = std::thread::spawn(|| {
            let own = Creator::Thread(nix::unistd::gettid().as_raw() as u32);
            let creators = [Creator::Kernel, own, Creator::Thread(u32::MAX), Creator::EndedThread];
            let pairs = (0..).zip(creators).map(|(number, creator)| QueuePair { creator, ..pair(number, [0, 0]) });
            of_job(pairs.collect(), &[std::process::id()])
        });
        assert_eq!(found.join().unwrap().iter().map(|pair| pair.number).collect::<Vec<_>>(), [1, 3]);
    }
}
