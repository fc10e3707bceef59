//! Asks a job's JVMs for their threads. That makes them do I/O, so it comes only once the kill is final.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use detector_client::protocol::{Cause, WaitLink};
use detector_client::text::printable;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::JobContext;
use super::collectives::{DELIVERY, LONGEST_QUESTION, LONGEST_SEARCH};
use crate::cgroup::Cgroup;
use crate::daemon::message::JobResult;
use crate::explain;
use crate::inspect::jvm::JvmThreads;
use crate::inspect::{self, Inspector, Queue};
use crate::mapping::mappings;
use crate::process::credentials;
use crate::scheduler::{Notice, Task};

const MAX_JVMS: usize = 4;

impl JobContext<'_> {
    /// The task ends at once for a job without a JVM, and for one that has been asked.
    pub(super) fn ask_jvms(&mut self) -> Task<()> {
        let within = self.resources.config.stack_timeout.0.min(LONGEST_QUESTION);
        let is_first = std::mem::take(&mut self.job.verdicts.may_ask_jvms);
        let cgroup = self.job.cgroup.clone().filter(|_| is_first && !within.is_zero());
        let (owner, queue, report) =
            (self.job.registration.uid, self.share_of(&self.resources.stacks_for_verdicts), self.reporter());
        Box::pin(async move {
            let Some(pids) = find_jvms(cgroup).await else { return };
            let found = ask(pids, owner, &queue, within).await.unwrap_or_else(|cause| vec![Err(format!("{cause:#}"))]);
            report(JobResult::Jvms(found));
            sleep(DELIVERY).await;
        })
    }

    pub(super) fn tell_of_jvms(&mut self, jvms: Vec<Result<JvmThreads, String>>) {
        let Some(report) = &mut self.job.verdicts.lethal else { return };
        let (stacks, mut chains) = (&mut report.stacks, Vec::new());
        for jvm in jvms {
            match jvm {
                Ok(JvmThreads { groups, chain }) => {
                    stacks.jvm_threads.extend(groups);
                    chains.push(chain);
                }
                Err(why) => stacks.left_out.push(printable(&format!("a JVM's own threads, because {why}"))),
            }
        }
        let chain = chains.into_iter().max_by_key(|chain| weight(chain)).unwrap_or_default();
        // The verdict has taken some lines, and the heading takes one.
        let room = explain::waits::MAX_LINES.saturating_sub(explain::stacks::summary(stacks).len() + 1);
        let lines = explain::waits::lines(&chain, room.max(explain::stacks::FEWEST_LINES_OF_CHAIN));
        splice(&mut stacks.waits, chain);
        let report = (**report).clone();
        self.resources.reports.keep(report, self.job.scheduled.describe().alias);
        if !lines.is_empty() {
            self.tell(Notice::Addendum { lines: [vec!["the JVM says:".into()], lines].concat() });
        }
    }
}

fn weight(chain: &[WaitLink]) -> (bool, Option<u8>) {
    (chain.iter().any(|link| link.deadlock), chain.iter().map(|link| link.cause.weight()).max())
}

/// The JVM's chain takes over from where the kernel's enters that JVM, unless the kernel's says more.
fn splice(waits: &mut Vec<WaitLink>, chain: Vec<WaitLink>) {
    let Some(pid) = chain.first().map(|link| link.pid) else { return };
    let says_more = weight(&chain) >= weight(waits);
    match waits.iter().position(|link| link.pid == pid) {
        Some(entry)
            if says_more || waits[entry..].iter().all(|link| matches!(link.cause, Cause::Thread | Cause::Unknown)) =>
        {
            waits.splice(entry.., chain);
        }
        None if weight(&chain) > weight(waits) => *waits = chain,
        _ => {}
    }
}

/// `None` if there is none.
async fn find_jvms(cgroup: Option<Arc<Cgroup>>) -> Option<Vec<u32>> {
    let cgroup = cgroup?;
    let has_jvm = |pid: &u32| {
        mappings(*pid).into_iter().flatten().map_while(Result::ok).any(|it| it.file_name().starts_with("libjvm.so"))
    };
    // A JVM has several threads, and the processes that it has forked have its mappings too.
    let has_threads = |pid: &u32| crate::process::thread_ids(*pid).nth(4).is_some();
    let search = spawn_blocking(move || {
        cgroup.processes().into_iter().filter(has_threads).filter(has_jvm).take(MAX_JVMS).collect()
    });
    timeout(LONGEST_SEARCH, search).await.ok()?.ok().filter(|pids: &Vec<u32>| !pids.is_empty())
}

async fn ask(pids: Vec<u32>, owner: u32, queue: &Queue, within: Duration) -> Result<Vec<Result<JvmThreads, String>>> {
    let deadline = Instant::now() + within;
    // Root's job may hold a user's processes, and what a user controls must not be parsed as root.
    let user = if owner == 0 { credentials(pids[0]).context("it has ended")?.uid } else { owner };
    let mut inspector = Inspector::start(queue.wait(user, deadline).await.context("too many jobs are being read")?)?;
    let answer = inspector.ask(inspect::Task::Jvms(pids), deadline).await;
    tokio::spawn(inspector.wait());
    answer.context("it did not answer in time")?
}
