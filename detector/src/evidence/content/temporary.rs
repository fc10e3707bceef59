//! A temporary file has a new name each time, which would make every heartbeat through one new I/O. So the events after
//! a file's creation are held back for a moment. If the file loses its name meanwhile, they are judged without that name.

use detector_common::tap::{Header, PATH_BYTES, record_kind};
use detector_core::MonotonicTime;

use crate::probe::name_in;

const MAX_HELD_BYTES: usize = 64 * 1024;
/// A shorter name could be any word among a program's arguments.
const SHORTEST_MASKED_NAME: usize = 6;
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
    is_temporary: bool,
}

impl Held {
    /// Returns whether it has taken the record.
    pub fn add(&mut self, header: &Header, payload: &[u8]) -> bool {
        let name = name_in(&header.name);
        match header.kind {
            record_kind::CREATION => {
                self.files.push(Created { name, inode: header.stream, creator: header.pid, is_temporary: false });
            }
            _ if self.files.is_empty() => return false,
            record_kind::UNLINKING => self.mark(|file| file.name == name || file.inode == header.stream),
            record_kind::UNLINKING_PATHS => {
                let path = name_in(payload);
                self.mark(|file| is_named(&path, file));
            }
            _ => {}
        }
        self.bytes += size_of::<Header>() + payload.len();
        self.records.push((*header, payload.into()));
        true
    }

    fn mark(&mut self, is_it: impl Fn(&Created) -> bool) {
        self.files.iter_mut().filter(|file| is_it(file)).for_each(|file| file.is_temporary = true);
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
            let compared = files.iter().fold(payload.clone(), |payload, file| mask(&mut header, payload, file));
            (header, payload, compared)
        })
    }
}

/// A record has only the start of a long name.
fn is_named(path: &str, file: &Created) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    name == file.name || (file.name.len() >= detector_common::tap::FILE_NAME_BYTES - 1 && name.starts_with(&file.name))
}

/// Returns the payload without the file's name. What is written to the file still counts by its content.
fn mask(header: &mut Header, payload: Vec<u8>, file: &Created) -> Vec<u8> {
    let is_long = file.name.len() >= SHORTEST_MASKED_NAME;
    let without_name = |word: &[u8]| match is_named(String::from_utf8_lossy(word).trim_end(), file) {
        true => MASK.to_vec(),
        false => word.to_vec(),
    };
    match header.kind {
        record_kind::PATHS | record_kind::UNLINKING_PATHS => {
            let paths = payload.chunks(PATH_BYTES).map(|path| without_name(name_in(path).as_bytes()));
            paths.flat_map(|path| path.into_iter().chain([0; PATH_BYTES]).take(PATH_BYTES)).collect()
        }
        record_kind::EXEC if is_long => payload.split(|&byte| byte == 0).map(without_name).collect::<Vec<_>>().join(&0),
        _ if name_in(&header.name) == file.name => {
            header.identity = 0;
            payload
        }
        // `mktemp` prints the name.
        record_kind::TEXT
            if is_long && header.pid == file.creator && !payload.contains(&b' ') && without_name(&payload) == MASK =>
        {
            b"\n".into()
        }
        _ => payload,
    }
}
