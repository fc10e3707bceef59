use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{Finished, Running, Scratch, built, finish, span, wait_for, wait_until};

/// A daemon with a socket and a state directory of its own.
pub struct Node {
    daemon: Mutex<Option<Running>>,
    pub dir: Scratch,
    pub socket: PathBuf,
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Node {
    /// A node whose daemon is not started yet.
    pub fn down(config: &str) -> Arc<Self> {
        let dir = Scratch::default();
        Self::down_at(dir.join("socket"), dir, config)
    }

    pub fn down_at(socket: PathBuf, dir: Scratch, config: &str) -> Arc<Self> {
        dir.write("iostall.toml", config);
        fs::create_dir(dir.join("bin")).unwrap();
        for name in ["iostall", "io-watchdog", "workload"] {
            install_for_all_users(&built(name), &dir.join("bin").join(name));
        }
        Arc::new(Self { daemon: Mutex::new(None), dir, socket })
    }

    pub fn with(config: &str) -> Arc<Self> {
        let node = Self::down(config);
        node.start(&[]);
        node
    }

    /// One daemon for all the tests that neither restart nor reconfigure it, because starting one is slow in a guest.
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Node>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        shared.upgrade().unwrap_or_else(|| {
            let timeout = span(3.0).as_secs();
            let stack_timeout = span(30.0).as_secs();
            // On a guest's one emulated processor, even a loop that polls waits for its turn all the time, which counts
            // as work. So a test of what is work gives `on-busy=report` itself.
            let policy = if std::env::var_os("IOSTALL_TEST_GUEST").is_some() { "policy.on-busy = 'kill'" } else { "" };
            let node = Self::with(&format!(
                "rest = false\nkill-timeout = {timeout}\naction-timeout = {timeout}\nstack-timeout = {stack_timeout}\n{policy}"
            ));
            *shared = Arc::downgrade(&node);
            node
        })
    }

    /// The daemon's command line, without the flags that choose its back end.
    pub fn daemon_command(&self) -> Command {
        let mut command = self.command("iostall");
        command
            .args(["daemon", "--config"])
            .arg(self.dir.join("iostall.toml"))
            .arg("--state-dir")
            .arg(self.dir.join("state"));
        command
    }

    pub fn start(&self, flags: &[&str]) {
        self.launch(self.daemon_command(), flags);
    }

    pub fn start_relay(&self) {
        let mut command = self.command("iostall");
        self.await_daemon(command.args(["daemon", "--relay", "--config"]).arg(self.dir.join("iostall.toml")));
    }

    /// Simulates a kernel that lacks `name`: only this daemon sees a copy of the BTF in which it is misspelt.
    pub fn start_on_kernel_without(&self, name: &str, flags: &[&str]) {
        const BTF: &str = "/sys/kernel/btf/vmlinux";
        let (mut btf, name) = (fs::read(BTF).unwrap(), format!("\0{name}\0"));
        let at = btf.windows(name.len()).position(|window| window == name.as_bytes()).unwrap();
        btf[at + 1] = b'X';
        let script = format!("mount --bind {} {BTF} && exec iostall \"$@\"", self.dir.write("btf", btf));
        let mut command = self.command("unshare");
        command.args(["--mount", "sh", "-c", &script, "sh"]).args(self.daemon_command().get_args());
        self.launch(command, flags);
    }

    fn launch(&self, mut command: Command, flags: &[&str]) {
        if let (Ok(backend), false) = (std::env::var("IOSTALL_TEST_BACKEND"), flags.contains(&"--backend")) {
            command.args(["--backend", &backend]);
        }
        self.await_daemon(command.args(flags));
    }

    fn await_daemon(&self, command: &mut Command) {
        let mut daemon = Running::start(command);
        wait_until("the daemon", || {
            assert!(!daemon.has_ended(), "the daemon did not start");
            UnixStream::connect(&self.socket).is_ok()
        });
        *self.daemon.lock().unwrap() = Some(daemon);
    }

    /// Ends the daemon with SIGKILL.
    pub fn kill(&self) {
        *self.daemon.lock().unwrap() = None;
    }

