//! What a job has done before, as hashes. What it has forgotten is new again, which is the safe side.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, RandomState};

/// The hashes that the node's jobs share, and the least and the most that one gets, in each generation.
const NODE_CAPACITY: usize = 1 << 18;
const JOB_CAPACITY: (usize, usize) = (112, 3584);

/// When the newer generation is full the older is dropped, so whatever keeps recurring stays known.
#[derive(Default)]
pub struct Memory {
    /// Keyed at random, so that no job can make two things collide.
    hasher: RandomState,
    newer: HashSet<u64>,
    older: HashSet<u64>,
    capacity: usize,
}

impl Memory {
    pub fn share_among(&mut self, job_count: usize) {
        self.capacity = (NODE_CAPACITY / job_count.max(1)).clamp(JOB_CAPACITY.0, JOB_CAPACITY.1);
    }

    /// Also remembers it.
    pub fn is_new(&mut self, event: impl Hash) -> bool {
        let hash = self.hasher.hash_one(event);
        if self.newer.contains(&hash) {
            return false;
        }
        let was_known = self.older.contains(&hash);
        if self.newer.len() >= self.capacity {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(hash);
        !was_known
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_that_fits_is_known_and_a_longer_one_is_always_new() {
        for (length, new_in_second_turn) in [(3000, 0), (20_000, 20_000)] {
            let mut memory = Memory::default();
            memory.share_among(1);
            let mut turn = || (0..length).filter(|event| memory.is_new(event)).count();
            assert_eq!([turn(), turn()], [length, new_in_second_turn]);
            assert!(memory.newer.len() + memory.older.len() <= 2 * JOB_CAPACITY.1);
        }
    }
}
