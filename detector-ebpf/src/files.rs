//! Decides whether a read or write is progress, by the kind of file and by the descriptor.

use detector_common::OWN_SOCKET_FLAGS;
use detector_common::activity::{IPC_RECEIVE, IPC_SEND, META, NET_RECEIVE, NET_SEND, READ, STDERR, STDOUT, WRITE};

use crate::kernel::{
    Memory, Probed, Typed, at, can_cast, current_task, pointer, read, typed_current_task, typed_file_at,
};

const FMODE_CREATED: u32 = 1 << 20;

const INWARD: u32 = READ | NET_RECEIVE | IPC_RECEIVE;

/// A kind of file, as the activities of reading from it and of writing to it.
#[derive(Clone, Copy, PartialEq)]
pub struct Kind(u32);

impl Kind {
    const STORAGE: Self = Self(READ | WRITE);
    const SOCKET: Self = Self(NET_RECEIVE | NET_SEND);
    const CHANNEL: Self = Self(IPC_RECEIVE | IPC_SEND);
    const OTHER: Self = Self(0);

    #[inline(always)]
    pub fn of<M: Memory>(file: u64) -> Self {
        let inode: u64 = M::read(at!(file, file_inode));
        if is_pseudo::<M>(M::read(at!(inode, inode_superblock))) {
            return Self::OTHER;
        }
        match M::read::<u16>(at!(inode, inode_mode)) & 0o170_000 {
            // Regular files, block devices and directories.
            0o100_000 | 0o060_000 | 0o040_000 => Self::STORAGE,
            // Pipes and character devices.
            0o010_000 | 0o020_000 => Self::CHANNEL,
            0o140_000 if M::read::<u32>(at!(file, file_flags)) & OWN_SOCKET_FLAGS != OWN_SOCKET_FLAGS => Self::SOCKET,
            _ => Self::OTHER,
        }
    }

    /// `task` is a `Typed` pointer.
    #[inline(always)]
    pub fn of_descriptor(task: u64, descriptor: u32) -> Self {
        let entry = open_files::<Typed>(task) + u64::from(descriptor) * 8;
        // The verifier knows no type for the array's entries, unless it is told.
        if can_cast() { Self::of::<Typed>(typed_file_at(entry)) } else { Self::of::<Probed>(pointer(entry)) }
    }

    #[inline(always)]
    pub fn reading(self) -> u32 {
        self.0 & INWARD
    }

    /// `descriptor` is only worked out if it matters.
    #[inline(always)]
    pub fn writing(self, descriptor: impl FnOnce() -> u32) -> u32 {
        let outward = self.0 & !INWARD;
        if outward == 0 {
            return 0;
        }
        match descriptor() {
            1 => STDOUT | (outward & !IPC_SEND),
            2 => STDERR,
            _ => outward,
        }
    }
}

/// An open file, and the descriptor through which it was used if the probe knows that.
#[derive(Clone, Copy)]
pub struct File {
    address: u64,
    descriptor: Option<u32>,
}

impl File {
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        Self { address, descriptor: None }
    }

    #[inline(always)]
    pub fn numbered(descriptor: u64) -> Self {
        let descriptor = descriptor as u32;
        Self { address: file_of(descriptor), descriptor: Some(descriptor) }
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.address
    }

    #[inline(always)]
    fn kind(self) -> Kind {
        Kind(kind(self.address))
    }

    #[inline(always)]
    pub fn reading(self) -> u32 {
        self.kind().reading()
    }

    #[inline(always)]
    pub fn writing(self) -> u32 {
        writing(self.address, self.descriptor.map_or(UNKNOWN_DESCRIPTOR, u64::from))
    }

    /// A sync moves no data to descriptor 1, so it is not `stdout`.
    #[inline(always)]
    pub fn syncing(self) -> u32 {
        if self.kind() == Kind::STORAGE { self.writing() & !STDOUT } else { 0 }
    }

    #[inline(always)]
    pub fn changing(self) -> u32 {
        if self.kind() == Kind::STORAGE { META } else { 0 }
    }

    #[inline(always)]
    pub fn opening(self, truncates: bool) -> u32 {
        if truncates || was_created(self.address) { self.changing() } else { 0 }
    }
}

#[inline(always)]
pub fn was_created(file: u64) -> bool {
    read::<u32>(at!(file, file_mode)) & FMODE_CREATED != 0
}

const UNKNOWN_DESCRIPTOR: u64 = u64::MAX;

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn writing(file: u64, descriptor: u64) -> u32 {
    let descriptor =
        || if descriptor == UNKNOWN_DESCRIPTOR { standard_descriptor(file, false) } else { descriptor as u32 };
    Kind(kind(file)).writing(descriptor)
}

/// 1 or 2 if the current task has the file open as that, else 0. With `is_typed`, `file` is a `Typed` pointer.
#[inline(always)]
pub fn standard_descriptor(file: u64, is_typed: bool) -> u32 {
    let [output, errors]: [u64; 2] = if is_typed && can_cast() {
        let array = open_files::<Typed>(typed_current_task());
        [typed_file_at(array + 8), typed_file_at(array + 16)]
    } else {
        read(open_files::<Probed>(current_task()) + 8)
    };
    if file == output { 1 } else { 2 * u32::from(file == errors) }
}

#[inline(always)]
fn open_files<M: Memory>(task: u64) -> u64 {
    let files: u64 = M::read(at!(task, task_files));
    M::read(at!(M::read::<u64>(at!(files, files_table)), table_files))
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn file_of(descriptor: u32) -> u64 {
    pointer(open_files::<Probed>(current_task()) + u64::from(descriptor) * 8)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn kind(file: u64) -> u32 {
    Kind::of::<Probed>(file).0
}

/// File systems that show the kernel's state and hold no data. Any other, known or not, is storage.
#[inline(always)]
pub fn is_pseudo<M: Memory>(superblock: u64) -> bool {
    matches!(
        M::read::<u32>(at!(superblock, superblock_magic)),
        0x9fa0 // proc
            | 0x6265_6572 // sysfs
            | 0x0027_e0eb // cgroup
            | 0x6367_7270 // cgroup2
            | 0x0904_1934 // anonymous inodes: eventfd, timerfd, inotify, signalfd
            | 0x6462_6720 // debugfs
            | 0x7472_6163 // tracefs
            | 0x7363_6673 // securityfs
            | 0xcafe_4a11 // bpf
            | 0x6265_6570 // configfs
            | 0x0765_5821 // resctrl
            | 0x6165_676c // pstore
            | 0xde5e_81e4 // efivarfs
            | 0xf97c_ff8c // selinuxfs
            | 0x4249_4e4d // binfmt_misc
            | 0x6573_5543 // fusectl
            | 0x1980_0202 // mqueue
    )
}
