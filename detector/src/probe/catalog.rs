//! The list of probes: which program attaches where in the kernel, and which I/O route depends on it.

use detector_common::Arguments;
use detector_core::Route;

use super::Backend;
use super::btf::Btf;
use super::layout::IO_URING_MEMBERS;

#[derive(Clone, Debug)]
pub enum Target {
    Tracepoint,
    /// A tracepoint whose argument types the verifier knows.
    TypedTracepoint,
    Function(Arguments),
    /// This kernel has no attach point for the route. Holds the reason.
    Missing(&'static str),
}

#[derive(Clone, Debug)]
pub struct ProbeSpec {
    pub program: &'static str,
    /// The tracepoint or function.
    pub name: String,
    /// `None` for a probe that sees no I/O.
    pub route: Option<Route>,
    pub target: Target,
}

/// Each row: the program, the names that the function has had, the structure that identifies the argument to read
/// (`None` for the first argument), and the route.
const FUNCTIONS: [(&str, &[&str], Option<&str>, Route); 26] = [
    ("vfs_read", &["vfs_read"], None, Route::ReadWrite),
    ("read_0", &["vfs_readv"], None, Route::ReadWrite),
    ("vfs_write", &["vfs_write"], None, Route::ReadWrite),
    ("write_1", &["vfs_writev"], None, Route::ReadWrite),
    ("sendfile_2", &["do_sendfile"], None, Route::Copy),
    ("copy_3", &["do_splice"], None, Route::Copy),
    ("copy_4", &["vfs_copy_file_range"], None, Route::Copy),
    ("copy_5", &["vfs_clone_file_range"], None, Route::Copy),
    ("sync_6", &["vfs_fsync_range"], None, Route::Sync),
    ("sync_7", &["sync_file_range"], None, Route::Sync),
    ("syncfs_8", &["sync_filesystem"], None, Route::Sync),
    ("list_9", &["iterate_dir"], None, Route::Listing),
    ("entry_10", &["vfs_mkdir"], Some("inode"), Route::Meta),
    ("entry_11", &["vfs_rmdir"], Some("inode"), Route::Meta),
    ("entry_12", &["vfs_unlink"], Some("inode"), Route::Meta),
    ("entry_13", &["vfs_symlink"], Some("inode"), Route::Meta),
    ("entry_14", &["vfs_link"], Some("inode"), Route::Meta),
    ("entry_15", &["vfs_mknod"], Some("inode"), Route::Meta),
    ("rename_16", &["vfs_rename"], None, Route::Meta),
    ("attributes_17", &["notify_change"], Some("dentry"), Route::Meta),
    ("open_18", &["do_filp_open", "do_file_open"], None, Route::Meta),
    ("allocate_19", &["vfs_fallocate"], None, Route::Meta),
    ("sendto_20", &["__sys_sendto"], None, Route::Net),
    ("recvfrom_21", &["__sys_recvfrom"], None, Route::Net),
    ("sendmsg_22", &["____sys_sendmsg"], Some("socket"), Route::Net),
    ("recvmsg_23", &["____sys_recvmsg"], Some("socket"), Route::Net),
];

/// Calls whose VFS function is inlined: the programs for the 64-bit and the 32-bit entry, and the call.
const ENTRIES: [([&str; 2], &str, Route); 5] = [
    (["fsync_24", "fsync_25"], "fsync", Route::Sync),
    (["fsync_26", "fsync_27"], "fdatasync", Route::Sync),
    (["aio_28", "aio_29"], "io_submit", Route::Aio),
    (["vmsplice_30", "vmsplice_31"], "vmsplice", Route::Copy),
    (["tee_32", "tee_33"], "tee", Route::Copy),
];

/// The calls that ask about a path, each with the program for its 64-bit entry.
pub const LOOKUPS: [(&str, &str); 7] = [
    ("on_stat", "newstat"),
    ("on_lstat", "newlstat"),
    ("on_access", "access"),
    ("on_fstatat", "newfstatat"),
    ("on_statx", "statx"),
    ("on_faccessat", "faccessat"),
    ("on_faccessat2", "faccessat2"),
];

/// Programs for calls whose VFS function is inlined only in some builds, such as `rmdir` in Debian's 5.10. They are
/// attached to those calls' entries when the self-test finds that.
pub const SPARES: [&str; 12] = [
    "spare_a", "spare_b", "spare_c", "spare_d", "spare_e", "spare_f", "spare_g", "spare_h", "spare_i", "spare_j",
    "spare_k", "spare_l",
];

#[cfg(target_arch = "x86_64")]
const ENTRY_PREFIXES: [&[&str]; 2] = [&["__x64_sys_"], &["__ia32_compat_sys_", "__ia32_sys_"]];
#[cfg(target_arch = "aarch64")]
const ENTRY_PREFIXES: [&[&str]; 2] = [&["__arm64_sys_"], &["__arm64_compat_sys_"]];

pub const SYS_EXIT: &str = "sys_exit";

/// With `SYS_EXIT` and `LOOKUPS`, the programs that rest. fexit misses a call that began before it was attached, so each
/// call must be one whose end `OpenCalls` can find: a read, a write or a wait for storage.
const RESTING: [&str; 5] = ["vfs_read", "read_0", "vfs_write", "write_1", "open_18"];

pub const EXEC: &str = "sched_process_exec";

/// The probes of a back end. The first is required: if it fails, the back end does.
pub fn of(backend: Backend, btf: &Btf) -> Vec<ProbeSpec> {
    let mut probes = Vec::new();
    if backend == Backend::Vfs {
        probes.extend(FUNCTIONS.map(|(program, names, subject, route)| function(btf, program, names, subject, route)));
        for (programs, call, route) in ENTRIES {
            probes
                .extend(entries(btf, call, route).zip(programs).map(|(probe, program)| ProbeSpec { program, ..probe }));
        }
        for (program, call) in LOOKUPS {
            probes.extend(entries(btf, call, Route::Listing).next().map(|probe| ProbeSpec { program, ..probe }));
        }
    } else {
        probes.push(sys_exit());
    }
    probes.extend(shared(btf));
    probes
}

/// Probes for a call's 64-bit and 32-bit entries, with no program assigned yet. A missing entry is skipped: the kernel
/// then lacks the call, or uses one entry for both.
pub fn entries(btf: &Btf, call: &str, route: Route) -> impl Iterator<Item = ProbeSpec> {
    let entry = move |prefixes: &[&str]| {
        let names: Vec<String> = prefixes.iter().map(|prefix| format!("{prefix}{call}")).collect();
        function(btf, "", &names, None, route)
    };
    ENTRY_PREFIXES.into_iter().map(entry).filter(|probe| matches!(probe.target, Target::Function(_)))
}

pub fn sys_exit() -> ProbeSpec {
    let route = Some(Route::ReadWrite);
    ProbeSpec { program: "typed_sys_exit", name: SYS_EXIT.into(), route, target: Target::TypedTracepoint }
}

/// The tracepoints of both back ends.
pub fn shared(btf: &Btf) -> Vec<ProbeSpec> {
    let mut probes = Vec::new();
    if btf.offset("io_ring_ctx").is_some() {
        probes.extend(io_uring(btf));
    }
    probes.extend([
        tracepoint(btf, "page_dirtied", &["writeback_dirty_folio", "writeback_dirty_page"], Some(Route::Mmap)),
        tracepoint(btf, "page_loaded", &["mm_filemap_add_to_page_cache"], Some(Route::Mmap)),
        tracepoint(btf, "program_started", &[EXEC], None),
        tracepoint(btf, "continued", &["signal_generate"], None),
        tracepoint(btf, "thawed", &["cgroup_notify_frozen"], None),
        tracepoint(btf, "flock_tried", &["flock_lock_inode"], None),
        tracepoint(btf, "record_lock_tried", &["fcntl_setlk"], None),
        tracepoint(btf, "connecting", &["inet_sock_set_state"], None),
        tracepoint(btf, "exiting", &["sched_process_exit"], None),
    ]);
    probes
}

fn io_uring(btf: &Btf) -> Vec<ProbeSpec> {
    let route = Some(Route::IoUring);
    let submit = tracepoint(btf, "io_uring_submit", &["io_uring_submit_req", "io_uring_submit_sqe"], route);
    let passes_request = btf.tracepoint(&submit.name).is_some_and(|signature| {
        signature.parameters.first().is_some_and(|first| first.as_deref() == Some("io_kiocb"))
    });
    if passes_request && IO_URING_MEMBERS.iter().all(|path| btf.offset(path).is_some()) {
        vec![tracepoint(btf, "io_uring_complete", &["io_uring_complete"], route), submit]
    } else {
        vec![ProbeSpec { program: "io_uring_any", ..submit }]
    }
}

fn tracepoint(btf: &Btf, program: &'static str, names: &[&str], route: Option<Route>) -> ProbeSpec {
    let found = names.iter().find(|name| btf.tracepoint(name).is_some());
    let target =
        if found.is_some() { Target::Tracepoint } else { Target::Missing("this kernel has no such tracepoint") };
    ProbeSpec { program, name: (*found.unwrap_or(&names[0])).to_owned(), route, target }
}

fn function(
    btf: &Btf,
    program: &'static str,
    names: &[impl AsRef<str>],
    subject: Option<&str>,
    route: Route,
) -> ProbeSpec {
    let found = names.iter().find_map(|name| {
        let signature = btf.function(name.as_ref())?;
        let position = signature.parameters.iter().position(|it| subject.is_none() || it.as_deref() == subject)?;
        let arguments = Arguments {
            subject: position as u32,
            result: signature.parameters.len() as u32,
            result_shift: if signature.returns_int { 32 } else { 0 },
        };
        Some((name, Target::Function(arguments)))
    });
    let (name, target) = found.unwrap_or((&names[0], Target::Missing("this kernel has no such function")));
    ProbeSpec { program, name: name.as_ref().to_owned(), route: Some(route), target }
}

impl ProbeSpec {
    /// Whether it is detached in `ProbeMode::Resting`.
    pub fn rests(&self) -> bool {
        self.name == SYS_EXIT
            || RESTING.contains(&self.program)
            || LOOKUPS.iter().any(|(program, _)| *program == self.program)
    }

    /// A slower program for the same probe, for a kernel that refuses this one.
    pub fn fallback(&self) -> Option<Self> {
        let is_typed = matches!(self.target, Target::TypedTracepoint);
        is_typed.then(|| Self { program: SYS_EXIT, target: Target::Tracepoint, ..self.clone() })
    }

    /// An fexit program's index in the `ARGUMENTS` array, which is the number that ends its name.
    pub fn arguments_index(&self) -> Option<usize> {
        self.program.rsplit('_').next()?.parse().ok()
    }
}
