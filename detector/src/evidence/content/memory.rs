//! What a job has done before, as hashes. What it has forgotten is new again, which is the safe side.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};

/// The hashes that the node's jobs share, and the least and the most that one gets, in each generation.
const NODE_CAPACITY: usize = 1 << 18;
const JOB_CAPACITY: (usize, usize) = (112, 3584);

/// When the newer generation is full the older is dropped, so whatever keeps recurring stays known.
#[derive(Default)]
pub struct Memory<V> {
    /// Keyed at random, so that no job can make two things collide.
    hasher: RandomState,
    newer: HashMap<u64, V>,
    older: HashMap<u64, V>,
    capacity: usize,
}

impl<V> Memory<V> {
    /// Each entry counts as `weight` hashes.
    pub fn share_among(&mut self, job_count: usize, weight: usize) {
        self.capacity = (NODE_CAPACITY / job_count.max(1)).clamp(JOB_CAPACITY.0, JOB_CAPACITY.1) / weight;
    }

    pub fn key(&self, event: impl Hash) -> u64 {
        self.hasher.hash_one(event)
    }

    pub fn get(&mut self, key: u64) -> Option<&mut V> {
        if !self.newer.contains_key(&key) {
            let value = self.older.remove(&key)?;
            self.insert(key, value);
        }
        self.newer.get_mut(&key)
    }

    pub fn insert(&mut self, key: u64, value: V) {
        if self.newer.len() >= self.capacity {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(key, value);
    }
}

impl Memory<()> {
    /// Also remembers it.
    pub fn is_new(&mut self, event: impl Hash) -> bool {
        let key = self.key(event);
        let is_new = self.get(key).is_none();
        if is_new {
            self.insert(key, ());
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_that_fits_is_known_and_a_longer_one_is_always_new() {
        for (length, new_in_second_turn) in [(3000, 0), (20_000, 20_000)] {
            let mut memory = Memory::default();
            memory.share_among(1, 1);
            let mut turn = || (0..length).filter(|event| memory.is_new(event)).count();
            assert_eq!([turn(), turn()], [length, new_in_second_turn]);
            assert!(memory.newer.len() + memory.older.len() <= 2 * JOB_CAPACITY.1);
        }
    }
}
