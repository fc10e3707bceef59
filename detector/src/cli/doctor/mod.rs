//! `iostall doctor`: is it really working here?

mod cluster;
mod nodes;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use detector_client::connection;
use detector_client::policy::Settings;
use detector_client::protocol::{JobStatus, NodeStatus, Reply, Request, State};
use detector_client::text::printable;

use super::cluster::Nodes;
use super::output::Palette;
use crate::cgroup::Hierarchies;
use crate::daemon::{Config, ConfigSource};
use crate::run::link::DaemonLink;
use crate::scheduler::Checklist;
use crate::{evidence, os, probe};

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const TRIAL_POLICY: &str =
    "timeout=1s,on-stall=kill,count=default,startup=none,launch-timeout=none,signal=none,target=none,warn-at=none";
const TRIAL_TIMEOUT: Duration = Duration::from_secs(60);

struct Findings {
    palette: Palette,
    failures: usize,
}

impl Findings {
    fn new() -> Self {
        Self { palette: Palette::for_stdout(), failures: 0 }
    }

    fn exit_code(&self) -> ExitCode {
        if self.failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }

    fn print(&self, verdict: &str, subject: &str, text: &str) {
        let verdict = self.palette.by_meaning(verdict, &format!("{verdict:4}"));
        let _ = writeln!(std::io::stdout(), "{verdict}  {subject:14} {}", printable(text));
    }
}

impl Checklist for Findings {
    fn check(&mut self, subject: &str, result: Result<String>) {
        match result {
            Ok(text) => self.print("ok", subject, &text),
            Err(cause) => {
                self.failures += 1;
                self.print("FAIL", subject, &format!("{cause:#}"));
            }
        }
    }

    fn note(&self, subject: &str, text: &str) {
        self.print("note", subject, text);
    }
}

pub fn run_on_cluster(nodes: &Nodes) -> Result<ExitCode> {
    let mut findings = Findings::new();
    nodes::examine(nodes, &mut findings);
    Ok(findings.exit_code())
}

pub fn run(source: &ConfigSource) -> Result<ExitCode> {
    let mut findings = Findings::new();
    let socket = source.socket.clone().or_else(|| Some(source.load().ok()?.socket));
    if let Some(relay) = socket.and_then(|it| node_status(&it).ok()).filter(|node| node.relay) {
        findings.check("relay", Ok(format!("version {}", relay.version)));
        findings.note("nodes", "this is a login node: `iostall doctor --cluster` checks the others");
        return Ok(findings.exit_code());
    }
    findings.check("privilege", probe::check_privilege().map(|()| "root".into()));
    findings.check(
        "lockdown",
        probe::check_lockdown().map(|mode| mode.unwrap_or_else(|| "the kernel does not say".into())),
    );
    findings.check("BTF", probe::check_btf().map(|()| "present".into()));

    let loaded = source.load();
    let config = loaded.as_ref().map_or_else(|_| Config::default(), Config::clone);
    if let Err(cause) = config.prepare() {
        findings.check("setup", Err(cause));
    }
    findings.check("cgroups", Hierarchies::find().map(|found| found.mode().into()).map_err(Into::into));
    findings.check("configuration", loaded.and_then(|config| config.check_files()).map(|()| "valid".into()));
    if let Some(count) = evidence::check_nvml() {
        let cure = "jobs that hold a GPU are only reported. Install NVML, or in a pod use the runtime class nvidia";
        findings.check("GPUs", count.map(|count| format!("NVML reads {count}")).context(cure));
    }
    let socket = source.socket.clone().unwrap_or_else(|| config.socket.clone());

    let daemon = node_status(&socket);
    let has_daemon = daemon.is_ok();
    findings.check("daemon", daemon.map(|node| format!("version {} at {}", node.version, socket.display())));
    // Without a daemon, root's trial shows whether the kernel would do.
    if has_daemon || probe::check_privilege().is_ok() {
        let trial = Request::Run {
            policy: Settings::parse(TRIAL_POLICY)?,
            command_pid: None,
            name: None,
            learn: false,
            part: None,
            command: None,
            trial: true,
        };
        match DaemonLink::open(&socket, &trial, |_| {}) {
            Ok(link) => examine(link, &mut findings)?,
            Err(cause) => findings.check("back end", Err(cause)),
        }
    }
    for scheduler in config.schedulers() {
        if let Some(nodes) = scheduler.doctor(&config.socket, &mut findings) {
            cluster::examine(config.cluster.as_ref(), nodes, &mut findings);
        }
    }
    Ok(findings.exit_code())
}

