//! The types that cross between the eBPF programs and the daemon. All are `repr(C)` without padding.
#![no_std]

pub mod activity;
mod calls;
pub mod contact;
mod layout;
mod names;
pub mod queue;
mod slot;
pub mod tap;

pub use calls::{CALLS_PER_ABI, Call, CallTable};
pub use layout::{Arguments, FEXIT_PROGRAMS, Layout, ancestry};
pub use names::{Comm, FILTER_WORDS, NameFilter, NameMatch, name_class};
pub use slot::{Failure, Slot, Stamp, Verb, slot_flag};

/// The deepest level, counted from the root, at which a watched cgroup is found. Its descendants may go deeper.
pub const MAX_CGROUP_LEVEL: u32 = 16;

/// Set in the map key of a v1 freezer cgroup, because IDs repeat between hierarchies.
pub const FREEZER_KEY_BIT: u64 = 1 << 63;

/// `O_APPEND | O_NOATIME`. Neither means anything on a socket, so together they mark iostall's own connections.
pub const OWN_SOCKET_FLAGS: u32 = 0o2000 | 0o1000000;

/// No helper has this number. The daemon replaces each call of it by one of the kernel's function `bpf_rdonly_cast`.
pub const CAST_PLACEHOLDER: u32 = 0x7fff_ca57;
