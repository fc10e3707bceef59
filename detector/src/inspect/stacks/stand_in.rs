//! Shows py-spy a process of the job under another ID.
//!
//! py-spy opens `/proc/PID` and the interpreter's files by itself. Without capabilities that is refused for many
//! processes, and a path below `/proc/PID/root` can lead out of the job's root. So a folder that only this inspector
//! sees covers `/proc/1`, and holds links to the files that it has open.

use std::fmt::Write;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use py_spy::python_process_info::is_python_lib;

use super::capture::Target;
use crate::inspect::maps::Code;

pub const PID: i32 = 1;
const FOLDER: &str = "/proc/1";

/// The descriptor of the memory that `PID` stands for.
static MEMORY: AtomicI32 = AtomicI32::new(-1);

pub struct StandIn(());

impl StandIn {
    /// Takes root.
    pub fn mount(user: u32) -> Result<Self> {
        const NONE: Option<&str> = None;
        let options = format!("uid={user},mode=700");
        unshare(CloneFlags::CLONE_NEWNS)
            // Otherwise the mount would show on the whole node.
            .and_then(|()| mount(NONE, "/proc", NONE, MsFlags::MS_PRIVATE, NONE))
            .and_then(|()| mount(Some("tmpfs"), FOLDER, Some("tmpfs"), MsFlags::empty(), Some(options.as_str())))
            .context("the inspector cannot have a mount of its own")?;
        Ok(Self(()))
    }

    pub fn use_memory_of(&self, target: &Target) {
        MEMORY.store(target.memory.as_raw_fd(), Ordering::Relaxed);
    }

    /// Needed only to find an interpreter.
    pub fn show_files_of(&self, target: &Target) -> Result<()> {
        let program = target.maps.program().context("its program is not mapped")?;
        let library = target.maps.code.iter().find(|code| is_python_lib(&code.mapping.path));
        for folder in ["task", "root"] {
            fs::create_dir_all(format!("{FOLDER}/{folder}"))?;
        }

        let mut maps = String::new();
        let program_path = link(program, "exe")?;
        writeln!(maps, "{}", line_for(program, &program_path))?;
        if let Some(library) = library {
            let name = format!("/{}", library.module.name());
            link(library, &format!("root{name}"))?;
            writeln!(maps, "{}", line_for(library, &name))?;
        }
        for range in &target.maps.ranges {
            writeln!(maps, "{:x}-{:x} r--p 0 00:00 0", range.start, range.end)?;
        }
        Ok(fs::write(format!("{FOLDER}/maps"), maps)?)
    }
}

/// Returns what the link points to.
fn link(code: &Code, name: &str) -> Result<String> {
    let file = code.module.reachable_at().context("its interpreter's file cannot be opened")?;
    let link = format!("{FOLDER}/{name}");
    // There is none the first time.
    let _ = fs::remove_file(&link);
    symlink(&file, link)?;
    Ok(file)
}

fn line_for(Code { mapping, .. }: &Code, path: &str) -> String {
    format!("{:x}-{:x} r-xp {:x} 00:00 0 {path}", mapping.addresses.start, mapping.addresses.end, mapping.offset)
}

/// Takes the place of libc's function, through which py-spy reads. Yama refuses the system call even to a process's
/// owner, and the other way past Yama is a capability that is as good as root.
///
/// # Safety
///
/// As for the system call.
#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_readv(
    pid: libc::pid_t,
    local: *const libc::iovec,
    local_count: libc::c_ulong,
    remote: *const libc::iovec,
    remote_count: libc::c_ulong,
    flags: libc::c_ulong,
) -> isize {
    // SAFETY: the caller's promise is that the vectors are valid, and that `local` describes memory to write to.
    unsafe {
        if (pid, local_count, remote_count) != (PID, 1, 1) {
            return libc::syscall(libc::SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags)
                as _;
        }
        let length = (*local).iov_len.min((*remote).iov_len);
        libc::pread(MEMORY.load(Ordering::Relaxed), (*local).iov_base, length, (*remote).iov_base as libc::off_t)
    }
}
