//! One run of one job under `iostall run`.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use detector_client::protocol::WaitLink;
use iostall_tests::third_party::{self, NOBODY};
use iostall_tests::{Finished, Job, Node, Running};
use serde_json::{Value, json};

use crate::advice::Typed;
use crate::corpus::{self, Script};
use crate::judge::Policy;

const STALLED: i32 = 124;
/// A healthy job that runs for longer than this and three timeouts is mislabelled.
const HEALTHY_LIMIT: Duration = Duration::from_mins(5);

pub enum End {
    Killed,
    /// The job did what its label says: a healthy one finished, and a hung one was given up.
    Survived,
    /// The job or its preparation did not, so the run says nothing about iostall.
    Broken(String),
}

pub struct Trial {
    pub end: End,
    pub events: Vec<Value>,
    pub stderr: String,
    /// As its report has them, or `stacks` if it was given up.
    pub waits: Vec<WaitLink>,
}

impl Trial {
    pub fn has_event(&self, kind: &str) -> bool {
        self.events.iter().any(|event| event["event"] == kind)
    }

    /// The last warning before the kill, if the user also saw it.
    pub fn warning(&self) -> Option<&str> {
        let before_kill = self.events.iter().take_while(|event| event["event"] != "killing");
        let message = before_kill.filter(|event| event["event"] == "questionable").last()?["message"].as_str()?;
        self.stderr.contains(message).then_some(message)
    }
}

pub struct Runner {
    pub node: Arc<Node>,
    pub logs: Option<PathBuf>,
    pub environment: Option<PathBuf>,
}

impl Runner {
    pub fn run(&self, script: &Script, policy: Policy, typed: Option<&Typed>) -> Trial {
        let (job, port) = (Job::on(&self.node).owned_by(NOBODY), next_port());
        // Without this file, Ray asks the clouds' metadata services even when its statistics are off.
        job.dir.write("ray_bootstrap_config.yaml", "{}");
        let python = self.environment.as_deref().filter(|_| !script.pypi.is_empty());
        let command = |program| {
            let mut command = third_party::command(&job, program, python);
            command.env("PORT", port.to_string()).env("TIMEOUT", script.timeout.as_secs().to_string());
            command
        };
        copy_files(script, &job);
        if let Some(prepare) = &script.prepare {
            let prepared = iostall_tests::finish(command("bash").args(["-ec", prepare]));
            if !prepared.status.success() {
                let end = End::Broken(format!("its preparation failed: {}", last_line(&prepared.stderr)));
                return Trial { end, events: Vec::new(), stderr: prepared.stderr, waits: Vec::new() };
            }
        }

        let limit = 3 * script.timeout + if script.kind.is_hung() { script.hangs_after } else { HEALTHY_LIMIT };
        let mut run = Running::start(add_arguments(&mut command("iostall"), script, policy, typed));
        let (start, name) = (Instant::now(), format!("run-{NOBODY}-{}", run.pid()));
        run.wait_at_most(limit);
        let (elapsed, stdout, stderr) = (start.elapsed(), run.stdout(), run.stderr());
        let waits = match run.has_ended() {
            true => self.node.report(&name)["waits"].take(),
            false => self.node.ask(&json!({"request": "stacks", "job": name}))["waits"].take(),
        };
        let end = how_it_ended(script, run.has_ended().then(|| run.finish()), elapsed);
        let events = self.node.cli(&["events", "--json", &name]).stdout;

        if let Some(logs) = &self.logs {
            let again = if typed.is_some() { ".again" } else { "" };
            let text = format!(
                "== {elapsed:.1?}\n== stdout\n{stdout}\n== stderr\n{stderr}\n== events\n{events}\n== waits\n{waits}\n"
            );
            fs::write(logs.join(format!("{}.{}{again}.log", script.name, policy.name())), text).unwrap();
        }
        Trial {
            end,
            events: events.lines().map(|line| serde_json::from_str(line).unwrap()).collect(),
            stderr,
            waits: serde_json::from_value(waits).unwrap_or_default(),
        }
    }
}

/// The scorer has a network of its own, so every port below the ephemeral ones is free.
fn next_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    NEXT.fetch_add(1, Relaxed)
}

/// The jobs' user may be unable to read the checkout.
fn copy_files(script: &Script, job: &Job) {
    job.dir.write("job.sh", fs::read(&script.path).unwrap());
    for entry in fs::read_dir(corpus::dir().join("programs")).unwrap().flatten() {
        job.dir.write(&format!("programs/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
    }
}

fn add_arguments<'a>(run: &'a mut Command, script: &Script, policy: Policy, typed: Option<&Typed>) -> &'a mut Command {
    let timeout = script.timeout.as_secs().to_string();
    let mut settings = BTreeMap::from([("timeout", timeout.as_str())]);
    settings.extend(policy.settings().iter().copied());
    match typed {
        Some(variable) if variable.is_variable() => _ = run.env(&variable.key, &variable.value),
        Some(setting) => _ = settings.insert(&setting.key, &setting.value),
        None => {}
    }
    run.arg("run").args(settings.iter().map(|(key, value)| format!("--{key}={value}"))).args(["--", "bash", "job.sh"])
}

fn how_it_ended(script: &Script, finished: Option<Finished>, elapsed: Duration) -> End {
    let is_hung = script.kind.is_hung();
    match finished {
        None if is_hung => End::Survived,
        None => End::Broken(format!("it still ran after {elapsed:.0?}")),
        Some(finished) if finished.status.code() == Some(STALLED) => End::Killed,
        // A shorter run could end before the verdict on its repeats is due.
        Some(finished) if finished.status.success() && !is_hung && elapsed > 2 * script.timeout => End::Survived,
        Some(Finished { status, stderr, .. }) => {
            End::Broken(format!("it ended after {elapsed:.0?} with {status}: {}", last_line(&stderr)))
        }
    }
}

fn last_line(text: &str) -> &str {
    text.trim_end().lines().last().unwrap_or_default()
}
