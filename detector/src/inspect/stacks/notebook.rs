//! Names a notebook's cells. IPython gives each the name of a file that does not exist, made from a hash of its text.

use detector_client::protocol::Frame;
use py_spy::StackTrace;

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
    /// `number` gives the count that the notebook shows beside the cell.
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
