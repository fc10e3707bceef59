/// Where the running kernel keeps what the programs read. Fields are byte offsets unless they say otherwise.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Layout {
    pub task_cgroups: u32,
    pub task_files: u32,
    pub task_group_leader: u32,
    pub task_parent: u32,
    /// Zero if this or another part of the way to a task's PID namespace is not known.
    pub task_pid: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub namespace_inode: u32,
    pub task_comm: u32,
    pub task_exit_code: u32,
    pub task_process_id: u32,
    pub task_memory: u32,
    pub task_directories: u32,
    pub memory_arguments: u32,
    pub memory_arguments_end: u32,
    pub directories_current: u32,
    /// The word of `task_struct` in which `compat_mask` marks a 32-bit call.
    pub task_compat: u32,
    pub compat_mask: u32,

    pub regs_call_number: u32,
    /// The first four arguments of a 64-bit call, then those of a 32-bit call.
    pub regs_arguments: [[u32; 4]; 2],

    pub css_set_unified: u32,
    /// The freezer's entry in `css_set.subsys`. `u32::MAX` if no v1 freezer is mounted.
    pub css_set_freezer: u32,
    pub css_cgroup: u32,
    pub cgroup_level: u32,
    /// Not an offset: one of `ancestry`.
    pub ancestry: u32,
    /// The array of ancestors, or for `ancestry::PARENTS` the pointer to the parent's `cgroup_subsys_state`.
    pub cgroup_ancestors: u32,
    pub cgroup_node: u32,
    pub node_id: u32,
    /// Not an offset: 1 if only the ID's first 32 bits are the inode number, and the rest a generation.
    pub node_id_is_narrow: u32,

    pub files_table: u32,
    pub table_files: u32,
    pub file_inode: u32,
    pub file_mode: u32,
    pub file_flags: u32,
    pub file_dentry: u32,
    pub file_position: u32,
    pub socket_file: u32,
    /// Not an offset: the BTF ID of `struct socket` if the kernel has `bpf_rdonly_cast`, from Linux 6.2. Else zero.
    pub socket_type: u32,
    pub file_private: u32,
    pub socket_sock: u32,
    pub sock_family: u32,
    pub sock_local_port: u32,
    pub sock_remote_port: u32,
    /// The local address and the remote one, for IPv4 and then for IPv6. The latter are zero in a kernel without it.
    pub sock_addresses: [[u32; 2]; 2],
    pub sock_peer_pid: u32,
    pub unix_peer: u32,
    pub unix_address: u32,
    pub unix_address_name: u32,
    pub inode_number: u32,
    pub inode_size: u32,
    pub inode_modified_seconds: u32,
    pub inode_modified_nanoseconds: u32,
    pub inode_mode: u32,
    pub inode_superblock: u32,
    pub inode_first_alias: u32,
    pub superblock_magic: u32,
    pub dentry_alias: u32,
    pub dentry_parent: u32,
    pub dentry_name: u32,
    pub dentry_name_hash: u32,
    pub dentry_inode: u32,
    /// The two entries in `renamedata`. Zero before Linux 5.12, where they are arguments of `vfs_rename`.
    pub rename_entries: [u32; 2],

    pub folio_mapping: u32,
    pub mapping_inode: u32,
    pub mapping_areas: u32,
    pub mapping_writable_areas: u32,

    pub request_file: u32,
    pub request_opcode: u32,
    pub request_flags: u32,
    pub request_result: u32,
    pub request_descriptor: u32,
}

/// How to get from a cgroup to the inode numbers of its ancestors.
pub mod ancestry {
    /// An array of pointers, from Linux 6.1.
    pub const POINTERS: u32 = 0;
    /// An array of the numbers themselves, from Linux 5.5.
    pub const IDS: u32 = 1;
    /// From parent to parent. Before 5.5, and in early RHEL 8, the array holds `int`s that user space never sees.
    pub const PARENTS: u32 = 2;
}

/// Where one probed kernel function has its arguments. Signatures change between releases.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Arguments {
    /// The position of the file, inode or descriptor acted on.
    pub subject: u32,
    /// The position of the return value, which follows the last argument.
    pub result: u32,
    /// 32 if the function returns an `int`, whose upper half is then undefined. Else 0.
    pub result_shift: u32,
}

/// How many `Arguments` the object has room for. A program's index is the number that ends its name.
pub const FEXIT_PROGRAMS: usize = 40;
