//! What the Kubernetes guest gets besides the tests: the control plane, the kubelet, and two images.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::kernel::busybox;
use crate::dist::image::{self, Image};
use crate::packages::from_conda_forge;

const RELEASE: &str = "1.34.3";
const PROGRAMS: [(&str, &str, &[&str]); 4] = [
    ("kubernetes-server", RELEASE, &["kube-apiserver", "kube-controller-manager", "kube-scheduler"]),
    ("kubernetes-node", RELEASE, &["kubelet"]),
    ("kubernetes-client", RELEASE, &["kubectl"]),
    ("etcd", "3.4.16", &["etcd"]),
];

pub fn files() -> Result<Vec<PathBuf>> {
    let mut files = vec![image::build()?, for_pods()?];
    for (package, version, programs) in PROGRAMS {
        let prefix = from_conda_forge(package, version)?;
        files.extend(programs.iter().map(|program| prefix.join("bin").join(program)));
    }
    Ok(files)
}

/// It serves as the sandbox too.
fn for_pods() -> Result<PathBuf> {
    let (image, program) = (Image::new("busybox")?, busybox("amd64")?);
    ["bin/sh", "bin/sleep"].iter().try_for_each(|name| image.add(&program, name))?;
    image.pack("test", &json!({"Entrypoint": ["/bin/sleep", "99999999"], "Env": ["PATH=/bin"]}))
}
