//! Each job's last report. The newest few are also kept in memory, so that a full disk does not lose them.

use std::collections::VecDeque;

use anyhow::Result;
use detector_client::protocol::Report;

use super::store::Store;
use crate::actions::program_name;

const IN_MEMORY: usize = 8;

pub struct Reports {
    newest: VecDeque<Report>,
    store: Store,
}

impl Reports {
    pub fn new(store: Store) -> Self {
        Self { newest: VecDeque::new(), store }
    }

    /// `alias` is a second name by which it can be found.
    pub fn keep(&mut self, report: Report, alias: Option<String>) {
        for name in alias.iter().chain([&report.job]) {
            self.store.save_report(name, &report);
        }
        self.newest.retain(|kept| kept.job != report.job);
        self.newest.truncate(IN_MEMORY - 1);
        self.newest.push_front(report);
    }

    /// Its actions have only their programs' names, even if the release that stored it kept their command lines.
    pub fn find(&self, job: String) -> impl Future<Output = Result<Option<Report>>> + use<> {
        let (in_memory, store) = (self.newest.iter().find(|report| report.job == job).cloned(), self.store.clone());
        async move {
            let mut found = match in_memory {
                Some(report) => Some(report),
                None => tokio::task::spawn_blocking(move || store.read_report(&job)).await??,
            };
            for result in found.iter_mut().flat_map(|report| &mut report.actions) {
                result.action = program_name(&result.action).to_owned();
            }
            Ok(found)
        }
    }
}
