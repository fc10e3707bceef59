//! Makes lines of the cells in one of a job's queues.

use detector_common::queue::{CELL_TEXT_BYTES, Cell, cell_flag};
use detector_common::tap::{FILE_NAME_BYTES, Header, Subscribers, record_kind};
use detector_core::MonotonicTime;

use super::lines::{Line, Lines, MAX_LINE_BYTES, Write, last_line_end};

/// This much of a long write is passed on at a time. With one more cell it is still within the longest line.
const PART_BYTES: usize = MAX_LINE_BYTES - CELL_TEXT_BYTES;
/// A core has one write under way, unless it is preempted.
const MAX_OPEN_WRITES: usize = 1024;

#[derive(Default)]
pub struct Cells {
    /// The cells of writes on different cores alternate. Each write is collected apart, so that its lines stay whole.
    open: Vec<OpenWrite>,
    lines: Lines,
}

struct OpenWrite {
    header: Header,
    core: u16,
    starts_line: bool,
    /// Its first cells were lost, so `text` continues nothing that has been read.
    lacks_start: bool,
    text: Vec<u8>,
}

impl Cells {
    pub fn add(&mut self, cell: &Cell, follows_loss: bool, take: &mut dyn FnMut(Line)) {
        if follows_loss || self.open.len() >= MAX_OPEN_WRITES {
            self.cut(None, take);
        }
        if cell.flags & cell_flag::GAP != 0 {
            return self.cut(Some(cell.stream.into()), take);
        }
        let index = self.open.iter().position(|it| it.header.ns == cell.ns && it.core == cell.core);
        let mut write = index.map_or_else(|| OpenWrite::starting_with(cell), |index| self.open.remove(index));
        write.text.extend_from_slice(cell.text.get(..cell.length.into()).unwrap_or_default());
        if cell.flags & cell_flag::LAST != 0 {
            return write.pass_on(write.text.len(), &mut self.lines, take);
        }
        if write.text.len() >= PART_BYTES {
            let length = last_line_end(&write.text).map_or(write.text.len(), |end| end + 1);
            write.pass_on(length, &mut self.lines, take);
        }
        self.open.push(write);
    }

    /// Text is missing at this point, from this file or from any.
    pub fn cut(&mut self, stream: Option<u64>, take: &mut dyn FnMut(Line)) {
        for mut write in self.open.extract_if(.., |it| stream.is_none_or(|stream| it.header.stream == stream)) {
            write.pass_on(write.text.len(), &mut self.lines, take);
            self.lines.cut(Some(write.header.stream), take);
        }
        self.lines.cut(stream, take);
    }

    /// Judges the unfinished lines that have waited since before this time. Returns whether others are left.
    pub fn flush(&mut self, before: MonotonicTime, take: &mut dyn FnMut(Line)) -> bool {
        self.lines.flush(before, take);
        self.lines.has_unjudged()
    }
}

impl OpenWrite {
    fn starting_with(cell: &Cell) -> Self {
        let mut header = Header {
            ns: cell.ns,
            subscribers: Subscribers::default(),
            identity: cell.identity.into(),
            stream: cell.stream.into(),
            bytes: 0,
            pid: cell.pid,
            kind: if cell.flags & cell_flag::FRESH == 0 { record_kind::TEXT } else { record_kind::FRESH_TEXT },
            length: 0,
            comm: [0; 16],
            name: [0; FILE_NAME_BYTES],
        };
        if cell.flags & cell_flag::DISCARDED != 0 {
            header.name[..4].copy_from_slice(b"null");
        }
        Self {
            header,
            core: cell.core,
            starts_line: cell.flags & cell_flag::STARTS_LINE != 0,
            lacks_start: cell.flags & cell_flag::FIRST == 0,
            text: Vec::new(),
        }
    }

    fn pass_on(&mut self, length: usize, lines: &mut Lines, take: &mut dyn FnMut(Line)) {
        if self.lacks_start {
            lines.cut(Some(self.header.stream), take);
        }
        lines.add(&Write { header: &self.header, text: &self.text[..length], starts_line: self.starts_line }, take);
        self.header.kind = record_kind::MORE_TEXT;
        self.starts_line = self.text[..length].ends_with(b"\n");
        self.text.drain(..length);
        self.lacks_start = false;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The cells of one write, as the probes cut it. The write starts a line.
    fn cells_of(ns: u64, core: u16, text: &str) -> Vec<Cell> {
        let cell_of = |part: &[u8]| {
            let mut text = [0; CELL_TEXT_BYTES];
            text[..part.len()].copy_from_slice(part);
            Cell { ns, stream: 2, identity: 0, pid: 1, core, flags: 0, length: part.len() as u8, text }
        };
        let mut cells: Vec<Cell> = text.as_bytes().chunks(CELL_TEXT_BYTES).map(cell_of).collect();
        cells[0].flags |= cell_flag::FIRST | cell_flag::STARTS_LINE;
        cells.last_mut().unwrap().flags |= cell_flag::LAST;
        cells
    }

    /// Each line names its write and its place, so a line that is put together wrongly is none of them.
    fn text_of(write: usize, lengths: &[usize]) -> String {
        let line = |(index, &length)| format!("<{write}.{index}{}{write}.{index}>\n", " ".repeat(length));
        lengths.iter().enumerate().map(line).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_line_is_made_up_or_misdated_when_cells_alternate_and_some_are_lost(
            lengths in prop::collection::vec(prop::collection::vec(0..200usize, 1..80), 1..5),
            turns in prop::collection::vec((0..4usize, prop::bool::weighted(0.05)), 64),
            loses_cells: bool,
        ) {
            let texts: Vec<String> = lengths.iter().enumerate().map(|(write, it)| text_of(write, it)).collect();
            let mut writes: Vec<_> =
                texts.iter().zip(0..).map(|(text, core)| cells_of(core.into(), core, text).into_iter()).collect();
            let (mut cells, mut whole_lines, mut follows_loss) = (Cells::default(), 0, false);
            let mut take = |line: Line| {
                let (written, text) = (&texts[line.header.ns as usize], str::from_utf8(line.text).unwrap());
                assert!(written.contains(text), "{text}");
                if !line.may_lack_start && !line.may_lack_end {
                    assert!(written.lines().any(|it| it == text), "{text}");
                    whole_lines += 1;
                }
            };
            for &(turn, is_lost) in turns.iter().cycle() {
                writes.retain(|cells| cells.len() > 0);
                let count = writes.len();
                let Some(write) = writes.get_mut(turn % count.max(1)) else { break };
                let cell = write.next().unwrap();
                if loses_cells && is_lost {
                    follows_loss = true;
                } else {
                    cells.add(&cell, std::mem::take(&mut follows_loss), &mut take);
                }
            }
            prop_assert!(loses_cells || whole_lines == lengths.iter().map(Vec::len).sum::<usize>());
        }
    }
}
