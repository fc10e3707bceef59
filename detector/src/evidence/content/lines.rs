//! Makes lines of a job's writes, which may end anywhere. A carriage return or a backspace ends a line too, since
//! progress bars redraw with those.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use detector_common::tap::{Header, record_kind};
use detector_core::MonotonicTime;

/// A line without its end is judged as it stands after this long. A bar has none until it is drawn again.
pub const UNFINISHED_AFTER: Duration = Duration::from_millis(200);
pub const MAX_LINE_BYTES: usize = 4096;
const MAX_STREAMS: usize = 128;
const HASHER: BuildHasherDefault<DefaultHasher> = BuildHasherDefault::new();

pub struct Write<'a> {
    pub header: &'a Header,
    pub text: &'a [u8],
    /// The write before it on this file is known to have ended its line. That matters only after a `cut`.
    pub starts_line: bool,
}

#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// Of the write that brought its last part.
    pub header: &'a Header,
    pub text: &'a [u8],
    /// For a line that is too long to hold, a hash of its pieces before this one. Else zero.
    pub earlier_pieces: u64,
    pub may_lack_start: bool,
    pub may_lack_end: bool,
    /// It takes the place of the line before it, as a progress bar does.
    pub is_redrawn: bool,
}

impl<'a> Line<'a> {
    /// A line that is known from its start to its end.
    pub fn whole(header: &'a Header, text: &'a [u8]) -> Self {
        Self { header, text, earlier_pieces: 0, may_lack_start: false, may_lack_end: false, is_redrawn: false }
    }
}

/// What one process writes to one file.
struct Stream {
    header: Header,
    unfinished: Vec<u8>,
    /// Since when `unfinished` has had text that has not been judged.
    unjudged_since: Option<MonotonicTime>,
    earlier_pieces: u64,
    may_lack_start: bool,
    is_redrawn: bool,
    /// Text has been lost since its last write.
    is_cut: bool,
    /// How much of `unfinished` other processes have put their own text after.
    continued: usize,
}

#[derive(Default)]
pub struct Lines {
    streams: HashMap<(u32, u64), Stream>,
    /// Text has been lost, or a stream forgotten in the middle of a line. So a new stream may not be at a line's start.
    has_lost_text: bool,
}

/// Text in any encoding that keeps ASCII has no other control characters than these.
pub fn is_text(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| matches!(byte, 7..=15 | 27 | 32..))
}

fn is_line_end(byte: &u8) -> bool {
    b"\n\r\x08".contains(byte)
}

pub fn last_line_end(text: &[u8]) -> Option<usize> {
    text.iter().rposition(is_line_end)
}

impl Lines {
    pub fn add(&mut self, write: &Write, take: &mut dyn FnMut(Line)) {
        let (header, key) = (write.header, (write.header.pid, write.header.stream));
        if self.streams.len() >= MAX_STREAMS && !self.streams.contains_key(&key) {
            self.drop_oldest(take);
        }
        // A status file that is written over and over need not end its line.
        if header.kind == record_kind::FRESH_TEXT {
            for stream in self.streams.values_mut().filter(|it| it.header.stream == header.stream) {
                stream.judge_unfinished(take);
                stream.start_line();
            }
        }
        let continues_line = self.continue_line_of_another(write, take);
        let stream = self.streams.entry(key).or_insert_with(|| Stream {
            header: *header,
            unfinished: Vec::new(),
            unjudged_since: None,
            earlier_pieces: 0,
            may_lack_start: false,
            is_redrawn: false,
            is_cut: self.has_lost_text,
            continued: 0,
        });
        if std::mem::take(&mut stream.is_cut) {
            stream.may_lack_start = !write.starts_line;
        }
        stream.may_lack_start |= continues_line;
        if header.kind == record_kind::FRESH_TEXT {
            stream.may_lack_start = false;
        }
        for piece in write.text.split_inclusive(is_line_end) {
            let end = piece.last().filter(|byte| is_line_end(byte));
            let part = &piece[..piece.len() - usize::from(end.is_some())];
            // A line keeps the date of its text, however late its end comes.
            if !part.is_empty() || stream.unfinished.is_empty() {
                stream.header = *header;
            }
            stream.extend(part, take);
            if let Some(&end) = end {
                stream.end_line(take);
                stream.is_redrawn = end != b'\n';
            }
        }
    }

    /// As in `printf 'step '; expr $i + 1`. Two ranks that write at once look the same, so each keeps its own line too.
    fn continue_line_of_another(&mut self, Write { header, text, .. }: &Write, take: &mut dyn FnMut(Line)) -> bool {
        let writers = self.streams.values_mut().filter(|it| it.header.stream == header.stream);
        let is_open = |it: &&mut Stream| it.header.pid != header.pid && it.unfinished.len() > it.continued;
        let Some(other) = writers.max_by_key(|it| it.header.ns).filter(is_open) else { return false };
        let mut parts = text.split(is_line_end);
        let text = [&other.unfinished[other.continued..], parts.next().unwrap_or_default()].concat();
        take(Line { may_lack_start: true, may_lack_end: parts.next().is_none(), ..Line::whole(header, &text) });
        other.continued = other.unfinished.len();
        true
    }

    /// Text is missing at this point, from this file or from any. No line continues across it.
    pub fn cut(&mut self, file: Option<u64>, take: &mut dyn FnMut(Line)) {
        self.has_lost_text = true;
        for stream in self.streams.values_mut().filter(|it| file.is_none_or(|file| it.header.stream == file)) {
            stream.judge_unfinished(take);
            stream.start_line();
            stream.is_cut = true;
        }
    }

