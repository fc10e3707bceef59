//! Text for people. Whatever came from a user or a process goes through `printable`.

mod history;
mod report;
mod status;
mod summary;

use std::io::IsTerminal;

use detector_client::protocol::Event;
use detector_client::text::printable;
pub use history::HistoryTable;
pub use report::{last_stacks, live_stacks, report};
pub use status::status;
pub use summary::{rules, summary};

use crate::explain::is_upper_bound;

#[derive(Clone, Copy)]
pub struct Palette {
    coloured: bool,
}

impl Palette {
    pub fn for_stdout() -> Self {
        let is_disabled = std::env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty())
            || std::env::var("TERM").as_deref() == Ok("dumb");
        Self { coloured: std::io::stdout().is_terminal() && !is_disabled }
    }

    fn paint(self, code: u8, text: &str) -> String {
        if self.coloured { format!("\x1b[{code}m{text}\x1b[0m") } else { text.to_owned() }
    }

    pub fn bold(self, text: &str) -> String {
        self.paint(1, text)
    }

    /// Colours text by the state, event or finding that it is about.
    pub fn by_meaning(self, word: &str, text: &str) -> String {
        let code = match word {
            "running" | "recovered" | "ok" => 32,
            "questionable" | "repeating" | "idle" | "blocked" | "node-lost" | "unknown" | "note" => 33,
            "stalled" | "killing" | "killed" | "unkillable" | "FAIL" => 31,
            _ => 36,
        };
        self.paint(code, text)
    }
}

/// Aligns the columns. `paint` is given each padded cell, with its row and column.
fn table<Cell: AsRef<str>>(
    rows: impl IntoIterator<Item = impl AsRef<[Cell]>> + Clone,
    paint: impl Fn(usize, usize, String) -> String,
) -> String {
    let mut widths = Vec::new();
    for row in rows.clone() {
        widths.resize(row.as_ref().len(), 0);
        for (cell, width) in row.as_ref().iter().zip(&mut widths) {
            *width = cell.as_ref().chars().count().max(*width);
        }
    }
    let mut text = String::new();
    for (index, row) in rows.into_iter().enumerate() {
        for (column, (cell, &width)) in row.as_ref().iter().map(Cell::as_ref).zip(&widths).enumerate() {
            let is_last = column + 1 == widths.len();
            text += &paint(index, column, if is_last { format!("{cell}\n") } else { format!("{cell:width$}  ") });
        }
    }
    text
}

pub fn event(event: &Event, palette: Palette) -> String {
    let kind = palette.by_meaning(&event.event, &format!("{:12}", event.event));
    format!("{}  {}  {kind}  {}\n", event.time, printable(&event.job), printable(&event.message))
}

/// A gap in which the probes may have rested is only an upper bound.
fn gap(seconds: f64, error_seconds: f64) -> String {
    let bound = if is_upper_bound(error_seconds) { "<=" } else { "" };
    format!("{bound}{}", detector_client::duration::format_seconds(seconds))
}
