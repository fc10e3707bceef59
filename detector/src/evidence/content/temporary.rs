//! A temporary file has a new name each time, which would make every heartbeat through one new I/O. So the events after
//! a file's creation are held back for a moment. If it proves temporary meanwhile, they are judged without its name.

use detector_common::tap::{FILE_NAME_BYTES, Header, PATH_BYTES, record_kind};
use detector_core::MonotonicTime;

use crate::probe::name_in;

const MAX_HELD_BYTES: usize = 64 * 1024;
/// A shorter name could be any word among a program's arguments.
const SHORTEST_MASKED_NAME: usize = 6;
/// Beside `tmp`, these words in its name show that a file is temporary.
const WORDS: [&str; 5] = ["temp", "part", "partial", "new", "swp"];
const MASK: &[u8] = b"\x01";

#[derive(Default)]
pub struct Held {
    records: Vec<(Header, Vec<u8>)>,
    bytes: usize,
    files: Vec<Created>,
}

struct Created {
    name: String,
    inode: u64,
    creator: u32,
    /// That program prints the name, and nothing else.
    is_from_mktemp: bool,
    is_temporary: bool,
}

impl Held {
    /// Returns whether it has taken the record.
    pub fn add(&mut self, header: &Header, payload: &[u8]) -> bool {
        let name = name_in(&header.name);
        match header.kind {
            record_kind::CREATION => {
                let (inode, is_from_mktemp) = (header.stream, name_in(&header.comm) == "mktemp");
                self.files.push(Created { name, inode, creator: header.pid, is_from_mktemp, is_temporary: false });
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
        self.bytes > MAX_HELD_BYTES || self.files.iter().all(|file| file.is_temporary)
    }

    /// The records, in their order. Each has the payload to show, and the one to compare.
    pub fn release(&mut self) -> impl Iterator<Item = (Header, Vec<u8>, Vec<u8>)> + use<> {
        let Self { records, mut files, .. } = std::mem::take(self);
        files.retain(|file| file.is_temporary);
        records.into_iter().map(move |(mut header, payload)| {
            let compared = files.iter().fold(payload.clone(), |payload, file| file.mask(&mut header, payload));
            (header, payload, compared)
        })
    }
}

impl Created {
    /// `new_name` is empty if the file has been removed. Any other file may be a task's own, and then its name is news.
    fn note_unlinking(&mut self, new_name: &str) {
        let is_draft = !new_name.is_empty() && self.name != new_name && self.name.contains(new_name);
        let name = self.name.to_ascii_lowercase();
        let mut words = name.split(|it: char| !it.is_ascii_alphabetic());
        self.is_temporary |=
            is_draft || self.is_from_mktemp || name.contains("tmp") || words.any(|it| WORDS.contains(&it));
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
