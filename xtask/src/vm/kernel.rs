//! Fetches Debian's kernels, and builds the initramfs that boots them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::archive::{Archive, HOST_SUITE};
use crate::cache;
use crate::shell::{Run, fresh_dir, workspace};

/// Every guest loads these, or has them built in.
const MODULES: [&str; 13] = [
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "overlay",
    "virtio_blk",
    "crc32c",
    "ext4",
    "xfs",
    "fuse",
    "loop",
    "autofs4",
    "tcp_diag",
    "unix_diag",
];

/// A Debian meta-package, which depends on the suite's current kernel.
#[derive(Clone, Copy)]
pub struct KernelPackage {
    pub suite: &'static str,
    pub name: &'static str,
}

/// An unpacked kernel with all its modules. It never changes, so checkouts that load different ones can share it.
pub struct Kernel {
    dir: PathBuf,
    release: String,
    architecture: &'static str,
}

impl Kernel {
    pub fn fetch(package: KernelPackage, architecture: &'static str) -> Result<Self> {
        let name = format!("{}-{}", package.suite, package.name);
        let dir = cache::entry(&name, |dir| unpack(package, architecture, dir))?;
        Ok(Self { release: release_in(&dir)?, dir, architecture })
    }

    pub fn image(&self) -> PathBuf {
        // Newer packages keep it beside the modules, and copy it to /boot as they are installed.
        let in_boot = self.dir.join(format!("boot/vmlinuz-{}", self.release));
        if in_boot.exists() { in_boot } else { self.modules().join("vmlinuz") }
    }

    /// What belongs in `/lib/modules`.
    pub fn modules(&self) -> PathBuf {
        self.dir.join("lib/modules").join(&self.release)
    }

    pub fn write_initramfs(&self, file: &Path) -> Result<()> {
        let root = file.with_extension("files");
        fresh_dir(&root)?;
        fs::copy(busybox(self.architecture)?, root.join("busybox"))?;
        fs::copy(workspace().join("xtask/guest/init"), root.join("init"))?;
        self.copy_modules(&root.join("modules"))?;
        let mut cpio = Command::new("sh");
        cpio.args(["-ec", "find . | cpio --quiet -o -H newc"])
            .current_dir(&root)
            .stdout(fs::File::create(file)?)
            .run()?;
        Ok(fs::remove_dir_all(root)?)
    }

    /// Names the copies `00.ko`, `01.ko` and so on, so that the guest's init loads them in dependency order.
    fn copy_modules(&self, to: &Path) -> Result<()> {
        fs::create_dir(to)?;
        let mut modprobe = Command::new("/sbin/modprobe");
        modprobe.args(["--all", "--show-depends", "--set-version", &self.release, "--dirname"]).arg(&self.dir);
        let listed = modprobe.args(MODULES).read()?;
        let mut copied = Vec::new();
        for path in listed.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next()) {
            if !copied.contains(&path) {
                let target = fs::File::create(to.join(format!("{:02}.ko", copied.len())))?;
                Command::new("xz").args(["--decompress", "--force", "--stdout", path]).stdout(target).run()?;
                copied.push(path);
            }
        }
        Ok(())
    }
}

/// The program, statically linked.
pub fn busybox(architecture: &'static str) -> Result<PathBuf> {
    let dir = cache::entry(&format!("busybox-{architecture}"), |dir| {
        fresh_dir(dir)?;
        Archive::open(HOST_SUITE, architecture)?.unpack("busybox-static", dir)
    })?;
    Ok(dir.join("bin/busybox"))
}

fn unpack(package: KernelPackage, architecture: &'static str, dir: &Path) -> Result<()> {
    fresh_dir(dir)?;
    let archive = Archive::open(package.suite, architecture)?;
    let images = archive.dependencies(package.name, &["linux-image-"])?;
    ensure!(!images.is_empty(), "Debian's {} has no {}", package.suite, package.name);
    // From Linux 6.19 the image's package is nearly empty, and these have its contents.
    let parts = archive.dependencies(&images[0], &["linux-base-", "linux-binary-", "linux-modules-"])?;
    images.iter().chain(&parts).try_for_each(|name| archive.unpack(name, dir))?;
    if !dir.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", dir.join("lib"))?;
    }
    Command::new("/sbin/depmod").arg("--basedir").arg(dir).arg(release_in(dir)?).run()
}

fn release_in(dir: &Path) -> Result<String> {
    let modules = fs::read_dir(dir.join("lib/modules"))?.next().context("the kernel has no modules")??;
    Ok(modules.file_name().to_string_lossy().into_owned())
}
