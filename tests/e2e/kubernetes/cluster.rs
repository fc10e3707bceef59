//! Plays the kubelets: starts containers in the cgroups where they would be, and reports them to the API server.

use iostall_tests::*;
use serde_json::{Value, json};

use super::api_server::ApiServer;

pub const WRITES: &str = "workload write";
pub const HANGS: &str = "sleep 1000";

pub struct Cluster {
    /// Each one's cgroup is the root of that node's pods.
    pub nodes: Vec<Job>,
    pub api: ApiServer,
    addresses: Vec<String>,
}

impl Cluster {
    /// `rules` go at the end of the `[kubernetes]` table.
    pub fn start(node_count: usize, rules: &str) -> Self {
        let (api, port) = (ApiServer::start(), free_port());
        // All nodes listen at the same port.
        let network = format!("127.{}.{}", fastrand::u8(1..255), fastrand::u8(..));
        let addresses: Vec<_> = (1..=node_count).map(|host| format!("{network}.{host}")).collect();
        let start = |(index, address)| {
            let job = Job::on(&Node::down(""));
            let dir = &job.node.dir;
            let config = format!(
                "policy.timeout = {}\n[cluster]\nkey-file = '{}'\nlisten = '{address}:{port}'\n\
                 [kubernetes]\nnode = 'node-{index}'\nkubeconfig = '{}'\ncgroup-root = '{}'\n{rules}",
                seconds(timeout()),
                dir.cluster_key(),
                dir.write("kubeconfig", api.kubeconfig()),
                job.cgroup.path.file_name().unwrap().display()
            );
            dir.write("iostall.toml", config);
            job.node.start(&[]);
            job
        };
        Self { nodes: addresses.iter().enumerate().map(start).collect(), api, addresses }
    }

    /// A pod that asks for the default policy. The API server does not have it yet.
    pub fn pod(&self, name: &str, node: usize) -> Pod<'_> {
        let object = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"namespace": "train", "name": name, "uid": new_id(), "annotations": {"iostall/policy": "on"}},
            "spec": {"nodeName": format!("node-{node}"), "restartPolicy": "Never", "containers": [{"name": "main"}]},
            "status": {"phase": "Pending", "hostIP": self.addresses[node]},
        });
        Pod { cluster: self, host: &self.nodes[node], name: name.to_owned(), object, id: new_id() }
    }

    /// Stores a pod's owner, and returns the reference to it.
    pub fn owner(&self, version: &str, kind: &str, name: &str, labels: &Value, spec: &Value) -> Value {
        let (uid, path) = (new_id(), path_of(version, kind, name));
        let metadata = json!({"namespace": "train", "name": name, "uid": uid, "labels": labels});
        self.api.store().put(&path, json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}));
        json!({"apiVersion": version, "kind": kind, "name": name, "uid": uid, "controller": true})
    }

    /// Changes the object that `owner` has returned this reference to.
    pub fn edit(&self, reference: &Value, change: impl FnOnce(&mut Value)) {
        let [version, kind, name] = ["apiVersion", "kind", "name"].map(|field| reference[field].as_str().unwrap());
        change(self.api.store().objects.get_mut(&path_of(version, kind, name)).unwrap());
    }

    /// Its pods need the label `job`.
    pub fn job(&self, name: &str, pods: usize, labels: &Value) -> Value {
        let selector = json!({"matchLabels": {"job": name}});
        let spec = json!({"parallelism": pods, "completions": pods, "selector": selector, "template": {}});
        self.owner("batch/v1", "Job", name, labels, &spec)
    }

    /// The messages of an object's Events with this reason.
    pub fn events(&self, name: &str, reason: &str) -> Vec<String> {
        let events = self.api.store().events.clone();
        let found = events.iter().filter(|event| event["involvedObject"]["name"] == name && event["reason"] == reason);
        found.map(|event| event["message"].as_str().unwrap().to_owned()).collect()
    }
}

fn path_of(version: &str, kind: &str, name: &str) -> String {
    format!("/apis/{version}/namespaces/train/{}s/{name}", kind.to_lowercase())
}

fn running(name: &str, id: &str) -> Value {
    json!({
        "name": name, "containerID": format!("containerd://{id}"), "state": {"running": {}},
        "image": "", "imageID": "", "ready": true, "restartCount": 0,
    })
}

fn new_id() -> String {
    format!("{:016x}-{:016x}", fastrand::u64(..), fastrand::u64(..))
}

pub struct Pod<'a> {
    cluster: &'a Cluster,
    pub host: &'a Job,
    pub name: String,
    pub object: Value,
    /// Its main container's.
    id: String,
}

