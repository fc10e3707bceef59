//! Loads and attaches the eBPF programs, and reads what they record. This is the only user of aya.

mod btf;
mod calls;
mod cast;
mod catalog;
mod filtering;
mod layout;
mod names;
mod plain;
mod programs;
mod proof;
mod queues;
mod self_test;
mod skips;
mod slots;
mod table;
mod tap;

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
pub use calls::call_name;
use detector_client::protocol::HookStatus;
pub use filtering::{Filtering, Standing};
use programs::KernelTypes;
pub use programs::{KernelLog, Programs};
pub use queues::{Doorbell, Popped, QueueReader};
pub use self_test::exercise_routes;
use serde::Deserialize;
pub use skips::{Misses, Skips};
pub use table::{FoundInJob, SlotId, StampedIo, Table, TableError, check_globs};
pub use tap::{Ring, Rings, Tap, name_in};
use tracing::{info, warn};

use crate::cgroup::{Hierarchies, Version};
use detector_core::{ProbeCoverage, Route};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// vfs if it works here, else syscall
    #[default]
    Auto,
    /// fexit on the VFS functions
    Vfs,
    /// The sys_exit tracepoint
    Syscall,
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Auto => "auto",
            Self::Vfs => "vfs",
            Self::Syscall => "syscall",
        })
    }
}

/// A back end that has loaded and passed its self-test. Its probes are detached.
pub struct LoadedBackend {
    pub programs: Programs,
    pub table: Table,
    pub log: KernelLog,
    pub coverage: Coverage,
}

/// What a back end can see on this kernel.
#[derive(Clone, Debug)]
pub struct Coverage {
    pub backend: Backend,
    pub fallback: Option<String>,
    pub probes: Vec<HookStatus>,
    pub unseen: Vec<Route>,
    can_rest: bool,
}

impl Coverage {
    /// Without that, each run of a program would pass for a repeat of the last.
    pub fn sees_programs_start(&self) -> bool {
        self.probes.iter().any(|probe| probe.name == catalog::EXEC && probe.problem.is_none())
    }

    /// The part that the core decides by.
    pub fn summary(&self) -> ProbeCoverage {
        ProbeCoverage { can_rest: self.can_rest, unseen_routes: self.unseen.clone() }
    }
}

impl LoadedBackend {
    pub fn load(backend: Backend, hierarchies: &Hierarchies, max_jobs: u32) -> Result<Self> {
        check_privilege()?;
        check_lockdown()?;
        let kernel = KernelTypes::read()?;
        let start = |backend| Self::start(backend, &kernel, hierarchies, max_jobs);
        let loaded = match backend {
            Backend::Auto => match start(Backend::Vfs) {
                Ok(vfs) if vfs.coverage.unseen.is_empty() => vfs,
                Ok(vfs) => match start(Backend::Syscall) {
                    Ok(syscall) if syscall.coverage.unseen.len() < vfs.coverage.unseen.len() => {
                        syscall.with_fallback_reason(format!("it does not see {}", Route::list(&vfs.coverage.unseen)))
                    }
                    _ => vfs,
                },
                Err(error) => start(Backend::Syscall)?.with_fallback_reason(format!("{error:#}")),
            },
            chosen => start(chosen)?,
        };
        for status in &loaded.coverage.probes {
            if let Some(problem) = &status.problem {
                warn!("the hook {} is not in use: {problem}", status.name);
            }
        }
        Ok(loaded)
    }

    fn start(backend: Backend, kernel: &KernelTypes, hierarchies: &Hierarchies, max_jobs: u32) -> Result<Self> {
        let (mut programs, mut table, mut log) =
            Programs::load(backend, kernel, hierarchies.has(Version::V1Freezer), max_jobs)
                .with_context(|| format!("the {backend} back end does not load"))?;
        let failed = self_test::run(&mut programs, &mut table, hierarchies, kernel)
            .with_context(|| format!("the {backend} back end fails its self-test"))?;
        log.flush();
        let coverage = programs.coverage(None, failed);
        Ok(Self { programs, table, log, coverage })
    }

    fn with_fallback_reason(mut self, reason: String) -> Self {
        info!("using the syscall back end instead of vfs: {reason}");
        self.coverage.fallback = Some(reason);
        self
    }
}

impl Programs {
    /// Changes from the vfs back end to syscall, and leaves the probes attached. The maps stay, and with them the
    /// `Table` and every job. On an error the old back end stays. It can take seconds.
    pub fn fall_back(&mut self, why: String) -> Result<Coverage> {
        ensure!(self.backend() == Backend::Vfs, "there is no back end after {}", self.backend());
        let switched = KernelTypes::read().and_then(|kernel| {
            // The self-test runs on maps of its own, because the table belongs to another thread and may be full.
            let trial =
                LoadedBackend::start(Backend::Syscall, &kernel, &Hierarchies::find()?, 1)?.with_fallback_reason(why);
            self.switch_to_syscall(&kernel)?;
            Ok(self.coverage(trial.coverage.fallback, trial.coverage.unseen))
        });
        crate::os::trim_memory();
        switched
    }

    /// `failed` are the routes that failed the self-test.
    fn coverage(&self, fallback: Option<String>, failed: Vec<Route>) -> Coverage {
        let mut unseen = [self.unprobed_routes(), failed].concat();
        unseen.sort();
        unseen.dedup();
        Coverage { backend: self.backend(), fallback, probes: self.statuses(), unseen, can_rest: self.can_rest() }
    }
}

/// Returns the kernel's lockdown mode, if it says.
pub fn check_lockdown() -> Result<Option<String>> {
    let modes = std::fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
    match modes.split(['[', ']']).nth(1) {
        Some("confidentiality") => {
            bail!("lockdown=confidentiality forbids eBPF to read kernel memory: boot with lockdown=integrity")
        }
        mode => Ok(mode.map(String::from)),
    }
}

pub fn check_privilege() -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        bail!("loading eBPF programs and killing cgroups needs root: run this with sudo");
    }
    Ok(())
}

pub fn check_btf() -> Result<()> {
    btf::Btf::of_running_kernel().map(drop)
}
