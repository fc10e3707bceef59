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
use super::hooks::{self, Hook, Route, SYS_EXIT, Target};
use super::table::{self, Table};
use super::{Backend, calls, layout};
use crate::watchdog::Hooks;

static OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/../detector-ebpf/prebuilt/detector.bpf.o"));

/// Lets aya copy one of the shared types to and from the kernel.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: used only for `detector-common`'s types, which have no padding. Those read back hold only integers.
unsafe impl<T: Copy + 'static> aya::Pod for Plain<T> {}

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
}

/// The kernel's types as aya reads them. Only some programs need them, so a failure is kept for those.
pub struct AttachTypes(Result<aya::Btf, aya::BtfError>);

impl AttachTypes {
    pub fn of_running_kernel() -> Self {
        Self(aya::Btf::from_sys_fs())
    }

    fn get(&self) -> Result<&aya::Btf> {
        self.0.as_ref().map_err(|cause| anyhow!("aya cannot read this kernel's BTF: {cause}"))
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
        btf: &Btf,
        attach_types: &AttachTypes,
        has_freezer: bool,
        max_jobs: u32,
    ) -> Result<(Self, Table, KernelLog)> {
        let hooks = hooks::of(backend, btf);
        let mut arguments = [Arguments::default(); HOOK_PLACES];
        for hook in &hooks {
            if let (Target::Function(found), Some(place)) = (&hook.target, hook.place()) {
                arguments[place] = *found;
            }
        }
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("LAYOUT", &Plain(layout::layout(btf, has_freezer)?), true)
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
        for mut hook in hooks {
            let mut result = load_program(&mut ebpf, &hook, attach_types);
            if let (Err(cause), Some(substitute)) = (&result, hook.substitute()) {
                info!("using a slower program on {}: {cause:#}", hook.name);
                hook = substitute;
                result = load_program(&mut ebpf, &hook, attach_types);
            }
            let problem = result.err().map(|error| format!("{error:#}"));
            if let (Some(problem), true) = (&problem, loaded.is_empty()) {
                bail!("{}: {problem}", hook.name);
            }
            loaded.push(Loaded { hook, problem, link: None });
        }
        Ok((Self { ebpf, hooks: loaded }, table, log))
    }

    /// Attaches every hook that can be, and gives up for good on those that cannot.
    pub(super) fn attach_what_works(&mut self) -> Result<()> {
        for loaded in self.hooks.iter_mut().filter(|loaded| loaded.problem.is_none()) {
            match attach(&mut self.ebpf, &loaded.hook) {
                Ok(link) => loaded.link = Some(link),
                Err(error) => loaded.problem = Some(format!("{error:#}")),
            }
        }
        let first = &self.hooks[0];
        first.problem.as_ref().map_or(Ok(()), |problem| Err(anyhow!("{}: {problem}", first.hook.name)))
    }

    /// Detaching waits for the kernel, tens of milliseconds for each hook.
    pub fn set(&mut self, wanted: Hooks) -> Result<()> {
        for loaded in self.hooks.iter_mut().filter(|loaded| loaded.problem.is_none()) {
            if wanted == Hooks::Off || (wanted == Hooks::Resting && loaded.hook.name == SYS_EXIT) {
                loaded.link = None;
            } else if loaded.link.is_none() {
                let link = attach(&mut self.ebpf, &loaded.hook);
                loaded.link = Some(link.with_context(|| format!("cannot attach to {}", loaded.hook.name))?);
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

fn program<'a, T>(ebpf: &'a mut Ebpf, hook: &Hook) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut aya::programs::Program, Error = ProgramError>,
{
    Ok(ebpf.program_mut(hook.program).with_context(|| format!("the object has no {}", hook.program))?.try_into()?)
}

fn load_program(ebpf: &mut Ebpf, hook: &Hook, types: &AttachTypes) -> Result<()> {
    let loaded = match hook.target {
        Target::Missing(why) => bail!(why),
        Target::Tracepoint => program::<RawTracePoint>(ebpf, hook)?.load(),
        Target::TypedTracepoint => program::<BtfTracePoint>(ebpf, hook)?.load(&hook.name, types.get()?),
        Target::Function(_) => program::<FExit>(ebpf, hook)?.load(&hook.name, types.get()?),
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
