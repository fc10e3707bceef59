//! The keys that have been `set` for a job since it started. Its lead makes each change, and the other nodes copy it.

use std::collections::BTreeMap;

use detector_client::policy::{Key, Settings};
use serde::{Deserialize, Serialize};

/// Microseconds on the wall clock. It only orders changes, and measures nothing.
pub type ChangeTime = i64;

/// It holds no programs, since no node takes one from another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    pub set: Settings,
    /// What root has set, even where the owner has set another value since. The site's limits allow that much.
    pub set_by_root: Settings,
    /// By the key's name. A counter would start again on a lead that has lost its state.
    set_at: BTreeMap<String, ChangeTime>,
}

impl Changes {
    pub fn add(&mut self, settings: &Settings, is_from_root: bool, now: ChangeTime) {
        let settings = settings.only(|key| !key.is_action());
        self.set.update(&settings);
        if is_from_root {
            self.set_by_root.update(&settings);
        }
        for (key, _) in settings.iter() {
            // The clock may have been set back.
            self.set_at.insert(key.name().into(), now.max(self.time_of(key).saturating_add(1)));
        }
    }

    /// Zero for a key that has never been set.
    pub fn time_of(&self, key: Key) -> ChangeTime {
        self.set_at.get(key.name()).copied().unwrap_or_default()
    }

    /// The keys that were set later here than in `other`.
    pub fn later_than(&self, other: &Self) -> Settings {
        self.set.only(|key| self.time_of(key) > other.time_of(key))
    }

    /// Nothing is undone by a copy that comes late, or from a lead that has missed a change.
    pub fn merge(&mut self, other: &Self) {
        let later = other.later_than(self);
        self.set.update(&later);
        self.set_by_root.update(&other.set_by_root.only(|key| later.has(key)));
        for (key, _) in later.iter() {
            self.set_at.insert(key.name().into(), other.time_of(key));
        }
    }

    /// Their times stay, so that a copy of the same changes does not bring them back.
    pub fn forget(&mut self, keys: &Settings) {
        self.set = self.set.only(|key| !keys.has(key));
        self.set_by_root = self.set_by_root.only(|key| !keys.has(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_value_of_each_key_holds_in_whatever_order_the_copies_come() {
        let parse = |text| Settings::parse(text).unwrap();
        let mut lead = Changes::default();
        // The clock goes back between the first two.
        let copies = [("timeout=1h,grace=1s", 50), ("timeout=2h", 40), ("grace=2s", 60)].map(|(text, now)| {
            lead.add(&parse(text), false, now);
            lead.clone()
        });
        for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
            let mut follower = Changes::default();
            for index in order {
                follower.merge(&copies[index]);
            }
            assert_eq!(follower.set, parse("timeout=2h,grace=2s"), "{order:?}");
        }

        let mut new_lead = Changes::default();
        new_lead.add(&parse("grace=3s"), false, 70);
        lead.merge(&new_lead);
        assert_eq!(lead.set, parse("timeout=2h,grace=3s"));
        assert_eq!(lead.later_than(&new_lead), parse("timeout=2h"));
    }
}
