//! What a job waits for.
//!
//! `blocked` reads what each thread is blocked in, and `contacts` has what the probes have seen the job try. `ends` finds
//! who is at the other end of each, and `graph` puts it together. The evidence asks the graph whether the job waits for
//! something outside, and `chain` follows it from the user's line to its end, in `words`.

mod blocked;
mod chain;
mod contacts;
mod ends;
mod graph;
mod holders;
mod words;

pub use chain::{Chain, Place, PythonWait, Viewer, chains};
pub use contacts::{Contacts, Receipt, Source};
pub use graph::{Graph, LONGEST_LOOK, Member, Outsider, Task, speaks_for_job};
pub use holders::{Holder, Holders, Object, find_holders};
