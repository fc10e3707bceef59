//! A temporary file has a new name each time, which would make every heartbeat through one new I/O. So the events after
//! a file's creation are held back for a moment. If it proves temporary meanwhile, they are judged without its name.
//!
//! On a slow file system or a crowded node, a moment is too short. So a file that is named like the last temporary one is
//! presumed to be another, and counts as new only once it has stayed.

use std::time::Duration;

use detector_common::tap::{FILE_NAME_BYTES, Header, PATH_BYTES, record_kind};
use detector_core::MonotonicTime;

use crate::probe::name_in;

const MAX_HELD_BYTES: usize = 64 * 1024;
/// A shorter name could be any word among a program's arguments.
const SHORTEST_MASKED_NAME: usize = 6;
/// Beside `tmp`, these words in its name show that a file is temporary.
const WORDS: [&str; 5] = ["temp", "part", "partial", "new", "swp"];
const MASK: &[u8] = b"\x01";
const LONGEST_PRESUMPTION: Duration = Duration::from_secs(10);
/// Two temporary files of one program have at least this much of their names' start in common.
const COMMON_CHARACTERS: usize = 3;

#[derive(Default)]
pub struct Held {
    records: Vec<(Header, Vec<u8>)>,
    bytes: usize,
    files: Vec<Created>,
    last_temporary: Option<Created>,
}

#[derive(Clone)]
struct Created {
    name: String,
    at: MonotonicTime,
    /// Empty unless it has been renamed.
    new_name: String,
    inode: u64,
    creator: u32,
    /// That program prints the name, and nothing else.
    is_from_mktemp: bool,
    is_temporary: bool,
    is_presumed_temporary: bool,
}

impl Held {
    /// To be asked before `add`. Returns whether the record shows that a file has stayed against the presumption.
    pub fn ends_presumption(&mut self, header: &Header) -> bool {
        let has_stayed = |file: &mut Created| {
            let has_successor = header.kind == record_kind::CREATION && name_in(&header.name) != file.name;
            file.is_presumed_temporary && (has_successor || MonotonicTime(header.ns) > file.at + LONGEST_PRESUMPTION)
        };
        let is_refuted = self.files.extract_if(.., has_stayed).count() > 0;
        if is_refuted {
            self.last_temporary = None;
        }
        is_refuted
    }

    /// Returns whether it has taken the record.
    pub fn add(&mut self, header: &Header, payload: &[u8]) -> bool {
        let name = name_in(&header.name);
        match header.kind {
            record_kind::CREATION => {
                let mut file = Created::new(header);
                file.is_presumed_temporary =
                    self.files.is_empty() && self.last_temporary.as_ref().is_some_and(|last| file.is_named_like(last));
                self.files.push(file);
            }
            _ if self.files.is_empty() => return false,
            record_kind::UNLINKING => self.note_unlinking(|file| file.name == name, ""),
            record_kind::RENAMING => self.note_unlinking(|file| file.inode == header.stream, &name),
            record_kind::UNLINKING_PATHS => {
                let (path, new_path) = (name_in(payload), name_in(payload.get(PATH_BYTES..).unwrap_or_default()));
                self.note_unlinking(|file| file.is_at(&path), base_name(&new_path));
            }
            _ => {}
        }
        self.bytes += size_of::<Header>() + payload.len();
        self.records.push((*header, payload.into()));
        true
    }

    fn note_unlinking(&mut self, is_it: impl Fn(&Created) -> bool, new_name: &str) {
        self.files.iter_mut().filter(|file| is_it(file)).for_each(|file| file.note_unlinking(new_name));
    }

    /// When the oldest record was made. `None` if it holds none.
    pub fn since(&self) -> Option<MonotonicTime> {
        self.records.first().map(|(header, _)| MonotonicTime(header.ns))
    }

    /// Whether waiting longer would tell nothing more, or take too much room.
    pub fn is_due(&self) -> bool {
        self.bytes > MAX_HELD_BYTES || self.files.iter().all(Created::is_masked)
    }

