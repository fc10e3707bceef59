//! The commands that ask the daemon something and print its answer.

use std::collections::{BTreeSet, VecDeque};
use std::io::{IsTerminal, Write, stdout};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use detector_client::connection::{self, ClientError, Connection};
use detector_client::protocol::{JobRecord, RefusalKind, Reply, Request, Stacks};
use jiff::Timestamp;
use serde::Serialize;

use super::REPLY_TIMEOUT;
use super::output::{self, Palette};

const WATCH_EVERY: Duration = Duration::from_secs(1);
/// Longer than any `stack-timeout`.
const STACKS_TIMEOUT: Duration = Duration::from_mins(6);
/// How many records are held back, in case one of them is amended.
const AMENDED_WITHIN: usize = 5000;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const UNEXPECTED_REPLY: &str = "the daemon's reply makes no sense: is it another version than this program?";

/// serde escapes only the ASCII control characters, but terminals act on others too.
pub fn json_line(value: &impl Serialize) -> Result<String> {
    let line = serde_json::to_string(value)? + "\n";
    if line.bytes().all(|byte| byte < 0x7f) {
        return Ok(line);
    }
    let escape =
        |c: char| if detector_client::text::is_unprintable(c) { format!("\\u{:04x}", c as u32) } else { c.to_string() };
    Ok(line.trim_end_matches('\n').chars().map(escape).collect::<String>() + "\n")
}

pub fn say_notes(notes: &[String]) {
    for note in notes.iter() {
        crate::os::say("iostall", &detector_client::text::printable(note));
    }
}

pub fn print(text: &str) -> Result<()> {
    Ok(stdout().write_all(text.as_bytes())?)
}

pub fn status(socket: &Path, job: Option<String>, json: bool, watch: bool) -> Result<()> {
    loop {
        let Reply::Jobs { jobs, notes } =
            connection::call(socket, REPLY_TIMEOUT, &Request::Status { job: job.clone() })?
        else {
            bail!(UNEXPECTED_REPLY)
        };
        let clear = if watch && !json && stdout().is_terminal() { CLEAR_SCREEN } else { "" };
        let text = match json {
            true => json_line(&jobs)?,
            false if jobs.is_empty() && !notes.is_empty() => "No watched job was found.\n".into(),
            false => output::status(&jobs, Palette::for_stdout()),
        };
        print(&(clear.to_owned() + &text))?;
        say_notes(&notes);
        if !watch {
            return Ok(());
        }
        std::thread::sleep(WATCH_EVERY);
    }
}

pub fn events(socket: &Path, job: Option<String>, json: bool, follow: bool) -> Result<()> {
    let mut connection = Connection::open(socket, REPLY_TIMEOUT)?;
    let mut reply = connection.call(&Request::Events { job: job.clone(), follow })?;
    if job.is_some() && !follow && !json && matches!(&reply, Reply::Events { events, .. } if events.is_empty()) {
        crate::os::say("iostall", "there is no event of such a job of yours");
    }
    connection.set_timeout(Duration::ZERO)?;
    loop {
        let Reply::Events { events, notes } = reply else { bail!(UNEXPECTED_REPLY) };
        for event in &events {
            print(&if json { json_line(event)? } else { output::event(event, Palette::for_stdout()) })?;
        }
        say_notes(&notes);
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
    let palette = Palette::for_stdout();
    let (text, job, idle_seconds, stacks, has_ended) =
        match connection::call(socket, STACKS_TIMEOUT, &Request::Stacks { job: job.clone() }) {
            Ok(Reply::Stacks { job, idle_seconds, stacks }) => {
                (output::live_stacks(&job, idle_seconds, &stacks, palette), job, idle_seconds, stacks, false)
            }
            Err(ClientError::Refused(refusal)) if refusal.kind == RefusalKind::NoJob && job.is_some() => {
                match connection::call(socket, REPLY_TIMEOUT, &Request::Report { job }) {
                    Ok(Reply::Report { report }) if report.stacks != Stacks::default() => {
                        (output::last_stacks(&report, palette), report.job, report.idle_seconds, report.stacks, true)
                    }
                    _ => bail!(refusal),
                }
            }
            Ok(_) => bail!(UNEXPECTED_REPLY),
            Err(cause) => bail!(cause),
        };
    let mut fields = serde_json::to_value(&stacks)?;
    (fields["job"], fields["idle_seconds"], fields["ended"]) = (job.into(), idle_seconds.into(), has_ended.into());
    print(&if json { json_line(&fields)? } else { text })
}

pub fn history(socket: &Path, job: Option<String>, since: Option<Timestamp>, json: bool) -> Result<()> {
    let notes = if json {
        print_records(socket, job, since)?
    } else {
        let mut table = output::HistoryTable::default();
        let notes = read_history(socket, job, since, |record| {
            table.add(&record);
            Ok(())
        })?;
        print(&table.text())?;
        notes
    };
    say_notes(&notes);
    Ok(())
}

/// Prints each record as a line of JSON, and holds the newest back for their amendments. Returns as `read_history`.
fn print_records(socket: &Path, job: Option<String>, since: Option<Timestamp>) -> Result<Vec<String>> {
    let (mut held, mut out) = (VecDeque::<JobRecord>::new(), std::io::BufWriter::new(stdout()));
    let mut pass_on = |record: JobRecord| Ok(out.write_all(json_line(&record)?.as_bytes())?);
    let notes = read_history(socket, job, since, |record| {
        let earlier = record.amends.then(|| held.iter().rposition(|it| it.identity() == record.identity())).flatten();
        match earlier {
            Some(index) => held[index] = record,
            None => held.push_back(record),
        }
        let oldest = (held.len() > AMENDED_WITHIN).then(|| held.pop_front()).flatten();
        oldest.map_or(Ok(()), &mut pass_on)
    })?;
    held.into_iter().try_for_each(pass_on)?;
    out.flush()?;
    Ok(notes)
}

/// Returns why records may be missing.
pub fn read_history(
    socket: &Path,
    job: Option<String>,
    since: Option<Timestamp>,
    mut take: impl FnMut(JobRecord) -> Result<()>,
) -> Result<Vec<String>> {
    let (mut from, mut all_notes) = (None, BTreeSet::new());
    loop {
        // Each page has its own connection, which the daemon would close while a slow reader holds up the output.
        let request = Request::History { job: job.clone(), since: since.map(|it| it.to_string()), from };
        let Reply::History { records, next, notes } = connection::call(socket, REPLY_TIMEOUT, &request)? else {
            bail!(UNEXPECTED_REPLY)
        };
        records.into_iter().try_for_each(&mut take)?;
        all_notes.extend(notes);
        if next.is_none() {
            return Ok(all_notes.into_iter().collect());
        }
        from = next;
    }
}

pub fn metrics(socket: &Path) -> Result<()> {
    let Reply::Metrics { text } = connection::call(socket, REPLY_TIMEOUT, &Request::Metrics)? else {
        bail!(UNEXPECTED_REPLY)
    };
    print(&text)
}
