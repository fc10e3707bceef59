//! One call of `Job::handle`: its time, its node, and what it asks for.

use crate::{JobEffect, MonotonicTime, NodeView};

pub struct Step<'a> {
    pub node: &'a NodeView<'a>,
    pub now: MonotonicTime,
    output: Output,
}

/// What one event makes a job want of the daemon and of its node.
#[derive(Clone, Debug, Default)]
pub struct Output {
    pub effects: Vec<JobEffect>,
    /// It needs a node check that begins at this time or later.
    pub check_node_after: Option<MonotonicTime>,
    pub wakes_probes: bool,
    /// It has something to do at this time, which may be before the next routine scan.
    pub next_step: Option<MonotonicTime>,
}

impl Output {
    pub fn is_empty(&self) -> bool {
        self.effects.is_empty() && self.check_node_after.is_none() && !self.wakes_probes && self.next_step.is_none()
    }
}

impl<'a> Step<'a> {
    pub fn new(node: &'a NodeView<'a>, now: MonotonicTime) -> Self {
        Self { node, now, output: Output::default() }
    }

    pub fn emit(&mut self, effect: JobEffect) {
        self.output.effects.push(effect);
    }

    pub fn again_by(&mut self, at: MonotonicTime) {
        self.output.next_step = Some(self.output.next_step.map_or(at, |next| next.min(at)));
    }

    pub fn request_node_check(&mut self, after: MonotonicTime) {
        self.output.check_node_after = self.output.check_node_after.max(Some(after));
    }

    pub fn wake_probes(&mut self) {
        self.output.wakes_probes = true;
    }

    pub fn into_output(self) -> Output {
        self.output
    }
}
