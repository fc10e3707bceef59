//! The command line of `iostall`.

use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, Parser, Subcommand};
use detector_client::duration;
use detector_client::policy::{Key, Policy, Settings};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use crate::actions::{self, RunAs};
use crate::daemon::ConfigSource;
use crate::run;
use crate::scheduler::slurm::hooks::Hook;
use crate::scheduler::standalone::ReaperArgs;
use crate::summary::By;

/// Ends batch jobs that have hung, and says who hung
#[derive(Debug, Parser)]
#[command(name = "iostall", version, max_term_width = 110)]
pub struct Cli {
    /// The daemon's socket [default: $IOSTALL_SOCKET, else /run/iostall/iostall.sock]
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a command, and kill it if it stops doing I/O
    ///
    /// The exit status is the command's own, or 124 after a stall, 125 if iostall fails, 126 if the command cannot be
    /// run and 127 if it is not found.
    Run {
        #[command(flatten)]
        options: run::Options,
        #[command(flatten)]
        policy: PolicyFlags,
    },
    /// Show each job's silence against its timeout
    Status {
        /// Only the job with this ID or name
        job: Option<String>,
        #[arg(long, help = "Print a JSON array")]
        json: bool,
        /// Keep it up to date
        #[arg(long)]
        watch: bool,
    },
    /// List what has happened to jobs
    Events {
        /// Only the job with this ID or name
        job: Option<String>,
        #[arg(long, help = "Print JSON Lines")]
        json: bool,
        /// Go on printing events as they happen
        #[arg(short, long)]
        follow: bool,
    },
    /// Show who hung, and the other evidence of a job's last verdict
    Report {
        /// The job's ID or name [default: your latest that has stalled]
        job: Option<String>,
        #[arg(long, help = "Print JSON")]
        json: bool,
    },
    /// Show where each rank of a live job is, without stopping it
    Stacks {
        /// The job's ID or name [default: the one that this command runs in, or your only one]
        job: Option<String>,
        #[arg(long, help = "Print JSON")]
        json: bool,
    },
    /// List your jobs that have ended, each with a suggested timeout
    History {
        /// Only the jobs with this ID or name
        job: Option<String>,
        /// Only the jobs that ended within this time, such as 7d, or since this date
        #[arg(long, value_name = "WHEN", value_parser = parse_since)]
        since: Option<Timestamp>,
        #[arg(long, help = "Print JSON Lines, which `summary` reads")]
        json: bool,
    },
    /// Add up past jobs: stalls, wrong verdicts, node-hours, and what other timeouts would do
    Summary(SummaryArgs),
    /// Count as progress, for I/O that the kernel cannot see
    Ping(Addressed),
    /// Change a job's policy
    ///
    /// Keys that you leave out keep their present values, whatever their defaults.
    Set {
        #[command(flatten)]
        job: Addressed,
        #[command(flatten)]
        policy: PolicyFlags,
    },
    /// Stop a job's clock for a while
    Pause {
        /// The longest that the pause lasts, such as 30m or 2h
        #[arg(value_parser = duration::parse)]
        duration: Duration,
        #[command(flatten)]
        job: Addressed,
        /// Keep this pause apart from others: only `resume` with the same name ends it early
        #[arg(long)]
        name: Option<String>,
    },
    /// End a pause early
    Resume {
        #[command(flatten)]
        job: Addressed,
        /// The pause to end [default: the one without a name]
        #[arg(long)]
        name: Option<String>,
    },

    /// Run the node daemon in the foreground
    Daemon {
        #[command(flatten)]
        source: ConfigSource,
        /// Only check the configuration
        #[arg(long)]
        check: bool,
        /// On a login node: watch nothing, and pass users' questions on to their jobs' nodes
        #[arg(long, conflicts_with_all = ["state_dir", "listen", "backend", "dry_run"])]
        relay: bool,
    },
    /// Watch a cgroup as a job, or change the watch on it
    Watch {
        /// The ID to give the job
        job: String,
        /// The job's cgroup, as a directory
        #[arg(long, value_name = "PATH")]
        cgroup: PathBuf,
        /// The cgroup may appear later, or vanish and return
        #[arg(long)]
        wait: bool,
        /// The job's owner, who may see and steer it [default: 0]
        #[arg(long)]
        uid: Option<u32>,
        /// All of the job's nodes, as a host list. Give the same on each: the first decides for all
        #[arg(long, value_name = "LIST")]
        nodes: Option<String>,
        /// Run this as root to tell the owner of a warning or a verdict, which is in $IOSTALL_MESSAGE
        #[arg(long, value_name = "PROGRAM")]
        notify: Option<String>,
        /// Run this as root to have the scheduler end the job, or requeue it if $IOSTALL_OUTCOME says so
        #[arg(long, value_name = "PROGRAM")]
        end: Option<String>,
        #[command(flatten)]
        policy: PolicyFlags<true>,
    },
    /// Stop watching a job
    Unwatch {
        /// The ID that `watch` gave it
        job: String,
    },
    /// Only report stalls, until armed again
    Disarm {
        /// Arm again after this time
        #[arg(long = "for", value_name = "DURATION", value_parser = parse_length)]
        length: Option<Duration>,
        /// Shown to users and by `doctor`
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        scope: Scope,
    },
    /// Kill stalled jobs again
    Arm(Scope),
    /// Print the Prometheus metrics
    Metrics,
    /// Check this node from end to end, and say how to mend what fails
    Doctor(Scope),
    /// The hooks for Slurm's Prolog and Epilog
    #[command(subcommand)]
    Slurm(Hook),

