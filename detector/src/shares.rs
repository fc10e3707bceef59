//! Gives each user or namespace a share of something scarce, so that none can shut out the others.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use crate::os::lock;

pub struct Shares<Holder> {
    permits: usize,
    /// Only those that are in use are kept.
    by_holder: Mutex<HashMap<Holder, Arc<Semaphore>>>,
}

impl<Holder: Eq + Hash> Shares<Holder> {
    pub fn with_permits(permits: usize) -> Self {
        Self { permits, by_holder: Mutex::default() }
    }

    pub fn of(&self, holder: Holder) -> Arc<Semaphore> {
        let mut by_holder = lock(&self.by_holder);
        by_holder.retain(|_, share| Arc::strong_count(share) > 1);
        by_holder.entry(holder).or_insert_with(|| Arc::new(Semaphore::new(self.permits))).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_holder_uses_up_only_its_own_share_and_is_forgotten_afterwards() {
        let shares = Shares::with_permits(1);
        let held = shares.of("a").try_acquire_owned().unwrap();
        assert_eq!(["a", "b"].map(|holder| shares.of(holder).available_permits()), [0, 1]);
        drop(held);
        shares.of("c");
        assert_eq!(lock(&shares.by_holder).len(), 1);
    }
}
