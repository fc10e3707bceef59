//! The built-in action: dumps user-space stacks with py-spy or gdb. The debugged process can make a debugger run code,
//! so the debugger runs as that process's user and inside its cgroups.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use detector_client::protocol::Report;
use detector_client::text::printable;
use nix::unistd::{Gid, Uid, geteuid, setgid, setgroups, setuid};

use crate::cgroup::directories_of;
use crate::process::{Credentials, credentials, process_name};

const MAX_PROCESSES: usize = 8;

pub fn dump() -> Result<()> {
    let variable =
        |name: &str| std::env::var(name).with_context(|| format!("{name} is not set: run this as an action"));
    let owner: u32 = variable("IOSTALL_UID")?.parse()?;
    let pids = choose(&serde_json::from_slice(&fs::read(variable("IOSTALL_REPORT")?)?)?);
    let mut found_debugger = pids.is_empty();
    for pid in pids {
        let (Some(name), Some(user)) = (process_name(pid), credentials(pid)) else { continue };
        if owner != 0 && user.uid != owner {
            continue;
        }
        println!("--- {} (pid {pid}, as uid {}) ---", printable(&name), user.uid);
        for mut debugger in debuggers(pid, &name) {
            if geteuid().is_root() {
                run_as_owner_in_cgroups_of(&mut debugger, pid, &user)?;
            }
            match debugger.status() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                status => {
                    found_debugger = true;
                    if status?.success() {
                        break;
                    }
                }
            }
        }
    }
    ensure!(found_debugger, "neither gdb nor py-spy is installed");
    Ok(())
}

/// One process of each group on this node, the suspects first. Then the newest, since the older are usually launchers.
fn choose(report: &Report) -> Vec<u32> {
    let groups = report.stacks.groups.iter().flat_map(|group| [group].into_iter().chain(&group.helpers));
    let mut chosen = Vec::new();
    for pid in groups.map(|group| group.pid).chain(report.pids.iter().rev().copied()) {
        if chosen.len() < MAX_PROCESSES && report.pids.contains(&pid) && !chosen.contains(&pid) {
            chosen.push(pid);
        }
    }
    chosen
}

fn debuggers(pid: u32, name: &str) -> Vec<Command> {
    let mut py_spy = Command::new("py-spy");
    py_spy.args(["dump", "--pid", &pid.to_string()]);
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-iex", "set auto-load off", "-ex", "thread apply all bt 40", "-p", &pid.to_string()]);
    gdb.env("DEBUGINFOD_URLS", "");
    let is_python = |text: &str| text.contains("python");
    let runs_python =
        is_python(name) || fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|it| is_python(&it.to_string_lossy()));
    if runs_python { vec![py_spy, gdb] } else { vec![gdb] }
}

fn run_as_owner_in_cgroups_of(command: &mut Command, pid: u32, user: &Credentials) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let open = |cgroup: PathBuf| File::options().write(true).open(cgroup.join("cgroup.procs"));
    let procs_files: Vec<File> = directories_of(pid)?.into_iter().map(open).collect::<io::Result<_>>()?;
    // SAFETY: this process has one thread, and the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            procs_files.iter().try_for_each(|mut list| list.write_all(b"0"))?;
            Ok(setgroups(&[]).and_then(|()| setgid(gid)).and_then(|()| setuid(uid))?)
        });
    }
    Ok(())
}
