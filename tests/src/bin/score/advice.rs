//! What a user types on top of a policy, and how it is found in a warning.

use std::fmt;

/// A policy setting such as `--timeout=1m`, or a variable such as `GFORTRAN_UNBUFFERED_ALL=y`.
pub struct Typed {
    pub key: String,
    pub value: String,
}

impl Typed {
    /// `None` unless the warning has exactly one thing in backticks, and that is a `KEY=VALUE`.
    pub fn from_warning(warning: &str) -> Option<Self> {
        let [_, quoted, _] = warning.split('`').collect::<Vec<_>>()[..] else { return None };
        let (key, value) = quoted.trim_start_matches('-').split_once('=')?;
        let is_name = !key.is_empty() && key.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
        is_name.then(|| Self { key: key.into(), value: value.into() })
    }

    pub fn is_variable(&self) -> bool {
        !self.key.contains(char::is_lowercase)
    }
}

impl fmt::Display for Typed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}={}", self.key, self.value)
    }
}
