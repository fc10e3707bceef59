//! io-watchdog's command line, and the variables that stand in for its options.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgAction, Parser};

/// Runs a command, and runs actions if it stops writing. It kills nothing by itself.
#[derive(Debug, Default, Parser)]
#[command(name = "io-watchdog", version, args_override_self = true, infer_long_args = true, max_term_width = 110)]
pub struct Options {
    /// Time without a write after which the actions run [env: IO_WATCHDOG_TIMEOUT] [default: 1h]
    #[arg(short, long, value_name = "N[smhd]")]
    pub timeout: Option<String>,
    /// Actions to run, by name or path [env: IO_WATCHDOG_ACTION]
    #[arg(short, long, value_name = "ACTION,...")]
    pub action: Vec<String>,
    /// Watch only the processes with this program name [env: IO_WATCHDOG_TARGET]
    #[arg(short = 'T', long, value_name = "GLOB")]
    pub target: Option<String>,
    /// Under srun, watch only this task [env: IO_WATCHDOG_RANK] [default: 0]
    #[arg(short, long, value_name = "N")]
    pub rank: Option<u32>,
    /// Has no effect: the timeout is always exact [env: IO_WATCHDOG_EXACT]
    #[arg(short, long, value_parser = ["sloppy", "exact"])]
    pub method: Option<String>,
    /// Keep watching, and fire again after each further timeout [env: IO_WATCHDOG_PERSISTENT]
    #[arg(short, long)]
    pub persistent: bool,
    /// Read this instead of ~/.io-watchdogrc [env: IO_WATCHDOG_CONFIG]
    #[arg(short = 'f', long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// List the known actions
    #[arg(short, long)]
    pub list_actions: bool,
    /// Say more [env: IO_WATCHDOG_DEBUG]
    #[arg(short, long, action = ArgAction::Count)]
    pub verbose: u8,
    /// Say less
    #[arg(short, long, action = ArgAction::Count)]
    pub quiet: u8,

    /// For the SPANK plugin: watch the calling process, which is about to become CMD, and print its variables.
    #[arg(long = "x-for-parent", hide = true)]
    pub for_parent: bool,
    /// For the SPANK plugin: only check the options and files.
    #[arg(long = "x-check", hide = true)]
    pub check: bool,

    #[arg(trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Options {
    pub fn config_file(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| variable("IO_WATCHDOG_CONFIG").map(PathBuf::from))
    }
}
