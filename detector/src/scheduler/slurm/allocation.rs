//! A watched Slurm job or step: confirms it with the controller, tells its owner, and ends it.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use detector_client::policy::{Outcome, Policy};
use detector_core::{EndCause, EndCheck, FinalState, LiveRun, MonotonicTime, Profile, RunStatus};
use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::task::AbortHandle;

use super::admin_comment;
use super::commands::{Commands, Controller, Shared};
use super::job::{Origin, SlurmJob};
use super::record::Record;
use super::strays::Strays;
use crate::cgroup::{Cgroup, Hierarchies};
use crate::cluster::Peer;
use crate::evidence::Evidence;
use crate::limits::Limits;
use crate::os::lock;
use crate::scheduler::rate_limit::{BackOff, jittered};
use crate::scheduler::{
    Accounting, Announcement, Description, FinalStatus, FindVictims, LastCheck, Notice, Peers, Remote, Requester,
    ScheduledJob, Stall, Task,
};
use crate::stacks::suspect_node;
use crate::{explain, os};

/// An outage ends on all nodes at once, so the messages that it held back are spread over up to this long.
const LONGEST_SPREAD: Duration = Duration::from_mins(1);

/// A comment is written whole, so an older copy of it could undo what someone else has added.
const RECORD_STAYS_FRESH: Duration = Duration::from_secs(30);

pub struct Allocation {
    /// Shared with the tasks that ask the controller.
    known: Arc<Mutex<Known>>,
    shared: Shared,
    remote: Remote,
    /// For the calls that no kill depends on.
    back_off: BackOff,
    /// The newest message that waits for the job's output to be writable.
    held_notice: Option<String>,
    /// Held while a kill is announced, so that its retraction cannot overtake it.
    comment_turn: Arc<tokio::sync::Mutex<()>>,
    retraction: Option<AbortHandle>,
    /// The node that the last verdict's stacks single out.
    suspect_node: Option<String>,
    /// Its `AdminComment` has had a verdict that was only a report. It gets one in each run.
    has_noted_report: bool,
}

struct Known {
    job: SlurmJob,
    /// The controller's last answer.
    record: Option<Record>,
    record_read: MonotonicTime,
    /// The controller has shown that this run is not to be watched, though its file is still in the spool.
    is_passed_over: bool,
    /// The last kill or requeue that was announced is in the `AdminComment`.
    kill_is_noted: bool,
}

impl Known {
    fn status_from(&mut self, answer: Controller, commands: &Commands) -> RunStatus {
        let stale = RunStatus::Over("Slurm has ended this run or started the job again, and no epilog ran here");
        let ending = match answer {
            Controller::NotAsked => return RunStatus::NotAsked,
            Controller::Unknown(why) => return RunStatus::Unknown(why),
            Controller::HasNoSuchJob => stale,
            Controller::Says(record) if record.has_ended() || record.is_another_run_than(&self.job) => stale,
            Controller::Says(record) if !self.job.asked && !record.is_batch => {
                RunStatus::Exempt("it is interactive and did not ask to be watched")
            }
            Controller::Says(record) => return RunStatus::Live(self.live_run(record, commands)),
        };
        self.is_passed_over = true;
        ending
    }

    fn live_run(&mut self, record: Record, commands: &Commands) -> LiveRun {
        let corrected = record.is_running().then(|| record.correct(&self.job)).flatten();
        let run = LiveRun {
            is_running: record.is_running(),
            is_component: record.is_heterogeneous,
            is_first_component: record.leads,
            requeue_obstacle: commands.obstacle_to_requeue(&record),
            correction: corrected.as_ref().map(SlurmJob::profile),
        };
        if let Some(corrected) = corrected {
            self.job = corrected;
        }
        self.record = Some(record);
        self.record_read = os::now();
        run
    }
}

impl Allocation {
    pub fn new(job: SlurmJob, shared: Shared, remote: Remote) -> Self {
        Self {
            known: Arc::new(Mutex::new(Known {
                job,
                record: None,
                record_read: MonotonicTime::default(),
                is_passed_over: false,
                kill_is_noted: false,
            })),
            shared,
            remote,
            back_off: BackOff::default(),
            held_notice: None,
            comment_turn: Arc::default(),
            retraction: None,
            suspect_node: None,
            has_noted_report: false,
        }
    }

    pub fn job(&self) -> SlurmJob {
        self.known().job.clone()
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        lock(&self.known)
    }

    fn commands(&self) -> Commands {
        Commands::new(self.job(), self.shared.clone(), self.remote.clone())
    }

    /// For calls that no kill depends on. `None` while the job has had its share of those.
    fn optional_commands(&mut self) -> Option<Commands> {
        let is_allowed = self.back_off.allows_call(os::now());
        self.shared.lock().rate_limit.skipped += u64::from(!is_allowed);
        is_allowed.then(|| self.commands().optional())
    }