    pub fn restart(&self) {
        self.kill();
        self.start(&[]);
    }

    fn with_daemon<T>(&self, action: impl FnOnce(&Running) -> T) -> T {
        action(self.daemon.lock().unwrap().as_ref().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        self.with_daemon(|daemon| daemon.signal(signal));
    }

    pub fn pid(&self) -> u32 {
        self.with_daemon(Running::pid)
    }

    /// The targets of the links in the daemon's `/proc/PID/fd`.
    pub fn descriptors(&self) -> Vec<PathBuf> {
        fs::read_dir(format!("/proc/{}/fd", self.pid()))
            .unwrap()
            .flatten()
            .filter_map(|it| fs::read_link(it.path()).ok())
            .collect()
    }

    /// How many eBPF probes are attached.
    pub fn attachments(&self) -> usize {
        self.descriptors().iter().filter(|it| it.to_string_lossy().contains("bpf_link")).count()
    }

    pub fn log(&self) -> String {
        self.with_daemon(Running::stderr)
    }

    /// A program with this node's programs first on its path, and its socket in the environment.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", self.search_path());
        command.env("IOSTALL_SOCKET", &self.socket).current_dir(self.dir.path());
        command
    }

    pub fn search_path(&self) -> String {
        format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", self.dir.join("bin").display())
    }

    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> Finished {
        self.cli_as(0, arguments)
    }

    #[track_caller]
    pub fn cli_as(&self, uid: u32, arguments: &[&str]) -> Finished {
        finish(self.command("iostall").args(arguments).uid(uid).gid(uid))
    }

    /// Sends one request straight to the socket, which is far cheaper than starting `iostall`.
    pub fn try_ask(&self, request: &Value) -> std::io::Result<Value> {
        let mut stream = UnixStream::connect(&self.socket)?;
        stream.write_all(format!("{request}\n").as_bytes())?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    pub fn ask(&self, request: &Value) -> Value {
        self.try_ask(request).unwrap()
    }

    /// Null if there is no such job.
    pub fn status(&self, job: &str) -> Value {
        self.ask(&json!({"request": "status", "job": job}))["jobs"][0].clone()
    }

    #[track_caller]
    pub fn wait_for_state(&self, job: &str, state: &str) {
        wait_until(&format!("{job} to be {state}"), || self.status(job)["state"] == state);
    }

    /// A job's events of one kind.
    pub fn events(&self, job: &str, kind: &str) -> Vec<Value> {
        let reply = self.ask(&json!({"request": "events", "job": job}));
        reply["events"].as_array().unwrap().iter().filter(|event| event["event"] == kind).cloned().collect()
    }

    #[track_caller]
    pub fn wait_for_event(&self, job: &str, kind: &str) -> Value {
        wait_for(&format!("{job}'s event {kind}"), || self.events(job, kind).pop())
    }

    pub fn report(&self, job: &str) -> Value {
        self.ask(&json!({"request": "report", "job": job}))["report"].take()
    }

    /// What `history --json` prints for this user.
    #[track_caller]
    pub fn history(&self, uid: u32, arguments: &[&str]) -> Vec<Value> {
        let lines = self.cli_as(uid, &[&["history", "--json"], arguments].concat()).ok();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn summary(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.cli(&[&["summary", "--json"], arguments].concat()).ok()).unwrap()
    }

    /// The value of one metric. `series` is its name with its labels, as in `iostall_errors_total{kind="state"}`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let reply = self.ask(&json!({"request": "metrics"}));
        reply["text"]
            .as_str()
            .unwrap()
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}

/// Puts a program where every user can run it. A symlink will not do if it leads into a private home folder.
fn install_for_all_users(program: &Path, place: &Path) {
    if program.ancestors().all(|path| path.metadata().unwrap().permissions().mode() & 0o001 != 0) {
        std::os::unix::fs::symlink(program, place).unwrap();
    } else if fs::hard_link(program, place).is_err() {
        finish(Command::new("cp").arg(program).arg(place)).ok();
    }
}
