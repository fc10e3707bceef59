//! What the processes' full names show that the probes cannot see: which match `target`, are relays, or do not count.

use detector_client::policy::glob;

use super::interface::{Evidence, Findings, Listing, Process, Subject};
use crate::frameworks;
use crate::probe::Standing;

pub struct Names;

impl Evidence for Names {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let Findings { sample, details } = findings;
        let says_more = |it: &&Process| it.name.script().is_some() || it.standing != Standing::Counted;
        details.names = listing.processes.iter().filter(says_more).map(|it| (it.pid, it.name.clone())).collect();
        let is_relay = |it: &Process| !it.is_ignored() && it.name.matches(&frameworks::known().relays);
        details.has_relay = listing.processes.iter().any(is_relay);
        if subject.filtering.has_target() {
            sample.target_seen = listing.any(listing.counted().next().is_some());
            let unseen = listing.counted().filter(|process| !subject.filtering.probes_count(&process.name.short));
            details.more_targets = unseen.map(|process| glob_for(&process.name.short)).collect();
        }
    }
}

/// The kernel may have cut the name in the middle of a character.
fn glob_for(name: &str) -> String {
    match name.split_once(char::REPLACEMENT_CHARACTER) {
        Some((start, _)) => glob::escape(start) + "*",
        None => glob::escape(name),
    }
}
