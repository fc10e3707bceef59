//! Works out, from BTF, where this kernel keeps what the programs read.

use anyhow::{Context, Result};
use detector_common::{Layout, ancestry};

use super::btf::Btf;

/// What the architecture decides: where a call's number and arguments are, and what marks a 32-bit call.
struct Abi {
    compat_word: &'static str,
    compat_mask: u32,
    call_number: &'static str,
    /// Each argument is a member of `pt_regs`, and bytes to add to it.
    arguments: [[(&'static str, u32); 4]; 2],
}

#[cfg(target_arch = "x86_64")]
const ABI: Abi = Abi {
    compat_word: "task_struct.thread_info.status",
    compat_mask: 0x2, // TS_COMPAT
    call_number: "pt_regs.orig_ax",
    arguments: [[("di", 0), ("si", 0), ("dx", 0), ("r10", 0)], [("bx", 0), ("cx", 0), ("dx", 0), ("si", 0)]],
};

/// The result has overwritten `regs[0]` by the time a call returns.
#[cfg(target_arch = "aarch64")]
const ABI: Abi = Abi {
    compat_word: "task_struct.thread_info.flags",
    compat_mask: 1 << 22, // TIF_32BIT
    call_number: "pt_regs.syscallno",
    arguments: [[("orig_x0", 0), ("regs", 8), ("regs", 16), ("regs", 24)]; 2],
};

/// The members of `io_kiocb` that the io_uring probes need.
pub const IO_URING_MEMBERS: [&str; 5] =
    ["io_kiocb.file", "io_kiocb.opcode", "io_kiocb.flags", "io_kiocb.cqe.res", "io_kiocb.cqe.fd"];

pub fn layout(btf: &Btf, has_freezer: bool) -> Result<Layout> {
    let any = |paths: &[&str]| {
        paths.iter().find_map(|path| btf.offset(path)).with_context(|| format!("this kernel's BTF has no {}", paths[0]))
    };
    let at = |path: &str| any(&[path]);

    let mut regs_arguments = [[0; 4]; 2];
    for (offset, (member, extra)) in regs_arguments.as_flattened_mut().iter_mut().zip(ABI.arguments.as_flattened()) {
        *offset = at(&format!("pt_regs.{member}"))? + extra;
    }
    let css_set_freezer = match btf.enum_value("cgroup_subsys_id", "freezer_cgrp_id").filter(|_| has_freezer) {
        Some(index) => at("css_set.subsys")? + 8 * index,
        None => u32::MAX,
    };
    // Without them the io_uring probes are not loaded.
    let [request_file, request_opcode, request_flags, request_result, request_descriptor] =
        IO_URING_MEMBERS.map(|path| btf.offset(path).unwrap_or_default());
    let to_namespace = ["task_struct.thread_pid", "pid.level", "pid.numbers", "pid_namespace.ns.inum"];
    let [task_pid, pid_level, pid_numbers, namespace_inode] = match to_namespace.map(|path| btf.offset(path)) {
        [Some(pid), Some(level), Some(numbers), Some(inode)] => [pid, level, numbers, inode],
        _ => [0; 4],
    };
    let (ancestry, cgroup_ancestors) = find_ancestors(btf).context("this kernel's BTF has no cgroup.self.parent")?;

    Ok(Layout {
        task_cgroups: at("task_struct.cgroups")?,
        task_files: at("task_struct.files")?,
        task_group_leader: at("task_struct.group_leader")?,
        task_parent: at("task_struct.real_parent")?,
        task_pid,
        pid_level,
        pid_numbers,
        namespace_inode,
        task_comm: at("task_struct.comm")?,
        task_exit_code: at("task_struct.exit_code")?,
        task_process_id: at("task_struct.tgid")?,
        task_memory: at("task_struct.mm")?,
        task_directories: at("task_struct.fs")?,
        memory_arguments: at("mm_struct.arg_start")?,
        memory_arguments_end: at("mm_struct.arg_end")?,
        directories_current: at("fs_struct.pwd.dentry")?,
        task_compat: at(ABI.compat_word)?,
        compat_mask: ABI.compat_mask,
        regs_call_number: at(ABI.call_number)?,
        regs_arguments,
        css_set_unified: at("css_set.dfl_cgrp")?,
        css_set_freezer,
        css_cgroup: at("cgroup_subsys_state.cgroup")?,
        cgroup_level: at("cgroup.level")?,
        ancestry,
        cgroup_ancestors,
        cgroup_node: at("cgroup.kn")?,
        node_id: at("kernfs_node.id")?,
        node_id_is_narrow: node_id_is_narrow(btf).into(),
        files_table: at("files_struct.fdt")?,
        table_files: at("fdtable.fd")?,
        file_inode: at("file.f_inode")?,
        file_mode: at("file.f_mode")?,
        file_flags: at("file.f_flags")?,
        file_dentry: at("file.f_path.dentry")?,
        file_position: at("file.f_pos")?,
        socket_file: at("socket.file")?,
        socket_type: 0,
        file_private: at("file.private_data")?,
        socket_sock: at("socket.sk")?,
        sock_family: at("sock.__sk_common.skc_family")?,
        sock_local_port: at("sock.__sk_common.skc_num")?,
        sock_remote_port: at("sock.__sk_common.skc_dport")?,
        sock_addresses: [
            [at("sock.__sk_common.skc_rcv_saddr")?, at("sock.__sk_common.skc_daddr")?],
            ["skc_v6_rcv_saddr", "skc_v6_daddr"].map(|it| at(&format!("sock.__sk_common.{it}")).unwrap_or_default()),
        ],
        sock_peer_pid: at("sock.sk_peer_pid")?,
        unix_peer: at("unix_sock.peer")?,
        unix_address: at("unix_sock.addr")?,
        unix_address_name: at("unix_address.name")?,
        inode_number: at("inode.i_ino")?,
        inode_size: at("inode.i_size")?,
        inode_modified_seconds: any(&["inode.i_mtime_sec", "inode.__i_mtime.tv_sec", "inode.i_mtime.tv_sec"])?,
        inode_modified_nanoseconds: any(&["inode.i_mtime_nsec", "inode.__i_mtime.tv_nsec", "inode.i_mtime.tv_nsec"])?,
        inode_mode: at("inode.i_mode")?,
        inode_superblock: at("inode.i_sb")?,
        inode_first_alias: at("inode.i_dentry")?,
        superblock_magic: at("super_block.s_magic")?,
        dentry_alias: any(&["dentry.d_alias", "dentry.d_u.d_alias"])?,
        dentry_parent: at("dentry.d_parent")?,
        dentry_name: at("dentry.d_name.name")?,
        dentry_name_hash: at("dentry.d_name.hash_len")?,
        dentry_inode: at("dentry.d_inode")?,
        rename_entries: ["renamedata.old_dentry", "renamedata.new_dentry"].map(|it| btf.offset(it).unwrap_or_default()),
        folio_mapping: any(&["folio.mapping", "page.mapping"])?,
        mapping_inode: at("address_space.host")?,
        mapping_areas: at("address_space.i_mmap")?,
        mapping_writable_areas: at("address_space.i_mmap_writable")?,
        request_file,
        request_opcode,
        request_flags,
        request_result,
        request_descriptor,
    })
}

/// One of `ancestry`, and the offset in `struct cgroup` that goes with it.
fn find_ancestors(btf: &Btf) -> Option<(u32, u32)> {
    let has_inode_numbers = btf.element_size("cgroup.ancestor_ids") == Some(8) && !node_id_is_narrow(btf);
    match btf.offset("cgroup.ancestors") {
        Some(offset) => Some((ancestry::POINTERS, offset)),
        None if has_inode_numbers => Some((ancestry::IDS, btf.offset("cgroup.ancestor_ids")?)),
        None => Some((ancestry::PARENTS, btf.offset("cgroup.self.parent")?)),
    }
}

/// Before Linux 5.5 the ID is a union, whose first half is what `stat` shows.
fn node_id_is_narrow(btf: &Btf) -> bool {
    btf.offset("kernfs_node.id.ino").is_some()
}

#[cfg(test)]
mod tests {
    use super::super::btf::synthetic::Builder;
    use super::*;

    /// The cgroup structures with an array of this name and width, and the old or the new kind of ID.
    fn kernel(array: &str, width: u32, has_union: bool) -> Btf {
        let mut types = Builder::default();
        let (int, long, element) = (types.integer(4), types.integer(8), types.integer(width));
        let halves = types.structure("", &[("ino", int, 0), ("generation", int, 4)]);
        let union = types.union("kernfs_node_id", &[("", halves, 0), ("id", long, 0)]);
        types.structure("kernfs_node", &[("id", if has_union { union } else { long }, 104)]);
        let state = types.structure("cgroup_subsys_state", &[("cgroup", long, 0), ("parent", long, 232)]);
        let ancestors = types.array(element);
        types.structure("cgroup", &[("self", state, 0), (array, ancestors, 2000)]);
        types.finish()
    }

    #[test]
    fn early_rhel_8_walks_the_parents_because_its_ids_are_not_inode_numbers() {
        let btf = kernel("ancestor_ids", 4, true);
        assert_eq!((find_ancestors(&btf), node_id_is_narrow(&btf)), (Some((ancestry::PARENTS, 232)), true));
        assert_eq!(find_ancestors(&kernel("ancestor_ids", 4, false)), Some((ancestry::PARENTS, 232)));
    }

    #[test]
    fn later_kernels_use_their_array() {
        let btf = kernel("ancestor_ids", 8, false);
        assert_eq!((find_ancestors(&btf), node_id_is_narrow(&btf)), (Some((ancestry::IDS, 2000)), false));
        assert_eq!(find_ancestors(&kernel("ancestors", 8, false)), Some((ancestry::POINTERS, 2000)));
    }
}
