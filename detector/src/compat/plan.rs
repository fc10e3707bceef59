//! Merges files, environment and options, in rising precedence, and translates the result to a policy.

use std::ffi::OsStr;
use std::time::Duration;

use anyhow::{Context, Result};
use detector_client::policy::{Key, SHORTEST_TIMEOUT, Settings};
use detector_client::text::quoted;

use super::options::{Options, variable};
use super::rcfile::{Files, parse_timeout};

/// io-watchdog's behaviour: a write by any process counts, reads do not, and nothing is killed.
const POLICY: &str = "count=write:stdout:stderr:net-send:ipc-send:ping,default-ignore=no,on-stall=report,on-repeat=ignore,\
                      on-idle=ignore,on-blocked=report,blocked-timeout=1x,warn-at=none,startup=none,launch-timeout=none,signal=none";

pub struct Plan {
    pub settings: Settings,
    /// Command lines for the shell.
    pub actions: Vec<String>,
    pub target: Option<String>,
    pub persistent: bool,
    pub verbosity: i32,
    pub watches_this_rank: bool,
}

fn number(name: &str) -> Result<Option<u32>> {
    variable(name)
        .map(|text| text.trim().parse().with_context(|| format!("{name} is {}, not a number", quoted(&text))))
        .transpose()
}

impl Plan {
    pub fn new(options: &Options, files: &Files, program: &OsStr) -> Result<Self> {
        let from_files = files.section_for(program.as_encoded_bytes());

        let timeout = match options.timeout.clone().or_else(|| variable("IO_WATCHDOG_TIMEOUT")) {
            Some(text) => parse_timeout(&text).context("the timeout")?,
            None => from_files.timeout.unwrap_or(Duration::from_hours(1)),
        };
        let target = options.target.clone().or_else(|| variable("IO_WATCHDOG_TARGET")).or(from_files.target);
        let mut settings = Settings::parse(POLICY)?;
        settings.set(Key::Timeout, &[timeout.max(SHORTEST_TIMEOUT).as_secs_f64().to_string()])?;
        settings.set(Key::Target, &[target.as_deref().unwrap_or("none")])?;

        let given = if options.action.is_empty() {
            variable("IO_WATCHDOG_ACTION").into_iter().collect()
        } else {
            options.action.clone()
        };
        let split: Vec<String> = given
            .iter()
            .flat_map(|list| list.split([',', ':']))
            .filter(|it| !it.is_empty())
            .map(String::from)
            .collect();
        let names = if split.is_empty() { from_files.actions } else { split };
        let actions = names.iter().map(|name| files.resolve_action(name)).collect::<Result<_>>()?;

        let rank = options.rank.or(number("IO_WATCHDOG_RANK")?).or(from_files.rank.filter(|_| options.for_parent));
        let own_rank = crate::scheduler::CONVENTIONS
            .task_variables()
            .map(|(rank, _)| rank)
            .find_map(|name| number(name).transpose())
            .transpose()?;
        let debug = number("IO_WATCHDOG_DEBUG").unwrap_or(Some(1)).unwrap_or(0).min(100);
        Ok(Self {
            settings,
            actions,
            target,
            persistent: options.persistent || variable("IO_WATCHDOG_PERSISTENT").is_some_and(|value| value != "0"),
            verbosity: debug as i32 + i32::from(options.verbose) - i32::from(options.quiet),
            watches_this_rank: own_rank.is_none_or(|own| own == rank.unwrap_or(0)),
        })
    }
}
