/// What a system call does, as far as progress goes. Numbers differ by architecture, so the daemon supplies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Call {
    Other = 0,
    /// Data from the descriptor in argument 0. Also directory listings and socket receives.
    Read,
    /// Data to the descriptor in argument 0. Also socket sends.
    Write,
    /// To argument 0, from argument 1.
    Sendfile,
    /// From argument 0, to argument 1.
    Tee,
    /// From argument 0, to argument 2. Also `copy_file_range`.
    Splice,
    Sync,
    Msync,
    Ioctl,
    IoSubmit,
    /// Changes a file or directory named by its path.
    ChangePath,
    /// Changes the file in argument 0.
    ChangeFile,
    Creat,
    Open,
    OpenAt,
    OpenAt2,
    /// 32-bit x86 reaches all socket calls through this one.
    SocketCall,
    /// Asks about the path in argument 0, as `stat` and `access` do.
    Lookup,
    /// The same for the path in argument 1, from the directory in argument 0.
    LookupAt,
}

pub const CALLS_PER_ABI: usize = 512;

/// For each call number, what it is to a 64-bit process and to a 32-bit one.
pub type CallTable = [[Call; 2]; CALLS_PER_ABI];
