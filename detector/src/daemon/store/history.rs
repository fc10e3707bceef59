//! The records of ended jobs, in numbered files of JSON Lines. Only whole files are ever dropped.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use detector_client::protocol::{Event, JobRecord, Reply};
use jiff::Timestamp;

use crate::cluster::short_host_name;
use crate::records::{append_line, write_atomically};

pub const HISTORY: &str = "history";
const RECORDS_PER_FILE: usize = 5000;
/// This many full files are always kept. Older ones stay for `KEPT_FOR`, up to `MAX_FILES`.
const KEPT_FILES: usize = 20;
const KEPT_FOR: Duration = Duration::from_hours(30 * 24);
const MAX_FILES: usize = 80;
const PAGE_BYTES: usize = 64 << 10;
/// So that a page comes in good time even if few records are selected.
const SEARCHED_BYTES: usize = 8 << 20;

pub struct Selection {
    pub uid: u32,
    pub job: Option<String>,
    pub since: Option<Timestamp>,
}

impl Selection {
    fn takes(&self, record: &JobRecord) -> bool {
        (self.uid == 0 || self.uid == record.uid)
            && self.job.as_ref().is_none_or(|job| record.answers_to(job))
            && self.since.is_none_or(|since| !record.time.parse().is_ok_and(|time: Timestamp| time < since))
    }
}

pub fn encode(record: &JobRecord) -> Vec<u8> {
    (serde_json::json!(record).to_string() + "\n").into()
}

fn file_in(dir: &Path, number: u32) -> PathBuf {
    dir.join(format!("{number:08}.jsonl"))
}

/// Oldest first.
fn numbers_in(dir: &Path) -> io::Result<Vec<u32>> {
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok();
    let mut numbers: Vec<u32> = fs::read_dir(dir)?.flatten().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

pub struct Appender {
    dir: PathBuf,
    /// What a history that does not exist yet is to begin with.
    first_lines: Option<Vec<u8>>,
    newest: u32,
    lines: usize,
}

impl Appender {
    /// Without a history, plans one from what the events say of ended jobs. It writes nothing: the disk may be full.
    pub fn open(state_dir: &Path, events: &[Event]) -> Self {
        let dir = state_dir.join(HISTORY);
        let migrated = || events.iter().filter_map(record_of).flat_map(|record| encode(&record)).collect();
        let newest = numbers_in(&dir).unwrap_or_default().pop().unwrap_or(0);
        let lines = File::open(file_in(&dir, newest)).map(|file| BufReader::new(file).split(b'\n'));
        let lines = lines.map_or(0, |lines| lines.map_while(Result::ok).count());
        Self { first_lines: (!dir.exists()).then(migrated), dir, newest, lines }
    }

    /// Must have worked before the first `append`.
    pub fn begin(&mut self) -> io::Result<()> {
        let Some(lines) = &self.first_lines else { return Ok(()) };
        let unfinished = self.dir.with_extension("new");
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&unfinished)?;
        write_atomically(&file_in(&unfinished, 0), lines, false)?;
        fs::rename(&unfinished, &self.dir).map(|()| self.first_lines = None)
    }

    pub fn append(&mut self, line: &[u8]) -> io::Result<()> {
        if self.lines >= RECORDS_PER_FILE {
            prune(&self.dir, SystemTime::now())?;
            self.newest += 1;
            self.lines = 0;
        }
        append_line(&file_in(&self.dir, self.newest), line).map(|()| self.lines += 1)
    }
}

/// The first release kept only an event of a job's end.
fn record_of(event: &Event) -> Option<JobRecord> {
    let (node, ending) = (short_host_name(), event.ending.as_deref());
    Some(JobRecord {
        format: JobRecord::FORMAT,
        time: event.time.clone(),
        job: event.job.clone(),
        name: event.name.clone(),
        run: format!("{node}:{}:{}", event.job, event.time),
        node,
        leads: true,
        uid: event.uid,
        node_count: 1,
        command: ending.and_then(|it| it.command.clone()),
        end: ending.map_or(&event.reason, |it| &it.end).clone(),
        exit_status: ending.and_then(|it| it.exit_status),
        run_seconds: ending.and_then(|it| it.run_seconds),
        longest_gap_seconds: event.longest_gap_seconds?,
        suggested_timeout_seconds: event.suggested_timeout_seconds?,
        ..JobRecord::default()
    })
}

