//! Recognizes output that a job sends on a socket: what a notebook's cell prints, and what is passed to `wandb.log`.

use aya_ebpf::helpers::bpf_get_current_comm;
use detector_common::activity::NET_SEND;
use detector_common::tap::Subscribers;
use detector_common::{Slot, slot_flag};

use super::records::copy_from_user;
use crate::kernel::now_ns;
use crate::maps::slot_at;

/// How the name of ZeroMQ's thread for sockets begins.
const ZEROMQ_THREAD: u64 = u64::from_ne_bytes(*b"ZMQbg/IO");
/// A Jupyter message has several headers. Heartbeats, and the signals between ZeroMQ's threads, have a few bytes.
const SHORTEST_JUPYTER_BYTES: u64 = 256;

/// The start of the key `_timestamp` in protobuf. `wandb.log` adds it after the user's values, and wandb's polls lack it.
const WANDB_KEY: u64 = u64::from_be_bytes(*b"\n\n_times");
/// Only the time, the step and the run's ID follow that key.
const WANDB_TAIL_BYTES: usize = 192;

/// The activities that may be relayed output in this job.
#[inline(always)]
pub fn relayed(slot: &Slot) -> u32 {
    if slot.flags & slot_flag::HAS_RELAY == 0 { 0 } else { NET_SEND }
}

#[inline(always)]
pub fn is_jupyter_message(bytes: u64) -> bool {
    let thread = || bpf_get_current_comm().unwrap_or_default();
    bytes >= SHORTEST_JUPYTER_BYTES
        && thread().first_chunk().is_some_and(|start| u64::from_ne_bytes(*start) == ZEROMQ_THREAD)
}

/// Stamps the jobs that have a relay, if this is a send by `wandb.log`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn stamp_if_logged(subscribers: u64, buffer: u64, length: u64) -> u64 {
    if Subscribers(subscribers).activity() & NET_SEND == 0 {
        return subscribers;
    }
    let mut is_logged = None;
    for index in Subscribers(subscribers).slots() {
        if let Some(slot) = slot_at(index).filter(|slot| index != 0 && relayed(slot) != 0)
            && *is_logged.get_or_insert_with(|| has_wandb_key(buffer, length) != 0)
        {
            slot.tap.relayed_ns = now_ns();
        }
    }
    subscribers
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn has_wandb_key(buffer: u64, length: u64) -> u64 {
    let mut tail = [0; WANDB_TAIL_BYTES];
    if copy_from_user(&mut tail, buffer + length.saturating_sub(WANDB_TAIL_BYTES as u64), length).is_none() {
        return 0;
    }
    let mut last_eight = 0;
    for &byte in &tail {
        last_eight = (last_eight << 8) | u64::from(byte);
        if last_eight == WANDB_KEY {
            return 1;
        }
    }
    0
}
