//! Probes: fexit on `vfs_write`, `vfs_read` and their siblings. The daemon's table of probes says which kernel function
//! each program is attached to. Where a VFS function is inlined into its system call, the call's entry is probed.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::fexit;
use aya_ebpf::programs::FExitContext;
use detector_common::activity::{META, WRITE};
use detector_common::{Arguments, Call, HOOK_PLACES, Verb};

use crate::calls::{Meanings, Registers, copied, describe};
use crate::event::{Event, is_error, observe};
use crate::files::{File, Kind, is_pseudo, standard_descriptor};
use crate::kernel::{Probed, Typed, at, pointer, read, supplied};

#[unsafe(no_mangle)]
static ARGUMENTS: [Arguments; HOOK_PLACES] = [Arguments { subject: 0, result: 0, result_shift: 0 }; HOOK_PLACES];

/// A kernel function that has just returned.
struct Return {
    context: *mut c_void,
    arguments: &'static Arguments,
    result: i64,
}

impl Return {
    #[inline(always)]
    fn new(context: *mut c_void, arguments: &'static Arguments) -> Self {
        let mut this = Self { context, arguments, result: 0 };
        let shift = supplied(&arguments.result_shift) & 63;
        this.result = ((this.argument(supplied(&arguments.result)) << shift) as i64) >> shift;
        this
    }

    /// Read through the helper, because the verifier allows direct loads only at positions fixed when compiling.
    #[inline(always)]
    fn argument(&self, position: u32) -> u64 {
        read(self.context as u64 + u64::from(position) * 8)
    }

    #[inline(always)]
    fn subject(&self) -> u64 {
        self.argument(supplied(&self.arguments.subject))
    }

    #[inline(always)]
    fn file(&self) -> File {
        File::at(self.subject())
    }

    #[inline(always)]
    fn socket(&self) -> File {
        File::at(pointer(at!(self.subject(), socket_file)))
    }

    #[inline(always)]
    fn if_it_worked(&self, activity: impl FnOnce() -> u32) -> Event {
        if is_error(self.result) { Event::NOTHING } else { Event::done(activity()) }
    }

    #[inline(always)]
    fn changed(&self, inode: u64) -> Event {
        self.if_it_worked(|| if is_pseudo::<Probed>(pointer(at!(inode, inode_superblock))) { 0 } else { META })
    }

    #[inline(always)]
    fn system_call(&self, call: Call) -> Event {
        describe(call, Registers::at(self.subject()), self.result)
    }
}

/// `vfs_read` and `vfs_write` fire most, and have always had four arguments, so theirs are read directly.
const RESULT_AFTER_FOUR: usize = 4;

#[fexit]
fn vfs_read(context: FExitContext) -> i32 {
    let result = context.arg(RESULT_AFTER_FOUR);
    observe(result, || Event::moved(result, Verb::Read, || Kind::of::<Typed>(context.arg(0)).reading()));
    0
}

#[fexit]
fn vfs_write(context: FExitContext) -> i32 {
    let result = context.arg(RESULT_AFTER_FOUR);
    let descriptor = || standard_descriptor(pointer(context.as_ptr() as u64));
    observe(result, || Event::moved(result, Verb::Write, || Kind::of::<Typed>(context.arg(0)).writing(descriptor)));
    0
}

/// Defines programs that share one body. Each has its own name and index in `ARGUMENTS`, to be attached separately.
macro_rules! programs {
    ($($($name:ident $place:literal)+ => |$call:ident| $event:expr;)+) => {
        $($(
            #[fexit]
            fn $name(context: FExitContext) -> i32 {
                let $call = Return::new(context.as_ptr(), &ARGUMENTS[$place]);
                observe(if is_error($call.result) { -1 } else { 0 }, || $event);
                0
            }
        )+)+
    };
}

programs! {
    read_0 0 => |call| Event::moved(call.result, Verb::Read, || call.file().reading());
    write_1 1 => |call| Event::moved(call.result, Verb::Write, || call.file().writing());
    sendfile_2 2 => |call| copied(call.result, || (File::numbered(call.argument(1)), File::numbered(call.subject())));
    copy_3 3 copy_4 4 copy_5 5 => |call| copied(call.result, || (call.file(), File::at(call.argument(2))));
    sync_6 6 sync_7 7 => |call| Event::finished(call.result, Verb::Sync, || call.file().syncing());
    syncfs_8 8 => |call| call.if_it_worked(|| if is_pseudo::<Probed>(call.subject()) { 0 } else { WRITE });
    list_9 9 => |call| call.if_it_worked(|| call.file().reading());
    entry_10 10 entry_11 11 entry_12 12 entry_13 13 entry_14 14 entry_15 15 => |call| call.changed(call.subject());
    rename_16 16 => |call| call.if_it_worked(|| META);
    attributes_17 17 => |call| call.changed(pointer(at!(call.subject(), dentry_inode)));
    open_18 18 => |call| call.if_it_worked(|| File::at(call.result as u64).opening(false));
    allocate_19 19 => |call| call.if_it_worked(|| call.file().changing());
    sendto_20 20 => |call| Event::moved(call.result, Verb::Write, || File::numbered(call.subject()).writing());
    recvfrom_21 21 => |call| Event::moved(call.result, Verb::Read, || File::numbered(call.subject()).reading());
    sendmsg_22 22 => |call| Event::moved(call.result, Verb::Write, || call.socket().writing());
    recvmsg_23 23 => |call| Event::moved(call.result, Verb::Read, || call.socket().reading());
    fsync_24 24 fsync_25 25 fsync_26 26 fsync_27 27 => |call| call.system_call(Call::Sync);
    aio_28 28 aio_29 29 => |call| call.system_call(Call::IoSubmit);
    vmsplice_30 30 vmsplice_31 31 => |call| call.system_call(Call::Write);
    tee_32 32 tee_33 33 => |call| call.system_call(Call::Tee);
}

/// Defines the programs for the entries of calls that the self-test finds unseen. Each serves any call.
macro_rules! spares {
    ($($name:ident)+) => {
        $(#[fexit]
        fn $name(context: FExitContext) -> i32 {
            let [registers, result]: [u64; 2] = read(context.as_ptr() as u64);
            call_returned(registers, result as i64);
            0
        })+
    };
}

spares!(spare_a spare_b spare_c spare_d spare_e spare_f spare_g spare_h spare_i spare_j spare_k spare_l);

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn call_returned(registers: u64, result: i64) -> i64 {
    observe(result, || Meanings::of::<Probed>(registers).map_or(Event::NOTHING, |it| it.describe(registers, result)));
    // A constant would let the compiler drop the return value, which the verifier requires.
    result
}
