//! What the Kubernetes guest gets besides the tests: the control plane, the kubelet, and three images.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::kernel::busybox;
use crate::dist::image::{self, Image};
use crate::packages::{self, from_conda_forge};
use crate::shell::{target_dir, workspace};

const RELEASE: &str = "1.34.3";
const PROGRAMS: [(&str, &str, &[&str]); 4] = [
    ("kubernetes-server", RELEASE, &["kube-apiserver", "kube-controller-manager", "kube-scheduler"]),
    ("kubernetes-node", RELEASE, &["kubelet"]),
    ("kubernetes-client", RELEASE, &["kubectl"]),
    ("etcd", "3.4.16", &["etcd"]),
];

pub fn files() -> Result<Vec<PathBuf>> {
    let mut files = vec![image::build()?, for_sandboxes()?, for_pods()?];
    for (package, version, programs) in PROGRAMS {
        let prefix = from_conda_forge(package, version)?;
        files.extend(programs.iter().map(|program| prefix.join("bin").join(program)));
    }
    Ok(files)
}

fn for_pods() -> Result<PathBuf> {
    packages::install(&["openssh-client", "openssh-server"])?;
    let (image, shell) = (Image::new("train")?, busybox("amd64")?);
    ["bin/sh", "bin/sleep"].iter().try_for_each(|name| image.add(&shell, name))?;
    image.add(&workspace().join("tests/fixtures/kubernetes/train"), "bin/train")?;
    image.add_program(&target_dir().join("release/iostall"), "bin/iostall")?;
    for (folder, name) in [("/usr/sbin", "sshd"), ("/usr/bin", "ssh"), ("/usr/bin", "ssh-keygen")] {
        image.add_program(&Path::new(folder).join(name), &format!("bin/{name}"))?;
    }
    image.pack("test", &json!({"Entrypoint": ["/bin/train"], "Env": ["PATH=/bin"]}))
}

fn for_sandboxes() -> Result<PathBuf> {
    let (image, program) = (Image::new("busybox")?, busybox("amd64")?);
    ["bin/sh", "bin/sleep"].iter().try_for_each(|name| image.add(&program, name))?;
    image.pack("test", &json!({"Entrypoint": ["/bin/sleep", "99999999"], "Env": ["PATH=/bin"]}))
}
