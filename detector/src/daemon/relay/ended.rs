//! The relay's answers about what has happened, which hold for jobs that have ended too.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use detector_client::protocol::{JobRecord, Refusal, RefusalKind, Reply, Request};
use detector_client::text::quoted;
use jiff::Timestamp;

use super::Relay;
use crate::cluster::{Fetched, NodesByRemark};
use crate::scheduler::USUAL_DAYS;

const MAX_RECORDS: usize = 100_000;

impl Relay {
    pub(super) async fn report(&self, uid: u32, name: Option<&str>) -> Result<Reply, Refusal> {
        let search = self.search(uid, name, Some(USUAL_DAYS)).await?;
        let requests = search.names_by_node().into_iter().map(|(node, job)| (node, Request::Report { job }));
        let mut replies = self.ask(uid, requests.collect()).await;
        let reports = replies.answered.drain(..);
        let reports = reports.filter_map(|(_, it)| if let Reply::Report { report } = it { Some(report) } else { None });
        let latest = reports.max_by_key(|report| (report.uid == uid, report.time.clone()));
        latest.map(|report| Reply::Report { report }).ok_or_else(|| {
            replies.nothing(&match name {
                Some(name) => {
                    format!("you have no report for job {}: one is made only when a job stalls", quoted(name))
                }
                None => format!("none of your jobs of the last {USUAL_DAYS} days has stalled"),
            })
        })
    }

    pub(super) async fn events(&self, uid: u32, name: Option<&str>) -> Result<Reply, Refusal> {
        let search = self.search(uid, name, Some(USUAL_DAYS)).await?;
        let request = Request::Events { job: search.name_on_nodes(), follow: false };
        let mut replies = self.ask_each(uid, &search.nodes, &request).await;
        let mut all = Vec::new();
        for (node, reply) in replies.answered.drain(..) {
            let Reply::Events { mut events, .. } = reply else { continue };
            events.retain(|event| search.covers(&event.job, None, event.name.as_deref()));
            for event in events.iter_mut() {
                event.message = format!("{node}: {}", event.message);
            }
            all.extend(events);
        }
        all.sort_by(|a, b| a.time.cmp(&b.time));
        Ok(Reply::Events { events: all, notes: replies.gaps() })
    }

    /// One record for each run: its lead's, if that can be had.
    pub(super) async fn history(&self, uid: u32, name: Option<&str>, since: Option<&str>) -> Result<Reply, Refusal> {
        let start = since.map(str::parse::<Timestamp>).transpose().map_err(|it| RefusalKind::Invalid.because(it))?;
        let days = start.map(|start| Timestamp::now().duration_since(start).as_hours().max(0) as u64 / 24 + 1);
        let search = self.search(uid, name, Some(days.unwrap_or(USUAL_DAYS))).await?;
        let (mut runs, mut remarks, mut silent) =
            (BTreeMap::<String, JobRecord>::new(), BTreeSet::new(), NodesByRemark::default());
        let mut since = since.map(String::from);
        if since.is_none() && name.is_none() {
            since = Some((Timestamp::now() - std::time::Duration::from_hours(24 * USUAL_DAYS)).to_string());
            remarks.insert(format!("these are the last {USUAL_DAYS} days: --since goes further back"));
        }
        let take = |node: &str, fetched| {
            match fetched {
                Fetched::Page { records, notes } => {
                    remarks.extend(notes.iter().map(|note| format!("{node}: {note}")));
                    for mut record in records {
                        record.alias = record.alias.or_else(|| search.alias_of(&record.job));
                        let is_wanted = search.covers(&record.job, record.alias.as_deref(), record.name.as_deref());
                        if is_wanted && (record.leads || !runs.contains_key(&record.run)) {
                            runs.insert(record.run.clone(), record);
                        }
                    }
                }
                Fetched::End(end) => end.unwrap_or_else(|cause| silent.add_failure(node, &cause)),
            }
            ensure!(
                runs.len() <= MAX_RECORDS,
                "there are over {MAX_RECORDS} jobs, which is the limit: shorten --since"
            );
            Ok(())
        };
        let fetched = self.cluster.fetch_history(uid, search.nodes.clone(), (search.name_on_nodes(), since), take);
        fetched.await.map_err(|cause| RefusalKind::Limit.because(cause))?;
        let mut records: Vec<JobRecord> = runs.into_values().collect();
        records.sort_by(|a, b| a.time.cmp(&b.time));
        let notes = remarks.into_iter().chain(silent.lines(" did not answer")).collect();
        Ok(Reply::History { records, next: None, notes })
    }
}
