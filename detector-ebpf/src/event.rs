//! What a probe found out, and the shortcuts by which most events cost almost nothing.

use aya_ebpf::helpers::{bpf_get_current_cgroup_id, bpf_get_current_comm};
use detector_common::tap::Subscribers;
use detector_common::{Verb, activity, slot_flag};

use crate::jobs::stamp_task;
use crate::kernel::{
    MIX, Memory, Typed, at, can_cast, current_pid, current_task, hash, pointer, tick, typed_current_task,
};
use crate::maps::{SHORTCUTS, SLOTS};
use crate::stamp::{UNCACHED, WANTS_EACH, audience_of, stamp};

/// The cache key of the thread that proves the probes. No cgroup has it, and nothing is cached under it.
const PROVER: u64 = 0;
const ACTIVITY_BITS: u32 = u32::BITS - activity::ALL.leading_zeros();
const MAX_ERRNO: i64 = 4095;
const EINTR: i64 = 4;
pub const EAGAIN: i64 = 11;
/// This and the codes above it tell the kernel to restart a call. No program sees them.
const ERESTARTSYS: i64 = 512;

/// What a probe found out about its event.
#[derive(Clone, Copy)]
pub struct Event {
    pub activity: u32,
    /// For a call that failed, `verb << 16 | errno`. Else zero.
    failure: u32,
}

impl Event {
    pub const NOTHING: Self = Self::done(0);

    pub const fn done(activity: u32) -> Self {
        Self { activity, failure: 0 }
    }

    /// A call that returns how much it moved. `activity` is only worked out if it matters.
    #[inline(always)]
    pub fn moved(result: i64, verb: Verb, activity: impl FnOnce() -> u32) -> Self {
        if result == -EAGAIN && verb == Verb::Read {
            return Self::done(activity::POLL);
        }
        if result == 0 || result == -EINTR || result == -EAGAIN || result <= -ERESTARTSYS {
            return Self::NOTHING;
        }
        let failure = if result < 0 { ((verb as u32) << 16) | (-result) as u32 } else { 0 };
        Self { activity: activity(), failure }
    }

    /// A call that returns zero when it has worked.
    #[inline(always)]
    pub fn finished(result: i64, verb: Verb, activity: impl FnOnce() -> u32) -> Self {
        Self::moved(if result == 0 { 1 } else { result }, verb, activity)
    }
}

#[inline(always)]
pub fn is_error(result: i64) -> bool {
    (-MAX_ERRNO..0).contains(&result)
}

/// The common body of every probe. Most events end at its first comparison, before `describe` is called. `examine`
/// is called if a job wants to know more, with a `Subscribers` to pass to `tap`.
#[inline(always)]
pub fn observe(result: i64, describe: impl FnOnce() -> Event, examine: impl FnOnce(u64) -> u64) {
    observe_in(current_cgroup_id, result, describe, examine);
}

/// The same, given the current task as a `Typed` pointer.
#[inline(always)]
pub fn observe_task(task: u64, result: i64, describe: impl FnOnce() -> Event, examine: impl FnOnce(u64) -> u64) {
    observe_in(|| cgroup_id_of(task), result, describe, examine);
}

/// The same for an fexit program. A kernel that can cast also gives it the task as a `Typed` pointer, which is cheaper.
#[inline(always)]
pub fn observe_return(result: i64, describe: impl FnOnce() -> Event, examine: impl FnOnce(u64) -> u64) {
    let cgroup_id = || if can_cast() { cgroup_id_of(typed_current_task()) } else { current_cgroup_id() };
    observe_in(cgroup_id, result, describe, examine);
}

#[inline(always)]
fn current_cgroup_id() -> u64 {
    // SAFETY: the helper takes no argument and cannot fail.
    unsafe { bpf_get_current_cgroup_id() }
}

#[inline(always)]
fn cgroup_id_of(task: u64) -> u64 {
    let cgroup: u64 = Typed::read(at!(Typed::read::<u64>(at!(task, task_cgroups)), css_set_unified));
    Typed::read(at!(Typed::read::<u64>(at!(cgroup, cgroup_node)), node_id))
}

#[inline(always)]
fn observe_in(
    cgroup_id: impl FnOnce() -> u64,
    result: i64,
    describe: impl FnOnce() -> Event,
    examine: impl FnOnce(u64) -> u64,
) {
    let Some(shortcuts) = SHORTCUTS.get_ptr_mut(0) else { return };
    // Tasks with the same key have the same jobs. The v2 ID is the cheapest, and is enough until a v1 cgroup is watched.
    let cgroups = match SLOTS.get(0).map_or(0, |node| node.flags) {
        0 => cgroup_id(),
        slot_flag::WATCHES_FREEZER => current_css_set(),
        _ => key_during_proof(),
    };
    // SAFETY: the lookup succeeded.
    let wanted = unsafe { (*shortcuts).wanted } ^ tick_token(cgroups);
    if wanted == 0 && result >= 0 {
        return;
    }
    let event = describe();
    let is_unwanted = wanted >> ACTIVITY_BITS == 0 && wanted as u32 & event.activity == 0 && event.failure == 0;
    if event.activity != 0 && !is_unwanted {
        let subscribers = Subscribers(record(cgroups, event.activity, event.failure));
        if !subscribers.is_empty() {
            examine(subscribers.0);
        }
    }
}

#[inline(always)]
fn current_css_set() -> u64 {
    pointer(at!(current_task(), task_cgroups))
}

/// The proving thread is matched by name and not by PID, because the daemon may be in a PID namespace.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn key_during_proof() -> u64 {
    let name = u128::from_ne_bytes(bpf_get_current_comm().unwrap_or_default());
    if SLOTS.get(0).is_some_and(|node| u128::from_ne_bytes(node.last.comm) == name) {
        PROVER
    } else {
        current_css_set()
    }
}

/// Cache key: the task's cgroups and the current tick. The low bits are left for activities.
#[inline(always)]
fn tick_token(cgroups: u64) -> u64 {
    (cgroups ^ tick().wrapping_mul(MIX)) << ACTIVITY_BITS
}

/// The key covers all that decides whether an event counts, so an ignored event cannot hide one that counts.
#[inline(always)]
fn handled_token(tick_token: u64, pid: u32, activity: u32, failure: u32) -> u64 {
    let name = u128::from_ne_bytes(bpf_get_current_comm().unwrap_or_default());
    hash([
        tick_token,
        u64::from(pid),
        (u64::from(activity) << 32) | u64::from(failure),
        name as u64,
        (name >> 64) as u64,
    ])
}

/// Returns a `Subscribers`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn record(cgroups: u64, activity: u32, failure: u32) -> u64 {
    if cgroups == PROVER {
        return stamp(0, activity, failure, 0);
    }
    let Some(shortcuts) = SHORTCUTS.get_ptr_mut(0) else { return 0 };
    // SAFETY: the lookup succeeded, and each field is read or written as one word.
    let shortcuts = unsafe { &mut *shortcuts };
    let token = tick_token(cgroups);
    let handled = handled_token(token, current_pid(), activity, failure);
    if shortcuts.handled == handled {
        return 0;
    }
    let wanted = stamp_task(current_css_set(), activity, failure);
    if wanted & UNCACHED == 0 {
        shortcuts.handled = if wanted & WANTS_EACH == 0 { handled } else { 0 };
        shortcuts.wanted = token | (wanted & u64::from(activity::ALL));
    }
    audience_of(wanted, activity).0
}
