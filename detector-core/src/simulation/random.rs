//! The simulation's only source of chance. It is written out here, so that no new version of a crate changes a seed.

use std::time::Duration;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        Duration::from_nanos(self.next() % (longest.as_nanos() as u64 + 1))
    }

    /// Between `low` and `high` percent of `whole`.
    pub fn share(&mut self, whole: Duration, low: u32, high: u32) -> Duration {
        whole * low / 100 + self.up_to(whole * (high - low) / 100)
    }

    /// How long something takes that is usually quick.
    pub fn delay(&mut self) -> Duration {
        let longest = self.pick(&[2, 2, 2, 2, 2, 20, 20, 400]);
        self.up_to(Duration::from_millis(longest))
    }
}