    #[command(subcommand, hide = true)]
    Helper(Helper),
}

/// The processes that iostall starts for itself. They are not part of its interface.
#[derive(Debug, Subcommand)]
pub enum Helper {
    Detector {
        address: PathBuf,
    },
    Reaper(ReaperArgs),
    SignalProbe {
        address: Option<PathBuf>,
        job: Option<String>,
    },
    Gpus,
    SelfTest,
    Stacks,
    Inspector,
    /// Writes the man pages and shell completions into a folder.
    Manuals {
        folder: PathBuf,
    },
}

/// Which nodes a command is for.
#[derive(Debug, Args)]
pub struct Scope {
    /// All of the cluster's nodes, instead of this one. It takes root and the cluster key
    #[arg(long)]
    pub cluster: bool,
    /// Only these nodes of the cluster, such as 'n[1-4],gpu1'
    #[arg(long, value_name = "LIST")]
    pub nodes: Vec<String>,
    /// The daemon's configuration file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl Scope {
    pub fn is_cluster(&self) -> bool {
        self.cluster || !self.nodes.is_empty()
    }
}

#[derive(Debug, Args)]
pub struct SummaryArgs {
    /// What `history --json` has printed, or - for standard input [default: this node's records]
    #[arg(conflicts_with_all = ["cluster", "nodes"])]
    pub files: Vec<PathBuf>,
    /// Only the jobs that ended within this time, such as 7d, or since this date
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    pub since: Option<Timestamp>,
    /// Print one row for each partition, account or user
    #[arg(long, value_enum, ignore_case = true, value_name = "GROUP")]
    pub by: Option<By>,
    /// Show what these timeouts would have done, such as 30m,1h,2h, and the rule to paste
    #[arg(long = "try", value_name = "TIMEOUTS", value_delimiter = ',', value_parser = parse_length)]
    pub timeouts: Vec<Duration>,
    #[arg(long, help = "Print JSON")]
    pub json: bool,
    #[command(flatten)]
    pub scope: Scope,
}

fn parse_length(text: &str) -> Result<Duration, String> {
    let length = duration::parse(text).map_err(|cause| cause.to_string())?;
    if length.is_zero() { Err("it must be more than 0".into()) } else { Ok(length) }
}

/// A date without a time zone is in UTC, as the records' times are.
fn parse_since(text: &str) -> Result<Timestamp, String> {
    if text.trim().parse::<f64>().is_ok() {
        return Err("give a unit, as in 7d, or a date such as 2026-01-31".into());
    }
    let civil = || text.trim().parse::<DateTime>().and_then(|time| Offset::UTC.to_timestamp(time));
    text.trim().parse().or_else(|_| civil()).or_else(|_| {
        let length =
            duration::parse(text).map_err(|cause| format!("{cause}. A date such as 2026-01-31 will do too"))?;
        Ok(Timestamp::now() - length)
    })
}

#[derive(Debug, Args)]
pub struct Addressed {
    /// The job [default: the one that this command runs in]
    #[arg(long)]
    pub job: Option<String>,
}

/// One flag for each policy key. With `FOR_SITE` the daemon will run the actions, so they must be on its path.
#[derive(Debug)]
pub struct PolicyFlags<const FOR_SITE: bool = false>(pub Settings);

impl<const FOR_SITE: bool> Args for PolicyFlags<FOR_SITE> {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(Key::ALL.iter().map(|&key| {
            Arg::new(key.name())
                .long(key.name())
                .short((key == Key::Timeout).then_some('t'))
                .value_name(key.value_name())
                .help(key.help())
                .help_heading("Policy")
                .allow_hyphen_values(!key.is_list())
                .action(ArgAction::Append)
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl<const FOR_SITE: bool> FromArgMatches for PolicyFlags<FOR_SITE> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self(Settings::default());
        flags.update_from_arg_matches(matches).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for &key in Key::ALL {
            let given: Vec<&String> = matches.get_many(key.name()).into_iter().flatten().collect();
            // A list adds up, and a second pattern is refused. Of anything else the last one counts.
            let values =
                if key.is_list() || key.is_pattern() { &given[..] } else { &given[given.len().saturating_sub(1)..] };
            if !values.is_empty() {
                self.0
                    .set(key, values)
                    .map_err(|cause| clap::Error::raw(ErrorKind::ValueValidation, format!("--{cause}")))?;
            }
        }
        if FOR_SITE {
            actions::check(&Policy::default().with(&self.0), &RunAs::Site)
                .map_err(|cause| clap::Error::raw(ErrorKind::ValueValidation, cause))?;
        }
        Ok(())
    }
}
