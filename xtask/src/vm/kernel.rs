//! Fetches Debian's kernels, and builds the initramfs that boots them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::packages::Archive;
use crate::shell::{Run, cache_dir, fresh_dir};

const MODULES: [&str; 11] = [
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "overlay",
    "virtio_blk",
    "crc32c_generic",
    "ext4",
    "xfs",
    "fuse",
    "loop",
    "autofs4",
];

pub struct Kernel {
    pub image: PathBuf,
    pub initramfs: PathBuf,
}

/// `meta_package` names the kernel, and `architecture` is Debian's word for its processor.
pub fn prepare(meta_package: &str, architecture: &'static str) -> Result<Kernel> {
    let dir = cache_dir()?.join(meta_package);
    let (image, root) = (dir.join("vmlinuz"), dir.join("initramfs"));
    if !image.exists() {
        eprintln!("fetching {meta_package}");
        fresh_dir(&dir)?;
        let (archive, unpacked) = (Archive::open(architecture)?, dir.join("unpacked"));
        archive.unpack(&archive.dependency(meta_package, "linux-image-")?, &unpacked)?;
        archive.unpack("busybox-static", &unpacked)?;
        fs::create_dir_all(root.join("modules"))?;
        fs::copy(unpacked.join("bin/busybox"), root.join("busybox"))?;
        let release = copy_modules(&unpacked, &root.join("modules"))?;
        fs::rename(unpacked.join(format!("boot/vmlinuz-{release}")), &image)?;
        fs::remove_dir_all(unpacked)?;
    }
    fs::copy(Path::new(env!("CARGO_MANIFEST_DIR")).join("guest/init"), root.join("init"))?;
    let initramfs = dir.join("initramfs.cpio");
    Command::new("sh")
        .args(["-ec", "find . | cpio --quiet -o -H newc > ../new.cpio; mv ../new.cpio ../initramfs.cpio"])
        .current_dir(&root)
        .run()?;
    Ok(Kernel { image, initramfs })
}

/// Copies the modules, numbered in the order in which they load. Returns the kernel's release.
fn copy_modules(unpacked: &Path, to: &Path) -> Result<String> {
    if !unpacked.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", unpacked.join("lib"))?;
    }
    let release =
        fs::read_dir(unpacked.join("lib/modules"))?.next().context("the package has no modules")??.file_name();
    Command::new("/sbin/depmod").arg("--basedir").arg(unpacked).arg(&release).run()?;
    let mut modprobe = Command::new("/sbin/modprobe");
    modprobe
        .args(["--all", "--show-depends", "--dirname"])
        .arg(unpacked)
        .arg("--set-version")
        .arg(&release)
        .args(MODULES);
    let listed = modprobe.read()?;
    let mut copied = Vec::new();
    for path in listed.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next()) {
        if !copied.contains(&path) {
            let target = fs::File::create(to.join(format!("{:02}.ko", copied.len())))?;
            Command::new("xz").args(["--decompress", "--force", "--stdout", path]).stdout(target).run()?;
            copied.push(path);
        }
    }
    Ok(release.to_string_lossy().into_owned())
}
