//! The text of a job that has patterns. The probes cut each write into cells, and push those onto one of two queues
//! that are the job's own. In a full queue a new cell overwrites the oldest.

/// A job's queues: for the console, and for its files, so that a flood of data cannot crowd out its messages.
pub const QUEUES_PER_JOB: usize = 2;
pub const CELL_TEXT_BYTES: usize = 56;

/// A piece of one write.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Cell {
    /// With `core`, it tells which write the cell belongs to. The cells of writes on different cores may alternate.
    pub ns: u64,
    /// A hash of the file's inode.
    pub stream: u32,
    /// A hash of the file's name.
    pub identity: u32,
    pub pid: u32,
    pub core: u16,
    /// `cell_flag` bits.
    pub flags: u8,
    /// The bytes of `text` that are in use.
    pub length: u8,
    pub text: [u8; CELL_TEXT_BYTES],
}

pub mod cell_flag {
    /// On a write's first cell: the write before it on this file is known to have ended its line.
    pub const STARTS_LINE: u8 = 1 << 0;
    /// On a write's first cell: the file holds nothing but this write.
    pub const FRESH: u8 = 1 << 1;
    /// The write ends with this cell.
    pub const LAST: u8 = 1 << 2;
    /// The cell has no text. It stands for something that was written to the file and not queued.
    pub const GAP: u8 = 1 << 3;
    /// The file is `/dev/null`.
    pub const DISCARDED: u8 = 1 << 4;
    /// The write begins with this cell.
    pub const FIRST: u8 = 1 << 5;
}

/// The part of a job's slot that belongs to its queues.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Queues {
    /// The last write that may have been text, and was not queued whole.
    pub unread_ns: u64,
    /// Set by the probes, which then ring the doorbell. The daemon clears it before it reads the queues.
    pub has_text: u32,
    /// Set by the daemon: the console's queue has this key in the map of queues, and the other has the next.
    pub key: u32,
    pub states: [QueueState; QUEUES_PER_JOB],
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct QueueState {
    /// The pushes onto a full queue that have begun, and that have ended. They show the reader where it has lost cells.
    pub overwrites_begun: u32,
    pub overwrites_ended: u32,
    /// Only for the probes: the `stream` of a few recent writes. The lowest bit is set if the line was left unfinished.
    pub recent: [u32; 4],
}
