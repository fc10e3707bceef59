//! The newest events: logged, stored, and passed to whoever follows them.

use std::collections::VecDeque;

use detector_client::protocol::{Event, Reply};
use detector_client::text::printable;
use tracing::{debug, info, warn};

use super::store::{MAX_EVENTS, Store};
use crate::caller::{Caller, Outbox};

pub struct Journal {
    events: VecDeque<Event>,
    followers: Vec<(Selection, Outbox)>,
    store: Store,
}

struct Selection {
    uid: u32,
    job: Option<String>,
}

impl Selection {
    fn takes(&self, event: &Event) -> bool {
        (self.uid == 0 || self.uid == event.uid) && self.job.as_ref().is_none_or(|job| is_about(event, job))
    }
}

fn is_about(event: &Event, job: &str) -> bool {
    event.job == job || event.name.as_deref() == Some(job)
}

impl Journal {
    pub fn new(saved: Vec<Event>, store: Store) -> Self {
        Self { events: saved.into(), followers: Vec::new(), store }
    }

    /// For an event whose message holds none of the job's own text.
    pub fn record(&mut self, event: Event) {
        let message = event.message.clone();
        self.record_private(event, &message);
    }

    /// Only the job's owner and root get the event. The log, which others may read, has `brief` for its message.
    pub fn record_private(&mut self, event: Event, brief: &str) {
        let line = printable(&format!("job {} {}: {brief}", event.job, event.event));
        match event.event.as_str() {
            "pending" | "running" => debug!("{line}"),
            "stalled" | "killing" | "killed" | "unkillable" | "node-lost" | "unknown" => warn!("{line}"),
            _ => info!("{line}"),
        }
        self.store.append_event(&event);
        self.followers
            .retain(|(selection, outbox)| !selection.takes(&event) || outbox.send(Reply::events(vec![event.clone()])));
        while self.events.len() >= MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    /// The job with the caller's latest verdict, among those with this ID or name if one is given. Root's own come first.
    pub fn last_stalled(&self, caller: &Caller, job: Option<&str>) -> Option<&str> {
        let trials: Vec<&str> =
            self.events.iter().filter(|it| it.reason == "trial").map(|it| it.job.as_str()).collect();
        let is_wanted = |event: &&Event| job.map_or(!trials.contains(&event.job.as_str()), |job| is_about(event, job));
        let verdicts =
            self.events.iter().filter(|it| it.event == "stalled" && caller.may_see(it.uid)).filter(is_wanted);
        let latest = verdicts.max_by_key(|event| (job == Some(&event.job), event.uid == caller.uid))?;
        Some(&latest.job)
    }

    pub fn select(&mut self, caller: &Caller, job: Option<String>, follow: bool) -> Vec<Event> {
        let selection = Selection { uid: caller.uid, job };
        let events = self.events.iter().filter(|event| selection.takes(event)).cloned().collect();
        if follow {
            self.followers.retain(|(_, outbox)| outbox.is_open() && !outbox.is_same(&caller.outbox));
            self.followers.push((selection, caller.outbox.clone()));
        }
        events
    }
}
