//! Contacts: whom a job that is being measured hears from, and what it tries in vain.

/// The payload of a record of the kind `CONTACT`. The record's `name` is that of the file, of the end of the path, or of
/// the other end of a Unix socket.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Contact {
    /// A `contact_kind`.
    pub kind: u16,
    /// A socket's address family. Zero for any other file.
    pub family: u16,
    /// The thread. For a death, the process's parent.
    pub task: u32,
    /// For a death the signal, for a path the error, and for a Unix socket the process that has made its other end.
    pub code: u32,
    pub uid: u32,
    pub inode: u64,
    pub local: Endpoint,
    pub remote: Endpoint,
}

/// One end of an IP connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Endpoint {
    /// In the network's byte order. IPv4 takes the first four bytes.
    pub address: [u64; 2],
    pub port: u64,
}

pub mod contact_kind {
    pub const SENT: u16 = 0;
    pub const RECEIVED: u16 = 1;
    /// A read from a pipe or a socket found nothing there.
    pub const EMPTY_READ: u16 = 2;
    pub const REFUSED_LOCK: u16 = 3;
    pub const CONNECTING: u16 = 4;
    pub const POLLED_PATH: u16 = 5;
    pub const DEATH: u16 = 6;
}
