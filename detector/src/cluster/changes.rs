//! What has been changed in a job's policy since it started. All of its nodes keep the same copy.

use std::time::Duration;

use detector_client::policy::{Key, Settings};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    Set(Settings),
    /// What the program asks for through the C library.
    LibraryTimeout(Duration),
}

/// It holds no programs, since no node takes one from another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    /// Counts the changes, so that the newer of two copies can be told.
    pub revision: u64,
    pub set: Settings,
    /// What root has set, even where the owner has set another value since. The site's limits allow that much.
    pub set_by_root: Settings,
    pub library_timeout: Option<Duration>,
}

impl Changes {
    /// A change that alters nothing is not counted, so that every rank can make the same one cheaply.
    pub fn add(&mut self, change: &Change, is_from_root: bool) {
        let before = self.clone();
        match change {
            Change::LibraryTimeout(timeout) => self.library_timeout = Some(*timeout),
            Change::Set(settings) => {
                let settings = settings.only(|key| !key.is_action());
                self.set.update(&settings);
                if is_from_root {
                    self.set_by_root.update(&settings);
                }
                if settings.has(Key::Timeout) {
                    self.library_timeout = None;
                }
            }
        }
        if *self != before {
            self.revision = self.revision.saturating_add(1);
        }
    }
}
