//! The `[slurm]` table: which jobs a site watches, and with which policy.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use detector_client::policy::{Policy, Settings, glob};
use detector_client::text::quoted;
use serde::Deserialize;

use super::comment::Asked;
use super::job::SlurmJob;

/// Where a configless node keeps its copy of the controller's files.
pub const CACHED_CONF: &str = "/run/slurm/conf/slurm.conf";
const CALLS_PER_MINUTE: NonZeroU32 = NonZeroU32::new(60).unwrap();

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct SlurmConfig {
    pub watch: Which,
    pub max_requeues: u32,
    /// Whether verdicts are added to a job's `AdminComment`.
    pub admin_comment: bool,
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
            admin_comment: true,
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

/// Applies to a job that matches all that is given. The first such rule wins.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Rule {
    partition: Vec<String>,
    account: Vec<String>,
    user: Vec<String>,
    qos: Vec<String>,
    reservation: Vec<String>,
    min_nodes: Option<NonZeroU32>,
    max_nodes: Option<NonZeroU32>,
    exempt: bool,
    policy: Settings,
}

/// One of the places in which a job may be running. It can ask for a list of partitions, of QOS or of reservations, and
/// Slurm may tell the prolog the whole list.
struct Choice<'a> {
    partition: &'a str,
    qos: Option<&'a str>,
    reservation: Option<&'a str>,
}

impl<'a> Choice<'a> {
    /// There is at least one.
    fn all_of(job: &'a SlurmJob) -> Vec<Self> {
        let mut choices = Vec::new();
        for partition in items(Some(&job.partition)) {
            for qos in items(job.qos.as_deref()) {
                for reservation in items(job.reservation.as_deref()) {
                    choices.push(Self { partition: partition.unwrap_or_default(), qos, reservation });
                }
            }
        }
        choices
    }
}

/// The names in a list with commas, or a single `None` if it has none.
fn items(list: Option<&str>) -> Vec<Option<&str>> {
    let names: Vec<_> = list.unwrap_or_default().split(',').filter(|name| !name.is_empty()).map(Some).collect();
    if names.is_empty() { vec![None] } else { names }
}

impl Rule {
    /// What Slurm has not told does not count against the job.
    fn may_fit(&self, job: &SlurmJob, choice: &Choice) -> bool {
        let fits = |globs: &[String], value: &str| {
            globs.is_empty() || globs.iter().any(|it| glob::matches(it, value.as_bytes()))
        };
        let sizes = self.min_nodes.map_or(0, NonZeroU32::get)..=self.max_nodes.map_or(u32::MAX, NonZeroU32::get);
        fits(&self.partition, choice.partition)
            && fits(&self.account, &job.account)
            && fits(&self.user, &job.user)
            && choice.qos.is_none_or(|qos| fits(&self.qos, qos))
            && choice.reservation.map_or(self.reservation.is_empty(), |it| fits(&self.reservation, it))
            && job.job_size().is_none_or(|size| sizes.contains(&size))
    }

    /// What it goes by that Slurm has not told.
    fn lacks(&self, job: &SlurmJob) -> Option<&'static str> {
        let lacks_size = self.min_nodes.or(self.max_nodes).is_some() && job.job_size().is_none();
        (!self.qos.is_empty() && job.qos.is_none()).then_some("QOS").or(lacks_size.then_some("size"))
    }
}

impl SlurmConfig {
    /// The first rule that fits, for each of the job's choices.
    fn rules_for(&self, job: &SlurmJob) -> Vec<Option<&Rule>> {
        Choice::all_of(job).iter().map(|choice| self.rule.iter().find(|rule| rule.may_fit(job, choice))).collect()
    }

