//! Probe: the tracepoint `sys_exit`. The daemon attaches the first of the two programs that the kernel accepts.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{btf_tracepoint, raw_tracepoint};
use aya_ebpf::programs::{BtfTracePointContext, RawTracePointContext};

use crate::calls::Meanings;
use crate::event::{Event, observe, observe_task};
use crate::kernel::{Probed, Typed, pointer, typed_current_task};
use crate::tap;

#[btf_tracepoint]
fn typed_sys_exit(context: BtfTracePointContext) {
    let (registers, result) = (context.arg(0), context.arg(1));
    let Some(call) = Meanings::of::<Typed>(registers) else { return };
    // Read through the helper, the same address is a plain number.
    let describe_slowly = || call.describe(pointer(context.as_ptr() as u64), result);
    let task = typed_current_task();
    let examine = |subscribers| tap::system_call(subscribers, pointer(context.as_ptr() as u64), result);
    observe_task(
        task,
        if result < 0 && call.is_lookup(task) { 0 } else { result },
        || call.describe_quickly(task, registers, result).unwrap_or_else(describe_slowly),
        examine,
    );
}

#[raw_tracepoint]
fn sys_exit(context: RawTracePointContext) {
    let (registers, result) = (context.arg(0), context.arg(1));
    let describe = || Meanings::of::<Probed>(registers).map_or(Event::NOTHING, |it| it.describe(registers, result));
    observe(result, describe, |subscribers| tap::system_call(subscribers, registers, result));
}

/// Does nothing. The benchmark attaches it to measure what the tracepoint itself costs.
#[raw_tracepoint]
fn empty(_context: RawTracePointContext) {}