    /// Judges the unfinished lines that have waited since before this time.
    pub fn flush(&mut self, before: MonotonicTime, take: &mut dyn FnMut(Line)) {
        let is_due = |stream: &&mut Stream| stream.unjudged_since.is_some_and(|since| since <= before);
        for stream in self.streams.values_mut().filter(is_due) {
            stream.judge_unfinished(take);
        }
    }

    pub fn has_unjudged(&self) -> bool {
        self.streams.values().any(|stream| stream.unjudged_since.is_some())
    }

    fn drop_oldest(&mut self, take: &mut dyn FnMut(Line)) {
        let oldest =
            self.streams.iter().min_by_key(|(_, it)| (!it.unfinished.is_empty(), it.header.ns)).map(|(key, _)| *key);
        if let Some(mut stream) =
            oldest.and_then(|key| self.streams.remove(&key)).filter(|it| !it.unfinished.is_empty())
        {
            stream.judge_unfinished(take);
            self.has_lost_text = true;
        }
    }
}

impl Stream {
    fn line(&self, may_lack_end: bool) -> Line<'_> {
        let Self { header, unfinished, earlier_pieces, may_lack_start, .. } = self;
        Line {
            header,
            text: unfinished,
            earlier_pieces: *earlier_pieces,
            may_lack_start: *may_lack_start,
            may_lack_end,
            is_redrawn: self.is_redrawn,
        }
    }

    fn extend(&mut self, part: &[u8], take: &mut dyn FnMut(Line)) {
        if self.unfinished.len() + part.len() > MAX_LINE_BYTES {
            take(self.line(true));
            self.earlier_pieces = HASHER.hash_one((self.earlier_pieces, &self.unfinished));
            // Keep the end, so that a match across the cut is still found.
            self.unfinished.drain(..self.unfinished.len().saturating_sub(MAX_LINE_BYTES / 16));
            self.may_lack_start = true;
            self.continued = 0;
        }
        if !part.is_empty() {
            self.unfinished.extend(part);
            self.unjudged_since.get_or_insert(MonotonicTime(self.header.ns));
        }
    }

    fn end_line(&mut self, take: &mut dyn FnMut(Line)) {
        take(self.line(false));
        self.start_line();
    }

    fn start_line(&mut self) {
        self.continued = 0;
        self.unfinished = Vec::new();
        self.unjudged_since = None;
        self.earlier_pieces = 0;
        self.may_lack_start = false;
    }

    fn judge_unfinished(&mut self, take: &mut dyn FnMut(Line)) {
        if self.unjudged_since.take().is_some() {
            take(self.line(true));
        }
    }
}

#[cfg(test)]
pub mod tests {
    use detector_common::tap::Subscribers;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    pub fn header(ns: u64, pid: u32) -> Header {
        let (subscribers, kind) = (Subscribers::default(), record_kind::TEXT);
        Header { ns, subscribers, identity: 0, stream: 1, bytes: 0, pid, kind, length: 0, comm: [0; 16], name: [0; _] }
    }

    /// Each write is its time, its process and its text. A line that may lack an end has `~` there.
    fn lines_of(writes: &[(u64, u32, &str)], unread_at: u64) -> Vec<String> {
        let (mut lines, mut found) = (Lines::default(), Vec::new());
        let mark = |is_cut| if is_cut { "~" } else { "" };
        let mut take = |it: Line| {
            found.push([mark(it.may_lack_start), &String::from_utf8_lossy(it.text), mark(it.may_lack_end)].concat())
        };
        for &(ns, pid, text) in writes {
            if unread_at != 0 && ns == unread_at + 1 {
                lines.cut(None, &mut take);
            }
            lines.add(&Write { header: &header(ns, pid), text: text.as_bytes(), starts_line: false }, &mut take);
        }
        lines.flush(MonotonicTime::NEVER, &mut take);
        assert!(!lines.has_unjudged());
        found
    }

    #[test]
    fn a_line_is_judged_as_its_process_and_as_the_file_have_it_and_a_redraw_ends_it() {
        let writes = [(1, 1, "step "), (2, 2, "rank 2\n"), (3, 1, "7\r50%"), (4, 1, "\r60%")];
        assert_eq!(lines_of(&writes, 0), ["~step rank 2", "~rank 2", "step 7", "50%", "60%~"]);
    }

    #[test]
    fn no_line_is_made_up_across_text_that_went_unread() {
        assert_eq!(lines_of(&[(1, 1, "no err"), (3, 1, "or\nnext\n")], 2), ["no err~", "~or", "next"]);
    }

    #[test]
    fn a_line_is_not_dated_by_the_redraw_that_ends_it() {
        let (mut lines, mut dates) = (Lines::default(), Vec::new());
        for (ns, text) in [(1, "\r50%"), (9, "\r60%\n")] {
            let write = Write { header: &header(ns, 1), text: text.as_bytes(), starts_line: false };
            lines.add(&write, &mut |line| dates.push((line.text.len(), line.header.ns)));
        }
        assert_eq!(dates, [(0, 1), (3, 1), (3, 9)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn where_the_writes_end_makes_no_difference(parts in prop::collection::vec("[ab\r\n]{0,6}", 0..12)) {
            let split: Vec<_> = parts.iter().map(|part| (1, 1, part.as_str())).collect();
            prop_assert_eq!(lines_of(&split, 0), lines_of(&[(1, 1, &parts.concat())], 0));
        }
    }
}