    /// Only the lead writes to the job's output, and only if the job has asked to be watched or is at risk.
    fn tell_owner(&mut self, text: String, outcome: Outcome, output_is_stuck: bool) {
        let job = self.job();
        if !job.is_lead() || (!job.asked && outcome == Outcome::Report) {
            return;
        }
        // `scontrol notify` would hold one of slurmd's few threads until the message had been written.
        if output_is_stuck {
            self.held_notice = Some(text);
        } else {
            self.notify(text, Duration::ZERO);
        }
    }

    fn note_report(&mut self, entry: String) {
        let known = self.known();
        let is_fresh = known.job.is_lead() && os::now().since(known.record_read) < RECORD_STAYS_FRESH;
        let Some(record) = known.record.clone().filter(|_| is_fresh && !self.has_noted_report) else { return };
        drop(known);
        self.has_noted_report = true;
        let (commands, turn) = (self.commands().if_idle(), self.comment_turn.clone());
        tokio::spawn(async move {
            let _turn = turn.lock().await;
            commands.note_verdict(&record, &entry).await;
        });
    }

    fn notify(&mut self, text: String, delay: Duration) {
        if let Some(commands) = self.optional_commands() {
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                commands.notify(&text).await;
            });
        }
    }
}

impl ScheduledJob for Allocation {
    fn describe(&self) -> Description {
        let Known { job, record, .. } = &*self.known();
        Description {
            scheduler_name: "Slurm",
            key_prefix: "",
            title: job.title.clone().filter(|_| job.step.is_none()),
            alias: record.as_ref().and_then(|record| record.alias_of(job)),
            partition: Some(job.partition.clone()).filter(|it| !it.is_empty()),
            node_name: Some(job.node.clone()),
            ..Description::requested_by(Requester::Owner)
        }
    }

    fn origin(&self) -> Value {
        serde_json::json!(Origin::Slurm(self.job()))
    }

    fn profile(&self) -> Profile {
        self.known().job.profile()
    }

    fn cgroup_candidates(&self, hierarchies: &Hierarchies) -> Vec<PathBuf> {
        self.known().job.cgroup_candidates(hierarchies)
    }

    fn is_imposed(&self, limits: &Limits) -> bool {
        let job = self.job();
        job.step.is_none() && self.shared.lock().config.watches(&job, limits.allow_opt_out)
    }

    fn site_policy(&self, for_all_jobs: Policy) -> Policy {
        let job = self.job();
        self.shared.lock().config.policy_for(&job, for_all_jobs)
    }

    fn learn_from_cgroup(&mut self, cgroup: &Cgroup) -> bool {
        let job = &mut self.known().job;
        job.corrected_by_cgroup(cgroup).map(|corrected| *job = corrected).is_some()
    }

    fn outside_evidence(&self) -> Option<Box<dyn Evidence>> {
        Some(Box::new(Strays(self.job())))
    }

    fn peers(&self) -> Option<Peers> {
        let job = &self.known().job;
        let nodes = Peer::all(&job.key(), job.other_nodes());
        let lead = job.lead().and_then(|lead| nodes.iter().find(|peer| peer.name == lead).cloned());
        Some(Peers { nodes, lead, scheduler_signals: true, scheduler_ends: true })
    }

