//! What keeps the node from killing: root's `disarm`, and the brake file. Each holds by itself.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use detector_client::text::printable;
use detector_core::{MonotonicTime, Restraint};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::os;

/// The file is also checked before every verdict.
const FILE_POLL: Duration = Duration::from_secs(5);

/// An order to disarm, as it is stored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Disarmament {
    since: String,
    /// RFC 3339. It is read only at a start, so a step of the wall clock arms no daemon that is running.
    until: Option<String>,
    reason: Option<String>,
}

/// Why the brake file holds the node.
#[derive(Clone, PartialEq)]
pub struct FileHold {
    pub why: String,
    /// The check has failed, so it may be that nobody has asked for this.
    is_fault: bool,
}

impl FileHold {
    fn new(path: &Path, finding: &str) -> Self {
        Self { why: format!("the brake file {} {finding}", path.display()), is_fault: false }
    }

    fn by_fault(path: &Path, cause: &str) -> Self {
        Self { is_fault: true, ..Self::new(path, &format!("cannot be checked: {cause}")) }
    }
}

pub struct Brake {
    order: Option<Disarmament>,
    order_ends: MonotonicTime,
    /// When root last armed or disarmed the node.
    pub ordered_at: MonotonicTime,
    pub file: Option<FileHold>,
    next_poll: MonotonicTime,
    /// A check that is stuck on a dead mount keeps its thread, so no second one is started.
    checking: Arc<Semaphore>,
}

impl Brake {
    pub fn new(order: Option<Disarmament>, now: MonotonicTime) -> Self {
        let until = order.as_ref().and_then(|order| order.until.as_ref()?.parse::<Timestamp>().ok());
        let left = until.map(|until| Duration::try_from(until.duration_since(Timestamp::now())).unwrap_or_default());
        let order_ends = left.map_or(MonotonicTime::NEVER, |left| now + left.min(detector_client::duration::LONGEST));
        let (order, checking) = (order.filter(|_| order_ends > now), Arc::new(Semaphore::new(1)));
        Self { order, order_ends, ordered_at: MonotonicTime::default(), file: None, next_poll: now, checking }
    }

    pub fn is_on(&self) -> bool {
        self.order.is_some() || self.file.is_some()
    }

    pub fn order(&self) -> Option<&Disarmament> {
        self.order.as_ref()
    }

    /// Returns false if an earlier order lasts longer. That one stays: only `arm` may bring a kill nearer.
    pub fn disarm(&mut self, length: Option<Duration>, reason: Option<String>, now: MonotonicTime) -> bool {
        self.ordered_at = now;
        let ends = length.map_or(MonotonicTime::NEVER, |length| now + length);
        if self.order.is_some() && self.order_ends > ends {
            return false;
        }
        let until = length.map(|length| format!("{:.3}", Timestamp::now() + length));
        let reason = reason.or(self.order.take().and_then(|earlier| earlier.reason));
        self.order = Some(Disarmament { since: os::timestamp(), until, reason });
        self.order_ends = ends;
        true
    }

    pub fn arm(&mut self, now: MonotonicTime) {
        self.order = None;
        self.ordered_at = now;
    }

    /// Returns whether the order has just run out.
    pub fn expire(&mut self, now: MonotonicTime) -> bool {
        self.order.take_if(|_| now >= self.order_ends).is_some()
    }

    /// Returns whether the file is due for a check, and plans the next.
    pub fn poll(&mut self, has_file: bool, now: MonotonicTime) -> bool {
        let is_due = now >= self.next_poll;
        if is_due {
            self.next_poll = if has_file { now + FILE_POLL } else { MonotonicTime::NEVER };
        }
        is_due && has_file
    }

    pub fn use_another_file(&mut self, path: Option<&Path>, now: MonotonicTime) {
        self.file = path.map(|path| FileHold::new(path, "has not been checked yet"));
        self.next_poll = now;
    }

    /// When `expire` or `poll` next has something to say.
    pub fn next_due(&self) -> MonotonicTime {
        if self.order.is_some() { self.next_poll.min(self.order_ends) } else { self.next_poll }
    }

    /// Gives why the file holds the node, if it does.
    pub fn check_file(&self, path: PathBuf, timeout: Duration) -> impl Future<Output = Option<FileHold>> + use<> {
        let checking = self.checking.clone();
        async move {
            let check = async {
                let (turn, path) = (checking.acquire_owned().await, path.clone());
                tokio::task::spawn_blocking(move || (exists(&path), turn)).await.expect("a panic ends the daemon").0
            };
            match tokio::time::timeout(timeout, check).await {
                Ok(Ok(false)) => None,
                Ok(Ok(true)) => Some(FileHold::new(&path, "exists")),
                Ok(Err(cause)) => Some(FileHold::by_fault(&path, &cause.to_string())),
                Err(_) => Some(FileHold::by_fault(&path, "its file system does not answer")),
            }
        }
    }

    /// A file that cannot be checked holds the node without anybody having asked for that.
    pub fn problem(&self) -> Option<String> {
        self.file.as_ref().filter(|hold| hold.is_fault).map(|hold| printable(&hold.why))
    }

    /// `None` if the brake is off.
    pub fn describe(&self) -> Option<String> {
        self.particulars().or_else(|| self.order.as_ref().map(|_| "until `iostall arm`".into()))
    }

    /// Adds to the explanation of a restraint, if that is this brake.
    pub fn annotate(&self, restraint: Restraint, explanation: String) -> String {
        match self.particulars().filter(|_| restraint == Restraint::Disarmed) {
            Some(particulars) => format!("{explanation} ({particulars})"),
            None => explanation,
        }
    }

    fn particulars(&self) -> Option<String> {
        let Disarmament { until, reason, .. } = self.order.clone().unwrap_or_default();
        let until = until.and_then(|it| it.parse::<Timestamp>().ok());
        let until = until.map(|it| format!("until {}", it.strftime("%Y-%m-%d %H:%M UTC")));
        let parts: Vec<String> =
            [reason, until, self.file.clone().map(|hold| hold.why)].into_iter().flatten().collect();
        (!parts.is_empty()).then(|| printable(&parts.join(", ")))
    }
}

/// A missing folder is an error: its file system may not be mounted.
fn exists(path: &Path) -> io::Result<bool> {
    // Opening the folder makes NFS ask the server, where it would otherwise remember that the file was missing.
    let folder = File::open(path.parent().unwrap_or(path));
    let _open = folder.map_err(|cause| io::Error::other(format!("its folder does not open: {cause}")))?;
    match path.symlink_metadata() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
        found => found.map(|_| true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_order_may_lengthen_the_first_and_never_shortens_it() {
        let (now, hour) = (MonotonicTime(1), Duration::from_hours(1));
        let mut brake = Brake::new(None, now);
        assert!(brake.disarm(Some(hour), Some("storage".into()), now) && brake.disarm(Some(3 * hour), None, now));
        assert!(!brake.disarm(Some(hour), None, now) && !brake.expire(now + 2 * hour));
        assert!(brake.describe().unwrap().starts_with("storage, until "));

        let mut restarted = Brake::new(brake.order().cloned(), now);
        assert!(!restarted.expire(now + 2 * hour) && restarted.expire(now + 3 * hour) && !restarted.is_on());
        assert!(
            brake.disarm(None, None, now) && !brake.disarm(Some(hour), None, now) && !brake.expire(now + 99 * hour)
        );
    }
}
