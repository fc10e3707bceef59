//! Text for people. Whatever came from a user or a process goes through `printable`.

mod history;
mod report;
mod status;
mod summary;

use std::io::IsTerminal;

use detector_client::protocol::Event;
use detector_client::text::printable;
pub use history::history;
pub use report::{last_stacks, live_stacks, report};
pub use status::status;
pub use summary::{rules, summary};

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
fn table<const N: usize>(rows: &[[String; N]], paint: impl Fn(usize, usize, String) -> String) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let mut text = String::new();
    for (index, row) in rows.iter().enumerate() {
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            text +=
                &paint(index, column, if column + 1 < N { format!("{cell:width$}  ") } else { format!("{cell}\n") });
        }
    }
    text
}

pub fn event(event: &Event, palette: Palette) -> String {
    let kind = palette.by_meaning(&event.event, &format!("{:12}", event.event));
    format!("{}  {}  {kind}  {}\n", event.time, printable(&event.job), printable(&event.message))
}
