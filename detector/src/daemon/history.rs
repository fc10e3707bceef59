//! Makes the record of a job that has ended, and counts its node-hours.

use std::time::Duration;

use detector_client::protocol::{JobRecord, State};
use detector_core::{Closing, EndCause, Silences, Totals};

use super::message::Message;
use super::registration::Registration;
use super::resources::Resources;
use crate::scheduler::{Accounting, Description, ScheduledJob};
use crate::{explain, os};

/// A shorter final silence is below any timeout that a site would try, and not worth a call to the scheduler.
const NOTABLE_SILENCE: Duration = Duration::from_mins(10);

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

impl Resources {
    /// `killed` is its last state, if it was killed. `closing` is `None` if the daemon did not see the end.
    pub fn keep_record(
        &mut self,
        job: &Registration,
        scheduled: &dyn ScheduledJob,
        cause: EndCause,
        killed: Option<State>,
        closing: Option<Closing>,
    ) {
        // A daemon that has restarted since the kill finds only an empty cgroup.
        let kill = job.persisted.totals.verdicts.last().filter(|it| it.killed && job.persisted.first_process.is_none());
        let killed = killed.or(kill.map(|_| State::Killed));
        let mut record = self.describe_end(job, scheduled, killed.map_or(cause.name(), State::name));
        let Some(mut closing) = closing else {
            return self.settle_record(&with_totals(JobRecord { interrupted: true, ..record }, &job.persisted.totals));
        };
        // The record is the command's.
        if job.has_leftovers() {
            closing.timeout = job.layers.policy(scheduled, &self.config).timeout;
        }
        record.run_seconds = job.watched_since.map(|since| seconds(os::now().since(since)));
        record.timeout_seconds = Some(seconds(closing.timeout));
        record.counted = Some(closing.counted.into());
        record.activity = kill.map_or(closing.activity, |verdict| verdict.activity);

        let is_notable = closing.if_hung.final_silence >= closing.timeout.min(NOTABLE_SILENCE);
        let runs_on = matches!(cause, EndCause::Unwatched | EndCause::Exempt);
        let is_in_doubt = record.leads && record.succeeded.is_none() && !runs_on;
        let Some(status) = (is_notable && is_in_doubt).then(|| scheduled.final_status()).flatten() else {
            return self.settle_record(&with_silences(record, &closing));
        };
        // It is stored at once, so that it outlasts a daemon that stops before the answer comes.
        self.store.append_record(&with_silences(record.clone(), &closing));
        let mailbox = self.mailbox.clone();
        tokio::spawn(async move {
            let status = status.await;
            record.succeeded = status.succeeded;
            record.alias = status.alias.or(record.alias);
            record.amends = true;
            if status.is_exempt {
                record.end = EndCause::Exempt.name().into();
            }
            mailbox.send(Message::RecordSettled(Box::new(with_silences(record, &closing))));
        });
    }

    pub fn settle_record(&mut self, record: &JobRecord) {
        self.store.append_record(record);
        if record.leads && !record.is_left_out() {
            self.counters.partition(record.partition.clone()).add(record);
        }
    }

    fn describe_end(&self, job: &Registration, scheduled: &dyn ScheduledJob, end: &str) -> JobRecord {
        let Accounting { run, user, account, qos, reservation, nodes, node_count, time_left } = scheduled.accounting();
        let Description { node_name, alias, title, partition, .. } = scheduled.describe();
        let (node, time) = (node_name.unwrap_or_else(|| self.node_name()), os::timestamp());
        let mut record = JobRecord {
            format: JobRecord::FORMAT,
            job: job.name.clone(),
            alias,
            name: title,
            run: run.unwrap_or_else(|| format!("{node}:{}:{time}", job.name)),
            leads: scheduled.profile().placement.is_none_or(|it| it.leads),
            within: job.within.clone(),
            uid: job.uid,
            user,
            account,
            partition,
            qos,
            reservation,
            nodes: nodes.or_else(|| Some(node.clone())),
            node_count: node_count.unwrap_or(1),
            command: job.command.clone(),
            end: end.into(),
            exit_status: job.exit_status,
            succeeded: job.exit_status.map(|status| status == 0),
            interrupted: job.interrupted,
            node,
            time,
            ..JobRecord::default()
        };
        if record.was_killed() {
            record.succeeded = Some(false);
            record.time_left_seconds = time_left.map(seconds);
        }
        record
    }
}

fn with_totals(record: JobRecord, totals: &Totals) -> JobRecord {
    JobRecord {
        longest_gap_seconds: seconds(totals.longest_gap),
        gap_error_seconds: Some(seconds(totals.gap_error)),
        suggested_timeout_seconds: seconds(explain::suggested_timeout(totals.longest_gap)),
        recovered: totals.verdicts.iter().any(|it| it.is_stall() && it.recovered),
        verdicts: totals.verdicts.clone(),
        ..record
    }
}

/// In doubt the job is taken to have been healthy, so that a timeout that is chosen from its record spares it. A
/// follower never learns how the job ended, and its figures can only lower the lead's.
fn with_silences(record: JobRecord, closing: &Closing) -> JobRecord {
    let has_failed = record.succeeded == Some(false);
    let Silences { totals, final_silence, final_idle } =
        if has_failed || !record.leads { &closing.if_hung } else { &closing.if_healthy };
    let mut record = JobRecord {
        final_silence_seconds: Some(seconds(*final_silence)),
        longest_idle_seconds: Some(seconds(totals.longest_idle)),
        final_idle_seconds: Some(seconds(*final_idle)),
        ..with_totals(record, totals)
    };
    // The silence that it was killed in has not outlasted a restart of the daemon.
    if let Some(kill) = totals
        .verdicts
        .last()
        .filter(|it| it.killed && record.was_killed() && seconds(*final_silence) < it.silence_seconds / 2.0)
    {
        record.final_silence_seconds = Some(kill.silence_seconds);
        record.final_idle_seconds = None;
    }
    if record.succeeded == Some(true) {
        for verdict in &mut record.verdicts {
            verdict.recovered |= !verdict.killed;
        }
        record.recovered = record.verdicts.iter().any(|it| it.is_stall() && it.recovered);
    }
    if !has_failed && !record.ended_hung() {
        record.suggested_timeout_seconds = seconds(explain::suggested_timeout(totals.longest_gap.max(*final_silence)));
    }
    record
}
