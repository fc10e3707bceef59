//! Starts the daemon's parts, and answers signals and systemd.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use detector_core::Route;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpListener, UnixListener};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use super::config::{Config, ConfigSource};
use super::message::{Mailbox, Message};
use super::metrics::ErrorKind;
use super::resources::Parts;
use super::store::{self, Saved, Store};
use super::{engine, relay, server};
use crate::cgroup::Hierarchies;
use crate::cluster::Cluster;
use crate::os;
use crate::probe::{self, KernelLog, LoadedBackend};

/// An embedded detector serves one command, and any runs inside it.
const EMBEDDED_MAX_JOBS: u32 = 512;
/// A sample of a job's processes can get stuck, and then keeps its thread.
const SPARE_THREADS: usize = 512;

pub fn run(source: &ConfigSource) -> Result<()> {
    let config = source.load()?;
    probe::check_privilege()?;
    config.prepare()?;
    config.check_files().unwrap_or_else(|cause| warn!("{cause:#}"));
    let (store, saved) = Store::open(&config.state_dir)?;
    let service = Service::start(config.clone(), store.clone(), saved)?;
    os::block_on(async {
        serve_until_stopped(source, &config, || service.serve(&config)).await?;
        info!("stopping; the jobs stay registered, and are watched again at the next start");
        // The writer has logged any failure.
        let _ = store.flush().await;
        Ok(())
    })
}

/// A login node's daemon.
pub fn run_relay(source: &ConfigSource) -> Result<()> {
    let config = source.load()?;
    let relay = relay::start(config.clone())?;
    os::allow_all_files();
    os::block_on(serve_until_stopped(source, &config, || {
        let listener = UnixListener::from_std(server::bind_socket(&config.socket)?)?;
        tokio::spawn(server::serve_socket(listener, relay.clone(), 0));
        Ok(relay)
    }))
}

