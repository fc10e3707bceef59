//! The two ways to steer the watch on a running container: a socket inside its pod, and the annotation for a pause.

use std::collections::BTreeMap;

use detector_client::duration;
use detector_client::text::printable;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tracing::warn;

use super::cgroups::main_process;
use super::container::Container;
use super::events::{EventRecorder, Reason};
use super::request::{self, PAUSE};
use crate::scheduler::{Host, HostCall, TenantSocket};

/// By the ID of each watched container.
#[derive(Default)]
pub struct Controls(BTreeMap<String, Control>);

#[derive(Default)]
struct Control {
    socket: Option<TenantSocket>,
    has_told_of_socket: bool,
    /// The annotation that has been acted on. `None` before the first look.
    pause: Option<Option<String>>,
}

impl Controls {
    pub fn update<'a>(
        &mut self,
        watched: impl Iterator<Item = (&'a Pod, &'a Container)>,
        recorder: &EventRecorder,
        host: &mut dyn Host,
    ) {
        let mut before = std::mem::take(&mut self.0);
        for (pod, container) in watched {
            let mut control = before.remove(&container.id).unwrap_or_default();
            let tell = |reason, text: String| recorder.tell_once_for_pod(pod, container, reason, &text);
            if let Some(problem) = control.open_socket(container, host) {
                warn!("{}", printable(&format!("job {}: {problem}", container.job_name())));
                recorder.remote.tell(HostCall::CountError);
                tell(Reason::Note, format!("ping and pause do not work inside this pod: {problem}"));
            }
            if let Some(problem) = control.follow_pause(pod, container, host) {
                tell(Reason::Mistake, format!("{PAUSE}: {problem}"));
            }
            self.0.insert(container.id.clone(), control);
        }
    }
}

impl Control {
    /// Returns a failure, the first time.
    fn open_socket(&mut self, container: &Container, host: &mut dyn Host) -> Option<String> {
        if self.socket.is_some() {
            return None;
        }
        let main = main_process(host.job(&container.job_name())?.cgroup?, true)?;
        let failure = host.listen_beside(main.pid, &container.pod.namespace).map(|it| self.socket = Some(it)).err()?;
        (!std::mem::replace(&mut self.has_told_of_socket, true)).then(|| format!("{failure:#}"))
    }

    /// Returns why the pause is not as asked.
    fn follow_pause(&mut self, pod: &Pod, container: &Container, host: &mut dyn Host) -> Option<String> {
        let text = pod.annotations().get(PAUSE).cloned();
        if self.pause.replace(text.clone()) == Some(text) {
            return None;
        }
        // With a value that is no duration, the pod is only reported.
        let asked = request::pause(pod).unwrap_or_default();
        let granted = asked.map(|asked| host.site().limits.max_pause.map_or(asked, |limit| asked.min(limit.0)));
        match host.pause(&container.job_name(), PAUSE, granted) {
            Err(refusal) => Some(refusal.to_string()),
            Ok(()) if granted == asked => None,
            Ok(()) => Some(format!("the pause ends after {}, which is this site's limit", duration::format(granted?))),
        }
    }
}
