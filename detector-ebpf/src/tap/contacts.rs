//! Tells the daemon of a job's contacts, each at most once in a period. Each function takes the index of the job's slot,
//! and its result means nothing.

use aya_ebpf::bindings::BPF_RB_AVAIL_DATA;
use aya_ebpf::helpers::generated::bpf_probe_read_user_str;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_current_uid_gid};
use detector_common::activity::{CONSOLE, IPC_RECEIVE, IPC_SEND, NET_RECEIVE, NET_SEND, POLL};
use detector_common::contact::{Contact, Endpoint, contact_kind};
use detector_common::tap::{FILE_NAME_BYTES, Header, RING_BYTES, Subscribers, record_kind};

use super::budget::file_type;
use super::operations::entry_of;
use crate::kernel::{
    LAYOUT, at, current_pid, current_task, hash, now_ns, pointer, process_name, read, read_name, supplied,
};
use crate::maps::{CONTACT_ENTRIES, CONTACTS, RING, slot_at};

const SOCKET: u16 = 0o140_000;
const PIPE: u16 = 0o010_000;
const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
/// A longer path is named by a part from its middle.
const LONGEST_PATH: usize = 256;

#[repr(C)]
struct Record {
    header: Header,
    contact: Contact,
}

/// `fill` gets the record's contact and its name. `identity` tells this contact from the thread's others of its kind.
#[inline(always)]
fn send(index: u32, kind: u16, identity: u64, fill: impl FnOnce(&mut Contact, &mut [u8; FILE_NAME_BYTES])) -> u32 {
    let Some(slot) = slot_at(index) else { return 0 };
    let thread = bpf_get_current_pid_tgid() as u32;
    let key = hash([
        u64::from(index) << 32 | u64::from(slot.tap.period),
        u64::from(thread) << 16 | u64::from(kind),
        identity,
    ]);
    let Some(sent) = CONTACTS.get_ptr_mut(key as u32 % CONTACT_ENTRIES) else { return 0 };
    // SAFETY: the lookup succeeded, and the entry is read and written as one word.
    if unsafe { sent.replace(key) } == key {
        return 0;
    }
    // The other half of the ring is kept for the jobs' I/O.
    let has_room = RING.query(u64::from(BPF_RB_AVAIL_DATA)) < u64::from(RING_BYTES / 2);
    let Some(mut reserved) = has_room.then(|| RING.reserve::<Record>(0)).flatten() else {
        slot.tap.lost_contact = 1;
        // The next such contact gets another try.
        // SAFETY: as above.
        unsafe { sent.write(0) };
        return 0;
    };
    // SAFETY: the record holds only integers, and the ring's memory is initialised.
    let Record { header, contact } = unsafe { &mut *reserved.as_mut_ptr() };
    header.ns = now_ns();
    header.subscribers = Subscribers(0).with(index);
    header.pid = current_pid();
    header.kind = record_kind::CONTACT;
    header.length = size_of::<Contact>() as u16;
    header.comm = [0; 16];
    header.name[0] = 0;
    process_name(&mut header.comm);
    *contact = Contact { kind, task: thread, uid: bpf_get_current_uid_gid() as u32, ..Contact::default() };
    fill(contact, &mut header.name);
    reserved.submit(0);
    0
}

/// For a call that has done `activity` on a file. Only sockets and pipes have someone at their other end.
#[unsafe(export_name = "contact_traffic")]
#[inline(never)]
pub extern "C" fn traffic(index: u32, activity: u32, file: u64) -> u32 {
    let file_type = file_type(file);
    let kind = match file_type {
        SOCKET | PIPE if activity == POLL => contact_kind::EMPTY_READ,
        SOCKET if activity & NET_RECEIVE != 0 => contact_kind::RECEIVED,
        SOCKET if activity & (NET_SEND | CONSOLE) != 0 => contact_kind::SENT,
        PIPE if activity & IPC_RECEIVE != 0 => contact_kind::RECEIVED,
        PIPE if activity & (IPC_SEND | CONSOLE) != 0 => contact_kind::SENT,
        _ => return 0,
    };
    let inode: u64 = read(at!(pointer(at!(file, file_inode)), inode_number));
    send(index, kind, inode, |contact, name| {
        contact.inode = inode;
        if file_type == SOCKET {
            describe_socket(pointer(at!(pointer(at!(file, file_private)), socket_sock)), contact, name);
        } else {
            read_name(name, pointer(at!(pointer(at!(file, file_dentry)), dentry_name)));
        }
    })
}

#[inline(always)]
fn describe_socket(sock: u64, contact: &mut Contact, name: &mut [u8; FILE_NAME_BYTES]) {
    contact.family = read(at!(sock, sock_family));
    let address = |version: usize, end: usize| sock + u64::from(supplied(&LAYOUT.sock_addresses[version][end]));
    match contact.family {
        AF_UNIX => {
            let peer = pointer(at!(sock, unix_peer));
            contact.code = read(at!(pointer(at!(sock, sock_peer_pid)), pid_numbers));
            // The path follows the family. An abstract one begins with a zero, and so reads as empty.
            read_name(name, at!(pointer(at!(peer, unix_address)), unix_address_name) + 2);
            return;
        }
        AF_INET => {
            contact.local.address[0] = u64::from(read::<u32>(address(0, 0)));
            contact.remote.address[0] = u64::from(read::<u32>(address(0, 1)));
        }
        AF_INET6 => {
            contact.local.address = read(address(1, 0));
            contact.remote.address = read(address(1, 1));
        }
        _ => return,
    }
    contact.local.port = u64::from(read::<u16>(at!(sock, sock_local_port)));
    contact.remote.port = remote_port(sock);
}

#[inline(always)]
fn remote_port(sock: u64) -> u64 {
    u64::from(u16::from_be(read(at!(sock, sock_remote_port))))
}

#[unsafe(export_name = "contact_connecting")]
#[inline(never)]
pub extern "C" fn connecting(index: u32, sock: u64) -> u32 {
    send(index, contact_kind::CONNECTING, remote_port(sock), |contact, name| {
        describe_socket(sock, contact, name);
        contact.local = Endpoint::default();
    })
}

#[unsafe(export_name = "contact_refused_lock")]
#[inline(never)]
pub extern "C" fn refused_lock(index: u32, inode: u64) -> u32 {
    send(index, contact_kind::REFUSED_LOCK, inode, |contact, name| {
        contact.inode = read(at!(inode, inode_number));
        read_name(name, pointer(at!(entry_of(inode), dentry_name)));
    })
}

#[unsafe(export_name = "contact_polled_path")]
#[inline(never)]
pub extern "C" fn polled_path(index: u32, identity: u64, path: u64, result: i64) -> u32 {
    send(index, contact_kind::POLLED_PATH, identity, |contact, name| {
        contact.code = -result as u32;
        let mut start = path;
        for _ in 0..LONGEST_PATH / (FILE_NAME_BYTES / 2) {
            // SAFETY: the helper checks the address, and writes at most the length given.
            let length =
                unsafe { bpf_probe_read_user_str(name.as_mut_ptr().cast(), FILE_NAME_BYTES as u32, start as _) };
            if length < FILE_NAME_BYTES as i64 {
                break;
            }
            start += FILE_NAME_BYTES as u64 / 2;
        }
    })
}

#[unsafe(export_name = "contact_death")]
#[inline(never)]
pub extern "C" fn death(index: u32, signal: u32) -> u32 {
    send(index, contact_kind::DEATH, 0, |contact, _| {
        contact.code = signal;
        contact.task = read(at!(pointer(at!(current_task(), task_parent)), task_process_id));
    })
}
