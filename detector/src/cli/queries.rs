//! The commands that ask the daemon something and print its answer.

use std::io::{IsTerminal, Write, stdout};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use detector_client::connection::{self, Connection};
use detector_client::protocol::{Reply, Request};
use serde::Serialize;

use super::REPLY_TIMEOUT;
use super::output::{self, Palette};

const WATCH_EVERY: Duration = Duration::from_secs(1);
/// Longer than any `stack-timeout`.
const STACKS_TIMEOUT: Duration = Duration::from_mins(6);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const UNEXPECTED_REPLY: &str = "the daemon's reply makes no sense: is it another version than this program?";

/// serde escapes only the ASCII control characters, but terminals act on others too.
fn json_line(value: &impl Serialize) -> Result<String> {
    let escape =
        |c: char| if detector_client::text::is_unprintable(c) { format!("\\u{:04x}", c as u32) } else { c.to_string() };
    Ok(serde_json::to_string(value)?.chars().map(escape).collect::<String>() + "\n")
}

fn print(text: &str) -> Result<()> {
    Ok(stdout().write_all(text.as_bytes())?)
}

pub fn status(socket: &Path, job: Option<String>, json: bool, watch: bool) -> Result<()> {
    loop {
        let Reply::Jobs { jobs } = connection::call(socket, REPLY_TIMEOUT, &Request::Status { job: job.clone() })?
        else {
            bail!(UNEXPECTED_REPLY)
        };
        let clear = if watch && !json && stdout().is_terminal() { CLEAR_SCREEN } else { "" };
        print(
            &(clear.to_owned() + &if json { json_line(&jobs)? } else { output::status(&jobs, Palette::for_stdout()) }),
        )?;
        if !watch {
            return Ok(());
        }
        std::thread::sleep(WATCH_EVERY);
    }
}

pub fn events(socket: &Path, job: Option<String>, json: bool, follow: bool) -> Result<()> {
    let mut connection = Connection::open(socket, REPLY_TIMEOUT)?;
    let mut reply = connection.call(&Request::Events { job, follow })?;
    connection.set_timeout(Duration::ZERO)?;
    loop {
        let Reply::Events { events } = reply else { bail!(UNEXPECTED_REPLY) };
        for event in &events {
            print(&if json { json_line(event)? } else { output::event(event, Palette::for_stdout()) })?;
        }
        if !follow {
            return Ok(());
        }
        reply = connection.receive()?;
    }
}

pub fn report(socket: &Path, job: Option<String>, json: bool) -> Result<()> {
    let Reply::Report { report } = connection::call(socket, REPLY_TIMEOUT, &Request::Report { job })? else {
        bail!(UNEXPECTED_REPLY)
    };
    print(&if json { json_line(&report)? } else { output::report(&report, Palette::for_stdout()) })
}

pub fn stacks(socket: &Path, job: Option<String>, json: bool) -> Result<()> {
    let Reply::Stacks { job, idle_seconds, stacks } =
        connection::call(socket, STACKS_TIMEOUT, &Request::Stacks { job })?
    else {
        bail!(UNEXPECTED_REPLY)
    };
    if json {
        let mut fields = serde_json::to_value(&stacks)?;
        (fields["job"], fields["idle_seconds"]) = (job.into(), idle_seconds.into());
        return print(&json_line(&fields)?);
    }
    print(&output::live_stacks(&job, idle_seconds, &stacks, Palette::for_stdout()))
}

pub fn history(socket: &Path, job: Option<String>, json: bool) -> Result<()> {
    let Reply::Events { events } = connection::call(socket, REPLY_TIMEOUT, &Request::Events { job, follow: false })?
    else {
        bail!(UNEXPECTED_REPLY)
    };
    let records: Vec<_> = events.into_iter().filter_map(output::Record::of).collect();
    if json {
        return records.iter().try_for_each(|record| print(&json_line(record)?));
    }
    print(&output::history(&records))
}

pub fn metrics(socket: &Path) -> Result<()> {
    let Reply::Metrics { text } = connection::call(socket, REPLY_TIMEOUT, &Request::Metrics)? else {
        bail!(UNEXPECTED_REPLY)
    };
    print(&text)
}
