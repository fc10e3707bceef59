//! Loads the checked-in object, and attaches and detaches its programs.

use std::any::Any;
use std::os::fd::{AsRawFd, RawFd};

use anyhow::{Context, Result, anyhow, bail};
use aya::programs::{BtfTracePoint, FExit, ProgramError, RawTracePoint};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use detector_client::protocol::HookStatus;
use detector_common::queue::QUEUES_PER_JOB;
use detector_common::{Arguments, FEXIT_PROGRAMS};
use detector_core::{ProbeMode, Route};
use tracing::{debug, info};

use super::btf::Btf;
use super::catalog::{self, ProbeSpec, SYS_EXIT, Target};
use super::plain::Plain;
use super::proof::Prover;
use super::skips::Skips;
use super::table::{self, Table};
use super::{Backend, calls, cast, layout};

static OBJECT: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/../detector-ebpf/prebuilt/detector.bpf.o"));

/// An attachment, which ends when this is dropped.
type Attachment = Box<dyn Any + Send>;

struct Loaded {
    probe: ProbeSpec,
    problem: Option<String>,
    link: Option<Attachment>,
}

pub struct Programs {
    ebpf: Ebpf,
    probes: Vec<Loaded>,
    prover: Prover,
    skips: Skips,
    /// Linux 5.10 to 5.12 let an fexit program be attached only once, so there they stay attached.
    keeps_fexit: bool,
}

/// The running kernel's BTF. It is large, and so is kept only while programs are loaded.
pub struct KernelTypes {
    btf: Btf,
    /// The same data, parsed by aya. Only some programs need it, so an error is reported only when one of those loads.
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
    /// Forwards pending messages to the daemon's log.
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
        let probes = catalog::of(backend, &kernel.btf);
        let mut arguments = [Arguments::default(); FEXIT_PROGRAMS];
        for probe in &probes {
            if let (Target::Function(found), Some(index)) = (&probe.target, probe.arguments_index()) {
                arguments[index] = *found;
            }
        }
        let (mut object, mut layout) = (OBJECT.to_vec(), layout::layout(&kernel.btf, has_freezer)?);
        cast::link(&mut object, &mut layout, &kernel.btf);
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("LAYOUT", &Plain(layout), true)
            .override_global("CALLS", &Plain(calls::table()), true)
            .override_global("SHAPES", &Plain(calls::shapes()), true)
            .override_global("ARGUMENTS", &Plain(arguments), true)
            .map_max_entries("CGROUPS", max_jobs)
            .map_max_entries("SLOTS", max_jobs + 1)
            // With room to spare, because the queues of a job that has ended are removed a moment later.
            .map_max_entries("QUEUES", (max_jobs + 64) * QUEUES_PER_JOB as u32)
            .map_max_entries("FILTERS", table::MAX_FILTERS + 1)
            .load(&object)
            .context("cannot create the eBPF maps, which takes CAP_BPF and CAP_PERFMON or CAP_SYS_ADMIN")?;
        let log = KernelLog(EbpfLogger::init(&mut ebpf)?);
        let table = Table::take_from(&mut ebpf, max_jobs)?;

