//! The daemon's side of `iostall watch`.

use super::Engine;
use crate::daemon::job::{JobRef, Origin, Registration};
use detector_client::policy::Settings;
use detector_client::protocol::{Refusal, RefusalKind, Reply};
use detector_client::text::quoted;
use std::path::Path;

use super::requests::Handled;

const MAX_NAME_BYTES: usize = 256;

impl Engine {
    pub(super) fn watch(
        &mut self,
        name: String,
        cgroup: &Path,
        wait: bool,
        uid: Option<u32>,
        settings: &Settings,
    ) -> Handled {
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0') {
            return Err(
                RefusalKind::Invalid.because(format!("a job's name must be 1 to {MAX_NAME_BYTES} bytes, with no NUL"))
            );
        }
        let path = self.context.hierarchies.resolve(cgroup)?;
        if path.to_str().is_none() {
            return Err(RefusalKind::Invalid.because("the cgroup's path must be UTF-8"));
        }
        let origin = Origin::Watch { path: path.clone(), wait };
        if let Some(known) = self.jobs.get(&name).map(|job| job.reference()) {
            self.track(&known, false);
        }
        let job = match self.jobs.get_mut(&name) {
            None => {
                let registration =
                    Registration::new(name, uid.unwrap_or(0), &self.context.boot_id, origin, settings.clone());
                self.register(registration, "watch")?
            }
            Some(job) => {
                let Origin::Watch { path: old_path, .. } = &job.registration.origin else {
                    return Err(RefusalKind::Invalid
                        .because(format!("the name {} is a run's or Slurm's: choose another", quoted(&name))));
                };
                let mut updated =
                    Registration { origin, uid: uid.unwrap_or(job.registration.uid), ..job.registration.clone() };
                updated.settings.update(settings);
                if *old_path == path && (wait || job.cgroup.is_some()) {
                    self.context.amend(job, updated)?;
                    job.reference()
                } else {
                    self.move_job(updated, &path)?
                }
            }
        };
        let notes = self.job_mut(&job).map(|(job, context)| context.notes_on(job)).unwrap_or_default();
        Ok(self.context.once_in_force(notes, |notes| Reply::Done { notes }))
    }

    /// A failure leaves the job on its old cgroup.
    fn move_job(&mut self, moved: Registration, path: &Path) -> Result<JobRef, Refusal> {
        self.check_places(&moved.name, &[path.to_owned()])?;
        if !moved.waits_for_cgroup() {
            self.context.hierarchies.open(path)?;
        }
        let old = self.remove(&moved.name, "moved", "it is watched in another cgroup from now on");
        self.register(Registration { memory: Default::default(), ..moved }, "watch").inspect_err(|_| {
            old.into_iter().for_each(|old| self.restore(old.registration));
        })
    }
}
