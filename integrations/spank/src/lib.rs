//! The SPANK plugin: `--iostall` for sbatch, salloc and srun, and `--io-watchdog` for srun.
//!
//! On a node no callback ever fails, because that would fail the job or drain the node. It tells the job instead.

mod io_watchdog;
mod iostall;
mod spank;

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use detector_client::connection::DEFAULT_SOCKET;
use detector_client::text::printable;
use spank::{Context, Spank};

#[unsafe(export_name = "plugin_name")]
static NAME: [u8; 8] = *b"iostall\0";
#[unsafe(export_name = "plugin_type")]
static TYPE: [u8; 6] = *b"spank\0";
#[unsafe(export_name = "plugin_version")]
static VERSION: u32 = include!(concat!(env!("OUT_DIR"), "/version.rs"));

const IOSTALL: c_int = 1;
const IO_WATCHDOG: c_int = 2;

struct State {
    /// The plugin's own arguments in `plugstack.conf`.
    arguments: Vec<String>,
    iostall: Option<String>,
    io_watchdog: Option<String>,
    /// What the step's first task is to be told.
    notes: Vec<String>,
}

static STATE: Mutex<State> =
    Mutex::new(State { arguments: Vec::new(), iostall: None, io_watchdog: None, notes: Vec::new() });

impl State {
    fn argument(&self, name: &str) -> Option<&str> {
        self.arguments.iter().find_map(|argument| argument.strip_prefix(name)?.strip_prefix('='))
    }

    /// `%n` stands for the node's name, for several slurmd on one host.
    fn socket(&self, spank: Spank) -> PathBuf {
        let node = std::env::var("SLURMD_NODENAME").ok().or_else(|| spank.variable("SLURMD_NODENAME"));
        let node = node.filter(|name| !name.contains('/')).unwrap_or_default();
        self.argument("socket").unwrap_or(DEFAULT_SOCKET).replace("%n", &node).into()
    }
}

fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "iostall: {}", printable(text));
}

/// Runs a callback's work. An error refuses the submission. On a compute node it is only printed.
fn callback(work: impl FnOnce(&mut State) -> Result<(), String>) -> c_int {
    let result = catch_unwind(AssertUnwindSafe(|| work(&mut STATE.lock().unwrap_or_else(PoisonError::into_inner))));
    let Err(cause) = result.unwrap_or_else(|_| Err("the plugin has failed".into())) else { return 0 };
    say(&cause);
    if spank::context() == Context::Remote { 0 } else { -1 }
}

fn help_and_exit(which: c_int) -> ! {
    let text = if which == IOSTALL { iostall::help() } else { io_watchdog::HELP.into() };
    let _ = std::io::stdout().write_all(text.as_bytes());
    std::process::exit(0)
}

unsafe extern "C" fn option_given(which: c_int, argument: *const c_char, remote: c_int) -> c_int {
    // SAFETY: Slurm passes a valid string, or null if the argument was left out.
    let text = unsafe { argument.as_ref().map(|text| CStr::from_ptr(text)) }.unwrap_or_default().to_string_lossy();
    // Some Slurm releases pass a missing argument to the nodes as this text.
    let text = if text == "(null)" { "" } else { &text };
    callback(|state| {
        if text == "help" && remote == 0 {
            help_and_exit(which);
        }
        if which == IOSTALL {
            state.iostall = Some(if text.is_empty() { iostall::SITE_DEFAULTS } else { text }.to_owned());
            if remote == 0 { iostall::check(text) } else { Ok(()) }
        } else {
            state.io_watchdog = Some(text.to_owned());
            if remote == 0 { io_watchdog::check(state, text) } else { Ok(()) }
        }
    })
}

/// # Safety
///
/// Slurm calls this, with `count` valid strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn slurm_spank_init(spank: Spank, count: c_int, arguments: *const *const c_char) -> c_int {
    if spank::context() == Context::Allocator {
        iostall::forget_enclosing_job();
        // sbatch reads its script, from the terminal if need be, before it passes any option on.
        if std::env::args_os().skip(1).eq(["--iostall=help"]) {
            help_and_exit(IOSTALL);
        }
    }
    // Slurm may call back while an option is being registered, so the state must not be locked then.
    let result = callback(|state| {
        // SAFETY: the caller's promise.
        state.arguments = unsafe { spank::strings(count, arguments) };
        Ok(())
    });
    spank.register(
        c"iostall",
        c"[policy]",
        c"End the job if it stops doing I/O (see --iostall=help)",
        IOSTALL,
        option_given,
    );
    if spank::context() != Context::Allocator {
        spank.register(
            c"io-watchdog",
            c"[args]",
            c"Run actions if a task stops writing (see --io-watchdog=help)",
            IO_WATCHDOG,
            option_given,
        );
    }
    result
}

#[unsafe(no_mangle)]
pub extern "C" fn slurm_spank_init_post_opt(spank: Spank, _count: c_int, _arguments: *const *const c_char) -> c_int {
    callback(|state| match spank::context() {
        Context::Remote => {
            iostall::announce_step(state, spank);
            Ok(())
        }
        context => iostall::pass_to_prolog(state, spank, context),
    })
}

/// Runs as the user, in each task, just before the exec.
#[unsafe(no_mangle)]
pub extern "C" fn slurm_spank_task_init(spank: Spank, _count: c_int, _arguments: *const *const c_char) -> c_int {
    callback(|state| {
        state.notes.iter().filter(|_| spank.is_first_task()).for_each(|note| say(note));
        state
            .io_watchdog
            .as_ref()
            .filter(|_| spank.step().is_some())
            .map_or(Ok(()), |text| io_watchdog::watch_task(state, spank, text))
    })
}
