//! Lays out one guest's files and boots it. A guest that stops without writing its exit status fails.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail};

use super::guests::Guest;
use super::kernel::Kernel;
use crate::packages;
use crate::shell::{Run, fresh_dir, target_dir, workspace};

/// `norandmaps` gives a library the same address in every process, so that QEMU translates its code only once.
const KERNEL_FLAGS: &str = "panic=-1 quiet mitigations=off init_on_alloc=0 norandmaps";
/// Over twice what the longest guest takes with all its tests.
const GUEST_TIMEOUT: &str = "50m";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Processor {
    X86,
    Arm64,
}

impl Processor {
    fn debian_name(self) -> &'static str {
        if self == Self::X86 { "amd64" } else { "arm64" }
    }

    fn qemu_package(self) -> &'static str {
        if self == Self::X86 { "qemu-system-x86" } else { "qemu-system-arm" }
    }

    /// The program, its flags for the machine, and the console.
    fn qemu(self) -> (&'static str, &'static [&'static str], &'static str) {
        match self {
            Self::X86 => ("qemu-system-x86_64", &["-cpu", "qemu64"], "ttyS0"),
            Self::Arm64 => ("qemu-system-aarch64", &["-machine", "virt", "-cpu", "cortex-a72"], "ttyAMA0"),
        }
    }
}

/// A guest that is ready to boot.
pub struct Machine {
    pub guest: &'static Guest,
    kernel: Kernel,
    /// The folder that the guest mounts as `/share` and can write to. Its console, output and Slurm's logs stay there.
    share: PathBuf,
}

impl Machine {
    /// Gets the kernel and the root, and lays out `files` to appear in the guest's `/opt/bin`.
    pub fn prepare(guest: &'static Guest, files: &[PathBuf]) -> Result<Self> {
        packages::install(&["cpio", "kmod", "xz-utils", "e2fsprogs", guest.processor.qemu_package()])?;
        let share = target_dir().join("guests").join(guest.name);
        fresh_dir(&share)?;
        fs::create_dir(share.join("bin"))?;
        for file in files {
            let name = file.file_name().context("a file has a name")?.to_string_lossy();
            fs::copy(file, share.join("bin").join(if name.starts_with("e2e-") { "e2e" } else { &name }))?;
        }
        let root = guest.root.prepare()?.unwrap_or_default();
        let settings =
            format!("ROOT='{}'\nSOURCE='{}'\nCGROUPS={}\n", root.display(), workspace().display(), guest.cgroups);
        fs::write(share.join("settings"), settings)?;
        let kernel = Kernel::fetch(guest.kernel, guest.processor.debian_name())?;
        kernel.write_initramfs(&share.join("initramfs"))?;
        Ok(Self { guest, kernel, share })
    }

    /// Runs a script in the guest. Prints what it printed, and returns that if it succeeded.
    pub fn boot(&self, script: &str, qemu_flags: &[&str]) -> Result<String> {
        fs::write(self.share.join("run"), self.wrap(script))?;
        let disk = self.share.with_added_extension("disk");
        fs::File::create(&disk)?.set_len(4 << 30)?;
        Command::new("/sbin/mkfs.ext4")
            .args(["-q", "-E", "lazy_itable_init=0,assume_storage_prezeroed=1"])
            .arg(&disk)
            .run()?;

        eprintln!("guest {}: booting", self.guest.name);
        let start = Instant::now();
        let ran = self.command(&disk).args(qemu_flags).stdin(Stdio::null()).run();
        fs::remove_file(disk)?;

        let read =
            |name: &str| String::from_utf8_lossy(&fs::read(self.share.join(name)).unwrap_or_default()).into_owned();
        let output = read("output");
        print!("{output}");
        eprintln!("guest {}: took {} s", self.guest.name, start.elapsed().as_secs());
        match read("exit-status").trim() {
            "0" => Ok(output),
            "" => ran
                .and_then(|()| bail!("it stopped"))
                .with_context(|| format!("no exit status. Its console:\n{}", read("console"))),
            status => bail!("its run exited with {status}"),
        }
    }

    fn command(&self, disk: &Path) -> Command {
        let (qemu, machine, console) = self.guest.processor.qemu();
        let share = self.share.display();
        let mut command = Command::new("timeout");
        command.args(["--foreground", GUEST_TIMEOUT, qemu]).args(machine);
        // One processor: with two, emulation can miss the kernel's patching of its own code, and the guest panics.
        command.args(["-accel", "tcg", "-smp", "1", "-m", "4096"]);
        command.args(["-nodefaults", "-display", "none", "-no-reboot", "-nic", "none"]);
        command.arg("-kernel").arg(self.kernel.image()).arg("-initrd").arg(self.share.join("initramfs"));
        command.args(["-append", &format!("console={console} {KERNEL_FLAGS}")]);
        command.args(["-serial", &format!("file:{share}/console")]);
        command.args(["-drive", &format!("file={},if=virtio,format=raw,cache=unsafe", disk.display())]);
        command.args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]);
        command.args(["-virtfs", &format!("local,path={share},mount_tag=share,security_model=none")]);
        command
    }

    /// Gives a script its environment, and records its output and its exit status.
    fn wrap(&self, script: &str) -> String {
        let Guest { name, slowdown, backend, slurm, modules, .. } = self.guest;
        let mut lines = vec![
            "export PATH=/opt/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root TMPDIR=/scratch".to_owned(),
            format!("export IOSTALL_TEST_GUEST={name} IOSTALL_TEST_BIN=/opt/bin IOSTALL_TEST_SLOWDOWN={slowdown}"),
            "mkdir -p /opt/bin && cp /share/bin/* /opt/bin".to_owned(),
        ];
        lines.extend(backend.map(|backend| format!("export IOSTALL_TEST_BACKEND={backend}")));
        lines.extend(slurm.map(|release| format!("export IOSTALL_TEST_SLURM={release}")));
        if !modules.is_empty() {
            lines.push(format!("mkdir -p /lib/modules && ln -s '{}' /lib/modules", self.kernel.modules().display()));
            lines.push(format!("modprobe --all {}", modules.join(" ")));
        }
        format!("{}\n({script}) < /dev/null > /share/output 2>&1\necho $? > /share/exit-status\n", lines.join("\n"))
    }
}
