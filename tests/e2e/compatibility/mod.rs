//! What earlier releases stored still opens, and what their users' programs send is still answered. The recordings are
//! in `tests/fixtures/release-*`.

mod fields;
mod recordings;
mod socket;
mod stored;
pub mod versions;
