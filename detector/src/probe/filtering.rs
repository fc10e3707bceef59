//! Which processes and files count for a job. The probes know only the processes' short names, and the tap does the rest.

use std::sync::Arc;

use detector_client::policy::Policy;
use detector_client::policy::glob::{self, Globs};
use detector_common::NameFilter;
use detector_common::tap::FILE_NAME_BYTES;

use super::names::{self, DEFAULT_IGNORE};
use crate::frameworks;
use crate::process_name::ProcessName;

/// What a process is to its job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// Its I/O is progress, and its processor time is work.
    Counted,
    /// Only its processor time counts, since the job has a `target` that it does not match.
    NotTarget,
    /// Both count only when they are heavy.
    Monitor,
    Ignored,
}

#[derive(Clone, Default)]
pub struct Filtering {
    never_progress: Arc<Vec<&'static str>>,
    filter: Option<Arc<NameFilter>>,
    default_ignore: bool,
    discounts_monitors: bool,
    /// Those that apply to scripts and files too.
    ignore: Globs,
    target: Globs,
    /// Processes that enter the job's PID namespace from outside do not count.
    pub excludes_visitors: bool,
}

impl Filtering {
    pub(super) fn new(
        policy: &Policy,
        filter: Option<Arc<NameFilter>>,
        never_progress: Arc<Vec<&'static str>>,
        excludes_visitors: bool,
    ) -> Self {
        Self {
            never_progress,
            filter,
            default_ignore: policy.default_ignore,
            discounts_monitors: policy.default_ignore && !policy.counts_monitors,
            ignore: Globs::of(&Vec::from_iter(policy.ignore.iter().filter(|it| glob::is_specific(it)).cloned())),
            target: Globs::of(&policy.target),
            excludes_visitors,
        }
    }

    pub fn has_target(&self) -> bool {
        !self.target.is_empty()
    }

    /// Whether some I/O that the probes stamp may not count.
    pub fn needs_tap(&self) -> bool {
        self.discounts_monitors || !self.ignore.is_empty() || self.has_target()
    }

    /// The test that the probes make.
    pub fn probes_count(&self, short_name: &str) -> bool {
        let is_target = || self.filter.as_ref().is_some_and(|it| it.matches(&names::comm(short_name)).target != 0);
        !self.probes_ignore(short_name) && (!self.has_target() || is_target())
    }

    fn probes_ignore(&self, short_name: &str) -> bool {
        self.never_progress.contains(&short_name)
            || (self.default_ignore && DEFAULT_IGNORE.contains(&short_name))
            || self.filter.as_ref().is_some_and(|filter| filter.matches(&names::comm(short_name)).ignore != 0)
    }

    pub fn standing_of(&self, name: &ProcessName) -> Standing {
        if self.probes_ignore(&name.short) || name.matches(&self.ignore) {
            Standing::Ignored
        } else if self.has_target() && self.is_target(name) {
            Standing::Counted
        } else if self.discounts_monitors && name.matches(&frameworks::known().monitors) {
            Standing::Monitor
        } else if self.has_target() {
            Standing::NotTarget
        } else {
            Standing::Counted
        }
    }

    fn is_target(&self, name: &ProcessName) -> bool {
        // Without its arguments, it may be any of the targets that have this short name.
        let may_be_one = !name.has_arguments() && self.probes_count(&name.short);
        let room = crate::process_name::SHORT_NAME_BYTES;
        may_be_one || name.matches_loosely(&self.target) || self.target.matches_kept(&name.short, room)
    }

    /// Whether a launcher's process is one whose light use of the processor is housekeeping.
    pub fn is_rendezvous(&self, short_name: &str) -> bool {
        self.discounts_monitors && frameworks::known().rendezvous.iter().any(|name| name == short_name)
    }

    /// `name` is without its folder, and as long as a record has it.
    pub fn ignores_file(&self, name: &str) -> bool {
        let is_in = |globs: &Globs| globs.matches_kept(name, FILE_NAME_BYTES - 1);
        !name.is_empty() && (is_in(&self.ignore) || (self.discounts_monitors && is_in(&frameworks::known().files)))
    }
}
