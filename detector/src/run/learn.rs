//! `run --learn`: a trial that kills nothing, and ends with the flags to use.

use std::time::Duration;

use detector_client::duration::{format, format_seconds};
use detector_client::policy::{Key, Settings};
use detector_client::protocol::JobStatus;

use super::signals::Exit;
use crate::explain::suggested_timeout;

/// Whether the gaps depend on flags that the advice does not repeat.
pub fn changes_progress(settings: &Settings) -> bool {
    [Key::Count, Key::Ignore, Key::Target, Key::Progress].into_iter().any(|key| settings.has(key))
}

pub fn advice(status: Option<&JobStatus>, exit: &Exit, has_own_progress: bool) -> Vec<String> {
    let Some(status) = status else { return vec!["nothing was learnt, because the daemon does not answer".into()] };
    let suggested = |seconds| format(suggested_timeout(Duration::try_from_secs_f64(seconds).unwrap_or_default()));
    let (finding, flags) = match status.slow_start {
        Some(start) => {
            let (took, gap) = (start.seconds, start.longest_gap_since_seconds);
            let finding = format!(
                "its start took {}, and its longest gap after that was {}",
                format_seconds(took),
                format_seconds(gap)
            );
            (finding, vec![("timeout", suggested(gap)), ("startup", suggested(took))])
        }
        None => {
            let finding =
                format!("its longest gap was {}", format_seconds(status.longest_gap_seconds.max(status.idle_seconds)));
            (finding, vec![("timeout", format_seconds(status.suggested_timeout_seconds))])
        }
    };
    let written =
        |form: fn(&(&str, String)) -> String, between| flags.iter().map(form).collect::<Vec<_>>().join(between);
    let mut lines = vec![
        finding,
        format!("use: iostall run {} -- ...", written(|(key, value)| format!("--{key} {value}"), " ")),
        format!("or:  sbatch --comment=\"iostall:{}\" ...", written(|(key, value)| format!("{key}={value}"), ",")),
    ];
    if has_own_progress {
        lines.push("add this run's --count, --ignore, --target and --progress, too".into());
    }
    if exit.status() != 0 {
        lines.push("the command has failed, so a whole run may have longer gaps".into());
    }
    lines
}
