//! Boots Debian's kernels in QEMU and runs the end-to-end tests there. A guest that gives no verdict fails.

mod guests;
mod kernel;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
pub use guests::{GUESTS, Guest, LINUX_6_12, Processor};
use kernel::Kernel;

use crate::programs::Built;
use crate::shell::{Run, fresh_dir, on_path, target_dir};
use crate::{dist, packages};

/// With addresses that are the same in every process, QEMU translates each library once.
const KERNEL_FLAGS: &str = "panic=-1 quiet mitigations=off init_on_alloc=0 norandmaps";
const PATIENCE: &str = "20m";
/// One for each of two cores.
const GUESTS_AT_ONCE: usize = 2;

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
    let is_asked_for = |guest: &Guest| match options.guests.is_empty() {
        true => options.full || !guest.is_full_only(),
        false => options.guests.iter().any(|name| name == guest.name),
    };
    let is_chosen = |guest: &&Guest| is_asked_for(guest) && can_run(guest);
    // Everything is built first, so that no compiler starves a guest.
    let prepared = GUESTS.iter().filter(is_chosen).map(|guest| Ok((guest, prepare(guest, &files_for(guest)?)?)));
    let waiting = Mutex::new(prepared.collect::<Result<Vec<_>>>()?.into_iter());
    let next = || waiting.lock().ok()?.next();
    let work = || -> Vec<&str> {
        let results = std::iter::from_fn(next).map(|(guest, kernel)| (guest.name, test_in(guest, &kernel, options)));
        results
            .filter_map(|(name, result)| {
                result.inspect_err(|cause| eprintln!("guest {name}: {cause:#}")).is_err().then_some(name)
            })
            .collect()
    };
    let failed = std::thread::scope(|scope| {
        [(); GUESTS_AT_ONCE]
            .map(|()| scope.spawn(work))
            .map(|worker| worker.join().expect("a worker only waits"))
            .concat()
    });
    ensure!(failed.is_empty(), "guests that failed: {}", failed.join(", "));
    Ok(())
}

/// In CI nothing is skipped, so there the guest fails instead.
fn can_run(guest: &Guest) -> bool {
    let lacks_tool = guest.cgroups == "systemd" && !on_path("micromamba") && std::env::var_os("CI").is_none();
    if lacks_tool {
        eprintln!("guest {}: skipped, because building the packages needs micromamba", guest.name);
    }
    !lacks_tool
}

fn files_for(guest: &Guest) -> Result<Vec<PathBuf>> {
    let packages = if guest.cgroups == "systemd" { dist::build()? } else { Vec::new() };
    Ok([Built::for_tests(guest.processor)?.files(), packages].concat())
}

fn test_in(guest: &Guest, kernel: &Kernel, options: &Options) -> Result<()> {
    let filters = if options.filters.is_empty() { guest.tests.join(" ") } else { options.filters.join(" ") };
    let runs_all = options.full || !options.filters.is_empty() || guest.is_full_only();
    let left_out = if runs_all { &[] } else { guest.full_only };
    let skips: String = guest.skips.iter().chain(left_out).map(|name| format!(" --skip {name}")).collect();
    let script =
        format!("/opt/bin/e2e --include-ignored --nocapture --test-threads={} {filters}{skips}", guest.threads);
    let output = boot(guest, kernel, &script, &[])?;
    ensure!(!output.contains("test result: ok. 0 passed"), "no test ran");
    Ok(())
}

/// Runs a script in a prepared guest. Prints what it printed, and returns that if it succeeded.
pub fn boot(guest: &Guest, kernel: &Kernel, script: &str, qemu_flags: &[&str]) -> Result<String> {
    let dir = share_of(guest);
    fs::write(dir.join("run"), run_script(guest, script))?;
    let disk = dir.with_added_extension("disk");
    fs::File::create(&disk)?.set_len(4 << 30)?;
    Command::new("/sbin/mkfs.ext4")
        .args(["-q", "-E", "lazy_itable_init=0,assume_storage_prezeroed=1"])
        .arg(&disk)
        .run()?;

    eprintln!("guest {}: booting {} on cgroup {}", guest.name, guest.kernel, guest.cgroups);
    let start = Instant::now();
    let (qemu, machine, console) = guest.processor.qemu();
    let mut command = Command::new("timeout");
    command.args(["--foreground", PATIENCE, qemu]).args(machine).args(qemu_flags);
    // One processor: with two, emulation can miss the kernel's patching of its own code, and the guest panics.
    command.args([
        "-accel",
        "tcg",
        "-smp",
        "1",
        "-m",
        "4096",
        "-nodefaults",
        "-display",
        "none",
        "-no-reboot",
        "-nic",
        "none",
    ]);
    command.arg("-kernel").arg(&kernel.image).arg("-initrd").arg(&kernel.initramfs);
    command.args(["-append", &format!("console={console} {KERNEL_FLAGS}")]);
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
        "" => ran
            .and_then(|()| bail!("it stopped"))
            .with_context(|| format!("no verdict. Its console:\n{}", read("console"))),
        status => bail!("its run exited with {status}"),
    }
}

/// The folder that the guest can write to. Its console, output and Slurm's logs stay there.
fn share_of(guest: &Guest) -> PathBuf {
    target_dir().join("guests").join(guest.name)
}

/// Gets the kernel, and lays out `files` to appear in the guest's `/opt/bin`.
pub fn prepare(guest: &Guest, files: &[PathBuf]) -> Result<Kernel> {
    packages::install(&["cpio", "kmod", "xz-utils", "e2fsprogs", guest.processor.qemu_package()])?;
    let dir = share_of(guest);
    fresh_dir(&dir)?;
    fs::create_dir(dir.join("bin"))?;
    for file in files {
        let name = file.file_name().context("a file has a name")?.to_string_lossy();
        fs::copy(file, dir.join("bin").join(if name.starts_with("e2e-") { "e2e" } else { &name }))?;
    }
    let root = if guest.processor == Processor::X86 { "host" } else { "busybox" };
    fs::write(dir.join("settings"), format!("ROOT={root}\nCGROUPS={}\n", guest.cgroups))?;
    kernel::prepare(guest.kernel, guest.processor.debian_name())
}

fn run_script(guest: &Guest, script: &str) -> String {
    format!(
        "export PATH=/opt/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root TMPDIR=/scratch\n\
         export IOSTALL_TEST_GUEST={} IOSTALL_TEST_BIN=/opt/bin IOSTALL_TEST_BACKEND={} IOSTALL_TEST_SLOWDOWN={}\n\
         mkdir -p /opt/bin && cp /share/bin/* /opt/bin\n\
         ({script}) < /dev/null > /share/output 2>&1\n\
         echo $? > /share/verdict\n",
        guest.name, guest.backend, guest.slowdown
    )
}
