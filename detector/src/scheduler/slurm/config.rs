//! The `[slurm]` table: which jobs a site watches, and with which policy.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use detector_client::policy::{Outcome, Policy, Settings, glob};
use detector_client::text::quoted;
use serde::Deserialize;

use super::comment::Asked;
use super::job::SlurmJob;

const CALLS_PER_MINUTE: NonZeroU32 = NonZeroU32::new(60).unwrap();

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct SlurmConfig {
    pub watch: Which,
    pub max_requeues: u32,
    /// Whether a requeued job is kept off the node that has the ranks that stand out.
    pub avoid_suspect_node: bool,
    /// This node's calls to the controller.
    pub calls_per_minute: NonZeroU32,
    /// Where `scontrol`, `squeue` and `scancel` are, if not in the usual places.
    pub bin_dir: Option<PathBuf>,
    pub policy: Settings,
    pub rule: Vec<Rule>,
}

impl Default for SlurmConfig {
    fn default() -> Self {
        Self {
            watch: Which::Asked,
            max_requeues: 3,
            avoid_suspect_node: false,
            calls_per_minute: CALLS_PER_MINUTE,
            bin_dir: None,
            policy: Settings::default(),
            rule: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Which {
    Asked,
    All,
}

/// Applies to a job that matches every list that is given. The first such rule wins.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    partition: Vec<String>,
    account: Vec<String>,
    user: Vec<String>,
    exempt: bool,
    policy: Settings,
}

impl SlurmConfig {
    fn rule_for(&self, job: &SlurmJob) -> Option<&Rule> {
        let fits = |globs: &[String], value: &str| {
            globs.is_empty() || globs.iter().any(|it| glob::matches(it, value.as_bytes()))
        };
        self.rule.iter().find(|it| {
            fits(&it.partition, &job.partition) && fits(&it.account, &job.account) && fits(&it.user, &job.user)
        })
    }

    /// Whether the site watches a job that has not asked.
    pub fn watches(&self, job: &SlurmJob, allow_opt_out: bool) -> bool {
        let opted_out = allow_opt_out && job.request() == Asked::Off;
        !opted_out && self.rule_for(job).map_or(self.watch == Which::All, |rule| !rule.exempt)
    }

    /// A job that did not ask is only reported, unless `[slurm.policy]` or its rule says otherwise.
    pub fn policy_for(&self, job: &SlurmJob, mut site: Policy) -> Policy {
        if !job.asked {
            site.set_on_stall(Outcome::Report);
            (site.on_blocked, site.on_busy) = (Outcome::Report, Some(Outcome::Report));
        }
        self.rule_for(job).map(|rule| &rule.policy).into_iter().fold(site.with(&self.policy), Policy::with)
    }

    /// Every policy that the site can give a Slurm job, with where it is set.
    pub fn policies(&self, site: Policy) -> Vec<(String, Policy)> {
        let common = site.with(&self.policy);
        let rules =
            self.rule.iter().zip(1..).map(|(it, n)| (format!("slurm.rule {n}"), common.clone().with(&it.policy)));
        [("slurm.policy".to_owned(), common.clone())].into_iter().chain(rules).collect()
    }

    pub fn check_bin_dir(&self) -> Result<()> {
        let Some(dir) = &self.bin_dir else { return Ok(()) };
        let (shown, has_squeue) = (quoted(&dir.to_string_lossy()), crate::os::is_executable(&dir.join("squeue")));
        ensure!(dir.is_absolute() && has_squeue, "slurm.bin-dir: {shown} is not the full path of a folder with squeue");
        Ok(())
    }

    pub fn search_path(&self) -> String {
        let own = self.bin_dir.as_ref().map(|dir| format!("{}:", dir.display()));
        own.unwrap_or_default() + crate::os::SYSTEM_PATH
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_choose_who_is_watched_and_who_is_killed() {
        let text = "watch = 'all'\n[[rule]]\nuser = ['ann']\nexempt = true\n\
                    [[rule]]\npartition = ['gpu*']\naccount = ['ml']\npolicy = { on-stall = 'kill' }";
        let config: SlurmConfig = toml::from_str(text).unwrap();
        let fate = |user: &str, partition: &str, comment: &str, asked: bool, allow_opt_out: bool| {
            let (user, partition, comment) = (user.into(), partition.into(), Some(comment.into()));
            let job = SlurmJob { user, partition, account: "ml".into(), comment, asked, ..SlurmJob::default() };
            (asked || config.watches(&job, allow_opt_out)).then(|| config.policy_for(&job, Policy::default()).on_stall)
        };
        assert_eq!(fate("bo", "cpu", "", false, true), Some(Outcome::Report));
        assert_eq!(fate("bo", "gpu2", "", false, true), Some(Outcome::Kill));
        assert_eq!(fate("ann", "gpu2", "", false, true), None);
        assert_eq!(fate("ann", "cpu", "iostall", true, true), Some(Outcome::Kill));
        assert_eq!(fate("bo", "gpu2", "iostall:off", false, true), None);
        assert_eq!(fate("bo", "gpu2", "iostall:off", false, false), Some(Outcome::Kill));
    }
}
