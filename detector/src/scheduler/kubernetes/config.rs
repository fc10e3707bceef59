//! The `[kubernetes]` table: which pods a site watches, and with which policy.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use detector_client::policy::{Policy, Settings, glob};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;

use super::cgroups;
use super::kinds::{BUILT_IN, GroupKind, Kind};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// This node's name in Kubernetes, if it is not in `NODE_NAME`.
    node: Option<String>,
    /// For a daemon that runs outside a pod.
    pub kubeconfig: Option<PathBuf>,
    /// The Secret, in the daemon's own namespace, from which `cluster.key-file` is made.
    pub key_secret: Option<String>,
    /// The kubelet's `cgroupRoot`.
    cgroup_root: Option<PathBuf>,
    gang: Vec<Kind>,
    job_owners: Vec<GroupKind>,
    policy: Settings,
    rule: Vec<Rule>,
}

/// The first rule that names a pod's namespace applies. One without that key applies to all.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct Rule {
    namespace: Option<Vec<String>>,
    exempt: bool,
    policy: Settings,
}

impl Config {
    pub fn node(&self) -> Result<String> {
        let name = self.node.clone().or_else(|| std::env::var("NODE_NAME").ok()).filter(|name| !name.is_empty());
        name.context("this node's name in Kubernetes is not known: set NODE_NAME, or kubernetes.node")
    }

    /// Unless it is set, it is that of the daemon's own pod.
    pub fn cgroup_root(&self) -> &Path {
        self.cgroup_root.as_ref().unwrap_or(&cgroups::OWN_ROOT)
    }

    /// In the order in which they are tried. What a pod's owner says with the label comes first.
    pub fn kinds(&self) -> impl Iterator<Item = &Kind> {
        let mut built_in = BUILT_IN.gang.iter().filter(|kind| self.gang.iter().all(|own| own.name != kind.name));
        built_in.next().into_iter().chain(&self.gang).chain(built_in)
    }

    pub fn owns_whole_jobs(&self, owner: &OwnerReference) -> bool {
        BUILT_IN.job_owners.iter().chain(&self.job_owners).any(|kind| kind.matches(owner))
    }

    fn rule_for(&self, namespace: &str) -> Option<&Rule> {
        let fits = |glob: &String| glob::matches(glob, namespace.as_bytes());
        self.rule.iter().find(|rule| rule.namespace.as_ref().is_none_or(|globs| globs.iter().any(fits)))
    }

    /// Whether the site watches batch pods there that have not asked.
    pub fn watches(&self, namespace: &str) -> bool {
        self.rule_for(namespace).is_some_and(|rule| !rule.exempt)
    }

    /// A pod that did not ask is only reported, unless `[kubernetes.policy]` or its rule says otherwise.
    pub fn policy_for(&self, namespace: &str, asked: bool, mut site: Policy) -> Policy {
        if !asked {
            site.only_report();
        }
        let policy = site.with(&self.policy);
        self.rule_for(namespace).into_iter().fold(policy, |policy, rule| policy.with(&rule.policy))
    }

    /// Every policy that the site can give a pod, with where it is set.
    pub fn policies(&self, site: Policy) -> Vec<(String, Policy)> {
        let common = site.with(&self.policy);
        let of_rule = |(rule, n): (&Rule, u32)| (format!("kubernetes.rule {n}"), common.clone().with(&rule.policy));
        [("kubernetes.policy".to_owned(), common.clone())]
            .into_iter()
            .chain(self.rule.iter().zip(1..).map(of_rule))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use detector_client::policy::Outcome;

    use super::*;

    #[test]
    fn a_namespace_is_only_reported_until_its_rule_says_otherwise() {
        let text = "[[rule]]\nnamespace = []\npolicy.on-stall = 'kill'\n\
                    [[rule]]\nnamespace = ['kube-*']\nexempt = true\n\
                    [[rule]]\nnamespace = ['train']\npolicy.on-stall = 'kill'\n[[rule]]";
        let config: Config = toml::from_str(text).unwrap();
        let outcome_for = |namespace| {
            config.watches(namespace).then(|| config.policy_for(namespace, false, Policy::default()).on_stall)
        };
        assert_eq!(
            ["kube-system", "train", "web"].map(outcome_for),
            [None, Some(Outcome::Kill), Some(Outcome::Report)]
        );
        assert!(!Config::default().watches("train"));
    }
}