        let mut loaded: Vec<Loaded> = Vec::new();
        for probe in probes {
            loaded.push(Loaded::load(&mut ebpf, probe, kernel));
            loaded[0].check()?;
        }
        let prover = Prover::new(table.slots().clone())?;
        let programs = Self { ebpf, probes: loaded, prover, skips: Skips::default(), keeps_fexit: false };
        programs.follow_skips();
        Ok((programs, table, log))
    }

    fn follow_skips(&self) {
        self.skips.follow(&self.ebpf, self.probes.iter().map(|loaded| &loaded.probe));
    }

    pub fn skips(&self) -> Skips {
        self.skips.clone()
    }

    pub(super) fn backend(&self) -> Backend {
        if self.probes[0].probe.name == SYS_EXIT { Backend::Syscall } else { Backend::Vfs }
    }

    /// Reads and writes, and checks that the attached programs stamped both. It takes microseconds unless it fails.
    pub fn prove(&mut self) -> Result<()> {
        self.prover.prove().with_context(|| format!("the {} back end fails its proof", self.backend()))
    }

    /// Attaches `sys_exit` before it detaches the fexit probes, so that no I/O is missed. Shared tracepoints stay
    /// attached.
    pub(super) fn switch_to_syscall(&mut self, kernel: &KernelTypes) -> Result<()> {
        let mut sys_exit = Loaded::load(&mut self.ebpf, catalog::sys_exit(), kernel);
        sys_exit.check()?;
        sys_exit.link = Some(attach(&mut self.ebpf, &sys_exit.probe).context("cannot attach to sys_exit")?);
        let shared = catalog::shared(&kernel.btf);
        let is_shared = |loaded: &Loaded| shared.iter().any(|probe| probe.program == loaded.probe.program);
        for loaded in self.probes.iter_mut().filter(|loaded| is_shared(loaded)) {
            loaded.attach(&mut self.ebpf)?;
        }
        self.probes.retain(is_shared);
        self.probes.insert(0, sys_exit);
        self.follow_skips();
        Ok(())
    }

    /// Adds probes on the entries of some calls, all or none, and returns whether it did. Only the vfs back end needs
    /// them.
    pub(super) fn add_entry_probes(&mut self, calls: &[&str], route: Route, kernel: &KernelTypes) -> bool {
        let is_new = |entry: &ProbeSpec| self.probes.iter().all(|loaded| loaded.probe.name != entry.name);
        let is_free = |spare: &&str| self.probes.iter().all(|loaded| loaded.probe.program != *spare);
        let entries: Vec<ProbeSpec> =
            calls.iter().flat_map(|call| catalog::entries(&kernel.btf, call, route)).filter(is_new).collect();
        let spares: Vec<&str> = catalog::SPARES.into_iter().filter(is_free).collect();
        if self.backend() != Backend::Vfs || entries.is_empty() || entries.len() > spares.len() {
            return false;
        }
        for (entry, program) in entries.into_iter().zip(spares) {
            self.probes.push(Loaded::load(&mut self.ebpf, ProbeSpec { program, ..entry }, kernel));
        }
        self.follow_skips();
        true
    }

    /// Attaches every probe that it can. One that fails is never tried again.
    pub(super) fn attach_what_works(&mut self) -> Result<()> {
        for loaded in &mut self.probes {
            if let Err(error) = loaded.attach(&mut self.ebpf) {
                loaded.problem = Some(format!("{error:#}"));
            }
        }
        self.probes[0].check()?;
        self.keeps_fexit = self.backend() == Backend::Vfs && attaches_only_once(&mut self.ebpf, &self.probes[0].probe);
        Ok(())
    }

    /// Only a kernel that counts each thread's I/O can show the end of a call that fexit has missed.
    pub(super) fn can_rest(&self) -> bool {
        self.backend() == Backend::Syscall || (!self.keeps_fexit && std::path::Path::new("/proc/self/io").exists())
    }

    /// Detaching waits for the kernel, tens of milliseconds for each probe.
    pub fn set(&mut self, wanted: ProbeMode) -> Result<()> {
        for loaded in &mut self.probes {
            let stays = self.keeps_fexit && matches!(loaded.probe.target, Target::Function(_));
            if !stays && (wanted == ProbeMode::Off || (wanted == ProbeMode::Resting && loaded.probe.rests())) {
                loaded.link = None;
            } else {
                loaded.attach(&mut self.ebpf)?;
            }
        }
        Ok(())
    }

    /// For the benchmark: attaches an empty program to the back end's hooks for reads and writes, until the result is
    /// dropped.
    pub fn attach_empty(backend: Backend) -> Result<impl Sized> {
        let (program, names, target) = match backend {
            Backend::Vfs => ("empty_fexit", &["vfs_read", "vfs_write"][..], Target::Function(Arguments::default())),
            _ => ("empty", &[SYS_EXIT][..], Target::Tracepoint),
        };
        let kernel = KernelTypes::read()?;
        let attach_to = |name: &&str| {
            let mut ebpf = EbpfLoader::new().btf(None).load(OBJECT)?;
            let probe = ProbeSpec { program, name: (*name).into(), route: None, target: target.clone() };
            load_program(&mut ebpf, &probe, &kernel)?;
            Ok((attach(&mut ebpf, &probe)?, ebpf))
        };
        names.iter().map(attach_to).collect::<Result<Vec<_>>>()
    }

    pub(super) fn unprobed_routes(&self) -> Vec<Route> {
        self.probes.iter().filter(|loaded| loaded.problem.is_some()).filter_map(|loaded| loaded.probe.route).collect()
    }

    pub(super) fn statuses(&self) -> Vec<HookStatus> {
        let status = |loaded: &Loaded| HookStatus {
            name: loaded.probe.name.clone(),
            route: loaded.probe.route.map_or("none", Route::name).to_owned(),
            problem: loaded.problem.clone(),
        };
        self.probes.iter().map(status).collect()
    }
}

