//! The kernel side: a probe fires (`probes`), its event is sorted (`files`, `calls`), its jobs are found (`jobs`) and
//! stamped (`stamp`). For a job whose tap is open, the event is then described to the daemon (`tap`). `kernel` reads
//! kernel memory by offsets that the daemon supplies, so one object fits all kernels.
//!
//! The larger functions are `no_mangle` and take only numbers. That makes them global, and the verifier checks a global
//! function once, instead of once for every path that leads to it.
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![allow(internal_features, reason = "this target has atomic addition only as an intrinsic")]

mod calls;
mod event;
mod files;
mod jobs;
mod kernel;
mod lookups;
mod maps;
mod probes;
mod stamp;
mod tap;
mod visitors;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses this loop, so a program that could panic never loads.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
