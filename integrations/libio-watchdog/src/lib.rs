//! `libio-watchdog.so.1`. Each call makes a connection of its own and keeps nothing, so there is no state for threads
//! to share or for a fork to inherit.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use detector_client::connection::{self, ClientError, DEFAULT_SOCKET};
use detector_client::duration;
use detector_client::protocol::{RefusalKind, Reply, Request};

const SUCCESS: c_int = 0;
const NOT_RUNNING: c_int = 1;
const BAD_ARG: c_int = 2;
const ERROR: c_int = 3;

const TIMEOUT: Duration = Duration::from_secs(5);

fn ask(request: &Request) -> Result<Reply, c_int> {
    // SAFETY: libc's own lookup takes no lock that a fork could leave held. As for any C library, the host must not
    // change its environment in another thread meanwhile.
    let named = unsafe { libc::getenv(c"IOSTALL_SOCKET".as_ptr()).as_ref().map(|text| CStr::from_ptr(text)) };
    let socket =
        named.filter(|it| !it.is_empty()).map_or(OsStr::new(DEFAULT_SOCKET), |it| OsStr::from_bytes(it.to_bytes()));
    // SAFETY: the location is this thread's own, and valid for as long as it runs.
    let errno = unsafe { *libc::__errno_location() };
    let reply = std::panic::catch_unwind(|| connection::call(Path::new(socket), TIMEOUT, request));
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    reply.map_err(|_| ERROR)?.map_err(|error| match error {
        ClientError::NoDaemon { .. } => NOT_RUNNING,
        ClientError::Refused(refusal) => match refusal.kind {
            RefusalKind::NoJob => NOT_RUNNING,
            RefusalKind::Invalid | RefusalKind::Limit => BAD_ARG,
            RefusalKind::Denied | RefusalKind::Failed => ERROR,
        },
        _ => ERROR,
    })
}

/// # Safety
///
/// `seconds` is null, or points to a `double` that may be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn io_watchdog_get_timeout(seconds: *mut f64) -> c_int {
    // SAFETY: the caller's promise.
    match (ask(&Request::Timeout { seconds: None }), unsafe { seconds.as_mut() }) {
        (Err(code), _) => code,
        (Ok(_), None) => BAD_ARG,
        (Ok(Reply::Timeout { seconds }), Some(out)) => {
            *out = seconds;
            SUCCESS
        }
        (Ok(_), _) => ERROR,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn io_watchdog_set_timeout(seconds: f64) -> c_int {
    // Send an invalid value as zero, which the daemon refuses: JSON has no NaN. It is still sent, so that
    // EIOW_NOT_RUNNING takes precedence over a bad argument.
    let seconds = Some(seconds).filter(|&it| duration::from_seconds(it).is_some()).unwrap_or(0.0);
    ask(&Request::Timeout { seconds: Some(seconds) }).err().unwrap_or(SUCCESS)
}

#[unsafe(no_mangle)]
pub extern "C" fn io_watchdog_ping() -> c_int {
    ask(&Request::Ping { job: None }).err().unwrap_or(SUCCESS)
}

#[unsafe(no_mangle)]
pub extern "C" fn io_watchdog_strerror(error: c_int) -> *const c_char {
    match error {
        SUCCESS => c"Success",
        NOT_RUNNING => c"No watchdog is watching this process",
        BAD_ARG => c"The argument is invalid, or over the site's limit",
        ERROR => c"The watchdog did not answer, or refused",
        _ => c"Unknown error",
    }
    .as_ptr()
}
