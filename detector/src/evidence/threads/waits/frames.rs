//! Classifies kernel stacks. Each list holds prefixes of function names, compared without leading underscores.

/// A type of file system, its modules, and its functions for a kernel that has it built in.
const FILE_SYSTEMS: [(&str, &str, &str); 14] = [
    ("nfs", "nfs nfsv3 nfsv4 sunrpc lockd", "nfs rpc_wait nlmclnt_"),
    ("lustre", "lustre ptlrpc obdclass osc mdc lov lmv lnet", "ptlrpc_ cl_sync_io"),
    ("gpfs", "mmfs26 mmfslinux", "gpfs_ cxiWait"),
    ("beegfs", "beegfs", "Fhgfs"),
    ("wekafs", "wekafsio wekafsgw", "wekafs"),
    ("panfs", "panfs", "panfs"),
    ("ceph", "ceph libceph", "ceph_"),
    ("cifs", "cifs", "cifs_"),
    ("9p", "9p 9pnet", "v9fs_"),
    ("fuse", "fuse", "fuse_ request_wait_answer"),
    ("ext4", "ext4 jbd2", "ext4_ jbd2_"),
    ("xfs", "xfs", "xfs_"),
    ("btrfs", "btrfs", "btrfs_"),
    ("zfs", "zfs", "zfs_"),
];

/// The page cache, the block layer and path lookup, which serve every file system.
const STORAGE_LAYERS: &str = "folio_wait folio_lock wait_on_page lock_page wait_on_buffer filemap_ balance_dirty_pages \
    blk_ blkdev_ submit_bio iomap_dio sync_inodes vfs_fsync netfs_ link_path_walk lookup_slow filename_lookup \
    path_openat elf_core_dump";
const MEMORY: &str = "mem_cgroup_handle_over_high mem_cgroup_oom_synchronize try_charge try_to_free_pages \
    try_to_free_mem_cgroup_pages reclaim_throttle do_swap_page shmem_swapin";
const PAGE_FAULT: &str = "handle_mm_fault do_user_addr_fault do_page_fault";
const CLOSING: &str = "filp_close filp_flush fput";
/// Waits for another process or a device, whose stacks also hold file system or page fault frames.
const PROCESS_OR_DEVICE: &str = "fifo_open chrdev_open break_lease fuse_dev_ handle_userfault";
const ACCELERATOR_MODULES: &str = "nvidia nvidia_uvm amdgpu i915 xe drm ttm habanalabs";
const PIPE_OR_SOCKET: &str = "pipe_ anon_pipe_ ipipe_prep opipe_prep wait_for_space splice_from_pipe_next \
    sk_stream_wait sk_wait_data sock_alloc_send sock_close sock_release unix_stream_ tcp_splice_read tty_ n_tty_";
/// Where a lock's holder is waited for: by the VFS, NFS v3, NFS v4 and Lustre.
const LOCK_HOLDER: &str = "locks_lock_inode_wait flock_lock_inode_wait posix_lock_inode_wait do_lock_file_wait \
    fcntl_setlk do_sys_flock se_sys_flock nlmclnt_block nlmclnt_wait nfs4_retry_setlk nfs4_proc_lock \
    ldlm_flock_completion_ast";
/// Generic sleep functions. Only their caller shows what is waited for.
const SLEEPING: &str = "schedule wait_woken switch_to";

/// Innermost first, as `Thread::stack` has it.
#[derive(Clone, Copy)]
pub struct Stack<'a>(pub &'a [String]);

fn is_in(list: &str, frame: &str) -> bool {
    let function = frame.trim_start_matches('_');
    list.split(' ').any(|start| function.starts_with(start))
}

fn module_of(frame: &str) -> Option<&str> {
    frame.split_once(" [")?.1.split([' ', ']']).next()
}

impl<'a> Stack<'a> {
    fn has(self, list: &str) -> bool {
        self.0.iter().any(|frame| is_in(list, frame))
    }

    pub fn waits_for_memory(self) -> bool {
        self.has(MEMORY)
    }

    pub fn is_in_page_fault(self) -> bool {
        self.has(PAGE_FAULT)
    }

    pub fn is_closing(self) -> bool {
        self.has(CLOSING)
    }

    pub fn is_in_storage_layer(self) -> bool {
        self.has(STORAGE_LAYERS)
    }

    pub fn waits_for_pipe_or_socket(self) -> bool {
        self.has(PIPE_OR_SOCKET)
    }

    /// A driver that pins a mapped file's pages can be waiting for storage, so only the innermost module counts.
    pub fn waits_for_process_or_device(self) -> bool {
        let innermost = self.0.iter().take_while(|frame| !is_in(STORAGE_LAYERS, frame)).find_map(|it| module_of(it));
        self.has(PROCESS_OR_DEVICE) || ACCELERATOR_MODULES.split(' ').any(|name| Some(name) == innermost)
    }

    /// Checks only the innermost frame, since a locking call may also be waiting for the server before it gets to the
    /// lock.
    pub fn waits_for_lock_holder(self) -> bool {
        self.0.iter().find(|frame| !is_in(SLEEPING, frame)).is_some_and(|frame| is_in(LOCK_HOLDER, frame))
    }

    /// The type of the innermost file system. Any module that has the name of a registered type is one.
    pub fn file_system(self, is_registered: impl Fn(&str) -> bool) -> Option<&'a str> {
        self.0.iter().find_map(|frame| {
            let module = module_of(frame);
            let listed = FILE_SYSTEMS.iter().find(|(_, modules, functions)| {
                modules.split(' ').any(|name| Some(name) == module) || is_in(functions, frame)
            });
            listed.map(|(name, ..)| *name).or(module.filter(|module| is_registered(module)))
        })
    }
}
