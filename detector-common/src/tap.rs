//! The tap: while it is open, the probes describe each of a job's events to the daemon, which looks for repeats in
//! them.

use crate::Comm;

pub const RING_BYTES: u32 = 1 << 20;
/// The most of one write that is sent.
pub const MAX_WRITE_BYTES: u64 = 64 * 1024;
/// What the first use of a mapped page is said to have moved. It can stand for any amount.
pub const MAPPED_BYTES: u64 = u32::MAX as u64;
/// The room for each of the two paths in a record of the kind `PATHS`.
pub const PATH_BYTES: usize = 256;
/// The room for a file's name in a record.
pub const FILE_NAME_BYTES: usize = 64;

/// The part of a job's slot that belongs to its tap.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tap {
    /// Set by the daemon: the activity bits of the events that it wants.
    pub listens: u32,
    /// Set by the daemon: how many bytes of the ring each budget may use. Zero closes the tap.
    pub allowed: u32,
    /// The two budgets: for the console, and for all else, so that a flood of data cannot crowd out a job's messages.
    pub spent: [u32; 2],
    /// The last counted I/O that was not described. It is taken to be new.
    pub opaque_ns: u64,
    /// Bytes sent and received that are not progress. They are added up until either reaches the limit.
    pub traffic: [u64; 2],
    pub traffic_limit: u64,
    /// The last output that a relay has sent.
    pub relayed_ns: u64,
    /// Set by the daemon: it changes with each period in which the traffic is counted. A contact is sent once in each.
    pub period: u32,
    /// Non-zero if a contact did not fit in the ring.
    pub lost_contact: u32,
    /// The name of the file of the last stamp, closed by a zero. Empty for a pipe, a terminal or a socket.
    pub file: [u8; FILE_NAME_BYTES],
}

impl Default for Tap {
    fn default() -> Self {
        Self {
            listens: 0,
            allowed: 0,
            spent: [0; 2],
            opaque_ns: 0,
            traffic: [0; 2],
            traffic_limit: 0,
            relayed_ns: 0,
            period: 0,
            lost_contact: 0,
            file: [0; _],
        }
    }
}

/// An event's activity bits, and above them the slots of up to three nested jobs that want to know more of it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Subscribers(pub u64);

impl Subscribers {
    pub const fn activity(self) -> u32 {
        self.0 as u16 as u32
    }

    /// Zero stands for no job.
    pub const fn slots(self) -> [u32; 3] {
        [(self.0 >> 16) as u16 as u32, (self.0 >> 32) as u16 as u32, (self.0 >> 48) as u32]
    }

    pub const fn is_empty(self) -> bool {
        self.0 >> 16 == 0
    }

    pub const fn is_full(self) -> bool {
        self.0 >> 48 != 0
    }

    #[must_use]
    pub const fn with(self, slot: u32) -> Self {
        Self((self.0 >> 16 << 32) | ((slot as u16 as u64) << 16) | (self.0 as u16 as u64))
    }
}

/// The start of each record in the ring. Its payload follows.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Header {
    pub ns: u64,
    pub subscribers: Subscribers,
    /// A hash of what was done, and to what. For text, of the file's name.
    pub identity: u64,
    /// Tells apart the files that a process writes text to, creates or renames.
    pub stream: u64,
    /// What a read or a `DATA` write has moved.
    pub bytes: u64,
    pub pid: u32,
    /// A `record_kind`.
    pub kind: u16,
    /// The bytes of the payload that are in use.
    pub length: u16,
    pub comm: Comm,
    /// The start of the file's name, closed by a zero.
    pub name: [u8; FILE_NAME_BYTES],
}

pub mod record_kind {
    /// The identity says it all: a read, a sync, or a change to a file.
    pub const OPERATION: u16 = 0;
    /// A change by path. The payload has two paths, each closed by a zero.
    pub const PATHS: u16 = 1;
    /// The payload has the arguments.
    pub const EXEC: u16 = 2;
    /// The payload has the start of a write.
    pub const TEXT: u16 = 3;
    pub const MORE_TEXT: u16 = 4;
    /// As `TEXT`, and the file holds nothing but this write.
    pub const FRESH_TEXT: u16 = 5;
    /// A write whose content is not sent: it is not text, is too long, or may not be read.
    pub const DATA: u16 = 6;
    /// As `OPERATION`, and the file has just been created.
    pub const CREATION: u16 = 7;
    /// As `OPERATION`, and the file has just been removed.
    pub const UNLINKING: u16 = 8;
    /// As `PATHS`, and the first of them has just been removed or renamed.
    pub const UNLINKING_PATHS: u16 = 9;
    /// The payload is a `Contact`. It is no I/O.
    pub const CONTACT: u16 = 10;
    /// As `OPERATION`, and the file has just got the name that the record has.
    pub const RENAMING: u16 = 11;
    /// The first question about the path in the payload.
    pub const LOOKUP: u16 = 12;
}

/// Where a system call has the arguments that tell whether it repeats an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Shape {
    /// That cannot be told, so the call is new.
    Opaque = 0,
    Read,
    /// The position is in argument 3.
    ReadAt,
    Write,
    WriteVector,
    Sendfile,
    Splice,
    Sync,
    /// The result is the descriptor.
    Open,
    ChangeFile,
    Path,
    TwoPaths,
    /// Each path follows the descriptor of the directory that it starts from.
    PathAt,
    TwoPathsAt,
    /// As the four before, for calls that take the first path away.
    Removal,
    Renaming,
    RemovalAt,
    RenamingAt,
    Lookup,
    LookupAt,
    /// As `Opaque`, but the result counts messages.
    Messages,
}

/// For each call number, its shape in a 64-bit process and in a 32-bit one.
pub type ShapeTable = [[Shape; 2]; crate::CALLS_PER_ABI];
