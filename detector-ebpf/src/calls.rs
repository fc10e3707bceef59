//! Sorts a finished system call by its number, arguments and result.

use detector_common::activity::{META, NET_RECEIVE, NET_SEND, READ, WRITE};
use detector_common::{CALLS_PER_ABI, Call, CallTable, Verb};

use crate::event::Event;
use crate::files::{File, Kind};
use crate::kernel::{LAYOUT, Memory, Probed, Typed, at, current_task, read, read_user, supplied};
use crate::lookups::{AT_FDCWD, lookup_activity};

#[unsafe(no_mangle)]
static CALLS: CallTable = [[Call::Other; 2]; CALLS_PER_ABI];

const O_TRUNC: u64 = 0o1000;
const MS_SYNC: u64 = 4;
const FICLONE: u32 = 0x4004_9409;
const FICLONERANGE: u32 = 0x4020_940d;
/// An `io_submit` with more requests than this counts as file I/O, without each being checked.
const MAX_AIO_REQUESTS: u64 = 4;

/// The saved registers of a system call.
#[derive(Clone, Copy)]
pub struct Registers {
    address: u64,
    pub compat: bool,
}

impl Registers {
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        Self { address, compat: is_compat::<Probed>(current_task()) }
    }

    #[inline(always)]
    pub fn argument(self, position: usize) -> u64 {
        let offset = supplied(&LAYOUT.regs_arguments[usize::from(self.compat)][position]);
        let value: u64 = read(self.address + u64::from(offset));
        if self.compat { value & 0xffff_ffff } else { value }
    }

    #[inline(always)]
    pub fn file(self, position: usize) -> File {
        File::numbered(self.argument(position))
    }
}

#[inline(always)]
pub fn is_compat<M: Memory>(task: u64) -> bool {
    M::read::<u32>(at!(task, task_compat)) & supplied(&LAYOUT.compat_mask) != 0
}

/// What a call's number means to a 64-bit process and to a 32-bit one. At least one is not `Call::Other`.
#[derive(Clone, Copy)]
pub struct Meanings([Call; 2]);

impl Meanings {
    #[inline(always)]
    pub fn of<M: Memory>(registers: u64) -> Option<Self> {
        let [native, compat] = CALLS.get(M::read::<u32>(at!(registers, regs_call_number)) as usize)?;
        let meanings = [supplied(native), supplied(compat)];
        (meanings[0] != Call::Other || meanings[1] != Call::Other).then_some(Self(meanings))
    }

    #[inline(always)]
    pub fn describe(self, registers: u64, result: i64) -> Event {
        let registers = Registers::at(registers);
        describe(if registers.compat { self.0[1] } else { self.0[0] }, registers, result)
    }

    /// A path that is missing is an answer too, and no failure. `task` is a `Typed` pointer.
    #[inline(always)]
    pub fn is_lookup(self, task: u64) -> bool {
        matches!(self.0[0], Call::Lookup | Call::LookupAt) && !is_compat::<Typed>(task)
    }

    /// Sorts the most frequent calls, given `Typed` pointers. The rest are left to `describe`.
    #[inline(always)]
    pub fn describe_quickly(self, task: u64, registers: u64, result: i64) -> Option<Event> {
        let verb = match self.0[0] {
            _ if is_compat::<Typed>(task) => return None,
            Call::Other => return Some(Event::NOTHING),
            Call::Read => Verb::Read,
            Call::Write => Verb::Write,
            _ => return None,
        };
        Some(Event::moved(result, verb, || {
            let descriptor: u32 = Typed::read(registers + u64::from(supplied(&LAYOUT.regs_arguments[0][0])));
            let kind = Kind::of_descriptor(task, descriptor);
            if verb == Verb::Read { kind.reading() } else { kind.writing(|| descriptor) }
        }))
    }
}

#[inline(always)]
pub fn describe(call: Call, registers: Registers, result: i64) -> Event {
    let file = |position| registers.file(position);
    let opened = |flags: u64| Event::done(File::numbered(result as u64).opening(flags & O_TRUNC != 0));
    match call {
        Call::Read => Event::moved(result, Verb::Read, || file(0).reading()),
        Call::Write => Event::moved(result, Verb::Write, || file(0).writing()),
        Call::Sendfile => copied(result, || (file(1), file(0))),
        Call::Tee => copied(result, || (file(0), file(1))),
        Call::Splice => copied(result, || (file(0), file(2))),
        Call::Sync => Event::finished(result, Verb::Sync, || file(0).syncing()),
        Call::Msync if registers.argument(2) & MS_SYNC != 0 => Event::finished(result, Verb::Sync, || WRITE),
        Call::Lookup => Event::done(lookup_activity(AT_FDCWD, registers.argument(0))),
        Call::LookupAt => Event::done(lookup_activity(registers.argument(0) as u32, registers.argument(1))),
        _ if result < 0 => Event::NOTHING,
        Call::Ioctl if matches!(registers.argument(1) as u32, FICLONE | FICLONERANGE) => Event::done(READ | WRITE),
        Call::IoSubmit => Event::done(submitted(registers.argument(2), result as u64, registers.compat)),
        Call::ChangePath => Event::done(META),
        Call::ChangeFile => Event::done(file(0).changing()),
        Call::Creat => opened(O_TRUNC),
        Call::Open => opened(registers.argument(1)),
        Call::OpenAt => opened(registers.argument(2)),
        Call::OpenAt2 => opened(read_user(registers.argument(2))),
        Call::SocketCall if result > 0 => Event::done(match registers.argument(0) {
            9 | 11 | 16 | 20 => NET_SEND,
            10 | 12 | 17 | 19 => NET_RECEIVE,
            _ => 0,
        }),
        _ => Event::NOTHING,
    }
}

#[inline(always)]
pub fn copied(result: i64, from_and_to: impl FnOnce() -> (File, File)) -> Event {
    Event::moved(result, Verb::Copy, || {
        let (from, to) = from_and_to();
        from.reading() | to.writing()
    })
}

/// Linux AIO completes in interrupts, where the job is not known, so a request counts when it is accepted.
#[inline(always)]
fn submitted(requests: u64, accepted: u64, compat: bool) -> u32 {
    let mut activity = if accepted > MAX_AIO_REQUESTS { READ | WRITE } else { 0 };
    for index in 0..MAX_AIO_REQUESTS {
        if index >= accepted {
            break;
        }
        let request =
            if compat { u64::from(read_user::<u32>(requests + index * 4)) } else { read_user(requests + index * 8) };
        activity |= aio_request(request);
    }
    activity
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn aio_request(request: u64) -> u32 {
    // `struct iocb` is the same for every process: the opcode at 16, the descriptor at 20.
    let [opcode, descriptor]: [u32; 2] = read_user(request + 16);
    let file = File::numbered(u64::from(descriptor));
    match opcode as u16 {
        0 | 7 => file.reading(),
        1 | 2 | 3 | 8 => file.writing(),
        _ => 0,
    }
}