fn node_status(socket: &Path) -> Result<NodeStatus> {
    let Reply::Node(node) = connection::call(socket, REPLY_TIMEOUT, &Request::Node)? else {
        bail!("its reply makes no sense")
    };
    Ok(node)
}

fn examine(link: DaemonLink, findings: &mut Findings) -> Result<()> {
    let node = node_status(&link.run_address().socket)?;
    findings.check("back end", Ok(node.backend.clone()));
    if let Some(why) = &node.fallback {
        findings.note("back end", &format!("not vfs, because {why}"));
    }
    for hook in &node.hooks {
        if let Some(problem) = &hook.problem {
            findings.note("hook", &format!("{} ({}): {problem}", hook.name, hook.route));
        }
    }
    let in_use = node.hooks.iter().filter(|hook| hook.problem.is_none()).count();
    findings.check(
        "hooks",
        match node.unseen_routes.join(", ").as_str() {
            "" => Ok(format!("{in_use} of {} in use", node.hooks.len())),
            unseen => Err(anyhow!("I/O by {unseen} is not seen, so no job that may use it is killed: try the other back end or a newer kernel, or list what no job here relies on in 'waive'")),
        },
    );
    if node.dry_run || !node.armed {
        let disarmed =
            format!("disarmed: nothing is killed ({})", node.brake.as_deref().unwrap_or("until `iostall arm`"));
        findings.note("mode", if node.armed { "a dry run: nothing is killed" } else { &disarmed });
    }
    findings.check("trial", trial(&link));

    // The trial has made the daemon check these.
    let node = node_status(&link.run_address().socket)?;
    findings.check(
        "probes",
        node.probe_problem.map_or(Ok("they see known I/O".into()), |problem| {
            Err(anyhow!("nothing is killed: {problem}. Set kernel.ftrace_enabled=1, or backend = \"auto\" and restart"))
        }),
    );
    findings.check(
        "mounts",
        match node.unresponsive_mounts.join(", ").as_str() {
            "" => Ok("the network mounts answer".into()),
            mounts => Err(anyhow!("nothing is killed until {mounts} answers: mend it, or list it in disregard-mounts")),
        },
    );
    if let Some(problem) = &node.scheduler_problem {
        findings.note("scheduler", &format!("at the daemon's last call, {problem}"));
    }
    link.close(false, None);
    Ok(())
}

/// A scratch job writes a line, and hangs.
fn trial(link: &DaemonLink) -> Result<String> {
    let run_address = link.run_address().clone();
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "echo trial; read never"]).stdin(Stdio::piped()).stdout(Stdio::null());
    // SAFETY: this process has one thread, so its child may allocate and use the socket before the exec.
    let mut job =
        unsafe { command.pre_exec(move || run_address.join(false).map_err(std::io::Error::other)) }.spawn()?;

    let run_address = link.run_address();
    let mut status = None;
    let wanted = |status: &JobStatus| if status.report_only.is_none() { State::Killed } else { State::Stalled };
    let reached = os::wait_until(TRIAL_TIMEOUT, || {
        if let Ok(Reply::Jobs { mut jobs, .. }) = connection::call(
            &run_address.socket,
            REPLY_TIMEOUT,
            &Request::Status { job: Some(run_address.job.clone()) },
        ) {
            status = jobs.pop();
        }
        status.as_ref().is_some_and(|status| status.state == wanted(status))
    });
    let kills = status.as_ref().is_some_and(|status| status.report_only.is_none());
    let died = kills && reached && os::wait_until(REPLY_TIMEOUT, || matches!(job.try_wait(), Ok(Some(_))));
    job.kill().and_then(|()| job.wait())?;

    let status = status.context("the daemon lost the scratch job: read its log")?;
    ensure!(
        status.last_io.is_some(),
        "the scratch job's write was not seen: see that policy.ignore does not match 'sh'"
    );
    ensure!(
        reached,
        "the scratch job is {} and not {}: read the daemon's log",
        status.state.name(),
        wanted(&status).name()
    );
    ensure!(died || !kills, "the scratch job outlived its kill: read the daemon's log");
    Ok(format!("a scratch job was seen, stalled and was {}", if kills { "killed" } else { "reported" }))
}
