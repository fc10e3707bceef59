//! What a pod asks for with its annotations and labels, and what comes of that under the site's rules.

use detector_client::policy::{Settings, SettingsError, resembles_program};
use detector_client::text::quoted;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::container::restart_policy;

pub const POLICY: &str = "iostall/policy";
pub const PAUSE: &str = "iostall/pause";
pub const GANG: &str = "iostall/gang";
pub const GANG_SIZE: &str = "iostall/gang-size";

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    #[default]
    Nothing,
    Off,
    Policy(String),
    /// With the explanation.
    Mistake(String),
}

impl Request {
    pub fn of(pod: &Pod) -> Self {
        if let Some(mistake) = misplaced_key(pod).or_else(|| check_gang_size(pod).err()) {
            return Self::Mistake(mistake);
        }
        let Some(text) = pod.annotations().get(POLICY) else { return Self::Nothing };
        match text.trim().to_ascii_lowercase().as_str() {
            "off" | "false" | "no" => Self::Off,
            "on" | "true" | "yes" => Self::Policy(String::new()),
            // A block of YAML has a line for each key.
            _ => Self::Policy(text.lines().collect::<Vec<_>>().join(",")),
        }
    }

    /// Empty unless it is a policy.
    pub fn settings(&self) -> Result<Settings, String> {
        match self {
            Self::Nothing | Self::Off => Ok(Settings::default()),
            Self::Policy(text) => parse(text).map_err(|cause| format!("{POLICY}: {cause}")),
            Self::Mistake(mistake) => Err(mistake.clone()),
        }
    }

    /// Whether the site watches the pod even if it asks for nothing. One that always restarts is a service.
    pub fn is_imposed(&self, pod: &Pod, config: &Config, allow_opt_out: bool) -> bool {
        let is_batch = restart_policy(pod) != "Always";
        is_batch && config.watches(&pod.namespace().unwrap_or_default()) && !(allow_opt_out && *self == Self::Off)
    }

    pub fn is_watched(&self, pod: &Pod, config: &Config, allow_opt_out: bool) -> bool {
        matches!(self, Self::Policy(_) | Self::Mistake(_)) || self.is_imposed(pod, config, allow_opt_out)
    }
}

fn parse(text: &str) -> Result<Settings, String> {
    Settings::parse_owners(text).map_err(|cause| match cause {
        SettingsError::ActionWithoutProcess(key) => format!("a pod cannot give programs, so {key} is refused"),
        other => other.to_string(),
    })
}

fn check_gang_size(pod: &Pod) -> Result<(), String> {
    let Some(text) = pod.annotations().get(GANG_SIZE) else { return Ok(()) };
    if !pod.labels().contains_key(GANG) {
        return Err(format!("{GANG_SIZE} needs the label {GANG}"));
    }
    text.trim().parse::<usize>().map(drop).map_err(|_| format!("{GANG_SIZE}: {} is not a number of pods", quoted(text)))
}

fn misplaced_key(pod: &Pod) -> Option<String> {
    let is_ours = |key: &&String| {
        let word = key.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
        word.eq_ignore_ascii_case("iostall")
            || key.split_once('/').is_some_and(|(prefix, name)| {
                resembles_program(prefix) && ["policy", "pause", "gang", "gang-size"].contains(&name)
            })
    };
    let annotation =
        pod.annotations().keys().filter(is_ours).find(|key| ![POLICY, PAUSE, GANG_SIZE].contains(&key.as_str()));
    let label = pod.labels().keys().filter(is_ours).find(|key| *key != GANG);
    let (kind, key) = annotation.map(|key| ("annotation", key)).or(label.map(|key| ("label", key)))?;
    let known = format!("it reads the annotations {POLICY}, {PAUSE} and {GANG_SIZE}, and the label {GANG}");
    Some(format!("iostall has no {kind} {}: {known}", quoted(key)))
}

#[cfg(test)]
mod tests {
    use detector_client::policy::Key;
    use serde_json::{Value, json};

    use super::*;

    fn request(annotations: Value, labels: Value) -> Request {
        Request::of(
            &serde_json::from_value(json!({"metadata": {"annotations": annotations, "labels": labels}})).unwrap(),
        )
    }

    #[test]
    fn a_policy_reads_the_same_however_it_is_laid_out() {
        let settings = |text| request(json!({POLICY: text}), json!({})).settings().unwrap();
        for text in
            ["10m,scope=pod", " timeout = 10m, scope=pod ", "timeout=10m\nscope=pod\n", "timeout=10m,\r\nscope=pod"]
        {
            assert_eq!(settings(text), settings("timeout=10m,scope=pod"), "{text:?}");
        }
        assert!(!settings("ignore=sh,timeout:sleep,fatal='after timeout=600'").has(Key::Timeout));
        assert_eq!(["", "True"].map(settings), [Settings::default(), Settings::default()]);
        assert_eq!(request(json!({POLICY: "Off "}), json!({})), Request::Off);
    }

    #[test]
    fn a_key_that_was_meant_for_iostall_is_not_passed_over() {
        let mistakes = [
            (json!({"iostall/polcy": "1h"}), json!({}), "no annotation 'iostall/polcy'"),
            (json!({"iostall.io/policy": "1h"}), json!({}), "no annotation 'iostall.io/policy'"),
            (json!({"iostal/policy": "1h"}), json!({}), "no annotation 'iostal/policy'"),
            (json!({}), json!({POLICY: "1h"}), "no label 'iostall/policy'"),
            (json!({POLICY: "1h", GANG: "a"}), json!({}), "no annotation 'iostall/gang'"),
            (json!({GANG_SIZE: "4"}), json!({}), "needs the label"),
            (json!({GANG_SIZE: "four"}), json!({GANG: "a"}), "not a number"),
            (json!({POLICY: "timout=1h"}), json!({}), "did you mean timeout?"),
            (json!({POLICY: "action=/bin/id"}), json!({}), "action is refused"),
            (json!({POLICY: "timeout: 1h"}), json!({}), "write each key as timeout=VALUE"),
            (json!({POLICY: "ignore=a on-stall=report"}), json!({}), "write each key as on-stall=VALUE"),
            (json!({POLICY: "ignore=a;timeout=1h"}), json!({}), "write each key as timeout=VALUE"),
            (json!({POLICY: "ignore=a,timeout:1h"}), json!({}), "write each key as timeout=VALUE"),
            (json!({POLICY: "fatal=CUDA error timeout=1h"}), json!({}), "write each key as timeout=VALUE"),
        ];
        for (annotations, labels, text) in mistakes {
            let mistake = request(annotations, labels).settings().unwrap_err();
            assert!(mistake.contains(text), "{mistake}");
        }
        assert_eq!(
            request(json!({"install/policy": "a", "iostat/interval": "1"}), json!({"app": "iostall"})),
            Request::Nothing
        );
    }
}
