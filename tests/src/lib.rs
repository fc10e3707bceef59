//! The harness of the end-to-end tests, the benchmark and the soak: real daemons, cgroups and file systems, each of
//! which is made for its test and removed after it.

mod cgroup;
mod file_systems;
mod job;
mod node;
mod process;
pub mod third_party;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use cgroup::TestCgroup;
pub use file_systems::{Fuse, Mounted, unshare_mounts};
pub use job::Job;
pub use node::{Node, free_port};
pub use process::{Finished, Running, Scratch, become_user_in_this_thread, fdinfo, finish, is_alive, resident_kib};

/// Two users without privilege. They need no account.
pub const ANN: u32 = 61_001;
pub const BOB: u32 = 61_002;

/// Only for tests. The recorded node messages are signed with it.
pub const CLUSTER_KEY: [u8; 32] = [7; 32];

/// This many seconds, times `IOSTALL_TEST_SLOWDOWN` in an emulated guest.
pub fn span(seconds: f64) -> Duration {
    let slowdown = std::env::var("IOSTALL_TEST_SLOWDOWN").map_or(1.0, |factor| factor.parse().unwrap());
    Duration::from_secs_f64(seconds * slowdown)
}

/// The timeout that most tests use.
pub fn timeout() -> Duration {
    span(2.0)
}

/// A duration as the command line takes it.
pub fn seconds(duration: Duration) -> String {
    duration.as_secs_f64().to_string()
}

pub fn wait_timeouts(count: f64) {
    std::thread::sleep(timeout().mul_f64(count));
}

/// Polls until `poll` returns a value. The time limit is long: it only ends a test that has already failed.
#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(start.elapsed() < span(120.0).min(Duration::from_secs(300)), "gave up waiting for {what}");
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), span(0.1)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

/// The path of a program or library that was built from this checkout.
pub fn built(name: &str) -> PathBuf {
    let beside_this = || {
        let dir = std::env::current_exe().unwrap().parent().unwrap().to_owned();
        if dir.ends_with("deps") { dir.parent().unwrap().to_owned() } else { dir }
    };
    let path = std::env::var_os("IOSTALL_TEST_BIN").map_or_else(beside_this, PathBuf::from).join(name);
    assert!(path.exists(), "{} is not built: run the tests with `cargo xtask test`", path.display());
    path
}

/// The path of a file in the repository.
pub fn source(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// The number of the line of a file in `tests/fixtures` that has this word as its comment.
pub fn line_marked(fixture: &str, word: &str) -> u64 {
    let text = std::fs::read_to_string(source("tests/fixtures").join(fixture)).unwrap();
    let is_marked = |line: &str| line.trim_end_matches(" */").ends_with(&format!(" {word}"));
    text.lines().position(is_marked).unwrap() as u64 + 1
}

pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:010x}", fastrand::u64(..1 << 40))
}

/// The time since the last timestamp in the output of `workload beat`. `None` if it printed none.
pub fn time_since_last_beat(output: &[u8]) -> Option<Duration> {
    let now = Duration::from(nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC).unwrap());
    Some(now - Duration::from_nanos(str::from_utf8(output).unwrap().lines().last()?.parse().unwrap()))
}
