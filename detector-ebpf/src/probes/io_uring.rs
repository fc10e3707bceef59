//! Probes: the raw tracepoints `io_uring_complete` and `io_uring_submit_req`. They fire in the submitting task, its
//! SQPOLL thread or its workers, which are all in the job's cgroup. Where SQPOLL is a kernel thread instead (before Linux
//! 5.12), the self-test finds the route unseen.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use detector_common::Verb;
use detector_common::activity::{ALL, META, READ, WRITE};

use crate::event::{Event, observe};
use crate::files::File;
use crate::kernel::{at, pointer, read};
use crate::tap;

const FIXED_FILE: u32 = 1 << 0;
const SKIP_COMPLETION: u32 = 1 << 6;

enum Operation {
    Read,
    Write,
    Splice,
    Sync,
    ChangePath,
    ChangeFile,
    Open,
    Other,
}

/// The numbers are `IORING_OP_*`, which never change.
#[inline(always)]
fn operation(request: u64) -> Operation {
    match read::<u8>(at!(request, request_opcode)) {
        1 | 4 | 10 | 22 | 27 | 49 | 58 | 60 => Operation::Read,
        2 | 5 | 9 | 23 | 26 | 47 | 48 | 61 => Operation::Write,
        30 | 33 => Operation::Splice,
        3 | 8 => Operation::Sync,
        35..=39 => Operation::ChangePath,
        17 | 55 => Operation::ChangeFile,
        18 | 28 => Operation::Open,
        _ => Operation::Other,
    }
}

#[inline(always)]
fn describe(request: u64, file: File, result: i64) -> Event {
    match operation(request) {
        Operation::Read => Event::moved(result, Verb::Read, || file.reading()),
        Operation::Write => Event::moved(result, Verb::Write, || file.writing()),
        // The source is no longer in the request. Data put into a pipe may have come from a file.
        Operation::Splice => Event::moved(result, Verb::Copy, || match file.writing() {
            written if written & WRITE != 0 => written,
            written => written | READ,
        }),
        Operation::Sync => Event::finished(result, Verb::Sync, || file.syncing()),
        _ if result < 0 => Event::NOTHING,
        Operation::ChangePath => Event::done(META),
        Operation::ChangeFile => Event::done(file.changing()),
        Operation::Open => Event::done(File::numbered(result as u64).opening(false)),
        Operation::Other => Event::NOTHING,
    }
}

#[raw_tracepoint]
fn io_uring_complete(context: RawTracePointContext) {
    let request: u64 = context.arg(1);
    if request == 0 {
        return;
    }
    let result = i64::from(read::<i32>(at!(request, request_result)));
    let file = || pointer(at!(request, request_file));
    observe(
        result,
        || describe(request, File::at(file()), result),
        |subscribers| tap::opaque(subscribers, file(), result as u64),
    );
}

/// A request that asks for no completion when it succeeds can only be seen as it is submitted.
#[raw_tracepoint]
fn io_uring_submit(context: RawTracePointContext) {
    let request: u64 = context.arg(0);
    let flags: u32 = read(at!(request, request_flags));
    if flags & SKIP_COMPLETION == 0 {
        return;
    }
    let describe_submission = || match (operation(request), flags & FIXED_FILE != 0) {
        (Operation::Other | Operation::Open, _) => Event::NOTHING,
        // A registered file has not been looked up yet, so it is taken for storage.
        (Operation::Read, true) => Event::done(READ),
        (_, true) => Event::done(WRITE),
        (_, false) => describe(request, File::numbered(u64::from(read::<u32>(at!(request, request_descriptor)))), 1),
    };
    observe(0, describe_submission, |subscribers| tap::opaque(subscribers, 0, 0));
}

/// Before Linux 6.0 the tracepoints do not say what a request works on, so each could be any kind of I/O.
#[raw_tracepoint]
fn io_uring_any(_context: RawTracePointContext) {
    observe(0, || Event::done(ALL), |subscribers| tap::opaque(subscribers, 0, 0));
}
