//! Judges what the cores do by what the jobs truly did. It reads only the facts and the policies, and uses none of
//! the core's logic. Its rules are the promises of `docs/verdicts.md`.

mod lines;
mod liveness;
mod orders;
mod reasons;
mod repeats;
mod safety;

pub use lines::{fatal_line_is_heeded, time_for_fatal_line};
pub use liveness::{Audit, audit};
pub use orders::{may_decline, may_obey};
pub use reasons::report_fits;
pub use repeats::{idle_notice_fits, notice_fits, repeats_are_noticed_in_time};
pub use safety::{Accusation, may_follow_signal, may_kill, may_touch, race_window};

/// What the oracle can object to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// A signal or a kill that must not happen.
    WrongKill,
    /// The owner is told of such a kill and the actions run, even if it is withdrawn later.
    WrongVerdict,
    /// A report names something that has not happened.
    WrongReport,
    MissedHang,
}
