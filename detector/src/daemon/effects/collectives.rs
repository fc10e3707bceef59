//! Asks a job's NCCL which ranks are behind. The question can crash a job, so it comes only just before SIGKILL.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_client::policy::Outcome;
use detector_client::protocol::{RankBehind, Reason};
use detector_client::text::printable;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::JobContext;
use crate::cgroup::Cgroup;
use crate::daemon::message::JobResult;
use crate::evidence::RasListener;
use crate::explain;
use crate::inspect::{self, Inspector, Queue};
use crate::process::credentials;
use crate::scheduler::{Notice, Task};

pub(super) const LONGEST_SEARCH: Duration = Duration::from_secs(1);
pub(super) const LONGEST_QUESTION: Duration = Duration::from_secs(4);
/// For the answer to reach the job's output, which the kill closes.
pub(super) const DELIVERY: Duration = Duration::from_millis(500);

impl JobContext<'_> {
    /// The task ends at once for a job without NCCL.
    pub(super) fn ask_nccl(&self) -> Task<()> {
        let within = self.resources.config.stack_timeout.0.min(LONGEST_QUESTION);
        let is_wanted = self.job.verdicts.lethal.as_ref().is_some_and(|it| it.reason != Reason::BlockedInStorage);
        let cgroup = self.job.cgroup.clone().filter(|_| is_wanted && !within.is_zero());
        let (owner, queue, report) =
            (self.job.registration.uid, self.share_of(&self.resources.stacks_for_verdicts), self.reporter());
        Box::pin(async move {
            let Some((listener, pids)) = find_listener(cgroup).await else { return };
            let ranks = ask(listener, pids, owner, &queue, Instant::now() + within).await;
            report(JobResult::RanksBehind(ranks.map_err(|cause| format!("{cause:#}"))));
            sleep(DELIVERY).await;
        })
    }

    pub(super) fn tell_of_ranks_behind(&mut self, ranks: Result<Vec<RankBehind>, String>) {
        let Some(mut report) = self.job.verdicts.lethal.take() else { return };
        match ranks {
            Ok(ranks) if ranks.is_empty() => return,
            Ok(ranks) => {
                let text = explain::stacks::behind(&ranks).join("; ");
                let brief = format!("NCCL says that {} of its ranks are behind.", ranks.len());
                self.tell(Notice::Warning { text, brief, outcome: Outcome::Kill, is_unknown: false });
                report.stacks.behind = ranks;
            }
            Err(why) => report.stacks.left_out.push(printable(&format!("NCCL's view of the ranks, because {why}"))),
        }
        self.resources.reports.keep(*report, self.job.scheduled.describe().alias);
    }
}

/// Returns the job's processes too.
async fn find_listener(cgroup: Option<Arc<Cgroup>>) -> Option<(RasListener, Vec<u32>)> {
    let cgroup = cgroup?;
    let search = spawn_blocking(move || {
        let pids = cgroup.processes();
        Some((RasListener::among(&pids)?, pids))
    });
    timeout(LONGEST_SEARCH, search).await.ok()?.ok()?
}

async fn ask(
    listener: RasListener,
    pids: Vec<u32>,
    owner: u32,
    queue: &Queue,
    deadline: Instant,
) -> Result<Vec<RankBehind>> {
    ensure!(!listener.is_shared, "another job listens at the same port, and a question could crash it");
    // Root's job may hold a user's processes, and what a user controls must not be parsed as root.
    let user = if owner == 0 { credentials(listener.pid).context("it has ended")?.uid } else { owner };
    let mut inspector = Inspector::start(queue.wait(user, deadline).await.context("too many jobs are being read")?)?;
    let answer = inspector.ask(inspect::Task::Collectives(listener, pids), deadline).await;
    tokio::spawn(inspector.wait());
    answer.context("it did not answer in time")?
}
