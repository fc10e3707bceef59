//! The record of one seed: all that each core was told and answered, among the facts.

use std::fmt::{self, Display};

use super::facts::Fact;
use super::run::RunId;
use crate::{Effect, Event, MonotonicTime, NodeConfig, ProbeCoverage};

#[allow(clippy::large_enum_variant, reason = "nearly all entries are the largest kind")]
pub enum Entry {
    Boot { now: MonotonicTime, node: usize, config: NodeConfig, coverage: ProbeCoverage, disarmed: bool },
    Handled { now: MonotonicTime, node: usize, event: Event, effects: Vec<Effect> },
    Fact { run: RunId, fact: Fact },
}

impl Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Boot { now, node, config, coverage, disarmed } => {
                write!(out, "{} node {node} starts with {config:?}, {coverage:?}, disarmed: {disarmed}", now.0)
            }
            Self::Handled { now, node, event, effects } => {
                write!(out, "{} node {node} <- {event:?}", now.0)?;
                effects.iter().try_for_each(|effect| write!(out, "\n{} node {node} -> {effect:?}", now.0))
            }
            Self::Fact { run, fact: Fact { kind, node, from, to } } => {
                write!(out, "{} fact of JobId({run}): {kind:?} on node {node:?} until {}", from.0, to.0)
            }
        }
    }
}
