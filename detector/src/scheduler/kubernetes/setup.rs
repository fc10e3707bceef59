//! What a daemon in a pod needs before it starts, and the checks of `iostall doctor`.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::{DynamicObject, ListParams, PostParams};
use nix::sched::{CloneFlags, setns};

use super::api::Api;
use super::config::Config;
use super::container::Container;
use super::{cgroups, stall_report};
use crate::cgroup::Hierarchies;
use crate::cluster::ClusterConfig;
use crate::os::{self, block_on};
use crate::scheduler::Checklist;

/// The Secret's entry.
const KEY: &str = "key";

pub fn prepare(api: &Api, config: &Config, cluster: Option<&ClusterConfig>) -> Result<()> {
    config.node()?;
    let is_in_pod = config.kubeconfig.is_none();
    if is_in_pod {
        let advice = "cannot enter the node's cgroup namespace: a pod needs hostPID and SYS_ADMIN, and a daemon \
                      outside one needs kubernetes.kubeconfig";
        join_cgroup_namespace().context(advice)?;
    }
    let Some(secret) = &config.key_secret else { return Ok(()) };
    let file = &cluster.context("kubernetes.key-secret needs a [cluster] table")?.key_file;
    // A container that restarts while the API server is down still has it.
    if !file.exists() {
        let key =
            block_on(fetch_key(api, secret)).with_context(|| format!("cannot get the key from the Secret {secret}"))?;
        write_key(file, &key).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

/// In a container's own, the cgroups of other pods have no path.
fn join_cgroup_namespace() -> Result<()> {
    let nodes = File::open("/proc/1/ns/cgroup")?;
    if nodes.metadata()?.ino() != fs::metadata("/proc/self/ns/cgroup")?.ino() {
        setns(nodes, CloneFlags::CLONE_NEWCGROUP)?;
    }
    Ok(())
}

/// The manifest has the Secret empty. The first daemon to find it so fills it, and the others lose the race.
async fn fetch_key(api: &Api, name: &str) -> Result<Vec<u8>> {
    for _ in 0..3 {
        let get = |client| async { kube::Api::<Secret>::default_namespaced(client).get(name).await };
        let mut secret = api.call(get).await?.context("it does not exist")?;
        let data = secret.data.get_or_insert_default();
        if let Some(ByteString(key)) = data.get(KEY) {
            return Ok(key.clone());
        }
        data.insert(KEY.into(), ByteString(os::random_hex::<32>().into_bytes()));
        let fill = |client| async {
            kube::Api::default_namespaced(client).replace(name, &PostParams::default(), &secret).await
        };
        api.call(fill).await?;
    }
    bail!("it stays empty")
}

fn write_key(file: &Path, key: &[u8]) -> Result<()> {
    let draft = file.with_extension("new");
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?.write_all(key)?;
    Ok(fs::rename(draft, file)?)
}

pub fn examine(api: &Api, config: &Config, checklist: &mut dyn Checklist) {
    let list = async {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", config.node()?));
        let pods = api.call(|client| async { kube::Api::<Pod>::all(client).list(&on_node).await }).await?;
        anyhow::Ok(pods.into_iter().flatten().flat_map(|pod| Container::running_in(&pod)).collect::<Vec<_>>())
    };
    let list_reports = |client| async {
        let reports = kube::Api::<DynamicObject>::all_with(client, &stall_report::resource());
        reports.list_metadata(&ListParams::default().limit(1)).await
    };
    // The client lives only as long as its runtime.
    let (containers, reports) = match block_on(async { Ok((list.await?, api.call(list_reports).await)) }) {
        Ok(found) => found,
        Err(cause) => return checklist.check("API server", Err(cause)),
    };
    checklist.check("API server", Ok(format!("it lists {} running containers on this node", containers.len())));
    let reports = reports.and_then(|reports| reports.context(stall_report::MISSING));
    checklist.check("StallReports", reports.map(|_| "the API server has the resource".into()));
    let find = || {
        let hierarchies = Hierarchies::find()?;
        let is_found = |it: &&Container| {
            cgroups::candidates(it, config.cgroup_root(), &hierarchies).iter().any(|path| path.exists())
        };
        let found = containers.iter().filter(is_found).count();
        ensure!(
            found > 0 || containers.is_empty(),
            "no container's cgroup is found: set kubernetes.cgroup-root to the kubelet's cgroupRoot"
        );
        Ok(format!("the cgroups of {found} are found"))
    };
    checklist.check("containers", find());
}
