//! What the last release sends, stores and expects still works. Most modules play back recordings from
//! `tests/fixtures/release-0.1`; `with_release` runs the released programs themselves.

mod fields;
pub mod node_messages;
mod recordings;
mod socket;
mod stored;
mod with_release;
