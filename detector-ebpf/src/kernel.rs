//! Reads of kernel memory. Addresses are plain numbers, and a read that faults gives zeros.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_get_current_task_btf, bpf_probe_read_kernel, bpf_probe_read_kernel_str,
    bpf_probe_read_user,
};
use detector_common::{CAST_PLACEHOLDER, Comm, Layout};

#[unsafe(no_mangle)]
// SAFETY: `Layout` holds only integers.
pub static LAYOUT: Layout = unsafe { core::mem::zeroed() };

/// A value that the daemon sets at load. The verifier treats it as a constant, but the compiler must not.
#[inline(always)]
pub fn supplied<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(value) }
}

/// The address of a member: `at!(file, file_inode)`.
macro_rules! at {
    ($base:expr, $field:ident) => {
        $base.wrapping_add(u64::from($crate::kernel::supplied(&$crate::kernel::LAYOUT.$field)))
    };
}
pub(crate) use at;

/// Types for which any bytes are a value.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for i32 {}
impl Plain for u64 {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

#[inline(always)]
pub fn read<T: Plain>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the address, and fills the whole destination whether or not it succeeds.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}

/// A way to read kernel memory.
pub trait Memory {
    fn read<T: Plain>(address: u64) -> T;
}

/// Through a helper, at any address.
pub struct Probed;

/// With a plain load, which is many times cheaper. The address must be a constant away from a pointer whose type the
/// verifier knows, and cannot be passed to a global function.
pub struct Typed;

impl Memory for Probed {
    #[inline(always)]
    fn read<T: Plain>(address: u64) -> T {
        read(address)
    }
}

impl Memory for Typed {
    #[inline(always)]
    fn read<T: Plain>(address: u64) -> T {
        // SAFETY: the verifier checks the load against the kernel's types, and a fault gives zero.
        unsafe { core::ptr::read_volatile(address as *const T) }
    }
}

/// Whether `typed_file_at` can be used. The verifier drops the code that this rules out, without checking it.
#[inline(always)]
pub fn can_cast() -> bool {
    supplied(&LAYOUT.socket_type) != 0
}

/// Reads a pointer to a file as a `Typed` one. Only a structure's member can be read so, and a socket has such a member.
#[inline(always)]
pub fn typed_file_at(address: u64) -> u64 {
    // SAFETY: a helper is called through its number, and the cast that replaces this one only returns its argument.
    let cast: extern "C" fn(u64, u64) -> u64 = unsafe { core::mem::transmute(CAST_PLACEHOLDER as usize) };
    let socket = address.wrapping_sub(u64::from(supplied(&LAYOUT.socket_file)));
    Typed::read(at!(cast(socket, u64::from(supplied(&LAYOUT.socket_type))), socket_file))
}

#[inline(always)]
pub fn read_user<T: Plain>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: as in `read`.
    unsafe {
        bpf_probe_read_user(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}

#[inline(always)]
pub fn pointer(address: u64) -> u64 {
    read(address)
}

#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper takes no argument and cannot fail.
    unsafe { bpf_get_current_task() }
}

/// For `Typed` reads. From Linux 5.11.
#[inline(always)]
pub fn typed_current_task() -> u64 {
    // SAFETY: as in `current_task`.
    unsafe { bpf_get_current_task_btf() as u64 }
}

#[inline(always)]
pub fn current_pid() -> u32 {
    (aya_ebpf::helpers::bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: as in `current_task`.
    unsafe { aya_ebpf::helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn tick() -> u64 {
    // SAFETY: as in `current_task`.
    unsafe { aya_ebpf::helpers::bpf_jiffies64() }
}

/// The name of the current process. Its threads often rename themselves, so theirs would not do.
#[inline(always)]
pub fn process_name(name: &mut Comm) {
    let leader = pointer(at!(current_task(), task_group_leader));
    read_name(name, at!(leader, task_comm));
}

/// Reads a string, and closes it with a zero.
#[inline(always)]
pub fn read_name<const N: usize>(name: &mut [u8; N], address: u64) {
    // SAFETY: the helper checks the address and writes at most the length given.
    unsafe { bpf_probe_read_kernel_str(name.as_mut_ptr().cast(), N as u32, address as _) };
}

/// A multiplier for hashing: odd, with well-spread bits.
pub const MIX: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline(always)]
pub fn hash<const N: usize>(words: [u64; N]) -> u64 {
    let mut hash = 0u64;
    for word in words {
        hash = (hash ^ word).wrapping_mul(MIX).rotate_left(32);
    }
    hash
}
