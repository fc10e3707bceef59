//! `arm` and `disarm`.

use detector_client::duration;
use detector_client::protocol::RefusalKind;

use super::once_stored;
use crate::caller::{Caller, Handled};
use crate::daemon::supervisor::Supervisor;
use crate::os;

const MAX_REASON_CHARACTERS: usize = 200;

pub fn arm(daemon: &mut Supervisor, caller: &Caller) -> Handled {
    caller.require_root()?;
    daemon.resources.brake.arm(os::now());
    daemon.order_changed("root has armed the daemon");
    let in_dry_run = daemon.resources.config.dry_run.then(|| "the daemon is still in a dry run".into());
    let held = daemon.resources.brake.file.as_ref().map(|hold| format!("nothing is killed yet, because {}", hold.why));
    Ok(once_stored(daemon, in_dry_run.into_iter().chain(held).collect()))
}

pub fn disarm(daemon: &mut Supervisor, caller: &Caller, seconds: Option<f64>, reason: Option<String>) -> Handled {
    caller.require_root()?;
    let invalid = || RefusalKind::Invalid.because("--for takes more than 0 seconds, and at most 365 days");
    let parse = |seconds| duration::from_seconds(seconds).filter(|it| !it.is_zero()).ok_or_else(invalid);
    let length = seconds.map(parse).transpose()?;
    // A long reason is no cause to leave the node armed.
    let mut notes = Vec::new();
    let reason = reason.filter(|it| !it.trim().is_empty()).map(|whole| {
        let cut: String = whole.chars().take(MAX_REASON_CHARACTERS).collect();
        if cut != whole {
            notes.push(format!("the reason is cut to {MAX_REASON_CHARACTERS} characters"));
        }
        cut
    });
    if !daemon.resources.brake.disarm(length, reason, os::now()) {
        notes.push("it was already disarmed for longer, and stays so".into());
    }
    daemon.order_changed("root has disarmed the daemon");
    Ok(once_stored(daemon, notes))
}
