//! Judges what the cores do by what the jobs truly did. It reads only the facts and the policies, never a core's state
//! or logic. Its rules are the promises of `docs/safeguards.md`.

mod liveness;
mod reasons;
mod safety;

pub use liveness::{Audit, audit};
pub use reasons::report_fits;
pub use safety::{Accusation, may_follow_signal, may_kill, may_touch, race_window};
