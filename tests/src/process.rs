//! Processes and scratch folders that do not outlive their test.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{assert_has, wait_for, wait_until};

/// A folder that every user can write to.
pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Self {
        // /tmp is often a tmpfs, and some tests need a disk.
        let base = std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let dir = tempfile::Builder::new().prefix("iostall-test-").tempdir_in(base).unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o777)).unwrap();
        Self(dir)
    }
}

impl Scratch {
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// Empty if the file is not there.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.join(name)).unwrap_or_default()).into_owned()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(self.join(name).parent().unwrap()).unwrap();
        fs::write(self.join(name), content).unwrap();
        self.join(name).display().to_string()
    }

    /// Writes an executable shell script. `install` creates the file: if this process had it open for writing, another
    /// thread's fork could inherit that descriptor, and running the script would fail with ETXTBSY.
    pub fn script(&self, name: &str, body: &str) -> String {
        let text = self.write(&format!("{name}.text"), format!("#!/bin/sh\n{body}\n"));
        finish(Command::new("install").args(["-m755", &text]).arg(self.join(name))).ok();
        self.join(name).display().to_string()
    }

    pub fn cluster_key(&self) -> String {
        let path = self.write("key", crate::CLUSTER_KEY);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        path
    }

    pub fn has(&self, name: &str) -> bool {
        self.join(name).exists()
    }

    #[track_caller]
    pub fn wait_for(&self, name: &str) {
        wait_until(&format!("the file {name}"), || self.has(name));
    }

    /// Waits for a file that holds a number and a newline.
    pub fn pid_in(&self, name: &str) -> u32 {
        wait_for(&format!("a PID in {name}"), || self.read(name).strip_suffix('\n')?.parse().ok())
    }

    /// Copies a file of `tests/fixtures` here, where every user can read it.
    pub fn copy(&self, fixture: &str) {
        self.write(fixture, fs::read(crate::source("tests/fixtures").join(fixture)).unwrap());
    }

    /// Compiles a file of `tests/fixtures` to `program`.
    pub fn compile(&self, compiler: &str, fixture: &str, program: &str, flags: &[&str]) {
        let source = crate::source("tests/fixtures").join(fixture);
        finish(Command::new(compiler).current_dir(self.path()).arg(source).args(["-o", program]).args(flags)).ok();
    }
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn exits(self, code: i32, message: &str) -> Self {
        assert_eq!(self.status.code(), Some(code), "{self:#?}");
        assert_has(&self.stderr, message);
        assert!(!self.stderr.contains("panicked"), "{self:#?}");
        self
    }
}

/// A child whose output goes to files. It is killed if its test ends first.
pub struct Running {
    child: Child,
    output: Scratch,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = Scratch::default();
        let file = |name| File::create(output.join(name)).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file("out")).stderr(file("err")).spawn();
        Self { child: child.unwrap_or_else(|cause| panic!("cannot start {command:?}: {cause}")), output }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn stdout(&self) -> String {
        self.output.read("out")
    }

    pub fn stderr(&self) -> String {
        self.output.read("err")
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Returns `None` if it still runs after that time.
    pub fn wait_at_most(&mut self, limit: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        while !self.has_ended() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(50));
        }
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let status = wait_for("a process to end", || self.child.try_wait().unwrap());
        Finished { status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.stderr();
            let last_lines: Vec<&str> = log.lines().rev().take(25).collect();
            last_lines.iter().rev().for_each(|line| eprintln!("[{}] {line}", self.pid()));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat"))
        .is_ok_and(|stat| !stat.rsplit(") ").next().unwrap().starts_with('Z'))
}

pub fn resident_kib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok()).unwrap()
}

/// The daemon identifies a client by the effective UID of the thread that connects. Unlike libc's `setresuid`, the raw
/// system call changes only this thread's.
pub fn become_user_in_this_thread(uid: u32) {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, uid, uid, uid) }, 0);
}

/// What the kernel says of each of a process's descriptors.
pub fn fdinfo(pid: u32) -> Vec<String> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten();
    entries.filter_map(|entry| std::fs::read_to_string(entry.path()).ok()).collect()
}
