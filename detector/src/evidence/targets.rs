//! Whether any process matches the policy's `target`.

use detector_client::policy::glob;

use super::interface::{Evidence, Findings, Listing, Subject};

pub struct Targets;

impl Evidence for Targets {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        if subject.targets.is_empty() {
            return;
        }
        findings.sample.target_seen = listing.any(listing.counted().next().is_some());
        let new = listing.processes.iter().filter(|process| process.is_new_target);
        findings.details.more_targets = new.map(|process| glob_for(&process.name)).collect();
    }
}

/// The kernel may have cut the name in the middle of a character.
fn glob_for(name: &str) -> String {
    match name.split_once(char::REPLACEMENT_CHARACTER) {
        Some((start, _)) => glob::escape(start) + "*",
        None => glob::escape(name),
    }
}
