//! The image for Kubernetes, as an OCI archive. No container engine is needed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::VERSION;
use crate::shell::{Run, cargo, fresh_dir, target_dir, workspace};

/// NVIDIA's runtime adds its library to the container, and that needs these.
const FOR_NVML: [&str; 3] = ["libdl.so.2", "libpthread.so.0", "librt.so.1"];
/// The Debian packages of which the image holds a part.
const BORROWED: [&str; 3] = ["dash", "libc6", "libgcc-s1"];

pub fn build() -> Result<PathBuf> {
    cargo().args(["build", "--release", "--locked", "--package", "iostall", "--features", "kubernetes"]).run()?;
    let (image, program) = (Image::new("iostall")?, target_dir().join("release/iostall"));
    image.add_program(&program, "usr/bin/iostall")?;
    image.add(Path::new("/bin/dash"), "bin/sh")?;
    for library in FOR_NVML.map(|name| format!("/lib/x86_64-linux-gnu/{name}")) {
        image.add(Path::new(&library), &library[1..])?;
    }
    for notice in BORROWED.map(|package| format!("/usr/share/doc/{package}/copyright")) {
        image.add(Path::new(&notice), &notice[1..])?;
    }
    for licence in super::formats::LICENCES {
        image.add(&workspace().join(licence), &format!("usr/share/doc/iostall/{licence}"))?;
    }
    // With the last two, that runtime lets it read every GPU without taking one from the jobs.
    let variables = ["PATH=/usr/bin:/bin", "NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=utility"];
    image.pack(VERSION, &json!({"Entrypoint": ["/usr/bin/iostall"], "Cmd": ["daemon"], "Env": variables}))
}

/// An image of one layer. The same files give the same bytes.
pub struct Image {
    name: &'static str,
    dir: PathBuf,
}

impl Image {
    pub fn new(name: &'static str) -> Result<Self> {
        let dir = target_dir().join(format!("dist/trees/{name}-image"));
        fresh_dir(&dir)?;
        fs::create_dir_all(dir.join("archive/blobs/sha256"))?;
        Ok(Self { name, dir })
    }

    pub fn add(&self, from: &Path, to: &str) -> Result<()> {
        let mode = if to.starts_with("usr/share/") { "644" } else { "755" };
        Command::new("install").args(["-D", "-m", mode]).arg(from).arg(self.dir.join("root").join(to)).run()
    }

    /// With the libraries that it is linked to.
    pub fn add_program(&self, from: &Path, to: &str) -> Result<()> {
        let linked = Command::new("ldd").arg(from).read()?;
        for library in linked.split_whitespace().filter(|word| word.starts_with('/')) {
            self.add(Path::new(library), &library[1..])?;
        }
        self.add(from, to)
    }

    /// `config` says how to run it. Returns the archive.
    pub fn pack(self, tag: &str, config: &Value) -> Result<PathBuf> {
        let Self { name, dir } = &self;
        tar(&dir.join("root"), &dir.join("layer.tar"))?;
        let content = digest(&fs::read(dir.join("layer.tar"))?);
        Command::new("gzip").arg("--no-name").arg(dir.join("layer.tar")).run()?;
        let layer = self.store("layer.v1.tar+gzip", &fs::read(dir.join("layer.tar.gz"))?)?;

        let files = json!({"type": "layers", "diff_ids": [content]});
        let config = json!({"architecture": "amd64", "os": "linux", "config": config, "rootfs": files});
        let config = self.store("config.v1+json", config.to_string().as_bytes())?;
        let kind = "manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type(kind), "config": config, "layers": [layer]});
        let mut manifest = self.store(kind, manifest.to_string().as_bytes())?;
        let full_name = format!("localhost/{name}:{tag}");
        manifest["annotations"] =
            json!({"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": full_name});

        fs::write(dir.join("archive/index.json"), json!({"schemaVersion": 2, "manifests": [manifest]}).to_string())?;
        fs::write(dir.join("archive/oci-layout"), json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
        let archive = target_dir().join(format!("dist/{name}-{tag}.oci.tar"));
        tar(&dir.join("archive"), &archive)?;
        Ok(archive)
    }

    /// Adds a blob, and returns its descriptor.
    fn store(&self, kind: &str, bytes: &[u8]) -> Result<Value> {
        let digest = digest(bytes);
        fs::write(self.dir.join("archive/blobs").join(digest.replace(':', "/")), bytes)?;
        Ok(json!({"mediaType": media_type(kind), "digest": digest, "size": bytes.len()}))
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

fn tar(dir: &Path, file: &Path) -> Result<()> {
    let names: std::collections::BTreeSet<_> = fs::read_dir(dir)?.flatten().map(|entry| entry.file_name()).collect();
    let reproducibly = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "--mode=go-w,a+rX"];
    Command::new("tar").current_dir(dir).args(reproducibly).arg("-cf").arg(file).args(names).run()
}
