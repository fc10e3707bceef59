use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Gid, Pid, Uid, setgid, setgroups, setuid};

/// A cgroup of the test's own: on v2 if that is mounted, else in the v1 freezer. Dropping it kills what is in it.
pub struct TestCgroup {
    pub path: PathBuf,
}

impl TestCgroup {
    pub fn mount() -> PathBuf {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        let find = |wanted: fn(&[&str]) -> bool| {
            mounts
                .lines()
                .map(|line| line.split(' ').collect::<Vec<_>>())
                .find(|fields| wanted(fields))
                .map(|fields| fields[1].into())
        };
        find(|it| it[2] == "cgroup2").or_else(|| find(|it| it[2] == "cgroup" && it[3].contains("freezer"))).unwrap()
    }

    /// Chooses a path, but does not create the cgroup.
    pub fn planned() -> Self {
        Self { path: Self::mount().join(crate::unique("iostall-test")) }
    }

    pub fn made() -> Self {
        let cgroup = Self::planned();
        cgroup.make("");
        cgroup
    }

    pub fn make(&self, below: &str) -> PathBuf {
        let path: PathBuf = self.path.join(below).components().collect();
        fs::create_dir_all(&path).expect("the end-to-end tests need root");
        path
    }

    pub fn name(&self) -> &str {
        self.path.to_str().unwrap()
    }

    /// Makes a command start in a cgroup below this one, as a user.
    pub fn enter<'a>(&self, below: &str, uid: u32, command: &'a mut Command) -> &'a mut Command {
        let members = File::options().write(true).open(self.make(below).join("cgroup.procs")).unwrap();
        // SAFETY: the closure only makes system calls.
        unsafe {
            command.pre_exec(move || {
                (&members).write_all(b"0")?;
                Ok(setgroups(&[])
                    .and_then(|()| setgid(Gid::from_raw(uid)))
                    .and_then(|()| setuid(Uid::from_raw(uid)))?)
            })
        }
    }

    /// This cgroup and those below it, deepest first.
    pub fn tree(&self) -> Vec<PathBuf> {
        fn collect(dir: &Path, found: &mut Vec<PathBuf>) {
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            entries
                .filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()))
                .for_each(|entry| collect(&entry.path(), found));
            found.push(dir.to_owned());
        }
        let mut found = Vec::new();
        collect(&self.path, &mut found);
        found
    }

    pub fn processes(&self) -> Vec<u32> {
        let lists: String =
            self.tree().iter().filter_map(|dir| fs::read_to_string(dir.join("cgroup.procs")).ok()).collect();
        lists.lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// On v2 only.
    pub fn cpu_time(&self) -> Duration {
        let stat = fs::read_to_string(self.path.join("cpu.stat")).unwrap();
        Duration::from_micros(stat.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok()).unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        self.processes().into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid as i32), signal));
    }

    pub fn freeze(&self, below: &str, frozen: bool) {
        set_frozen(&self.path.join(below), frozen).unwrap();
    }

    /// Kills everything in it and removes it. It can be made again.
    pub fn destroy(&self) {
        let start = Instant::now();
        while self.path.exists() && start.elapsed() < crate::span(20.0) {
            if fs::write(self.path.join("cgroup.kill"), "1").is_err() {
                self.signal(Signal::SIGKILL);
                self.tree().iter().for_each(|dir| _ = set_frozen(dir, false));
            }
            if self.tree().iter().any(|dir| fs::remove_dir(dir).is_err()) {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}

fn set_frozen(dir: &Path, frozen: bool) -> std::io::Result<()> {
    if dir.join("cgroup.freeze").exists() {
        fs::write(dir.join("cgroup.freeze"), if frozen { "1" } else { "0" })
    } else {
        fs::write(dir.join("freezer.state"), if frozen { "FROZEN" } else { "THAWED" })
    }
}

impl Drop for TestCgroup {
    fn drop(&mut self) {
        self.destroy();
    }
}
