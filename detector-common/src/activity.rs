//! What an event did, as bits. One event can be several: a write to a file on descriptor 1 is `WRITE | STDOUT`.

pub const WRITE: u32 = 1 << 0;
pub const STDOUT: u32 = 1 << 1;
pub const STDERR: u32 = 1 << 2;
pub const READ: u32 = 1 << 3;
pub const META: u32 = 1 << 4;
pub const NET_SEND: u32 = 1 << 5;
pub const NET_RECEIVE: u32 = 1 << 6;
pub const IPC_SEND: u32 = 1 << 7;
pub const IPC_RECEIVE: u32 = 1 << 8;
/// A try that got nothing: a read with no data ready, a refused lock, a question about a path that was asked before.
/// It is never progress.
pub const POLL: u32 = 1 << 9;

/// What shows that a job has launched.
pub const OUTPUT: u32 = WRITE | STDOUT | STDERR;
pub const ALL: u32 = (POLL << 1) - 1;

/// What a program prints, as against what it writes to its other files.
pub const CONSOLE: u32 = STDOUT | STDERR;
/// Traffic on sockets and pipes.
pub const SENT: u32 = NET_SEND | IPC_SEND;
pub const RECEIVED: u32 = NET_RECEIVE | IPC_RECEIVE;

/// A process has started a program. That is no I/O, and is never stamped.
pub const EXEC: u32 = ALL + 1;
/// A signal has ended a process. That is never stamped either.
pub const DEATH: u32 = EXEC << 1;
