//! The kernel's count of how often a process's eBPF programs have run, and for how long.

use std::ops::Sub;
use std::os::fd::{FromRawFd, OwnedFd};

const BPF_ENABLE_STATS: libc::c_int = 32;

#[derive(Clone, Copy, Default)]
pub struct Runs {
    pub count: f64,
    pub nanoseconds: f64,
}

impl Runs {
    /// The kernel counts until the result is dropped.
    pub fn count() -> OwnedFd {
        let kind = 0u32;
        // SAFETY: the call reads as many bytes as it is given.
        let descriptor = unsafe { libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &kind, size_of_val(&kind)) };
        assert!(descriptor >= 0, "no eBPF statistics: {}", std::io::Error::last_os_error());
        // SAFETY: the descriptor is new, and has no other owner.
        unsafe { OwnedFd::from_raw_fd(descriptor as i32) }
    }

    /// Adds up the programs that `is_wanted` picks by their `prog_type`.
    pub fn of(pid: u32, is_wanted: impl Fn(u32) -> bool) -> Self {
        let mut programs = std::collections::HashMap::new();
        for text in iostall_tests::fdinfo(pid) {
            let field = |name| text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
            if let [Some(kind), Some(id), Some(count), Some(nanoseconds)] =
                ["prog_type:", "prog_id:", "run_cnt:", "run_time_ns:"].map(field)
                && is_wanted(kind as u32)
            {
                programs.insert(id as u64, Self { count, nanoseconds });
            }
        }
        let sum = |part: fn(&Self) -> f64| programs.values().map(part).sum();
        Self { count: sum(|it| it.count), nanoseconds: sum(|it| it.nanoseconds) }
    }
}

impl Sub for Runs {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self { count: self.count - earlier.count, nanoseconds: self.nanoseconds - earlier.nanoseconds }
    }
}