fn prune(dir: &Path, now: SystemTime) -> io::Result<()> {
    for (newer, number) in numbers_in(dir)?.into_iter().rev().enumerate().skip(KEPT_FILES) {
        let path = file_in(dir, number);
        if newer >= MAX_FILES || path.metadata()?.modified()? + KEPT_FOR < now {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// A position is a file's number and an offset in it.
pub fn read_page(dir: &Path, selection: &Selection, from: u64) -> io::Result<Reply> {
    let (mut records, mut line, mut taken, mut searched, mut unreadable) = (Vec::new(), Vec::new(), 0, 0, 0);
    let mut next = None;
    'files: for number in numbers_in(dir)?.into_iter().map(u64::from).filter(|number| *number >= from >> 32) {
        let mut file = match File::open(file_in(dir, number as u32)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            opened => BufReader::new(opened?),
        };
        let modified = Timestamp::try_from(file.get_ref().metadata()?.modified()?).ok();
        if selection.since.zip(modified).is_some_and(|(since, modified)| modified + Duration::from_secs(1) < since) {
            continue;
        }
        let mut position = from.max(number << 32);
        file.seek(SeekFrom::Start(position - (number << 32)))?;
        loop {
            if taken >= PAGE_BYTES || searched >= SEARCHED_BYTES {
                next = Some(position);
                break 'files;
            }
            line.clear();
            file.read_until(b'\n', &mut line)?;
            // A line without an end is still being written.
            if !line.ends_with(b"\n") {
                break;
            }
            position += line.len() as u64;
            searched += line.len();
            match serde_json::from_slice::<JobRecord>(&line).ok().filter(|it| it.format == JobRecord::FORMAT) {
                Some(record) if selection.takes(&record) => {
                    taken += line.len();
                    records.push(record);
                }
                Some(_) => {}
                None => unreadable += 1,
            }
        }
    }
    let note = (unreadable > 0).then(|| "some records are damaged or from a newer release, and are left out".into());
    Ok(Reply::History { records, next, notes: Vec::from_iter(note) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_give_each_of_a_users_records_once_across_files_and_restarts() {
        let dir = tempfile::tempdir().unwrap();
        for jobs in [0..4000, 4000..11_000] {
            let mut appender = Appender::open(dir.path(), &[]);
            appender.begin().unwrap();
            for job in jobs {
                let record = JobRecord { format: 1, job: job.to_string(), uid: 1 + job % 2, ..JobRecord::default() };
                appender.append(&encode(&record)).unwrap();
            }
            appender.append(b"{\"format\": 1, \"jo").unwrap();
        }
        let (history, selection) = (dir.path().join(HISTORY), Selection { uid: 1, job: None, since: None });
        let (mut from, mut jobs, mut noted) = (Some(0), Vec::new(), 0);
        while let Some(Reply::History { records, next, notes }) =
            from.map(|it| read_page(&history, &selection, it).unwrap())
        {
            jobs.extend(records.iter().map(|record| record.job.parse::<u32>().unwrap()));
            from = next;
            noted += notes.len();
        }
        assert_eq!((jobs, noted), ((0..11_000).step_by(2).collect(), 1));
        assert_eq!(numbers_in(&history).unwrap(), [0, 1, 2]);
    }

    #[test]
    fn pruning_keeps_a_hundred_thousand_records_and_thirty_days_as_far_as_they_fit() {
        let left_of = |files: u32, days: u64| {
            let dir = tempfile::tempdir().unwrap();
            for number in 0..files {
                fs::write(file_in(dir.path(), number), "").unwrap();
            }
            prune(dir.path(), SystemTime::now() + Duration::from_hours(24 * days)).unwrap();
            numbers_in(dir.path()).unwrap()
        };
        assert_eq!([left_of(30, 29), left_of(30, 31), left_of(90, 0)], [0..30, 10..30, 10..90].map(Vec::from_iter));
    }
}
