//! The Slurm side of `iostall doctor`.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use detector_client::connection::DEFAULT_SOCKET;
use detector_client::policy::glob;

use super::config::{CACHED_CONF, SlurmConfig};
use super::record;
use crate::scheduler::Checklist;

const NOT_FOUND: i32 = 127;
const FIRST_TO_TELL_QOS: &str = "26.05";

/// Returns the nodes that are up, unless Slurm cannot be asked at all.
pub fn examine(config: &SlurmConfig, socket: &Path, checklist: &mut dyn Checklist) -> Option<Result<Vec<String>>> {
    // As the daemon runs them: what is only on root's PATH is of no use to it.
    let slurm = |words: &[&str]| {
        let mut command = Command::new("timeout");
        command.arg("20").args(words).env_clear().env("PATH", config.search_path());
        let output = command.envs(std::env::var_os("SLURM_CONF").map(|conf| ("SLURM_CONF", conf))).output()?;
        ensure!(output.status.code() != Some(NOT_FOUND), "the daemon cannot find {}: set slurm.bin-dir", words[0]);
        ensure!(
            output.status.success(),
            "`{}` fails: see that the controller is up, set slurm.bin-dir if need be, and give --config if the daemon has another file",
            words.join(" ")
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    if !config.is_in_use() && !socket.with_added_extension("jobs").exists() {
        checklist.note("Slurm", "not configured on this node");
        return None;
    }
    let settings = match slurm(&["scontrol", "show", "config"]) {
        Ok(text) => ShownConfig(text),
        Err(cause) => {
            checklist.check("Slurm", Err(cause));
            return None;
        }
    };

    // Root's jobs are few, and the heading has every field even when there is none.
    checklist.check(
        "Slurm squeue",
        slurm(&["squeue", "--user=root", record::FORMAT]).and_then(|output| {
            ensure!(
                record::rows(&output).next().is_some(),
                "its output cannot be read, so no job is killed: point slurm.bin-dir at Slurm's own squeue"
            );
            Ok("the daemon can run it and read its output".into())
        }),
    );
    for hook in ["Prolog", "Epilog"] {
        checklist.check(&format!("Slurm {hook}"), check_hook(&settings, hook));
    }
    if socket != Path::new(DEFAULT_SOCKET) {
        checklist.note("Slurm hooks", "they do not read the configuration: give them --socket, and the plugin socket=");
    }
    checklist.check(
        "Slurm tracking",
        match settings.value("ProctrackType") {
            "proctrack/cgroup" => Ok("proctrack/cgroup".into()),
            other => Err(anyhow!("jobs get no cgroup with {other}: set ProctrackType=proctrack/cgroup in slurm.conf")),
        },
    );
    if config.goes_by_qos() && settings.value("SLURM_VERSION") < FIRST_TO_TELL_QOS {
        let cure = "so the jobs that such a rule may match are only reported: go by partition or account instead";
        checklist.check("Slurm rules", Err(anyhow!("Slurm before {FIRST_TO_TELL_QOS} tells a prolog no QOS, {cure}")));
    }
    if !settings.value("PrologFlags").contains("Alloc") {
        checklist.note(
            "Slurm Prolog",
            "without PrologFlags=Alloc, a job is not judged until a step has reached its first node",
        );
    }
    match find_plugin(&settings) {
        Some(plugin) => checklist.check("Slurm plugin", check_plugin(&plugin, &settings)),
        None => checklist.note("Slurm plugin", "not in plugstack.conf, so users ask with --comment only"),
    }
    let listed = slurm(&["sinfo", "--noheader", "--responding", "--Node", "--format=%N"]);
    Some(listed.map(|listed| listed.lines().map(String::from).collect()))
}

/// The output of `scontrol show config`.
struct ShownConfig(String);

impl ShownConfig {
    /// Newer releases number their hooks, as in `Prolog[0]`.
    fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        let pairs = self.0.lines().filter_map(|line| line.split_once('='));
        pairs.filter(move |(name, _)| name.trim().split('[').next() == Some(key)).map(|(_, value)| value.trim())
    }

    fn value(&self, key: &str) -> &str {
        self.values(key).next().filter(|value| *value != "(null)").unwrap_or_default()
    }
}

/// The files that a path names, which may end in a glob.
fn expand(pattern: &Path) -> Vec<PathBuf> {
    let name = pattern.file_name().unwrap_or_default().to_string_lossy();
    let entries = pattern.parent().and_then(|dir| dir.read_dir().ok()).into_iter().flatten().flatten();
    entries
        .filter(|entry| glob::matches(&name, entry.file_name().as_encoded_bytes()))
        .map(|entry| entry.path())
        .collect()
}

fn check_hook(settings: &ShownConfig, hook: &str) -> Result<String> {
    let word = hook.to_lowercase();
    let calls_us = |script: &PathBuf| {
        std::fs::read_to_string(script).is_ok_and(|text| text.contains("iostall") && text.contains(&word))
    };
    let script = settings.values(hook).flat_map(|pattern| expand(Path::new(pattern))).find(calls_us);
    let script = script.with_context(|| {
        format!(
            "it does not call iostall: set {hook}=/usr/libexec/iostall/{word} in slurm.conf, or call that from yours"
        )
    })?;
    nix::unistd::access(&script, nix::unistd::AccessFlags::X_OK)
        .with_context(|| format!("run chmod +x on {}", script.display()))?;
    Ok(script.display().to_string())
}

fn find_plugin(settings: &ShownConfig) -> Option<PathBuf> {
    // `scontrol` shows the controller's path, which this node need not have.
    let local = std::env::var_os("SLURM_CONF").map(PathBuf::from);
    let places = [settings.value("SLURM_CONF"), "/etc/slurm/slurm.conf", CACHED_CONF].map(PathBuf::from);
    let stack = Some(settings.value("PlugStackConfig")).filter(|it| !it.is_empty()).unwrap_or("plugstack.conf");
    let named = local.into_iter().chain(places).find_map(|conf| plugin_in(&conf.with_file_name("").join(stack), 4))?;
    let in_plugin_dir =
        settings.value("PluginDir").split(':').map(|dir| Path::new(dir).join(&named)).find(|it| it.exists());
    Some(in_plugin_dir.unwrap_or(named))
}

fn plugin_in(stack: &Path, includes_left: u32) -> Option<PathBuf> {
    std::fs::read_to_string(stack).ok()?.lines().find_map(
        |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["include", pattern] if includes_left > 0 => expand(&stack.with_file_name("").join(pattern))
                .iter()
                .find_map(|file| plugin_in(file, includes_left - 1)),
            ["required" | "optional", plugin, ..] if plugin.contains("iostall") || plugin.contains("io-watchdog") => {
                Some(plugin.into())
            }
            _ => None,
        },
    )
}

