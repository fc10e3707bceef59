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
pub fn number_of(text: &str, targets: &[Target]) -> Option<u32> {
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
    is_in_kernels_folder || file.starts_with("<ipython-input-")
}

/// The cell that the kernel is running.
pub struct RunningCell {
    file: String,
    number: Option<u32>,
}

impl RunningCell {
    pub fn find(trace: &StackTrace, number: impl FnOnce() -> Option<u32>) -> Option<Self> {
        let outermost = trace.frames.iter().rfind(|frame| is_cell(&frame.filename))?;
        Some(Self { file: outermost.filename.clone(), number: number() })
    }

    pub fn rename(&self, frame: &mut Frame) {
        let Some(file) = frame.file.as_mut().filter(|file| is_cell(file)) else { return };
        *file = match self.number {
            _ if *file != self.file => Frame::EARLIER_CELL.into(),
            Some(number) => format!("{} {number}", Frame::CELL),
            None => Frame::CELL.into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_numbered_among_the_code_cells_unless_another_has_the_same_text() {
        let notebook = r#"{"cells": [
            {"cell_type": "markdown", "source": "Title"}, {"cell_type": "code", "source": "plot()"},
            {"cell_type": "code", "source": ["a = 'x'\n", "wait()"]}, {"cell_type": "code", "source": "plot()"}]}"#;
        let numbers = [r#""a = \"x\"\nwait()""#, r#""a = ...""#, r#""plot()""#].map(|text| number_in(notebook, text));
        assert_eq!(numbers, [Some(2), Some(2), None]);
    }
}
