//! What is known of a job from its processes, and of the node from its mounts. `content` has what is in its I/O.
//!
//! Each kind of evidence is one module that implements [`Evidence`] and fills its own readings in the sample. Some
//! reads of `/proc` wait for locks that a task stuck on a dead file system holds, so a sample needs its own thread.

mod async_io;
pub mod content;
mod interface;
mod launchers;
mod mappings;
pub mod mounts;
mod names;
mod output;
mod processes;
mod skipped_calls;
mod threads;
mod work;

pub use interface::{
    Buffer, Details, Evidence, Findings, Listing, OtherNodes, Resource, Subject, Surroundings, WorkDetails,
};
pub use work::{RasListener, check_nvml, print_gpu_readings};

use detector_core::{MonotonicTime, Sample};

use crate::os;

/// The kinds of evidence for one job, with what each keeps from one sample to the next.
pub struct Sampler(Vec<Box<dyn Evidence>>);

impl Default for Sampler {
    fn default() -> Self {
        Self(vec![
            Box::new(names::Names),
            Box::new(launchers::RunningLaunchers),
            Box::new(output::PastOutput),
            Box::new(mappings::Mappings::default()),
            Box::new(async_io::AsyncRings),
            Box::new(skipped_calls::SkippedCalls::default()),
            Box::new(threads::Threads::default()),
            Box::new(work::Working::default()),
        ])
    }
}

impl Sampler {
    /// `extra` is evidence that only the job's scheduler can read.
    pub fn sample(
        &mut self,
        subject: &Subject,
        mut extra: Option<Box<dyn Evidence>>,
        ordered: MonotonicTime,
    ) -> Findings {
        let started = os::now();
        let listing = processes::list(subject);
        let mut findings = Findings { sample: Sample::empty(ordered), details: Details::default() };
        for kind in &mut self.0 {
            kind.read(subject, &listing, &mut findings);
        }
        // The cost spaces out the routine samples, which read no extra evidence.
        findings.sample.cost = os::now().since(started);
        for kind in extra.iter_mut() {
            kind.read(subject, &listing, &mut findings);
        }
        findings
    }
}
