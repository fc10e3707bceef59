//! Tells a trickle of I/O from more than that.

use std::time::Duration;

use detector_core::MonotonicTime;

/// A trickle has at most this, averaged over `LONGEST_WINDOW` or half of the timeout.
const BYTES_PER_SECOND: f64 = 8192.0;
const LONGEST_WINDOW: Duration = Duration::from_secs(16);
/// What an event counts as, however small it is, so that a trickle has at most ten in a second.
pub const LEAST_BYTES_OF_EVENT: u64 = 800;

/// A leaky bucket.
#[derive(Default)]
pub struct Volume {
    capacity: f64,
    bytes: f64,
    updated: MonotonicTime,
}

impl Volume {
    pub fn configure(&mut self, timeout: Duration) {
        self.capacity = BYTES_PER_SECOND * (timeout / 2).min(LONGEST_WINDOW).as_secs_f64();
    }

    /// Returns whether there is now more than a trickle.
    pub fn add(&mut self, bytes: u64, at: MonotonicTime) -> bool {
        let drained = at.since(self.updated).as_secs_f64() * BYTES_PER_SECOND;
        let level = (self.bytes - drained).max(0.0) + bytes as f64;
        self.bytes = level.min(self.capacity);
        self.updated = self.updated.max(at);
        level > self.capacity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_high_rate_or_one_large_write_is_more_than_a_trickle() {
        let is_bulk = |bytes, every_ms: u64| {
            let mut volume = Volume::default();
            volume.configure(Duration::from_mins(10));
            (0..1000u64)
                .any(|step| volume.add(bytes, MonotonicTime::default() + Duration::from_millis(step * every_ms)))
        };
        assert_eq!([is_bulk(800, 200), is_bulk(800, 50)], [false, true]);
        assert_eq!([is_bulk(18_000, 10_000), is_bulk(200_000, 300_000)], [false, true]);
    }
}
