//! Ways to be busy without I/O that counts. Each returns one short step.

use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

pub fn step(way: &str) -> Box<dyn FnMut()> {
    match way {
        "compute" => Box::new(compute),
        "copy" => {
            let (from, mut to) = (vec![1u8; 16 << 20], vec![0u8; 16 << 20]);
            Box::new(move || black_box(&mut to).copy_from_slice(black_box(&from)))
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

fn compute() {
    let mut state = 1u64;
    for _ in 0..1_000_000 {
        state = black_box(state ^ (state << 13) ^ (state >> 7));
    }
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
