use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::Value;

use crate::{Finished, Node, Running, Scratch, TestCgroup, seconds, timeout, unique, wait_timeouts, wait_until};

/// A cgroup and a folder in which scripts run. The cgroup is the first field, so that its processes are killed before
/// the folder and the daemon go.
pub struct Job {
    pub cgroup: TestCgroup,
    children: Mutex<Vec<Running>>,
    pub dir: Scratch,
    pub node: Arc<Node>,
    pub name: String,
    pub uid: u32,
}

impl Job {
    pub fn on(node: &Arc<Node>) -> Self {
        let (cgroup, children) = (TestCgroup::made(), Mutex::default());
        Self { cgroup, children, dir: Scratch::default(), node: node.clone(), name: unique("job"), uid: 0 }
    }

    pub fn shared() -> Self {
        Self::on(&Node::shared())
    }

    #[must_use]
    pub fn owned_by(mut self, uid: u32) -> Self {
        self.uid = uid;
        self
    }

    /// A program that will start in a cgroup below the job's. `$T` is the timeout, in seconds.
    pub fn command(&self, below: &str, program: &str) -> Command {
        let mut command = self.node.command(program);
        command.current_dir(self.dir.path()).env("HOME", self.dir.path()).env("T", timeout().as_secs().to_string());
        self.cgroup.enter(below, self.uid, &mut command);
        command
    }

    /// Starts a script that the caller will wait for.
    pub fn spawn(&self, script: &str) -> Running {
        Running::start(self.command("", "sh").args(["-c", script]))
    }

    #[track_caller]
    pub fn finish(&self, script: &str) -> Finished {
        self.spawn(script).finish()
    }

    pub fn start(&self, script: &str) -> &Self {
        self.start_in("", script)
    }

    pub fn start_in(&self, below: &str, script: &str) -> &Self {
        self.children.lock().unwrap().push(Running::start(self.command(below, "sh").args(["-c", script])));
        self
    }

    /// Runs `iostall watch` on the job, with `timeout()` unless the flags give another.
    #[track_caller]
    pub fn watch(&self, flags: &[&str]) -> &Self {
        let (limit, uid) = (seconds(timeout()), self.uid.to_string());
        self.node
            .cli(&[&["watch", &self.name, "--cgroup", self.cgroup.name(), "--uid", &uid, "-t", &limit], flags].concat())
            .ok();
        self
    }

    pub fn status(&self) -> Value {
        self.node.status(&self.name)
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.node.events(&self.name, kind)
    }

    #[track_caller]
    pub fn wait_for_event(&self, kind: &str) -> Value {
        self.node.wait_for_event(&self.name, kind)
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str) {
        self.node.wait_for_state(&self.name, state);
    }

    pub fn report(&self) -> Value {
        self.node.report(&self.name)
    }

    #[track_caller]
    pub fn assert_alive(&self) {
        assert!(!self.cgroup.processes().is_empty(), "the job is dead: {:?}", self.events("stalled"));
    }

    /// Waits for this many timeouts, and asserts that the job is alive and has had no verdict.
    #[track_caller]
    pub fn lives_for(&self, timeouts: f64) -> &Self {
        wait_timeouts(timeouts);
        assert_eq!(self.events("stalled"), Vec::<Value>::new());
        self.assert_alive();
        self
    }

    /// Waits for a timeout, and asserts that the job is alive.
    #[track_caller]
    pub fn lives_on(&self) {
        wait_timeouts(1.0);
        self.assert_alive();
    }

    /// Waits for the kill, asserts that no process is left, and returns the `stalled` event.
    #[track_caller]
    pub fn is_killed(&self) -> Value {
        self.wait_for_event("killed");
        assert_eq!(self.cgroup.processes(), Vec::<u32>::new());
        self.wait_for_event("stalled")
    }

    /// Waits for a verdict, and asserts that the job outlives it. Returns the `stalled` event.
    #[track_caller]
    pub fn is_only_reported(&self) -> Value {
        let verdict = self.wait_for_event("stalled");
        self.lives_on();
        assert_eq!(self.report()["outcome"], "report");
        verdict
    }

    /// Calls `change`, which must start the job's silence. Asserts that the job is killed, and not before its timeout.
    #[track_caller]
    pub fn dies_a_timeout_after(&self, change: impl FnOnce()) {
        let start = Instant::now();
        change();
        wait_until("the job to die", || self.cgroup.processes().is_empty());
        assert!(start.elapsed() >= timeout(), "killed after {:?}", start.elapsed());
        self.is_killed();
    }
}
