//! Probes: fexit on `vfs_write`, `vfs_read` and their siblings. The daemon's table of probes says which kernel function
//! each program is attached to. Where a VFS function is inlined into its system call, the call's entry is probed.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::fexit;
use aya_ebpf::programs::FExitContext;
use detector_common::activity::{META, WRITE};
use detector_common::tap::{Subscribers, record_kind};
use detector_common::{Arguments, Call, FEXIT_PROGRAMS, Verb};

use crate::calls::{Meanings, Registers, copied, describe};
use crate::event::{Event, is_error, observe, observe_return};
use crate::files::{File, Kind, file_of, is_pseudo, standard_descriptor};
use crate::kernel::{LAYOUT, Probed, Typed, at, pointer, read, supplied};
use crate::lookups::{AT_FDCWD, lookup_activity};
use crate::tap;
use crate::tap::OPERATION;

#[unsafe(no_mangle)]
static ARGUMENTS: [Arguments; FEXIT_PROGRAMS] = [Arguments { subject: 0, result: 0, result_shift: 0 }; FEXIT_PROGRAMS];

const UNLINKING: u32 = record_kind::UNLINKING as u32;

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

    /// The file that a system call names first.
    #[inline(always)]
    fn first_file(&self) -> File {
        Registers::at(self.subject()).file(0)
    }

    #[inline(always)]
    fn examine_opaque(&self, subscribers: u64, file: File) -> u64 {
        tap::opaque(subscribers, file.address(), self.result as u64)
    }

    /// The entry follows the directory in each function that changes one. `way` tells those functions apart.
    #[inline(always)]
    fn examine_entry(&self, subscribers: u64, kind: u32, way: u64) -> u64 {
        tap::change(subscribers, kind, way, self.argument(supplied(&self.arguments.subject) + 1), 0)
    }

    #[inline(always)]
    fn examine_rename(&self, subscribers: u64, way: u64) -> u64 {
        let entry = |index: usize| match supplied(&LAYOUT.rename_entries[index]) {
            0 => self.argument(2 * index as u32 + 1),
            offset => pointer(self.subject() + u64::from(offset)),
        };
        tap::change(subscribers, record_kind::RENAMING.into(), way, entry(0), entry(1))
    }
}

/// `position` points to where the read has ended. It is null for a file that has no positions.
#[inline(always)]
fn examine_read(subscribers: u64, file: u64, position: u64, length: i64) -> u64 {
    tap::read(subscribers, file, read(position), length as u64)
}

/// `vfs_read` and `vfs_write` fire most, and have always had four arguments, so theirs are read directly.
const RESULT_AFTER_FOUR: usize = 4;

#[fexit]
fn vfs_read(context: FExitContext) -> i32 {
    let result = context.arg(RESULT_AFTER_FOUR);
    let describe = || Event::moved(result, Verb::Read, || Kind::of::<Typed>(context.arg(0)).reading());
    observe_return(result, describe, |subscribers| {
        let [file, _, _, position]: [u64; 4] = read(context.as_ptr() as u64);
        examine_read(subscribers, file, position, result)
    });
    0
}

#[fexit]
fn vfs_write(context: FExitContext) -> i32 {
    let result = context.arg(RESULT_AFTER_FOUR);
    let descriptor = || standard_descriptor(context.arg(0), true);
    let describe = || Event::moved(result, Verb::Write, || Kind::of::<Typed>(context.arg(0)).writing(descriptor));
    observe_return(result, describe, |subscribers| {
        let [file, buffer]: [u64; 2] = read(context.as_ptr() as u64);
        tap::write(subscribers, file, buffer, result as u64, 0)
    });
    0
}

/// Does nothing. The benchmark attaches it to measure what fexit itself costs.
#[fexit]
fn empty_fexit(_context: FExitContext) -> i32 {
    0
}

/// Defines programs that share one body. Each has its own name and index in `ARGUMENTS`, to be attached separately.
/// The first expression sorts the event, and the second describes it to a tap.
macro_rules! programs {
    (|$call:ident, $subscribers:ident, $way:ident| $($($name:ident $index:literal)+ => $event:expr, $examine:expr;)+) => {
        $($(
            #[fexit]
            fn $name(context: FExitContext) -> i32 {
                let $call = Return::new(context.as_ptr(), &ARGUMENTS[$index]);
                #[allow(unused_variables, reason = "only changes to files are told apart by their program")]
                let $way: u64 = $index;
                observe(if is_error($call.result) { -1 } else { 0 }, || $event, |$subscribers| $examine);
                0
            }
        )+)+
    };
}

