//! Rejects a mistyped action up front. Otherwise the mistake would show only when the job is being killed.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use detector_client::policy::Policy;
use detector_client::text::{nearest, quoted};

use super::{RunAs, STACKS};
use crate::os::{self, is_executable};

/// An action with any of these characters is a shell command line, and is not checked.
const SHELL_SYNTAX: &str = " \t\n|&;<>()$`\\\"'*?[#~=";

pub fn check(policy: &Policy, run_as: &RunAs) -> Result<()> {
    policy
        .action
        .iter()
        .chain(&policy.on_warn)
        .filter(|action| *action != STACKS)
        .try_for_each(|action| check_program(action, run_as))
}

pub fn check_program(action: &str, run_as: &RunAs) -> Result<()> {
    let (folder, search_path) = match run_as {
        RunAs::Site => (Path::new("/"), os::SYSTEM_PATH.into()),
        RunAs::User(_) => (Path::new("."), std::env::var_os("PATH").unwrap_or_else(|| os::SYSTEM_PATH.into())),
    };
    let (shown, file) = (quoted(action), folder.join(action));
    if action.contains('/') && file.exists() {
        ensure!(is_executable(&file), "the action {shown} is not an executable file: see chmod +x");
        return Ok(());
    }
    if action.contains(|character| SHELL_SYNTAX.contains(character)) {
        return Ok(());
    }
    if action.contains('/') {
        let advice = if matches!(run_as, RunAs::Site) { "give its full path" } else { "check its path" };
        bail!("the action {shown} does not exist: {advice}");
    }
    let holds_it = |dir: PathBuf| is_executable(&folder.join(dir).join(action));
    // Where /bin/sh is bash, it also runs a function that was exported.
    let is_function = matches!(run_as, RunAs::User(_)) && std::env::var_os(format!("BASH_FUNC_{action}%%")).is_some();
    if is_function || std::env::split_paths(&search_path).any(holds_it) {
        return Ok(());
    }
    let advice = match run_as {
        _ if nearest(action, [STACKS]).is_some() => format!("did you mean {STACKS}?"),
        RunAs::User(_) if file.is_file() => format!("write {}", quoted(&format!("./{action}"))),
        _ => "give its full path".into(),
    };
    bail!("the action {shown} is neither built in nor a program on the PATH: {advice}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_can_run_passes() {
        let actions = ["stacks", "true", "/bin/sh", "mail -s hung ann", "$HOME/save", "date>log"].map(String::from);
        let policy = Policy { action: actions.into(), ..Policy::default() };
        check(&policy, &RunAs::Site).unwrap();
        check(&policy, &RunAs::User(Vec::new())).unwrap();
    }

    #[test]
    fn what_cannot_run_is_refused_with_advice() {
        let mistakes = [
            ("stakcs", "did you mean stacks?"),
            ("Stack", "did you mean stacks?"),
            ("no-such-program", "on the PATH: give its full path"),
            ("./save", "does not exist: give its full path"),
            ("/etc/passwd", "chmod +x"),
            ("/etc", "not an executable file"),
        ];
        for (action, advice) in mistakes {
            let policy = Policy { action: vec!["true".into()], on_warn: vec![action.into()], ..Policy::default() };
            let error = check(&policy, &RunAs::Site).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
