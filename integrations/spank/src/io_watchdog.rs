//! `srun --io-watchdog[=ARG,...]`: translates the arguments, and lets the `io-watchdog` program do the rest.

use std::process::{Command, Stdio};

use detector_client::connection::SOCKET_VARIABLE;
use detector_client::duration;
use detector_client::text::quoted;

use crate::State;
use crate::spank::Spank;

pub const HELP: &str = "\
--io-watchdog[=ARG,...] runs actions if a task stops writing. It kills nothing by itself.

  timeout=N[smhd]   Time without a write [default: 1h]
  action=A[:B...]   The actions to run; io-watchdog --list-actions shows them
  rank=N            The task to watch [default: 0]
  target=GLOB       Watch only the processes with this program name
  conf=FILE         Read this instead of ~/.io-watchdogrc
  persist           Keep watching, and fire again after each further timeout
  exact             Has no effect: the timeout is always exact
  debug=N           Say more
";

fn flags(text: &str) -> Result<Vec<String>, String> {
    let flag = |argument: &str| {
        let number =
            |value: &str| value.parse::<u32>().map_err(|_| format!("{} needs a whole number", quoted(argument)));
        Ok(match argument.split_once('=').unwrap_or((argument, "")) {
            ("timeout", value) => {
                duration::parse(value).map(|_| format!("--timeout={value}")).map_err(|it| it.to_string())?
            }
            ("rank", value) => format!("--rank={}", number(value)?),
            ("debug", value) => match if value.is_empty() { 1 } else { number(value)?.min(9) } {
                0 => "--method=exact".into(),
                level => format!("-{}", "v".repeat(level as usize)),
            },
            ("action", value) if !value.is_empty() => format!("--action={value}"),
            ("target", value) if !value.is_empty() => format!("--target={value}"),
            ("conf", value) if !value.is_empty() => format!("--config={value}"),
            ("exact" | "exact-timeout", "") => "--method=exact".into(),
            ("persist" | "persistent", "") => "--persistent".into(),
            _ => {
                return Err(format!(
                    "{} is not an argument of --io-watchdog: see --io-watchdog=help",
                    quoted(argument)
                ));
            }
        })
    };
    text.split(',').filter(|argument| !argument.is_empty()).map(flag).collect()
}

fn program(state: &State) -> Command {
    let mut command = Command::new(state.argument("io-watchdog").unwrap_or("/usr/bin/io-watchdog"));
    command.stdin(Stdio::null()).stderr(Stdio::inherit());
    command
}

/// At submission. Actions and files are checked too, if the program is installed on this host.
pub fn check(state: &State, text: &str) -> Result<(), String> {
    match program(state).args(flags(text)?).args(["--x-check", "--", "srun"]).status() {
        Ok(status) if !status.success() => Err("--io-watchdog is refused".into()),
        _ => Ok(()),
    }
}

pub fn watch_task(state: &State, spank: Spank, text: &str) -> Result<(), String> {
    let environment = spank.environment();
    let mut command = program(state);
    command
        .env_clear()
        .envs(environment.iter().filter_map(|pair| pair.split_once('=')))
        .env(SOCKET_VARIABLE, state.socket(spank));
    command.args(flags(text)?).args(["--x-for-parent", "--"]).arg(spank.program().unwrap_or_default());
    let output =
        command.output().map_err(|cause| format!("this task is not watched: cannot start io-watchdog: {cause}"))?;
    if !output.status.success() {
        return Err("this task is not watched".into());
    }
    for (name, value) in String::from_utf8_lossy(&output.stdout).lines().filter_map(|line| line.split_once('=')) {
        spank.set_variable(name, value, true);
    }
    Ok(())
}
