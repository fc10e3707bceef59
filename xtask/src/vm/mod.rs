//! Boots Debian's kernels in QEMU and runs the end-to-end tests there. A guest that gives no verdict fails.

mod guests;
mod kernel;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
pub use guests::{GUESTS, Guest, Processor};

use crate::programs::Built;
use crate::shell::{Run, fresh_dir, target_dir};
use crate::{dist, packages};

const PATIENCE: &str = "30m";

#[derive(Debug, Default, clap::Args)]
pub struct Options {
    /// The guests to boot [default: all]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(GUESTS.map(|guest| guest.name)))]
    pub guests: Vec<String>,
    /// Run every test that applies to a guest, instead of its share
    #[arg(long)]
    pub full: bool,
    /// Run only the tests whose names hold one of these
    #[arg(last = true)]
    pub filters: Vec<String>,
}

pub fn test(options: &Options) -> Result<()> {
    let chosen = GUESTS.iter().filter(|guest| options.guests.is_empty() || options.guests.iter().any(|it| it == guest.name));
    let mut failed = Vec::new();
    for guest in chosen {
        if let Err(cause) = test_in(guest, options) {
            eprintln!("guest {}: {cause:#}", guest.name);
            failed.push(guest.name);
        }
    }
    ensure!(failed.is_empty(), "guests that failed: {}", failed.join(", "));
    Ok(())
}

fn test_in(guest: &Guest, options: &Options) -> Result<()> {
    let mut files = Built::for_tests(guest.processor)?.files();
    if guest.cgroups == "systemd" {
        files.extend(dist::build()?);
    }
    let own = if options.full { [guest.tests, guest.more_tests].concat() } else { guest.tests.to_vec() };
    let filters = if options.filters.is_empty() { own.join(" ") } else { options.filters.join(" ") };
    let skips: String = guest.skips.iter().map(|name| format!(" --skip {name}")).collect();
    let script = format!("/opt/bin/e2e --include-ignored --test-threads={} {filters}{skips}", guest.threads);
    let output = boot(guest, &files, &script, &[])?;
    ensure!(!output.contains("test result: ok. 0 passed"), "no test ran");
    Ok(())
}

/// Runs a script in a guest, with `files` in `/opt/bin`. Prints what it printed, and returns that if it succeeded.
pub fn boot(guest: &Guest, files: &[PathBuf], script: &str, qemu_flags: &[&str]) -> Result<String> {
    packages::install(&["cpio", "kmod", "xz-utils", "e2fsprogs", guest.processor.qemu_package()])?;
    let kernel = kernel::prepare(guest.kernel, guest.processor.debian_name())?;
    let dir = target_dir().join("guests").join(guest.name);
    prepare_share(guest, &dir, files, script)?;
    let disk = dir.with_extension("disk");
    fs::File::create(&disk)?.set_len(4 << 30)?;
    Command::new("/sbin/mkfs.ext4").args(["-q", "-E", "lazy_itable_init=0,assume_storage_prezeroed=1"]).arg(&disk).run()?;

    eprintln!("guest {}: booting {} on cgroup {}", guest.name, guest.kernel, guest.cgroups);
    let start = Instant::now();
    let (qemu, machine, console) = guest.processor.qemu();
    let mut command = Command::new("timeout");
    command.args(["--foreground", PATIENCE, qemu]).args(machine).args(qemu_flags);
    command.args(["-accel", "tcg", "-smp", "2", "-m", "4096", "-nodefaults", "-display", "none", "-no-reboot", "-nic", "none"]);
    command.arg("-kernel").arg(&kernel.image).arg("-initrd").arg(&kernel.initramfs);
    command.args(["-append", &format!("console={console} panic=-1 mitigations=off quiet init_on_alloc=0")]);
    command.args(["-serial", &format!("file:{}/console", dir.display())]);
    command.args(["-drive", &format!("file={},if=virtio,format=raw,cache=unsafe", disk.display())]);
    command.args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]);
    command.args(["-virtfs", &format!("local,path={},mount_tag=share,security_model=none", dir.display())]);
    let ran = command.stdin(Stdio::null()).run();
    fs::remove_file(disk)?;

    let read = |name: &str| String::from_utf8_lossy(&fs::read(dir.join(name)).unwrap_or_default()).into_owned();
    let output = read("output");
    print!("{output}");
    eprintln!("guest {}: took {} s", guest.name, start.elapsed().as_secs());
    match read("verdict").trim() {
        "0" => Ok(output),
        "" => ran.and_then(|()| bail!("it stopped")).with_context(|| format!("no verdict. Its console:\n{}", read("console"))),
        status => bail!("its run exited with {status}"),
    }
}

fn prepare_share(guest: &Guest, dir: &Path, files: &[PathBuf], script: &str) -> Result<()> {
    fresh_dir(dir)?;
    fs::create_dir(dir.join("bin"))?;
    for file in files {
        let name = file.file_name().context("a file has a name")?.to_string_lossy();
        fs::copy(file, dir.join("bin").join(if name.starts_with("e2e-") { "e2e" } else { &name }))?;
    }
    let root = if guest.processor == Processor::X86 { "host" } else { "busybox" };
    fs::write(dir.join("settings"), format!("ROOT={root}\nCGROUPS={}\n", guest.cgroups))?;
    let run = format!(
        "export PATH=/opt/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root TMPDIR=/scratch\n\
         export IOSTALL_TEST_GUEST={} IOSTALL_TEST_BIN=/opt/bin IOSTALL_TEST_BACKEND={} IOSTALL_TEST_SLOWDOWN={}\n\
         mkdir -p /opt/bin && cp /share/bin/* /opt/bin\n\
         ({script}) < /dev/null > /share/output 2>&1\n\
         echo $? > /share/verdict\n",
        guest.name, guest.backend, guest.slowdown
    );
    Ok(fs::write(dir.join("run"), run)?)
}
