//! The two ways to steer the watch on a running container: a socket inside its pod, and the annotation for a pause.

use std::collections::BTreeMap;
use std::time::Duration;

use detector_client::duration;
use detector_client::text::printable;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::task::JoinHandle;
use tracing::warn;

use super::cgroups::main_process;
use super::container::Container;
use super::events::{EventRecorder, Reason};
use super::request::PAUSE;
use crate::scheduler::{Host, HostCall, TenantSocket};

/// For a value that is no duration. Its owner has wanted a pause, and gets time to notice.
const MISTYPED_PAUSE: Duration = Duration::from_hours(24);
const RETRY_SPACING: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Controls {
    /// By the ID of each watched container.
    containers: BTreeMap<String, Control>,
    /// It brings another look at the sockets that are missing.
    retry: Option<JoinHandle<()>>,
}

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
        let mut before = std::mem::take(&mut self.containers);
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
            self.containers.insert(container.id.clone(), control);
        }
        self.retry.take().iter().for_each(JoinHandle::abort);
        if self.containers.values().any(|control| control.socket.is_none()) {
            let remote = host.remote();
            self.retry = Some(tokio::spawn(async move {
                tokio::time::sleep(RETRY_SPACING).await;
                remote.tell(HostCall::Sync);
            }));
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
        if self.pause.replace(text.clone()).as_ref() == Some(&text) {
            return None;
        }
        let text = text.filter(|text| !["", "off", "false", "no"].contains(&&*text.trim().to_ascii_lowercase()));
        let parsed = text.map(|text| duration::parse(text.trim())).transpose();
        let asked = *parsed.as_ref().unwrap_or(&Some(MISTYPED_PAUSE));
        let granted = asked.map(|asked| host.site().limits.max_pause.map_or(asked, |limit| asked.min(limit.0)));
        if let Err(refusal) = host.pause(&container.job_name(), PAUSE, granted) {
            return Some(refusal.to_string());
        }
        let length = duration::format(granted?);
        match parsed {
            Err(cause) => Some(format!("{cause}. The pod is paused for {length} meanwhile")),
            Ok(_) => (granted != asked).then(|| format!("the pause ends after {length}, which is this site's limit")),
        }
    }
}
