//! Ways to be busy without I/O that counts. Each returns one short step.

use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

pub fn step(way: &str) -> Box<dyn FnMut()> {
    match way {
        "compute" => {
            let mut state = 1;
            Box::new(move || state = compute(state))
        }
        "copy" => {
            let (mut from, mut to) = (vec![1u64; 2 << 20], vec![0u64; 2 << 20]);
            Box::new(move || {
                from[0] = from[0].wrapping_add(1);
                black_box(&mut to).copy_from_slice(black_box(&from));
            })
        }
        "yield" => Box::new(|| {
            loop {
                // SAFETY: it takes no arguments.
                unsafe { libc::sched_yield() };
            }
        }),
        "spin-lock" => Box::new(take_spin_lock_twice),
        "download" => talk(20_000),
        "heartbeat" => talk(100),
        _ => panic!("unknown way to be busy"),
    }
}

/// A step of a random generator, so that the state never comes back.
fn compute(mut state: u64) -> u64 {
    for _ in 0..1_000_000 {
        state = black_box(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    }
    state
}

fn take_spin_lock_twice() {
    let mut lock = 0;
    // SAFETY: the lock is initialised before it is used, and outlives the calls.
    unsafe {
        libc::pthread_spin_init(&raw mut lock, libc::PTHREAD_PROCESS_PRIVATE);
        libc::pthread_spin_lock(&raw mut lock);
        libc::pthread_spin_lock(&raw mut lock);
    }
}

/// Sends this many bytes to itself, twenty times a second.
fn talk(bytes: usize) -> Box<dyn FnMut()> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (mut receiver, mut buffer) = (listener.accept().unwrap().0, vec![0; bytes]);
    Box::new(move || {
        sender.write_all(&buffer).unwrap();
        receiver.read_exact(&mut buffer).unwrap();
        std::thread::sleep(Duration::from_millis(50));
    })
}
