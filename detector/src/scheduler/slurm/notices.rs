//! Tells a job's owner, through its output and its `AdminComment`.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::commands::{Commands, Controller};
use super::rate_limit::jittered;
use super::record::Record;
use super::spool::Spool;
use crate::cgroup::Hierarchies;
use crate::scheduler::HostCall;

/// `scontrol notify` returns before the message has reached the job's output, which a kill would close.
const NOTIFY_DELAY: Duration = Duration::from_secs(3);
const OUTAGE_POLL: Duration = Duration::from_secs(10);
const START_POLL: Duration = Duration::from_millis(500);
/// The first node may never get a process, if the script runs on another.
const START_QUERY_EVERY: Duration = Duration::from_mins(1);
const CORRECTION_TRIES: u32 = 10;
const WITHDRAWN: &str = "The kill was withdrawn.";

impl Commands {
    fn label(&self) -> String {
        self.job.step.map_or_else(|| "iostall:".to_owned(), |step| format!("iostall: step {step}:"))
    }

    /// Reaches the batch output or the allocating srun. slurmstepd writes it, so it is not the job's progress.
    pub async fn notify(&self, text: &str) {
        let lines: Vec<String> = text.lines().map(|line| format!("{} {line}", self.label())).collect();
        self.run("scontrol", &["notify", &self.job.id.to_string(), &lines.join("\n")]).await;
    }

    /// For a job that is about to start, since a message sent before that would be lost. It need not be watched.
    pub async fn notify_once_started(self, text: String, hierarchies: Hierarchies, spool: Spool) {
        while self.remote.ask(HostCall::HasOutage).await {
            sleep(jittered(OUTAGE_POLL)).await;
        }
        if self.wait_for_start(&hierarchies, &spool).await {
            self.notify(&text).await;
        }
    }

    /// Returns false if this run is over instead.
    async fn wait_for_start(&self, hierarchies: &Hierarchies, spool: &Spool) -> bool {
        let mut next_query = Instant::now() + START_QUERY_EVERY;
        while spool.read(self.job.id).is_ok_and(|spooled| spooled.is_some_and(|it| it.run == self.job.run)) {
            if self.job.has_processes(hierarchies) {
                return true;
            }
            if Instant::now() >= next_query {
                match self.query().await {
                    Controller::Says(it) if it.has_ended() || it.is_another_run_than(&self.job) => return false,
                    Controller::Says(record) if record.is_running() => return true,
                    Controller::HasNoSuchJob => return false,
                    _ => next_query = Instant::now() + START_QUERY_EVERY + jittered(START_QUERY_EVERY),
                }
            }
            sleep(START_POLL).await;
        }
        false
    }

    /// Returns when the owner has had time to get the message. Others can read the comment, so it has no stacks.
    pub async fn announce_kill(&self, message: &str, for_output: Option<&str>, record: Option<&Record>) {
        if let Some(text) = for_output {
            self.notify(text).await;
        }
        let annotate = async {
            if let Some(record) = record {
                self.annotate(record, &[WITHDRAWN], message).await;
            }
        };
        tokio::join!(annotate, sleep(NOTIFY_DELAY));
    }

    /// Takes the announcement of a kill out of the `AdminComment`. The controller may be why it was withdrawn.
    pub async fn retract_kill(&self, why: &str) {
        let (text, outdated) = (format!("{why}. {WITHDRAWN}"), ["Killing it.", "Requeueing it.", WITHDRAWN]);
        for tries in 0..CORRECTION_TRIES {
            match self.query().await {
                Controller::Says(record) if self.annotate(&record, &outdated, &text).await => return,
                Controller::HasNoSuchJob => return,
                _ => sleep(jittered(Duration::from_secs(4 << tries))).await,
            }
        }
    }

    async fn annotate(&self, record: &Record, outdated: &[&str], text: &str) -> bool {
        let comment = append(&record.admin_comment, outdated, &self.label(), text);
        self.run("scontrol", &["update", &format!("JobId={}", record.handle), &format!("AdminComment={comment}")]).await
    }
}

/// Adds an entry to a comment. It replaces our last one, if that has one of the `outdated` endings.
fn append(comment: &str, outdated: &[&str], label: &str, text: &str) -> String {
    let own = comment.rfind(label).filter(|_| outdated.iter().any(|ending| comment.ends_with(ending)));
    let kept = own.map_or(comment, |start| comment[..start].trim_end_matches("; "));
    format!("{kept}{}{label} {text}", if kept.is_empty() { "" } else { "; " })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_outdated_entry_is_replaced() {
        let cases = [
            ("", "iostall: new"),
            ("site; iostall: no I/O. Killing it.", "site; iostall: new"),
            ("iostall: Requeueing it.; iostall: Killing it.", "iostall: Requeueing it.; iostall: new"),
            ("iostall: Killing it.; site", "iostall: Killing it.; site; iostall: new"),
        ];
        for (comment, expected) in cases {
            assert_eq!(append(comment, &["Killing it."], "iostall:", "new"), expected);
        }
    }
}
