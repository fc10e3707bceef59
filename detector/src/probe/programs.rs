//! Loads the checked-in object, and attaches and detaches its programs.

use std::any::Any;
use std::os::fd::{AsRawFd, RawFd};

use anyhow::{Context, Result, anyhow, bail};
use aya::programs::{BtfTracePoint, FExit, ProgramError, RawTracePoint};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use detector_client::protocol::HookStatus;
use detector_common::{Arguments, HOOK_PLACES};
use tracing::{debug, info};

use super::btf::Btf;
use super::hooks::{self, Hook, SYS_EXIT, Target};
use super::plain::Plain;
use super::proof::Prover;
use super::table::{self, Table};
use super::{Backend, calls, layout};
use crate::core::{ProbeMode, Route};

static OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/../detector-ebpf/prebuilt/detector.bpf.o"));

/// An attachment, which ends when this is dropped.
type Link = Box<dyn Any + Send>;

struct Loaded {
    hook: Hook,
    problem: Option<String>,
    link: Option<Link>,
}

pub struct Programs {
    ebpf: Ebpf,
    hooks: Vec<Loaded>,
    prover: Prover,
    /// Linux 5.10 to 5.12 let an fexit program be attached only once, so there they stay attached.
    keeps_fexit: bool,
}

/// The running kernel's BTF. It is large, and so is kept only while programs are loaded.
pub struct KernelTypes {
    btf: Btf,
    /// The same as aya reads it. Only some programs need that, so a failure is kept for those.
    for_aya: Result<aya::Btf, aya::BtfError>,
}

impl KernelTypes {
    pub fn read() -> Result<Self> {
        Ok(Self { btf: Btf::of_running_kernel()?, for_aya: aya::Btf::from_sys_fs() })
    }

    fn for_aya(&self) -> Result<&aya::Btf> {
        self.for_aya.as_ref().map_err(|cause| anyhow!("aya cannot read this kernel's BTF: {cause}"))
    }
}

