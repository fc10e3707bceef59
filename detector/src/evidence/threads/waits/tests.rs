//! Stacks in the shapes that file systems give them, innermost first. The function and module names are those in the
//! file systems' sources and in public reports of hung clients.

use super::*;
use crate::system_call::SystemCall;

const FILE: u64 = 3;
const PIPE: u64 = 4;

struct Fake;

impl Kernel for Fake {
    fn is_storage(&self, _: &Thread, descriptor: u64) -> bool {
        descriptor == FILE
    }

    fn direct_file(&self, _: &Thread) -> Object {
        Object::None
    }

    fn has_file_system(&self, name: &str) -> bool {
        name == "newfs"
    }
}

type Call = Option<(&'static str, [u64; 3])>;

const NO_CALL: Call = None;
const OPEN: Call = Some(("openat", [libc::AT_FDCWD as u64, 0x1000, 0]));
const READ: Call = Some(("read", [FILE, 0, 0]));
const CLOSE: Call = Some(("close", [9, 0, 0]));
const FLOCK: Call = Some(("flock", [FILE, libc::LOCK_EX as u64, 0]));
const SETLK: Call = Some(("fcntl", [FILE, libc::F_SETLK as u64, 0]));
const SETLKW: Call = Some(("fcntl", [FILE, libc::F_SETLKW as u64, 0]));

/// `name@module` stands for `name [module]`.
fn wait(state: char, call: Call, frames: &str) -> Option<Wait> {
    let frame =
        |it: &str| it.split_once('@').map_or_else(|| it.to_owned(), |(name, module)| format!("{name} [{module}]"));
    let call = call.map(|(name, [a, b, c])| SystemCall { name, arguments: [a, b, c, 0, 0, 0] });
    let stack = frames.split_whitespace().map(frame).collect();
    wait_of(&Thread { pid: 1, tid: 1, name: "solver".into(), state, cpu_ticks: 0, call, stack }, &Fake)
}

#[track_caller]
fn assert_on(expected: &str, cases: &[(Call, &str)]) {
    for (state, (call, frames)) in ['S', 'D', 'I'].into_iter().flat_map(|it| cases.iter().map(move |case| (it, case))) {
        let found = wait(state, *call, frames);
        let is_right = matches!(&found, Some(Wait::Storage { file_system, .. }) if file_system == expected);
        assert!(is_right, "{found:?} in state {state} for {frames}");
    }
}

#[test]
fn lustre_in_a_failover() {
    assert_on(
        "lustre",
        &[
            (
                OPEN,
                "ptlrpc_set_wait@ptlrpc ptlrpc_queue_wait@ptlrpc ldlm_cli_enqueue@ptlrpc mdc_enqueue_base@mdc \
                 mdc_intent_lock@mdc lmv_intent_lock@lmv ll_lookup_it@lustre ll_atomic_open@lustre path_openat",
            ),
            (
                READ,
                "cl_sync_io_wait@obdclass ll_io_read_page@lustre ll_readpage@lustre vvp_io_read_start@lustre vfs_read",
            ),
            (
                READ,
                "ldlm_completion_ast@ptlrpc ldlm_cli_enqueue_fini@ptlrpc osc_enqueue_base@osc ll_file_read_iter@lustre",
            ),
            (CLOSE, "ptlrpc_set_wait@ptlrpc mdc_close@mdc ll_md_close@lustre ll_file_release@lustre __fput"),
            (NO_CALL, "osc_extent_wait@osc ll_page_mkwrite@lustre do_page_mkwrite handle_mm_fault do_user_addr_fault"),
            (
                FLOCK,
                "ptlrpc_set_wait@ptlrpc ldlm_cli_enqueue@ptlrpc mdc_enqueue@mdc ll_file_flock@lustre __do_sys_flock",
            ),
            (Some(("munmap", [0; 3])), "obd_get_mod_rpc_slot@obdclass mdc_close@mdc ll_file_release@lustre"),
        ],
    );
}

#[test]
fn gpfs_waiting_for_its_daemon() {
    assert_on(
        "gpfs",
        &[
            (READ, "cxiWaitIO@mmfslinux _ZN9DiskSched7localIOEPP15MBDoDiskIOParmsiiP15KernelOperation@mmfs26 vfs_read"),
            (NO_CALL, "cxiWaitEventWait@mmfslinux gpfs_filemap_fault@mmfslinux __do_fault handle_mm_fault"),
            (SETLKW, "cxiWaitEventWait@mmfslinux gpfs_f_lock@mmfslinux do_lock_file_wait fcntl_setlk"),
            // Without the right to read stacks there is only the wait channel.
            (Some(("exit_group", [0; 3])), "cxiWaitEventWait"),
        ],
    );
}

#[test]
fn beegfs_waiting_on_its_own_socket() {
    let request = "__MessagingTk_requestResponseWithRRArgsComm@beegfs";
    assert_on(
        "beegfs",
        &[
            (OPEN, &format!("SocketTk_poll@beegfs {request} FhgfsOpsRemoting_openfile@beegfs do_dentry_open")),
            (CLOSE, &format!("sk_stream_wait_memory tcp_sendmsg {request} FhgfsOps_release@beegfs __fput")),
            (Some(("sendfile", [PIPE, FILE, 0])), "sk_wait_data tcp_recvmsg FhgfsOpsRemoting_readfileVec@beegfs"),
        ],
    );
}

#[test]
fn nfs_locks_that_wait_for_the_server() {
    let rpc = "rpc_wait_bit_killable@sunrpc __rpc_execute@sunrpc rpc_execute@sunrpc rpc_run_task@sunrpc";
    assert_on(
        "nfs",
        &[
            (FLOCK, &format!("{rpc} nlmclnt_call@lockd nlmclnt_proc@lockd do_setlk@nfs nfs_flock@nfs __do_sys_flock")),
            (SETLK, &format!("{rpc} _nfs4_do_setlk@nfsv4 nfs4_proc_lock@nfsv4 do_setlk@nfs fcntl_setlk")),
            (SETLKW, "folio_wait_bit_common nfs_wb_all@nfs do_setlk@nfs do_lock_file_wait fcntl_setlk"),
            (SETLKW, "nfs4_handle_exception@nfsv4 nfs4_proc_setlk@nfsv4 nfs4_proc_lock@nfsv4 fcntl_setlk"),
            (SETLKW, "nlmclnt_call@lockd nlmclnt_proc@lockd do_setlk@nfs fcntl_setlk"),
        ],
    );
}

#[test]
fn a_file_system_that_nobody_has_listed() {
    assert_on(
        "",
        &[
            (OPEN, "ask_server@stranger"),
            (Some(("fchmodat", [FILE, 0x1000, 0])), "ask_server@stranger"),
            (READ, "sk_wait_data tcp_recvmsg ask_server@stranger vfs_read"),
            (CLOSE, "ask_server@stranger"),
            (FLOCK, "ask_server@stranger __do_sys_flock"),
            (Some(("exit_group", [0; 3])), "ask_server@stranger filp_close put_files_struct do_exit"),
            (NO_CALL, "ask_server@stranger __do_fault __handle_mm_fault handle_mm_fault"),
            (Some(("write", [PIPE, 0, 0])), "ask_server@stranger handle_mm_fault copy_page_from_iter pipe_write"),
            (Some(("connect", [PIPE, 0, 0])), "ask_server@stranger __lookup_slow unix_find_other"),
            (Some(("madvise", [0; 3])), "__lock_page truncate_inode_pages_range"),
            (
                Some(("ioctl", [PIPE, 0, 0])),
                "folio_wait_bit_common filemap_fault handle_mm_fault os_lock_user_pages@nvidia",
            ),
        ],
    );
    assert_on("newfs", &[(Some(("mmap", [0; 3])), "ask_server@newfs mmap_region")]);
}

#[test]
fn memory_pressure_is_named() {
    for frames in [
        "mem_cgroup_handle_over_high exit_to_user_mode_prepare",
        "__mem_cgroup_handle_over_high try_charge_memcg handle_mm_fault",
        "folio_wait_bit_common __folio_lock_or_retry do_swap_page handle_mm_fault",
        "reclaim_throttle shrink_node do_try_to_free_pages",
    ] {
        assert_eq!(wait('D', NO_CALL, frames), Some(Wait::Memory), "{frames}");
    }
}

#[test]
fn waits_for_another_process_or_a_device_are_not_storage() {
    let cases = [
        (FLOCK, "locks_lock_inode_wait __do_sys_flock"),
        (SETLKW, "do_lock_file_wait fcntl_setlk do_fcntl"),
        (FLOCK, "nlmclnt_block@lockd nlmclnt_proc@lockd do_setlk@nfs nfs_flock@nfs __do_sys_flock"),
        (SETLKW, "wait_woken nfs4_proc_lock@nfsv4 do_setlk@nfs fcntl_setlk"),
        (FLOCK, "ldlm_flock_completion_ast@ptlrpc ldlm_cli_enqueue_fini@ptlrpc ll_file_flock@lustre"),
        (OPEN, "wait_for_partner fifo_open do_dentry_open path_openat"),
        (OPEN, "os_acquire_rwlock_write@nvidia nvidia_open@nvidia chrdev_open path_openat"),
        (Some(("read", [PIPE, 0, 0])), "pipe_read vfs_read"),
        (Some(("read", [PIPE, 0, 0])), "fuse_dev_do_read@fuse fuse_dev_read@fuse vfs_read"),
        (Some(("sendfile", [PIPE, FILE, 0])), "wait_woken sk_stream_wait_memory tcp_sendmsg do_splice_direct"),
        (Some(("ioctl", [PIPE, 0, 0])), "os_acquire_mutex@nvidia nvidia_ioctl@nvidia"),
        (Some(("futex", [0; 3])), "futex_wait_queue futex_wait do_futex"),
        (CLOSE, "wait_woken sk_stream_wait_close tcp_close __sock_release sock_close __fput"),
        (CLOSE, "uvm_spin_loop@nvidia_uvm uvm_release@nvidia_uvm __fput"),
        (NO_CALL, "handle_userfault __handle_mm_fault handle_mm_fault"),
    ];
    for (call, frames) in cases {
        assert_eq!(['S', 'D'].map(|state| wait(state, call, frames)), [None, None], "{frames}");
    }
    assert_eq!(wait('T', READ, "do_signal_stop"), None);
}
