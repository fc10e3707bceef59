//! Names a notebook's cells. IPython gives each the name of a file that does not exist, made from a hash of its text.

use detector_client::protocol::Frame;
use py_spy::StackTrace;
use serde::Deserialize;

use super::capture::Target;

const MAX_NOTEBOOKS: usize = 4;

#[derive(Deserialize)]
struct Notebook {
    cells: Vec<Cell>,
}

#[derive(Deserialize)]
struct Cell {
    cell_type: String,
    source: Source,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Source {
    Whole(String),
    Lines(Vec<String>),
}

/// A cell's place among the code cells of a notebook that is named in one of the job's command lines. `text` is the
/// cell's, as py-spy shows a string.
fn number_of(text: &str, targets: &[Target]) -> Option<u32> {
    let named = targets.iter().flat_map(|target| {
        let words = target.arguments.split(|&byte| byte == 0).filter_map(|word| str::from_utf8(word).ok());
        words.filter(|word| word.ends_with(".ipynb")).map(move |path| (target, path))
    });
    named.take(MAX_NOTEBOOKS).find_map(|(target, path)| number_in(&target.read_file(path)?, text))
}

/// `None` unless exactly one cell has that text.
fn number_in(notebook: &str, shown: &str) -> Option<u32> {
    let shown = shown.strip_prefix('"')?.strip_suffix('"')?;
    let has_text = |cell: &Cell| {
        let source = match &cell.source {
            Source::Whole(text) => text.clone(),
            Source::Lines(lines) => lines.concat(),
        };
        let escaped = source.replace('\'', "\\\"").replace('\n', "\\n");
        escaped == shown || shown.strip_suffix("...").is_some_and(|start| escaped.starts_with(start))
    };
    let Notebook { cells } = serde_json::from_str(notebook).ok()?;
    let numbered = cells.iter().filter(|cell| cell.cell_type == "code").zip(1..);
    let numbers: Vec<u32> = numbered.filter(|(cell, _)| has_text(cell)).map(|(_, number)| number).collect();
    numbers.first().copied().filter(|_| numbers.len() == 1)
}

pub fn is_cell(file: &str) -> bool {
    let is_in_kernels_folder = file.rsplit('/').nth(1).is_some_and(|folder| folder.starts_with("ipykernel_"));
    is_in_kernels_folder || file.starts_with("<ipython-input-") || is_timed(file)
}

/// The code that `%%time` or `%time` runs.
fn is_timed(file: &str) -> bool {
    file.starts_with("<timed ")
}

/// The cell that the kernel is running.
pub struct RunningCell {
    file: String,
    number: Option<u32>,
    /// IPython drops them before it numbers the lines.
    leading_blank_lines: u32,
    /// Its first line is one such as `%%time`.
    has_magic: bool,
}

impl RunningCell {
    /// `text` gives the cell's, as py-spy shows a string.
    pub fn find(trace: &StackTrace, targets: &[Target], text: impl FnOnce() -> Option<String>) -> Option<Self> {
        let file = trace.frames.iter().rfind(|frame| is_cell(&frame.filename))?.filename.clone();
        let text = text().unwrap_or_default();
        Some(Self { number: number_of(&text, targets), ..Self::with_text(file, &text) })
    }

    fn with_text(file: String, shown: &str) -> Self {
        let lines = || shown.trim_start_matches('"').split("\\n").map(str::trim);
        let blank = lines().take_while(|line| line.is_empty()).count();
        let has_magic = lines().nth(blank).is_some_and(|line| line.starts_with("%%"));
        Self { file, number: None, leading_blank_lines: if shown.is_empty() { 0 } else { blank as u32 }, has_magic }
    }

    pub fn rename(&self, frames: &mut Vec<Frame>) {
        // The frame of the line with `%time` says more.
        frames.retain(|frame| self.has_magic || !frame.file.as_deref().is_some_and(is_timed));
        for frame in frames {
            let Some(file) = frame.file.as_mut().filter(|file| is_cell(file)) else { continue };
            if *file != self.file && !is_timed(file) {
                *file = Frame::EARLIER_CELL.into();
                continue;
            }
            frame.line = frame.line.map(|line| line + self.leading_blank_lines + u32::from(is_timed(file)));
            *file = format!("{} {}", Frame::CELL, self.number.map_or("?".into(), |number| number.to_string()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_numbered_as_the_notebook_shows_them() {
        const FILE: &str = "/tmp/ipykernel_7/123.py";
        let lines = |text, files: &[&str]| {
            let frame = |file: &&str| Frame { file: Some(file.to_string()), line: Some(2), ..Frame::default() };
            let mut frames = files.iter().map(frame).collect();
            RunningCell::with_text(FILE.into(), text).rename(&mut frames);
            frames.iter().filter_map(|frame| frame.line).collect::<Vec<_>>()
        };
        assert_eq!(lines(r#""\n \na = 1\nwait()""#, &[FILE]), [4]);
        assert_eq!(lines(r#""%%time\na = 1\nwait()""#, &["<timed exec>"]), [3]);
        assert_eq!(lines(r#""a = 1\n%time wait()""#, &["<timed exec>", FILE]), [2]);
        assert_eq!(lines("", &[FILE]), [2]);
    }

    #[test]
    fn a_cell_is_numbered_among_the_code_cells_unless_another_has_the_same_text() {
        let notebook = r#"{"cells": [
            {"cell_type": "markdown", "source": "Title"}, {"cell_type": "code", "source": "plot()"},
            {"cell_type": "code", "source": ["a = 'x'\n", "wait()"]}, {"cell_type": "code", "source": "plot()"}]}"#;
        let numbers = [r#""a = \"x\"\nwait()""#, r#""a = ...""#, r#""plot()""#].map(|text| number_in(notebook, text));
        assert_eq!(numbers, [Some(2), Some(2), None]);
    }
}