impl Loaded {
    fn load(ebpf: &mut Ebpf, mut probe: ProbeSpec, kernel: &KernelTypes) -> Self {
        let mut result = load_program(ebpf, &probe, kernel);
        if let (Err(cause), Some(fallback)) = (&result, probe.fallback()) {
            info!("using a slower program on {}: {cause:#}", probe.name);
            probe = fallback;
            result = load_program(ebpf, &probe, kernel);
        }
        Self { probe, problem: result.err().map(|error| format!("{error:#}")), link: None }
    }

    fn check(&self) -> Result<()> {
        self.problem.as_ref().map_or(Ok(()), |problem| Err(anyhow!("{}: {problem}", self.probe.name)))
    }

    /// Does nothing if the probe is attached, or has been given up.
    fn attach(&mut self, ebpf: &mut Ebpf) -> Result<()> {
        if self.problem.is_none() && self.link.is_none() {
            self.link =
                Some(attach(ebpf, &self.probe).with_context(|| format!("cannot attach to {}", self.probe.name))?);
        }
        Ok(())
    }
}

fn program<'a, T>(ebpf: &'a mut Ebpf, probe: &ProbeSpec) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut aya::programs::Program, Error = ProgramError>,
{
    Ok(ebpf.program_mut(probe.program).with_context(|| format!("the object has no {}", probe.program))?.try_into()?)
}

fn load_program(ebpf: &mut Ebpf, probe: &ProbeSpec, kernel: &KernelTypes) -> Result<()> {
    // An earlier attempt to change the back end may have loaded it.
    if ebpf.program(probe.program).is_some_and(|program| program.fd().is_ok()) {
        return Ok(());
    }
    let loaded = match probe.target {
        Target::Missing(why) => bail!(why),
        Target::Tracepoint => program::<RawTracePoint>(ebpf, probe)?.load(),
        Target::TypedTracepoint => program::<BtfTracePoint>(ebpf, probe)?.load(&probe.name, kernel.for_aya()?),
        Target::Function(_) => program::<FExit>(ebpf, probe)?.load(&probe.name, kernel.for_aya()?),
    };
    loaded.map_err(|error| match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            debug!("the verifier says of {}: {log}", probe.program);
            let last_line = log.lines().rev().find(|line| !line.is_empty() && !line.starts_with("processed "));
            anyhow!(
                "the kernel refuses the program: {io_error}{}",
                last_line.map_or(String::new(), |it| format!(": {it}"))
            )
        }
        other => other.into(),
    })
}

fn attach(ebpf: &mut Ebpf, probe: &ProbeSpec) -> Result<Attachment> {
    macro_rules! link {
        ($kind:ty $(, $name:expr)?) => {{
            let program = program::<$kind>(ebpf, probe)?;
            let id = program.attach($($name)?)?;
            Ok(Box::new(program.take_link(id)?))
        }};
    }
    match probe.target {
        Target::Missing(why) => bail!(why),
        Target::Tracepoint => link!(RawTracePoint, &probe.name),
        Target::TypedTracepoint => link!(BtfTracePoint),
        Target::Function(_) => link!(FExit),
    }
}

/// Detects a kernel that cannot attach an fexit program twice, by attaching an attached program again. It fails with
/// `ENOENT`, and later ones with `EBUSY`.
fn attaches_only_once(ebpf: &mut Ebpf, probe: &ProbeSpec) -> bool {
    let is_enoent = |cause: &std::io::Error| cause.raw_os_error() == Some(libc::ENOENT);
    attach(ebpf, probe).is_err_and(|error| error.chain().filter_map(|cause| cause.downcast_ref()).any(is_enoent))
}