    /// What Slurm has not told of the job, and its rule goes by.
    pub fn lacks(&self, job: &SlurmJob) -> Option<&'static str> {
        self.rules_for(job).into_iter().find_map(|rule| rule?.lacks(job))
    }

    /// Whether it matters which of its partitions, QOS or reservations the job is running in.
    pub fn rules_disagree(&self, job: &SlurmJob) -> bool {
        let no_settings = Settings::default();
        let rules = self.rules_for(job).into_iter();
        let effects: Vec<_> =
            rules.map(|rule| (self.watches_under(rule, job), rule.map_or(&no_settings, |it| &it.policy))).collect();
        effects.iter().any(|effect| *effect != effects[0])
    }

    /// Whether the site watches a job that has not asked.
    pub fn watches(&self, job: &SlurmJob, allow_opt_out: bool) -> bool {
        let opted_out = allow_opt_out && job.request() == Asked::Off;
        !opted_out && self.rules_for(job).into_iter().any(|rule| self.watches_under(rule, job))
    }

    fn watches_under(&self, rule: Option<&Rule>, job: &SlurmJob) -> bool {
        rule.filter(|rule| rule.lacks(job).is_none()).map_or(self.watch == Which::All, |rule| !rule.exempt)
    }

    /// A job that did not ask is only reported, unless `[slurm.policy]` or its rule says otherwise.
    pub fn policy_for(&self, job: &SlurmJob, mut site: Policy) -> Policy {
        if !job.asked {
            site.only_report();
        }
        let mut policy = site.with(&self.policy);
        if self.lacks(job).is_some() || self.rules_disagree(job) {
            // The rule that really applies may exempt the job, or give it more time.
            policy.only_report();
        } else if let Some(rule) = self.rules_for(job)[0] {
            policy = policy.with(&rule.policy);
        }
        policy
    }

    /// Every policy that the site can give a Slurm job, with where it is set.
    pub fn policies(&self, site: Policy) -> Vec<(String, Policy)> {
        let common = site.with(&self.policy);
        let rules =
            self.rule.iter().zip(1..).map(|(it, n)| (format!("slurm.rule {n}"), common.clone().with(&it.policy)));
        [("slurm.policy".to_owned(), common.clone())].into_iter().chain(rules).collect()
    }

    pub fn is_in_use(&self) -> bool {
        std::env::var_os("SLURM_CONF").is_some()
            || self.bin_dir.is_some()
            || ["/etc/slurm/slurm.conf", CACHED_CONF].iter().any(|path| Path::new(path).exists())
    }

    pub fn goes_by_qos(&self) -> bool {
        self.rule.iter().any(|rule| !rule.qos.is_empty())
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
    use detector_client::policy::Outcome;

    use super::*;

    #[test]
    fn a_job_that_did_not_ask_gets_no_signal_from_the_policy_for_all() {
        let site = Policy::default().with(&toml::from_str("warn-signal = 'USR1'").unwrap());
        let policy =
            |asked| SlurmConfig::default().policy_for(&SlurmJob { asked, ..SlurmJob::default() }, site.clone());
        assert_eq!([true, false].map(|asked| policy(asked).warn_signal.is_some()), [true, false]);
    }

    #[test]
    fn a_rule_that_cannot_be_decided_kills_nothing() {
        let text = "watch = 'all'\npolicy.on-stall = 'kill'\n[[rule]]\nreservation = ['*']\nexempt = true\n\
                    [[rule]]\nmin-nodes = 4\nmax-nodes = 8\nqos = ['long']\npolicy.timeout = '9h'";
        let config: SlurmConfig = toml::from_str(text).unwrap();
        let outcome_for = |size, qos: Option<&str>, reservation: Option<&str>| {
            let (qos, reservation) = (qos.map(String::from), reservation.map(String::from));
            let job = SlurmJob { size, qos, reservation, nodes_in_doubt: true, ..SlurmJob::default() };
            let policy = config.policy_for(&job, Policy::default());
            config.watches(&job, true).then_some((policy.timeout.as_secs() / 3600, policy.on_stall))
        };
        assert_eq!(outcome_for(Some(4), None, Some("course")), None);
        assert_eq!([4, 8].map(|size| outcome_for(Some(size), Some("long"), None)), [Some((9, Outcome::Kill)); 2]);
        for (size, qos) in [(Some(3), Some("long")), (Some(9), None), (None, Some("short"))] {
            assert_eq!(outcome_for(size, qos, None), Some((1, Outcome::Kill)));
        }
        assert_eq!(
            [outcome_for(Some(4), None, None), outcome_for(None, Some("long"), None)],
            [Some((1, Outcome::Report)); 2]
        );
    }

    #[test]
    fn a_list_of_partitions_qos_or_reservations_is_killed_only_if_its_rules_agree() {
        for key in ["partition", "qos", "reservation"] {
            let text = format!(
                "rule = [{{ {key} = ['free*'], exempt = true }}, {{ {key} = ['a'], policy.on-stall = 'kill' }},\n\
                 {{ {key} = ['b'], policy.on-stall = 'kill' }}, {{ {key} = ['c'], policy.on-stall = 'requeue' }}]"
            );
            let config: SlurmConfig = toml::from_str(&text).unwrap();
            let outcome = |list: &str| {
                let job: SlurmJob = serde_json::from_value(serde_json::json!({ key: list })).unwrap();
                config.watches(&job, true).then(|| config.policy_for(&job, Policy::default()).on_stall)
            };
            assert_eq!(["a", "a,b", "a,"].map(outcome), [Some(Outcome::Kill); 3], "{key}");
            assert_eq!(["a,free", "free,a", "a,c", "a,other"].map(outcome), [Some(Outcome::Report); 4], "{key}");
            assert_eq!(["free1,free2", "other,free"].map(outcome), [None; 2], "{key}");
        }
    }

    #[test]
    fn rules_choose_who_is_watched_and_who_is_killed() {
        let text = "watch = 'all'\n[[rule]]\nuser = ['ann']\nexempt = true\n\
                    [[rule]]\npartition = ['gpu*']\naccount = ['ml']\npolicy = { on-stall = 'kill' }";
        let config: SlurmConfig = toml::from_str(text).unwrap();
        let outcome_for = |user: &str, partition: &str, comment: &str, asked: bool, allow_opt_out: bool| {
            let (user, partition, comment) = (user.into(), partition.into(), Some(comment.into()));
            let job = SlurmJob { user, partition, account: "ml".into(), comment, asked, ..SlurmJob::default() };
            (asked || config.watches(&job, allow_opt_out)).then(|| config.policy_for(&job, Policy::default()).on_stall)
        };
        assert_eq!(outcome_for("bo", "cpu", "", false, true), Some(Outcome::Report));
        assert_eq!(outcome_for("bo", "gpu2", "", false, true), Some(Outcome::Kill));
        assert_eq!(outcome_for("ann", "gpu2", "", false, true), None);
        assert_eq!(outcome_for("ann", "cpu", "iostall", true, true), Some(Outcome::Kill));
        assert_eq!(outcome_for("bo", "gpu2", "iostall:off", false, true), None);
        assert_eq!(outcome_for("bo", "gpu2", "iostall:off", false, false), Some(Outcome::Kill));
    }
}