async fn serve_until_stopped(
    source: &ConfigSource,
    config: &Config,
    serve: impl FnOnce() -> Result<Mailbox>,
) -> Result<()> {
    let (mut hangup, mut terminate, mut interrupt) =
        (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let engine = serve()?;
    info!("ready at {}", config.socket.display());
    notify(&[NotifyState::Ready]);
    tokio::spawn(feed_systemd_watchdog(engine.clone()));
    loop {
        tokio::select! {
            _ = hangup.recv() => reload(source, &engine).await,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    notify(&[NotifyState::Stopping]);
    let _ = std::fs::remove_file(&config.socket);
    Ok(())
}

/// The detector of one `iostall run`. It says `ready` on its output, and ends when its input does.
pub fn run_embedded(socket: PathBuf) -> Result<()> {
    // Without the text no scheduler gets its table, and so none finds jobs of its own.
    let mut config = Config {
        socket,
        listen: None,
        health_listen: None,
        cluster: None,
        text: String::new(),
        ..ConfigSource::default().load()?
    };
    config.limits.max_jobs = EMBEDDED_MAX_JOBS;
    let saved = Saved { disarmed: store::read_disarmed(&config.state_dir), ..Saved::default() };
    let service = Service::start(config.clone(), Store::default(), saved)?;
    os::block_on(async {
        service.serve(&config)?;
        std::io::stdout().write_all(b"ready\n")?;
        tokio::task::spawn_blocking(|| std::io::stdin().read(&mut [0])).await??;
        Ok(())
    })
}

struct Service {
    engine: Mailbox,
    log: KernelLog,
    cluster: Option<Cluster>,
}

impl Service {
    fn start(config: Config, store: Store, saved: Saved) -> Result<Self> {
        os::share_one_heap();
        crate::frameworks::install(config.frameworks.with_built_in());
        allow_many_files(u64::from(config.limits.max_jobs));
        let cluster = config.cluster.clone().map(Cluster::load).transpose()?;
        let hierarchies = Hierarchies::find()?;
        let LoadedBackend { programs, mut table, log, coverage } =
            LoadedBackend::load(config.backend, &hierarchies, config.limits.max_jobs)?;
        crate::scheduler::CONVENTIONS.daemons().try_for_each(|name| table.never_count(name))?;
        os::trim_memory();
        info!("the {} back end passed its self-test, on cgroup {}", coverage.backend, hierarchies.mode());
        if !coverage.unseen.is_empty() {
            warn!(
                "I/O routes that cannot be seen: {}. No job that may use them is killed, unless they are in 'waive'",
                Route::list(&coverage.unseen)
            );
        }
        let tasks = start_task_thread(config.limits.max_jobs as usize + SPARE_THREADS)?;
        let parts = Parts { config, hierarchies, programs, table, coverage, store, cluster: cluster.clone() };
        Ok(Self { engine: engine::start(parts, saved, tasks)?, log, cluster })
    }

    /// The control socket comes last, because clients take its answer to mean that the daemon is ready.
    fn serve(self, config: &Config) -> Result<Mailbox> {
        let Self { engine, log, cluster } = self;
        if let Some(address) = config.listen {
            tokio::spawn(server::serve_metrics(TcpListener::from_std(server::bind_http(address)?)?, engine.clone()));
        }
        if let Some(address) = config.health_listen {
            tokio::spawn(server::serve_health(TcpListener::from_std(server::bind_http(address)?)?, engine.clone()));
        }
        if let Some(cluster) = cluster {
            let listener = TcpListener::from_std(server::bind_http(cluster.config.listen)?)?;
            tokio::spawn(server::serve_peers(listener, engine.clone(), cluster.key));
        }
        // SAFETY: the log owns its descriptor, and keeps the same one for as long as it lives.
        tokio::spawn(forward_kernel_log(
            unsafe { AsyncFd::register_with_interest(log, Interest::READABLE) }.map_err(std::io::Error::from)?,
        ));
        let listener = UnixListener::from_std(server::bind_socket(&config.socket)?)?;
        let sockets = server::TenantSockets::new(engine.clone());
        engine.send(Message::Call(Box::new(|daemon| daemon.resources.tenant_sockets = Some(sockets))));
        // A hook that ran while the daemon started found no socket, and only left its file.
        engine.send(Message::SyncSchedulers);
        tokio::spawn(server::serve_socket(listener, engine.clone(), config.limits.max_user_jobs as usize));
        Ok(engine)
    }
}

fn start_task_thread(max_threads: usize) -> Result<Handle> {
    let runtime =
        Builder::new_current_thread().enable_all().max_blocking_threads(max_threads).thread_name("blocking").build()?;
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name("tasks".into());
    thread.spawn(move || runtime.block_on(std::future::pending::<()>())).context("cannot start a thread")?;
    Ok(handle)
}

/// Each job holds its cgroup open, and a run its connection and its reaper too. The rest is for clients, and for the
/// queues of jobs with patterns.
fn allow_many_files(max_jobs: u64) {
    let wanted = 3 * max_jobs + 16384;
    let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return };
    if setrlimit(Resource::RLIMIT_NOFILE, wanted, hard.max(wanted)).is_err() {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        info!("the limit on open files is {hard}, where limits.max-jobs could need {wanted}");
    }
    // Kernels before 5.11 charge eBPF maps to this limit. A failure shows when they are created.
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, libc::RLIM_INFINITY, libc::RLIM_INFINITY);
}

async fn forward_kernel_log(mut log: AsyncFd<KernelLog>) {
    while let Ok(mut ready) = log.readable_mut().await {
        ready.clear_ready();
        ready.get_inner_mut().flush();
    }
}

async fn reload(source: &ConfigSource, engine: &Mailbox) {
    let source = source.clone();
    match tokio::task::spawn_blocking(move || source.load()).await.map_err(Into::into).flatten() {
        Ok(config) => engine.ask(|reply| Message::Reload(Box::new(config), reply)).await,
        Err(cause) => {
            error!("the configuration stays as it was: {cause:#}");
            engine.count_error(ErrorKind::Config);
        }
    }
}

/// Goes through the engine, so that systemd restarts a daemon whose engine is stuck.
async fn feed_systemd_watchdog(engine: Mailbox) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        engine.ask(Message::Heartbeat).await;
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep((limit / 3).max(Duration::from_millis(100))).await;
    }
}

fn notify(state: &[NotifyState]) {
    if let Err(cause) = sd_notify::notify(state) {
        warn!("cannot notify systemd: {cause}");
    }
}
