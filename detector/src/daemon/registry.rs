//! The watched jobs, by ID, by name and by cgroup.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};
use std::path::{Path, PathBuf};

use detector_client::protocol::{Refusal, RefusalKind};
use detector_client::text::{printable, quoted};
use detector_core::JobId;

use super::job::RegisteredJob;

#[derive(Default)]
pub struct Registry {
    jobs: BTreeMap<JobId, Box<RegisteredJob>>,
    by_name: BTreeMap<String, JobId>,
    /// Has every path at which a job's cgroup is or may appear.
    by_cgroup: BTreeMap<PathBuf, JobId>,
}

impl Registry {
    /// Its name and its cgroups must be free.
    pub fn insert(&mut self, job: RegisteredJob) {
        self.by_name.insert(job.name().to_owned(), job.id);
        self.by_cgroup.extend(job.cgroup_candidates.iter().map(|path| (path.clone(), job.id)));
        self.jobs.insert(job.id, Box::new(job));
    }

    pub fn remove(&mut self, id: JobId) -> Option<RegisteredJob> {
        let job = self.jobs.remove(&id)?;
        self.by_name.remove(job.name());
        for path in &job.cgroup_candidates {
            self.by_cgroup.remove(path);
        }
        Some(*job)
    }

    pub fn get(&self, id: JobId) -> Option<&RegisteredJob> {
        self.jobs.get(&id).map(|job| &**job)
    }

    pub fn get_mut(&mut self, id: JobId) -> Option<&mut RegisteredJob> {
        self.jobs.get_mut(&id).map(|job| &mut **job)
    }

    pub fn named(&self, name: &str) -> Option<&RegisteredJob> {
        self.get(*self.by_name.get(name)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &RegisteredJob> {
        self.jobs.values().map(|job| &**job)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut RegisteredJob> {
        self.jobs.values_mut().map(|job| &mut **job)
    }

    /// In the order of their names.
    pub fn with_prefix<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a RegisteredJob> {
        let named = self.by_name.range::<str, _>((Included(prefix), Unbounded));
        named.take_while(move |(name, _)| name.starts_with(prefix)).filter_map(|(_, id)| self.get(*id))
    }

    /// The jobs whose cgroup is this one or above it, innermost first.
    pub fn around<'a>(&'a self, cgroup: &'a Path) -> impl Iterator<Item = &'a RegisteredJob> {
        cgroup.ancestors().filter_map(|path| self.get(*self.by_cgroup.get(path)?))
    }

    /// The jobs whose cgroup is, or may appear, at this path or below it.
    pub fn below(&self, top: &Path) -> Vec<JobId> {
        let paths = self.by_cgroup.range::<Path, _>((Included(top), Unbounded));
        paths.take_while(|(path, _)| path.starts_with(top)).map(|(_, id)| *id).collect()
    }

    /// Refuses cgroups that a job with another name has.
    pub fn check_free(&self, name: &str, cgroups: &[PathBuf]) -> Result<(), Refusal> {
        let holder = |path| self.get(*self.by_cgroup.get(path)?).filter(|other| other.name() != name);
        let Some((path, other)) = cgroups.iter().find_map(|path| Some((path, holder(path)?))) else { return Ok(()) };
        let (path, other) = (printable(&path.to_string_lossy()), quoted(other.name()));
        Err(RefusalKind::Invalid.because(format!("{path} is already watched as job {other}: unwatch that first")))
    }
}