    /// The records, in their order. Each has the payload to show, and the one to compare.
    pub fn release(&mut self) -> impl Iterator<Item = (Header, Vec<u8>, Vec<u8>)> + use<> {
        let Self { records, mut files, last_temporary, .. } = std::mem::take(self);
        files.retain(Created::is_masked);
        self.last_temporary = files.iter().rfind(|file| file.is_temporary).cloned().or(last_temporary);
        self.files = files.iter().filter(|file| !file.is_temporary).cloned().collect();
        records.into_iter().map(move |(mut header, payload)| {
            let compared = files.iter().fold(payload.clone(), |payload, file| file.mask(&mut header, payload));
            (header, payload, compared)
        })
    }
}

impl Created {
    fn new(header: &Header) -> Self {
        Self {
            name: name_in(&header.name),
            at: MonotonicTime(header.ns),
            new_name: String::new(),
            inode: header.stream,
            creator: header.pid,
            is_from_mktemp: name_in(&header.comm) == "mktemp",
            is_temporary: false,
            is_presumed_temporary: false,
        }
    }

    fn is_masked(&self) -> bool {
        self.is_temporary || self.is_presumed_temporary
    }

    fn is_named_like(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|file| file.name.chars().take(COMMON_CHARACTERS));
        own.eq(others) && self.has_temporary_name(&other.new_name)
    }

    /// `new_name` is empty if the file has been removed.
    fn note_unlinking(&mut self, new_name: &str) {
        self.is_temporary |= self.has_temporary_name(new_name);
        self.is_presumed_temporary &= !self.is_temporary;
        self.new_name = new_name.into();
    }

    /// Any other file may be a task's own, and then its name is news.
    fn has_temporary_name(&self, new_name: &str) -> bool {
        let is_draft = !new_name.is_empty() && self.name != new_name && self.name.contains(new_name);
        let name = self.name.to_ascii_lowercase();
        let mut words = name.split(|it: char| !it.is_ascii_alphabetic());
        is_draft || self.is_from_mktemp || name.contains("tmp") || words.any(|it| WORDS.contains(&it))
    }

    /// A record has only the start of a long name.
    fn is_at(&self, path: &str) -> bool {
        let name = base_name(path);
        name == self.name || (self.name.len() >= FILE_NAME_BYTES - 1 && name.starts_with(&self.name))
    }

    /// `None` for the path of another file.
    fn masked(&self, path: &[u8]) -> Option<Vec<u8>> {
        let path = String::from_utf8_lossy(path);
        let path = Some(path.trim_end()).filter(|path| self.is_at(path))?;
        Some([&path.as_bytes()[..path.len() - base_name(path).len()], MASK].concat())
    }

    /// Returns the payload without the file's name. Its content, and the name that it ends up with, still count.
    fn mask(&self, header: &mut Header, payload: Vec<u8>) -> Vec<u8> {
        let is_long = self.name.len() >= SHORTEST_MASKED_NAME;
        match header.kind {
            record_kind::PATHS | record_kind::UNLINKING_PATHS | record_kind::LOOKUP => {
                let Some(mut first) = self.masked(name_in(&payload).as_bytes()) else { return payload };
                if header.kind == record_kind::LOOKUP {
                    header.identity = 0;
                }
                first.resize(PATH_BYTES, 0);
                [&first, payload.get(PATH_BYTES..).unwrap_or_default()].concat()
            }
            record_kind::EXEC if is_long => {
                let words =
                    payload.split(|&byte| byte == 0).map(|word| self.masked(word).unwrap_or_else(|| word.into()));
                words.collect::<Vec<_>>().join(&0)
            }
            // A copy or a read says by its identity what it has moved.
            kind if name_in(&header.name) == self.name && header.bytes == 0 && kind != record_kind::RENAMING => {
                header.identity = 0;
                payload
            }
            record_kind::TEXT if self.is_from_mktemp && header.pid == self.creator => b"\n".into(),
            _ => payload,
        }
    }
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
