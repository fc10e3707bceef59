//! For a part of a job that should have processes on this node. If none can be found, they may be running elsewhere on
//! it, and the node must not pass for one on which the job is silent.

use detector_core::Reading;

use crate::evidence::{Evidence, Findings, Listing, Subject};

/// With the explanation for when the job's cgroup is missing or empty.
pub struct MustHaveProcesses(pub &'static str);

impl Evidence for MustHaveProcesses {
    fn read(&mut self, _: &Subject, listing: &Listing, findings: &mut Findings) {
        if listing.processes.is_empty() {
            findings.sample.is_being_prepared = Reading::Unknown(self.0.into());
        }
    }
}
