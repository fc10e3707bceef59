//! A job's pauses. Each has its own end, and the job is paused until the last of them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use detector_core::MonotonicTime;
use serde::{Deserialize, Serialize};

const MAX_PAUSES: usize = 1024;
const MAX_NAME_BYTES: usize = 64;

/// The pause without a name is kept under the empty one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pauses(BTreeMap<String, MonotonicTime>);

/// The name under which a pause of `job` holds the jobs inside and around it. Its end thus ends no pause of theirs.
pub fn name_for_relatives(job: &str, name: Option<&str>) -> String {
    let mut text = format!("for-{job}-{}", name.unwrap_or("pause"));
    text.truncate(text.floor_char_boundary(MAX_NAME_BYTES));
    text
}

impl Pauses {
    /// Starts or replaces a pause, or with no `until` ends it. `in_force` is the end of the job's present pause.
    pub fn changed(
        &self,
        name: Option<&str>,
        until: Option<MonotonicTime>,
        in_force: Option<MonotonicTime>,
        now: MonotonicTime,
    ) -> Result<Self> {
        ensure!(
            name.is_none_or(|it| (1..=MAX_NAME_BYTES).contains(&it.len())),
            "a pause's name has 1 to {MAX_NAME_BYTES} bytes"
        );
        let mut pauses = self.0.clone();
        // A release without named pauses has stored only the end.
        if pauses.is_empty() {
            pauses.extend(in_force.map(|end| (String::new(), end)));
        }
        let name = name.unwrap_or_default();
        pauses.retain(|other, end| other != name && *end > now);
        pauses.extend(until.map(|end| (name.to_owned(), end)));
        ensure!(pauses.len() <= MAX_PAUSES, "the job has {MAX_PAUSES} pauses, which is the limit: resume some");
        Ok(Self(pauses))
    }

    pub fn end(&self) -> Option<MonotonicTime> {
        self.0.values().max().copied()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|name| !name.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is a name, and the end of its pause or 0 to resume.
    fn end_after(in_force: Option<u64>, steps: &[(&str, u64)]) -> Option<u64> {
        let (mut pauses, mut end) = (Pauses::default(), in_force.map(MonotonicTime));
        for &(name, until) in steps {
            let (name, until) = (Some(name).filter(|it| !it.is_empty()), (until > 0).then_some(MonotonicTime(until)));
            pauses = pauses.changed(name, until, end, MonotonicTime(1)).unwrap();
            end = pauses.end();
        }
        end.map(|end| end.0)
    }

    #[test]
    fn a_pause_ends_only_by_its_own_name() {
        assert_eq!(end_after(None, &[("outer", 9), ("inner", 5), ("inner", 0)]), Some(9));
        assert_eq!(end_after(None, &[("a", 5), ("b", 9), ("b", 0)]), Some(5));
        assert_eq!(end_after(None, &[("a", 5), ("", 9), ("", 0), ("other", 0)]), Some(5));
        assert_eq!(end_after(Some(7), &[("a", 9), ("a", 0)]), Some(7));
    }

    #[test]
    fn one_without_a_name_replaces_the_last_such() {
        assert_eq!(end_after(None, &[("", 9), ("", 5)]), Some(5));
        assert_eq!(end_after(Some(7), &[("", 9), ("", 9), ("", 0)]), None);
    }
}
