//! Learns at once when a job's cgroup is created or removed, by watching the directory above it. Samples notice the
//! same more slowly, so nothing depends on inotify having room.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use tracing::warn;

use super::message::{Mailbox, Message};

/// Lasts for as long as a job holds it.
pub struct DirectoryWatch {
    inotify: Arc<Inotify>,
    descriptor: WatchDescriptor,
    path: PathBuf,
}

impl Drop for DirectoryWatch {
    fn drop(&mut self) {
        // The kernel has already dropped it if the directory is gone.
        let _ = self.inotify.rm_watch(self.descriptor);
    }
}

pub struct Tracker {
    inotify: Option<Arc<Inotify>>,
    watches: HashMap<WatchDescriptor, Weak<DirectoryWatch>>,
}

impl Tracker {
    pub fn start(engine: Mailbox) -> std::io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC).map(Arc::new);
        let inotify =
            inotify.inspect_err(|cause| warn!("without inotify ({cause}), cgroups are found more slowly")).ok();
        if let Some(inotify) = inotify.clone() {
            std::thread::Builder::new().name("tracker".into()).spawn(move || {
                // Waiting for each batch to be handled keeps a storm of changes in the kernel's bounded queue.
                while let Ok(events) = inotify.read_events() {
                    engine.ask_blocking(|reply| Message::CgroupsChanged(events, reply));
                }
            })?;
        }
        Ok(Self { inotify, watches: HashMap::new() })
    }

    /// Watches the nearest directory that exists above `cgroup`.
    pub fn watch_above(&mut self, cgroup: &Path) -> Option<Arc<DirectoryWatch>> {
        let inotify = self.inotify.as_ref()?;
        let flags = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE;
        let (descriptor, path) =
            cgroup.ancestors().skip(1).find_map(|dir| Some((inotify.add_watch(dir, flags).ok()?, dir)))?;
        if let Some(known) = self.watches.get(&descriptor).and_then(Weak::upgrade) {
            return Some(known);
        }
        self.watches.retain(|_, watch| watch.strong_count() > 0);
        let watch = Arc::new(DirectoryWatch { inotify: inotify.clone(), descriptor, path: path.to_owned() });
        self.watches.insert(descriptor, Arc::downgrade(&watch));
        Some(watch)
    }

    /// Everything at or below the path that this gives may have changed.
    pub fn changed_path(&self, event: &InotifyEvent) -> Option<PathBuf> {
        if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
            return Some("/".into());
        }
        Some(self.watches.get(&event.wd)?.upgrade()?.path.join(event.name.as_ref()?))
    }
}
