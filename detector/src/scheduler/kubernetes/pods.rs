//! Follows the pods of this node, and of no other.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;
use kube::runtime::watcher::{self, Event, watcher};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::api::{Api, CALL_TIMEOUT, explain};
use crate::os::lock;
use crate::scheduler::rate_limit::jittered;
use crate::scheduler::{HostCall, Remote};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The API server no longer has the version at which the watch was to go on.
const EXPIRED: u16 = 410;

type ByUid = BTreeMap<String, Arc<Pod>>;

/// `None` until they have been listed. While the API server is down they stay as they were.
#[derive(Clone, Default)]
pub struct Pods(Arc<Mutex<Option<ByUid>>>);

impl Pods {
    pub fn all(&self) -> Option<Vec<Arc<Pod>>> {
        Some(lock(&self.0).as_ref()?.values().cloned().collect())
    }

    pub async fn follow(self, api: Arc<Api>, remote: Remote) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let started = Instant::now();
            if let Err(cause) = self.list_and_watch(&api, &remote).await {
                remote.tell(HostCall::CountError);
                if api.note_watch(Some(format!("{cause:#}"))) {
                    warn!("new pods are not watched while {cause:#}");
                }
            }
            if started.elapsed() > LONGEST_PAUSE {
                pause = SHORTEST_PAUSE;
            }
            // Every node has lost its watch at the same moment.
            sleep(jittered(pause)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Returns when the watch has expired.
    async fn list_and_watch(&self, api: &Api, remote: &Remote) -> Result<()> {
        let node = api.config().context("there is no [kubernetes] table")?.node()?;
        let on_node = watcher::Config::default().fields(&format!("spec.nodeName={node}"));
        let mut events = pin!(watcher(kube::Api::<Pod>::all(api.client().await?), on_node));
        let mut listed = Some(BTreeMap::new());
        loop {
            let limit = if listed.is_some() { CALL_TIMEOUT } else { Duration::MAX };
            let event = timeout(limit, events.next())
                .await
                .map_err(|_| anyhow!("the API server does not list this node's pods in time"))?;
            match event.context("the watch has ended")? {
                Ok(Event::Init) => listed = Some(BTreeMap::new()),
                Ok(Event::InitApply(pod)) => listed.get_or_insert_default().extend([entry(pod)]),
                Ok(Event::InitDone) => {
                    *lock(&self.0) = listed.take();
                    if api.note_watch(None) {
                        info!("the API server answers again");
                    }
                }
                Ok(Event::Apply(pod)) => lock(&self.0).get_or_insert_default().extend([entry(pod)]),
                Ok(Event::Delete(pod)) => drop(lock(&self.0).get_or_insert_default().remove(&entry(pod).0)),
                Err(watcher::Error::WatchError(status)) if status.code == EXPIRED => return Ok(()),
                Err(watcher::Error::WatchError(status)) => bail!(explain(&kube::Error::Api(status))),
                Err(
                    watcher::Error::InitialListFailed(error)
                    | watcher::Error::WatchStartFailed(error)
                    | watcher::Error::WatchFailed(error),
                ) => bail!(explain(&error)),
                Err(other) => bail!(other),
            }
            if listed.is_none() {
                remote.tell(HostCall::Sync);
            }
        }
    }
}

/// Leaves out what is large, and the environment, which may hold secrets.
fn entry(mut pod: Pod) -> (String, Arc<Pod>) {
    pod.metadata.managed_fields = None;
    pod.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
    pod.spec = pod.spec.map(|spec| PodSpec {
        containers: spec.containers.into_iter().map(|it| Container { name: it.name, ..Container::default() }).collect(),
        restart_policy: spec.restart_policy,
        host_pid: spec.host_pid,
        share_process_namespace: spec.share_process_namespace,
        ..PodSpec::default()
    });
    (pod.uid().unwrap_or_default(), Arc::new(pod))
}