impl Pod<'_> {
    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.object["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn asking(self, policy: &str) -> Self {
        self.annotated("iostall/policy", policy)
    }

    pub fn not_asking(mut self) -> Self {
        self.object["metadata"]["annotations"] = json!({});
        self
    }

    pub fn labelled(mut self, key: &str, value: &str) -> Self {
        self.object["metadata"]["labels"][key] = value.into();
        self
    }

    pub fn owned_by(mut self, owner: &Value) -> Self {
        self.object["metadata"]["ownerReferences"] = json!([owner]);
        self.labelled("job", owner["name"].as_str().unwrap())
    }

    pub fn in_namespace(mut self, namespace: &str) -> Self {
        self.object["metadata"]["namespace"] = namespace.into();
        self
    }

    pub fn on_nodes_network(mut self) -> Self {
        self.object["spec"]["hostNetwork"] = true.into();
        self
    }

    fn namespace(&self) -> &str {
        self.object["metadata"]["namespace"].as_str().unwrap()
    }

    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace(), self.name)
    }

    pub fn job_name(&self) -> String {
        format!("{}/{}/main", self.namespace(), self.name)
    }

    pub fn cgroup_of(&self, id: &str) -> String {
        let uid = self.object["metadata"]["uid"].as_str().unwrap();
        format!("kubepods/besteffort/pod{uid}/{id}")
    }

    pub fn cgroup(&self) -> String {
        self.cgroup_of(&self.id)
    }

    pub fn apply(&self) {
        self.cluster.api.store().put(&self.path(), self.object.clone());
    }

    /// Starts a container in a folder and in namespaces of its own, and returns its ID.
    fn start_container(&self, script: &str) -> String {
        let id = new_id();
        self.host.dir.write(&format!("{id}/main"), script);
        let network = if self.object["spec"]["hostNetwork"] == true { "" } else { "--net" };
        let environment = "env -u IOSTALL_SOCKET KUBERNETES_SERVICE_HOST=none";
        let command = format!("cd {id}; exec {environment} unshare {network} --pid --fork --mount-proc sh main");
        self.host.start_in(&self.cgroup_of(&id), &command);
        wait_until("the container", || self.processes_of(&id).len() > 1);
        id
    }

    /// Starts its main container, without telling the API server.
    pub fn start(mut self, script: &str) -> Self {
        self.id = self.start_container(script);
        (self.object["status"]["phase"], self.object["status"]["containerStatuses"]) =
            (json!("Running"), json!([running("main", &self.id)]));
        self
    }

    /// Its name must sort before `main`.
    pub fn with_sidecar(mut self, name: &str, script: &str) -> Self {
        let status = running(name, &self.start_container(script));
        self.object["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": name}));
        self.object["status"]["containerStatuses"].as_array_mut().unwrap().insert(0, status);
        self
    }

    pub fn run(self, script: &str) -> Self {
        let pod = self.start(script);
        pod.apply();
        pod
    }

    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.id)
    }

    /// Makes `WRITES` hang.
    pub fn stop_writing(&self) {
        self.host.dir.write(&self.file("stop"), "");
    }

    pub fn processes(&self) -> Vec<u32> {
        self.processes_of(&self.id)
    }

    fn processes_of(&self, id: &str) -> Vec<u32> {
        let list = std::fs::read_to_string(self.host.cgroup.path.join(self.cgroup_of(id)).join("cgroup.procs"));
        list.unwrap_or_default().lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The status of its condition `IOStalled`, or null.
    pub fn condition(&self) -> Value {
        let pod = self.cluster.api.store().objects[&self.path()].clone();
        let condition = &pod["status"]["conditions"][0];
        assert!(condition.is_null() || condition["type"] == "IOStalled", "{condition}");
        condition["status"].clone()
    }

    #[track_caller]
    pub fn wait_for_event(&self, reason: &str) -> String {
        wait_for(&format!("{}'s Event {reason}", self.name), || self.cluster.events(&self.name, reason).pop())
    }

    #[track_caller]
    pub fn is_watched(&self) {
        wait_until(&format!("{} to be watched", self.name), || !self.host.node.status(&self.job_name()).is_null());
    }

    #[track_caller]
    pub fn dies(&self) {
        wait_until(&format!("{} to die", self.name), || self.processes().is_empty());
        assert_eq!(self.condition(), "True");
    }
}

#[track_caller]
pub fn live_for(timeouts: f64, pods: &[&Pod]) {
    wait_timeouts(timeouts);
    for pod in pods {
        assert!(!pod.processes().is_empty(), "{} is dead", pod.name);
        assert_ne!(pod.condition(), "True", "{}", pod.name);
    }
}
