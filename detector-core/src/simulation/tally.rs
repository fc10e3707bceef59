//! Counts what has happened, to show that the simulation reaches what it claims to.

use std::collections::BTreeMap;
use std::fmt::{self, Debug, Display};

use super::facts::Kind;

pub struct Tally {
    pub jobs: usize,
    pub events: u64,
    /// Indexed by `Kind`.
    pub facts: [u64; Kind::ALL.len()],
    others: BTreeMap<String, u64>,
}

impl Default for Tally {
    fn default() -> Self {
        Self { jobs: 0, events: 0, facts: [0; Kind::ALL.len()], others: BTreeMap::new() }
    }
}

impl Tally {
    pub fn count(&mut self, what: &str) {
        *self.others.entry(what.into()).or_default() += 1;
    }

    pub fn count_one_of(&mut self, group: &str, which: impl Debug) {
        self.count(&format!("{group} {which:?}"));
    }

    pub fn of(&self, what: &str) -> u64 {
        self.others.get(what).copied().unwrap_or_default()
    }

    pub fn add(&mut self, other: Self) {
        self.jobs += other.jobs;
        self.events += other.events;
        for (sum, count) in self.facts.iter_mut().zip(other.facts) {
            *sum += count;
        }
        for (what, count) in other.others {
            *self.others.entry(what).or_default() += count;
        }
    }
}

impl Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{:>9} jobs\n{:>9} events", self.jobs, self.events)?;
        Kind::ALL.iter().zip(self.facts).try_for_each(|(kind, count)| writeln!(out, "{count:>9} fact {kind:?}"))?;
        self.others.iter().try_for_each(|(what, count)| writeln!(out, "{count:>9} {what}"))
    }
}
