//! Hook: the raw tracepoint `sys_exit`.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::calls::describe_any;
use crate::event::observe;

#[raw_tracepoint]
fn sys_exit(context: RawTracePointContext) {
    let result: i64 = context.arg(1);
    observe(result, || describe_any(context.arg(0), result));
}

/// Does nothing. The benchmark attaches it to measure what the tracepoint itself costs.
#[raw_tracepoint]
fn empty(_context: RawTracePointContext) {}