fn check_plugin(plugin: &Path, settings: &ShownConfig) -> Result<String> {
    // The plugin's calls into Slurm are resolved from this library, or from the programs that hold its code.
    for dir in settings.value("PluginDir").split(':') {
        let library = CString::new(format!("{dir}/libslurmfull.so"))?;
        // SAFETY: it is Slurm's own library, which each of its commands loads.
        unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL) };
    }
    let slurm_version = settings.value("SLURM_VERSION");
    let name = CString::new(plugin.as_os_str().as_encoded_bytes())?;
    // SAFETY: slurmd loads this same file as root. `plugin_version` is an integer in every SPANK plugin.
    let version = unsafe {
        let library = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY);
        let symbol = if library.is_null() { library } else { libc::dlsym(library, c"plugin_version".as_ptr()) };
        if symbol.is_null() {
            let why = libc::dlerror().as_ref().map(|text| std::ffi::CStr::from_ptr(text).to_string_lossy());
            bail!("it does not load: {}. Install the iostall-spank package", why.unwrap_or_default());
        }
        *symbol.cast::<u32>()
    };
    let release = format!("{}.{:02}", version >> 16, (version >> 8) & 0xff);
    ensure!(
        slurm_version.starts_with(&release),
        "it is built for Slurm {release}, not {slurm_version}: rebuild it with SLURM_RELEASE set, or with `cargo xtask spank`"
    );
    Ok(format!("{}, for Slurm {release}", plugin.display()))
}
