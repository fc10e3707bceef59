//! What a scheduler knows of the whole cluster. It is asked from a login node, and never by a node's daemon.

use anyhow::Result;

use super::Task;

/// How far back a search for a user's ended jobs goes, unless it is told.
pub const USUAL_DAYS: u64 = 7;

pub trait Directory: Send + Sync {
    /// All of them, whatever their state.
    fn nodes(&self) -> Task<Result<Vec<String>>>;

    /// Whether this has the form of a job's or a step's ID.
    fn is_id(&self, name: &str) -> bool;

    /// The jobs in the queue that this user may see: the one with this ID, or all. An array gives one for each task.
    fn queued(&self, uid: u32, id: Option<&str>) -> Task<Result<Vec<Located>>>;

    /// The same from the accounts, which have each run of a job. `days` applies if there is no ID.
    fn accounted(&self, uid: u32, id: Option<&str>, days: u64) -> Task<Result<Vec<Located>>>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Located {
    /// The name by which its nodes know it.
    pub job: String,
    /// Another ID by which its owner knows it.
    pub alias: Option<String>,
    /// Empty until it starts.
    pub nodes: Vec<String>,
    pub has_ended: bool,
}
