//! Writes a record into the ring.

use aya_ebpf::helpers::generated::{bpf_probe_read_user, bpf_probe_read_user_str};
use detector_common::tap::{Header, PATH_BYTES, Subscribers};

use super::budget::{charge, miss};
use crate::kernel::{at, current_pid, now_ns, pointer, process_name, read_name};
use crate::maps::RING;

#[repr(C)]
struct Record<const N: usize> {
    header: Header,
    payload: [u8; N],
}

/// What a record says, apart from its payload.
#[derive(Clone, Copy)]
pub struct Subject {
    pub kind: u16,
    pub identity: u64,
    pub stream: u64,
    pub bytes: u64,
    /// The dentry whose name goes into the record, or zero.
    pub entry: u64,
}

/// `fill` returns how much of the payload it has used, or `None` if it has failed. Returns whether the record was sent.
#[inline(always)]
pub fn send<const N: usize>(subscribers: u64, subject: Subject, fill: impl FnOnce(&mut [u8; N]) -> Option<u16>) -> u64 {
    let Some(mut reserved) = RING.reserve::<Record<N>>(0) else { return miss(subscribers) };
    // SAFETY: the record holds only integers, and the ring's memory is initialised.
    let Record { header, payload } = unsafe { &mut *reserved.as_mut_ptr() };
    let Some(length) = fill(payload) else {
        reserved.discard(0);
        return miss(subscribers);
    };
    (header.ns, header.subscribers, header.pid) = (now_ns(), Subscribers(subscribers), current_pid());
    (header.kind, header.identity, header.stream, header.length) =
        (subject.kind, subject.identity, subject.stream, length);
    header.bytes = subject.bytes;
    header.comm = [0; 16];
    process_name(&mut header.comm);
    read_name(&mut header.name, pointer(at!(subject.entry, dentry_name)));
    reserved.submit(0);
    charge(subscribers, size_of::<Record<N>>() as u32)
}

/// Copies up to `N` bytes from the process. Returns how many.
#[inline(always)]
pub fn copy_from_user<const N: usize>(target: &mut [u8; N], address: u64, length: u64) -> Option<u16> {
    // Without this the compiler drops or moves the comparison that shows the verifier the bound.
    let length = core::hint::black_box(length).min(N as u64);
    // SAFETY: the helper checks the address, and writes at most `N` bytes.
    let result = unsafe { bpf_probe_read_user(target.as_mut_ptr().cast(), length as u32, address as _) };
    (result == 0).then_some(length as u16)
}

/// Returns whether all of it has fitted. A null path reads as empty.
#[inline(always)]
pub fn copy_path(target: &mut [u8; PATH_BYTES], path: u64) -> bool {
    // SAFETY: the helper checks the address, writes at most the length given, and leaves zeros if it fails.
    let length = unsafe { bpf_probe_read_user_str(target.as_mut_ptr().cast(), PATH_BYTES as u32, path as _) };
    path == 0 || (0..PATH_BYTES as i64).contains(&length)
}