/// The messages that the programs write with aya-log.
pub struct KernelLog(EbpfLogger<&'static dyn log::Log>);

impl KernelLog {
    /// Passes what has come to the daemon's log.
    pub fn flush(&mut self) {
        self.0.flush();
    }
}

impl AsRawFd for KernelLog {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Programs {
    pub(super) fn load(
        backend: Backend,
        kernel: &KernelTypes,
        has_freezer: bool,
        max_jobs: u32,
    ) -> Result<(Self, Table, KernelLog)> {
        let hooks = hooks::of(backend, &kernel.btf);
        let mut arguments = [Arguments::default(); HOOK_PLACES];
        for hook in &hooks {
            if let (Target::Function(found), Some(place)) = (&hook.target, hook.place()) {
                arguments[place] = *found;
            }
        }
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("LAYOUT", &Plain(layout::layout(&kernel.btf, has_freezer)?), true)
            .override_global("CALLS", &Plain(calls::table()), true)
            .override_global("ARGUMENTS", &Plain(arguments), true)
            .map_max_entries("CGROUPS", max_jobs)
            .map_max_entries("SLOTS", max_jobs + 1)
            .map_max_entries("FILTERS", table::MAX_FILTERS + 1)
            .load(OBJECT)
            .context("cannot create the eBPF maps, which takes CAP_BPF and CAP_PERFMON or CAP_SYS_ADMIN")?;
        let log = KernelLog(EbpfLogger::init(&mut ebpf)?);
        let table = Table::take_from(&mut ebpf, max_jobs)?;

        let mut loaded: Vec<Loaded> = Vec::new();
        for hook in hooks {
            loaded.push(Loaded::load(&mut ebpf, hook, kernel));
            loaded[0].check()?;
        }
        let prover = Prover::new(table.slots().clone())?;
        Ok((Self { ebpf, hooks: loaded, prover, keeps_fexit: false }, table, log))
    }

    pub(super) fn backend(&self) -> Backend {
        if self.hooks[0].hook.name == SYS_EXIT { Backend::Syscall } else { Backend::Vfs }
    }

    /// Reads and writes, and checks that the attached programs stamped both. It takes microseconds unless it fails.
    pub fn prove(&mut self) -> Result<()> {
        self.prover.prove().with_context(|| format!("the {} back end fails its proof", self.backend()))
    }

    /// Attaches `sys_exit` before the fexit hooks go. The tracepoints that both back ends share stay as they are.
    pub(super) fn switch_to_syscall(&mut self, kernel: &KernelTypes) -> Result<()> {
        let mut sys_exit = Loaded::load(&mut self.ebpf, hooks::sys_exit(), kernel);
        sys_exit.check()?;
        sys_exit.link = Some(attach(&mut self.ebpf, &sys_exit.hook).context("cannot attach to sys_exit")?);
        let shared = hooks::shared(&kernel.btf);
        let is_shared = |loaded: &Loaded| shared.iter().any(|hook| hook.program == loaded.hook.program);
        for loaded in self.hooks.iter_mut().filter(|loaded| is_shared(loaded)) {
            loaded.attach(&mut self.ebpf)?;
        }
        self.hooks.retain(is_shared);
        self.hooks.insert(0, sys_exit);
        Ok(())
    }

    /// Adds hooks on the entries of some calls, all or none. Returns whether it did. Only vfs has a use for them.
    pub(super) fn hook_entries(&mut self, calls: &[&str], route: Route, kernel: &KernelTypes) -> bool {
        let is_new = |entry: &Hook| self.hooks.iter().all(|loaded| loaded.hook.name != entry.name);
        let is_free = |spare: &&str| self.hooks.iter().all(|loaded| loaded.hook.program != *spare);
        let entries: Vec<Hook> =
            calls.iter().flat_map(|call| hooks::entries(&kernel.btf, call, route)).filter(is_new).collect();
        let spares: Vec<&str> = hooks::SPARES.into_iter().filter(is_free).collect();
        if self.backend() != Backend::Vfs || entries.is_empty() || entries.len() > spares.len() {
            return false;
        }
        for (entry, program) in entries.into_iter().zip(spares) {
            self.hooks.push(Loaded::load(&mut self.ebpf, Hook { program, ..entry }, kernel));
        }
        true
    }

    /// Attaches every hook that can be, and gives up for good on those that cannot.
    pub(super) fn attach_what_works(&mut self) -> Result<()> {
        for loaded in &mut self.hooks {
            if let Err(error) = loaded.attach(&mut self.ebpf) {
                loaded.problem = Some(format!("{error:#}"));
            }
        }
        self.hooks[0].check()?;
        self.keeps_fexit = self.backend() == Backend::Vfs && attaches_only_once(&mut self.ebpf, &self.hooks[0].hook);
        Ok(())
    }

    /// Detaching waits for the kernel, tens of milliseconds for each hook.
    pub fn set(&mut self, wanted: ProbeMode) -> Result<()> {
        for loaded in &mut self.hooks {
            let stays = self.keeps_fexit && matches!(loaded.hook.target, Target::Function(_));
            if !stays && (wanted == ProbeMode::Off || (wanted == ProbeMode::Resting && loaded.hook.name == SYS_EXIT)) {
                loaded.link = None;
            } else {
                loaded.attach(&mut self.ebpf)?;
            }
        }
        Ok(())
    }

    /// Attaches a program that does nothing to `sys_exit`, for as long as the result is kept.
    pub fn attach_empty() -> Result<impl Sized> {
        let mut ebpf = EbpfLoader::new().btf(None).load(OBJECT)?;
        let hook = Hook { program: "empty", name: SYS_EXIT.into(), route: None, target: Target::Tracepoint };
        program::<RawTracePoint>(&mut ebpf, &hook)?.load()?;
        attach(&mut ebpf, &hook)
    }

    pub(super) fn unhooked_routes(&self) -> Vec<Route> {
        self.hooks.iter().filter(|loaded| loaded.problem.is_some()).filter_map(|loaded| loaded.hook.route).collect()
    }

    pub(super) fn statuses(&self) -> Vec<HookStatus> {
        let status = |loaded: &Loaded| HookStatus {
            name: loaded.hook.name.clone(),
            route: loaded.hook.route.map_or("none", Route::name).to_owned(),
            problem: loaded.problem.clone(),
        };
        self.hooks.iter().map(status).collect()
    }
}

impl Loaded {
    fn load(ebpf: &mut Ebpf, mut hook: Hook, kernel: &KernelTypes) -> Self {
        let mut result = load_program(ebpf, &hook, kernel);
        if let (Err(cause), Some(substitute)) = (&result, hook.substitute()) {
            info!("using a slower program on {}: {cause:#}", hook.name);
            hook = substitute;
            result = load_program(ebpf, &hook, kernel);
        }
        Self { hook, problem: result.err().map(|error| format!("{error:#}")), link: None }
    }

    fn check(&self) -> Result<()> {
        self.problem.as_ref().map_or(Ok(()), |problem| Err(anyhow!("{}: {problem}", self.hook.name)))
    }

    /// Does nothing if the hook is attached, or has been given up.
    fn attach(&mut self, ebpf: &mut Ebpf) -> Result<()> {
        if self.problem.is_none() && self.link.is_none() {
            self.link = Some(attach(ebpf, &self.hook).with_context(|| format!("cannot attach to {}", self.hook.name))?);
        }
        Ok(())
    }
}

fn program<'a, T>(ebpf: &'a mut Ebpf, hook: &Hook) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut aya::programs::Program, Error = ProgramError>,
{
    Ok(ebpf.program_mut(hook.program).with_context(|| format!("the object has no {}", hook.program))?.try_into()?)
}

fn load_program(ebpf: &mut Ebpf, hook: &Hook, kernel: &KernelTypes) -> Result<()> {
    // An earlier attempt to change the back end may have loaded it.
    if ebpf.program(hook.program).is_some_and(|program| program.fd().is_ok()) {
        return Ok(());
    }
    let loaded = match hook.target {
        Target::Missing(why) => bail!(why),
        Target::Tracepoint => program::<RawTracePoint>(ebpf, hook)?.load(),
        Target::TypedTracepoint => program::<BtfTracePoint>(ebpf, hook)?.load(&hook.name, kernel.for_aya()?),
        Target::Function(_) => program::<FExit>(ebpf, hook)?.load(&hook.name, kernel.for_aya()?),
    };
    loaded.map_err(|error| match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            debug!("the verifier says of {}: {log}", hook.program);
            let last_words = log.lines().rev().find(|line| !line.is_empty() && !line.starts_with("processed "));
            anyhow!(
                "the kernel refuses the program: {io_error}{}",
                last_words.map_or(String::new(), |it| format!(": {it}"))
            )
        }
        other => other.into(),
    })
}

fn attach(ebpf: &mut Ebpf, hook: &Hook) -> Result<Link> {
    macro_rules! link {
        ($kind:ty $(, $name:expr)?) => {{
            let program = program::<$kind>(ebpf, hook)?;
            let id = program.attach($($name)?)?;
            Ok(Box::new(program.take_link(id)?))
        }};
    }
    match hook.target {
        Target::Missing(why) => bail!(why),
        Target::Tracepoint => link!(RawTracePoint, &hook.name),
        Target::TypedTracepoint => link!(BtfTracePoint),
        Target::Function(_) => link!(FExit),
    }
}

/// Asks for a second attachment of an attached program. A kernel that still knows its function says `EBUSY`.
fn attaches_only_once(ebpf: &mut Ebpf, hook: &Hook) -> bool {
    let is_forgotten = |cause: &std::io::Error| cause.raw_os_error() == Some(libc::ENOENT);
    attach(ebpf, hook).is_err_and(|error| error.chain().filter_map(|cause| cause.downcast_ref()).any(is_forgotten))
}