programs! {
    |call, subscribers, way|
    read_0 0 => Event::moved(call.result, Verb::Read, || call.file().reading()),
        examine_read(subscribers, call.subject(), call.argument(3), call.result);
    write_1 1 => Event::moved(call.result, Verb::Write, || call.file().writing()),
        tap::write(subscribers, call.subject(), call.argument(1), call.result as u64, call.argument(2));
    sendfile_2 2 => copied(call.result, || (File::numbered(call.argument(1)), File::numbered(call.subject()))),
        tap::copy(subscribers, file_of(call.argument(1) as u32), file_of(call.subject() as u32), call.result as u64);
    copy_3 3 copy_4 4 copy_5 5 => copied(call.result, || (call.file(), File::at(call.argument(2)))),
        tap::copy(subscribers, call.subject(), call.argument(2), call.result as u64);
    sync_6 6 sync_7 7 => Event::finished(call.result, Verb::Sync, || call.file().syncing()),
        tap::sync(subscribers, call.subject());
    syncfs_8 8 => call.if_it_worked(|| if is_pseudo::<Probed>(call.subject()) { 0 } else { WRITE }),
        tap::sync(subscribers, 0);
    list_9 9 => call.if_it_worked(|| call.file().reading()),
        tap::read(subscribers, call.subject(), read(at!(call.subject(), file_position)), 0);
    entry_10 10 entry_11 11 entry_13 13 entry_14 14 entry_15 15 => call.changed(call.subject()),
        call.examine_entry(subscribers, OPERATION, way);
    entry_12 12 => call.changed(call.subject()), call.examine_entry(subscribers, UNLINKING, way);
    rename_16 16 => call.if_it_worked(|| META), call.examine_rename(subscribers, way);
    attributes_17 17 => call.changed(pointer(at!(call.subject(), dentry_inode))),
        tap::change(subscribers, OPERATION, way, call.subject(), 0);
    open_18 18 => call.if_it_worked(|| File::at(call.result as u64).opening(false)),
        tap::opened(subscribers, way, call.result as u64);
    allocate_19 19 => call.if_it_worked(|| call.file().changing()),
        tap::change(subscribers, OPERATION, way, pointer(at!(call.subject(), file_dentry)), 0);
    sendto_20 20 => Event::moved(call.result, Verb::Write, || File::numbered(call.subject()).writing()),
        tap::write(subscribers, file_of(call.subject() as u32), call.argument(1), call.result as u64, 0);
    recvfrom_21 21 => Event::moved(call.result, Verb::Read, || File::numbered(call.subject()).reading()),
        call.examine_opaque(subscribers, File::numbered(call.subject()));
    sendmsg_22 22 => Event::moved(call.result, Verb::Write, || call.socket().writing()),
        call.examine_opaque(subscribers, call.socket());
    recvmsg_23 23 => Event::moved(call.result, Verb::Read, || call.socket().reading()),
        call.examine_opaque(subscribers, call.socket());
    fsync_24 24 fsync_25 25 fsync_26 26 fsync_27 27 => call.system_call(Call::Sync),
        tap::sync(subscribers, call.first_file().address());
    aio_28 28 aio_29 29 => call.system_call(Call::IoSubmit), call.examine_opaque(subscribers, call.first_file());
    vmsplice_30 30 vmsplice_31 31 => call.system_call(Call::Write), call.examine_opaque(subscribers, call.first_file());
    tee_32 32 tee_33 33 => call.system_call(Call::Tee), call.examine_opaque(subscribers, call.first_file());
}

/// Defines the programs for the entries of calls that ask about a path. Each names the argument that has the path.
macro_rules! lookups {
    ($($name:ident $position:literal)+) => {
        $(#[fexit]
        fn $name(context: FExitContext) -> i32 {
            let arguments = || {
                let registers = Registers::at(read(context.as_ptr() as u64));
                (if $position == 0 { AT_FDCWD } else { registers.argument(0) as u32 }, registers.argument($position))
            };
            let describe = || {
                let (directory, path) = arguments();
                Event::done(lookup_activity(directory, path))
            };
            observe_return(0, describe, |subscribers| {
                let (directory, path) = arguments();
                tap::lookup(subscribers, directory, path, context.arg(1))
            });
            0
        })+
    };
}

lookups!(on_stat 0 on_lstat 0 on_access 0 on_fstatat 1 on_statx 1 on_faccessat 1 on_faccessat2 1);

/// Defines the programs for the entries of calls that the self-test finds unseen. Each serves any call.
macro_rules! spares {
    ($($name:ident)+) => {
        $(#[fexit]
        fn $name(context: FExitContext) -> i32 {
            let [registers, result]: [u64; 2] = read(context.as_ptr() as u64);
            let subscribers = call_returned(registers, result as i64);
            if !Subscribers(subscribers).is_empty() {
                tap::system_call(subscribers, registers, result as i64);
            }
            0
        })+
    };
}

spares!(spare_a spare_b spare_c spare_d spare_e spare_f spare_g spare_h spare_i spare_j spare_k spare_l);

/// Returns the `Subscribers`. To call the tap from here would nest deeper than the eight frames that the verifier allows.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn call_returned(registers: u64, result: i64) -> u64 {
    let describe = || Meanings::of::<Probed>(registers).map_or(Event::NOTHING, |it| it.describe(registers, result));
    let mut subscribers = 0;
    observe(result, describe, |found| core::mem::replace(&mut subscribers, found));
    subscribers
}
