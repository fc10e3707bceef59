//! What a job's GPUs were doing.

use serde::{Deserialize, Serialize};

/// The figures are for the whole GPU, and the percentages are the highest of the last period in which the job
/// was measured. One that could not be read is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// As `nvidia-smi` shows it to root. For AMD, the place of its render node among the node's.
    pub index: u32,
    /// The share of time in which a kernel ran, even one that only waited.
    pub use_percent: Option<u32>,
    /// The share of time in which its memory was read or written.
    pub memory_traffic_percent: Option<u32>,
    pub power_watts: Option<f64>,
}
