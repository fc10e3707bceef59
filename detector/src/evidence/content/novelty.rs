//! Whether a job's event or line is new, or repeats an earlier one.

use std::hash::Hash;

use detector_core::MonotonicTime;

use super::clocks::Clocks;
use super::lines::Line;
use super::mask::{mask_figures, measurements, other_days};
use super::memory::Memory;

#[derive(Default)]
pub struct Novelty {
    seen: Memory<()>,
    clocks: Clocks,
}

impl Novelty {
    pub fn share_among(&mut self, job_count: usize) {
        self.seen.share_among(job_count, 1);
        self.clocks.share_among(job_count);
    }

    /// Also remembers it.
    pub fn is_new(&mut self, event: impl Hash) -> bool {
        self.seen.is_new(event)
    }

    /// The line must be without colours. Any change in `spelled_out`, which is a part of it, makes it new.
    pub fn is_new_line(&mut self, line: &Line, spelled_out: Option<&[u8]>) -> bool {
        let today = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date();
        let (masked, figures) = mask_figures(line.text, line.is_redrawn);
        let data = (other_days(line.text, today), measurements(line.text), spelled_out);
        let content = (line.header.identity, line.earlier_pieces, masked, data);
        let at = MonotonicTime(line.header.ns);
        let has_new_figure = !figures.is_empty() && !self.clocks.explain(&content, line.header.pid, &figures, at);
        self.seen.is_new(&content) || has_new_figure
    }
}
