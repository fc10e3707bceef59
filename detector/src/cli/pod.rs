//! A container starts a moment before its node's daemon hears of it, so its first requests may come too early.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use detector_client::connection::{self, ClientError, DEFAULT_SOCKET};
use detector_client::protocol::{RefusalKind, Reply, Request};

use super::REPLY_TIMEOUT;

const LONGEST_WAIT: Duration = Duration::from_mins(1);
const SPACING: Duration = Duration::from_millis(500);
const UNWATCHED: &str = "this container is not watched";

/// Outside a pod, this is a plain call.
pub fn call(socket: &Path, request: &Request) -> Result<Reply> {
    let is_in_pod = socket == DEFAULT_SOCKET && connection::is_in_pod();
    let started = Instant::now();
    loop {
        let reply = connection::call(socket, REPLY_TIMEOUT, request);
        let is_unwatched = match &reply {
            Err(ClientError::Refused(refusal)) => refusal.kind == RefusalKind::NoJob,
            other => matches!(other, Err(ClientError::NoDaemon { .. })),
        };
        match request {
            _ if !is_in_pod || !is_unwatched => return Ok(reply?),
            // No clock runs yet, so nothing is lost.
            Request::Ping { job: None } => return Ok(Reply::Done { notes: vec![format!("{UNWATCHED}, or not yet")] }),
            Request::Pause { job: None, .. } | Request::Resume { job: None, .. } | Request::Set { job: None, .. } => {
                let advice = "give its pod the annotation iostall/policy, and see that its node has a daemon";
                ensure!(started.elapsed() < LONGEST_WAIT, "{UNWATCHED}: {advice}");
                std::thread::sleep(SPACING);
            }
            _ => return Ok(reply?),
        }
    }
}
