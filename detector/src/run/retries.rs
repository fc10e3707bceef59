//! Whether `run --retries` starts a stalled command again.

use std::time::Duration;

use detector_client::protocol::{Reason, Report};

/// This many attempts in a row without progress end the retries. A hang at the start is often just bad luck.
const FRUITLESS_ATTEMPTS: u32 = 3;

/// How far an attempt got.
#[derive(PartialEq)]
pub enum Stall {
    /// It has a `progress` pattern, and this line was the last to match.
    AfterLine(String),
    /// Within half a timeout of its start, or before its first output or match.
    AtStart,
    Later,
}

impl Stall {
    /// `lasted` is from the attempt's start to its verdict.
    pub fn of(report: &Report, lasted: Duration) -> Self {
        let progressed = lasted.as_secs_f64() - report.idle_seconds;
        match (report.reason, report.output.as_ref().and_then(|output| output.last_match.clone())) {
            (Reason::NoProgress, Some(line)) => Self::AfterLine(line),
            (Reason::NoProgress | Reason::FailedToStart, _) => Self::AtStart,
            _ if progressed < report.timeout_seconds / 2.0 => Self::AtStart,
            _ => Self::Later,
        }
    }
}

pub struct Attempts {
    number: u32,
    most: u32,
    fruitless: u32,
    last: Option<Stall>,
}

impl Attempts {
    pub fn new(retries: u16) -> Self {
        Self { number: 1, most: u32::from(retries) + 1, fruitless: 0, last: None }
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    /// Returns whether to start another, and what to tell the user.
    pub fn after(&mut self, stall: Option<Stall>, may_retry: bool) -> (bool, Option<String>) {
        let is_fruitless =
            stall == Some(Stall::AtStart) || (matches!(stall, Some(Stall::AfterLine(_))) && stall == self.last);
        self.fruitless = if is_fruitless { self.fruitless + 1 } else { 0 };
        self.last = stall;
        let why_not = match self.most {
            1 => return (false, None),
            most if self.number == most => format!("all {most} attempts have stalled"),
            _ if !may_retry => "it was interrupted, or its processes have outlived the kill".into(),
            _ if self.fruitless >= FRUITLESS_ATTEMPTS => {
                format!("{FRUITLESS_ATTEMPTS} attempts in a row have made no progress")
            }
            most => {
                self.number += 1;
                return (true, Some(format!("starting the command again: attempt {} of {most}", self.number)));
            }
        };
        (false, Some(format!("the command is not started again, because {why_not}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `s` stalls at the start, `l` later, and a digit after that line.
    fn attempts_made(stalls: &str) -> u32 {
        let mut attempts = Attempts::new(stalls.len() as u16 - 1);
        let stall = |letter| match letter {
            's' => Stall::AtStart,
            'l' => Stall::Later,
            line => Stall::AfterLine(String::from(line)),
        };
        assert!(stalls.chars().any(|letter| !attempts.after(Some(stall(letter)), true).0));
        attempts.number()
    }

    #[test]
    fn only_attempts_that_get_nowhere_end_early() {
        assert_eq!(["llllll", "ssssss", "sslssl", "123456", "122222", "s"].map(attempts_made), [6, 3, 6, 6, 5, 1]);
    }
}