    fn obstacle_to_change(&self) -> Option<&'static str> {
        let Known { job, record, .. } = &*self.known();
        match record {
            Some(record) if !record.leads => {
                Some("only the first component of a heterogeneous job can be changed (give it with --job)")
            }
            None if job.heterogeneous && job.step.is_none() => {
                Some("Slurm does not say which component of the heterogeneous job this is")
            }
            _ => None,
        }
    }

    fn accounting(&self) -> Accounting {
        let Known { job, record, .. } = &*self.known();
        let given = |text: &String| Some(text.clone()).filter(|it| !it.is_empty() && it != "(null)");
        let listed = job.node_names().map(|names| names.len() as u32);
        Accounting {
            run: Some(format!("slurm:{}:{}:{}", job.cluster.as_deref().unwrap_or_default(), job.name(), job.restarts)),
            user: given(&job.user),
            account: given(&job.account),
            qos: job.qos.clone(),
            reservation: job.reservation.clone(),
            nodes: given(&job.nodes),
            node_count: job.size.filter(|_| job.step.is_none()).or(listed),
            time_left: record.as_ref().filter(|_| job.step.is_none()).and_then(|record| record.time_left),
        }
    }

    fn final_status(&self) -> Option<Task<FinalStatus>> {
        let commands = Some(self.commands().optional()).filter(|commands| commands.job.step.is_none())?;
        Some(Box::pin(async move { commands.final_status().await }))
    }

    fn confirm(&mut self, before_kill: bool) -> Task<RunStatus> {
        let commands = if before_kill { Some(self.commands()) } else { self.optional_commands() };
        let known = self.known.clone();
        Box::pin(async move {
            let Some(commands) = commands else { return RunStatus::NotAsked };
            let answer = commands.query().await;
            lock(&known).status_from(answer, &commands)
        })
    }

    fn tell(&mut self, notice: Notice, output_is_stuck: bool) {
        match notice {
            // What is unknown tends to be so for many jobs at once, so each gets only one message: its verdict.
            Notice::Warning { is_unknown: true, .. } => {}
            Notice::Warning { text, outcome, .. } => self.tell_owner(text, outcome, output_is_stuck),
            Notice::Withdrawn { text } => self.tell_owner(text, Outcome::Kill, output_is_stuck),
            Notice::Addendum { lines } => self.tell_owner(lines.join("\n"), Outcome::Kill, output_is_stuck),
            Notice::CgroupMissing { text } => self.tell_owner(text, Outcome::Report, output_is_stuck),
            Notice::OutputRecovered { timeout } => {
                let text = format!("while storage did not answer: {}", self.held_notice.take().unwrap_or_default());
                self.notify(text, jittered((timeout / 4).min(LONGEST_SPREAD)));
            }
            Notice::Killing { .. } | Notice::KillFinished | Notice::UnwatchedByRoot | Notice::RunForWarning { .. } => {}
        }
    }

    fn holds_notice(&self) -> bool {
        self.held_notice.is_some()
    }

    fn announce(&mut self, Stall { report, brief, output_is_stuck, .. }: Stall) -> Announcement {
        let for_owner = explain::for_owner(report);
        self.suspect_node = suspect_node(&report.stacks).map(String::from);
        let entry = admin_comment::for_verdict(report, brief, &self.known().job);
        if report.outcome == Outcome::Report {
            self.tell_owner(for_owner, report.outcome, output_is_stuck);
            self.note_report(entry);
            return Announcement::default();
        }
        if let Some(retraction) = self.retraction.take() {
            retraction.abort();
        }
        let (commands, turn) = (self.commands(), self.comment_turn.clone());
        let (known, record) = (self.known.clone(), self.known().record.clone());
        let recording = Box::pin(async move {
            let _turn = turn.lock().await;
            let for_output = (!output_is_stuck).then_some(for_owner.as_str());
            let is_noted = commands.announce_kill(&entry, for_output, record.as_ref()).await;
            lock(&known).kill_is_noted = is_noted;
        });
        Announcement { guard_runs_actions: false, recording: Some(recording) }
    }

    fn retract(&mut self, why: String) {
        let (commands, turn) = (self.commands(), self.comment_turn.clone());
        let task = tokio::spawn(async move {
            drop(turn.lock().await);
            commands.retract_kill(&why).await;
        });
        self.retraction = Some(task.abort_handle());
    }

    fn victims(&self) -> FindVictims {
        let job = self.job();
        Box::new(move |cgroup| job.user_cgroups(cgroup).into_iter().map(|(_, cgroup)| cgroup).collect())
    }

    fn signal(&self, cgroup: Option<Arc<Cgroup>>, signal: Signal) -> Task<Vec<Arc<Cgroup>>> {
        let commands = self.commands();
        let record = self.known().record.clone();
        Box::pin(async move { commands.signal_steps(cgroup.as_ref(), signal, record.as_ref()).await })
    }

    fn last_check(&self, cgroup: Option<&Arc<Cgroup>>, outcome: Outcome, after_grace: bool) -> LastCheck {
        let (commands, known) = (self.commands(), self.known.clone());
        if outcome != Outcome::Requeue && !commands.needs_cancelling(cgroup) {
            return LastCheck::Now(EndCheck::LocalKillSuffices);
        }
        if !after_grace && self.known().record.is_some() {
            return LastCheck::Now(EndCheck::RunIsLive);
        }
        LastCheck::Later(Box::pin(async move {
            commands.live_record().await.map_or_else(
                |no_record| no_record,
                |record| {
                    lock(&known).record = Some(record);
                    EndCheck::RunIsLive
                },
            )
        }))
    }

    fn end(&self, outcome: Outcome) -> Task<bool> {
        let commands = self.commands();
        let (record, suspect) = (self.known().record.clone(), self.suspect_node.clone());
        let is_counted = self.known().kill_is_noted;
        Box::pin(async move {
            match record {
                Some(record) if outcome == Outcome::Requeue => commands.requeue(record, is_counted, suspect).await,
                Some(record) => commands.cancel(record).await,
                None => false,
            }
        })
    }

    fn unwatched(&mut self, cause: EndCause, last: &FinalState) {
        let job = self.job();
        if self.known().is_passed_over {
            self.shared.lock().passed_over.insert(job.id, job.run);
        }
        // The job has written its checkpoint and exited within the grace time.
        if last.awaits_requeue && cause == EndCause::Epilog {
            let (commands, suspect) = (self.commands(), self.suspect_node.take());
            let is_counted = self.known().kill_is_noted;
            tokio::spawn(async move {
                if let Ok(record) = commands.live_record().await {
                    commands.requeue(record, is_counted, suspect).await;
                }
            });
        }
    }
}
