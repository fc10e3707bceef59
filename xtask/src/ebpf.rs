//! Builds the checked-in eBPF object, the same bytes in any folder on any machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::packages;
use crate::shell::{Run, cache_dir, home, target_dir, workspace};
use crate::toolchain::Toolchain;

#[path = "../../detector-ebpf/source_hash.rs"]
mod source_hash;

const LINKER_VERSION: &str = "0.13.0";
const LLVM: &str = "/usr/lib/llvm-22";

pub fn rebuild() -> Result<()> {
    let object = workspace().join(source_hash::OBJECT);
    fs::create_dir_all(workspace().join("detector-ebpf/prebuilt"))?;
    fs::write(&object, build()?)?;
    fs::write(workspace().join(source_hash::RECORD), source_hash::record(workspace())?)?;
    println!("wrote {}", source_hash::OBJECT);
    Ok(())
}

pub fn check() -> Result<()> {
    ensure!(
        build()? == fs::read(workspace().join(source_hash::OBJECT))?,
        "{} differs from a fresh build: run `cargo xtask ebpf` and commit the result",
        source_hash::OBJECT
    );
    println!("{} matches a fresh build", source_hash::OBJECT);
    Ok(())
}

pub fn clippy() -> Result<()> {
    cargo("clippy")?.args(["--", "-D", "warnings"]).run()
}

fn build() -> Result<Vec<u8>> {
    cargo("build")?.run()?;
    let built = target_dir().join("ebpf/bpfel-unknown-none/release/detector-ebpf");
    let stripped = built.with_extension("o");
    Command::new(format!("{LLVM}/bin/llvm-objcopy")).arg("--strip-debug").arg(&built).arg(&stripped).run()?;
    Ok(fs::read(stripped)?)
}

fn cargo(subcommand: &str) -> Result<Command> {
    let toolchain = Toolchain::pinned()?;
    let library = toolchain.add_source()?;
    let linker = install_linker(&toolchain)?;
    let cargo_home = std::env::var_os("CARGO_HOME").map_or(home()?.join(".cargo"), PathBuf::from);

    // aya needs an architecture here. It has no effect: the daemon supplies the registers' offsets at load time.
    let mut flags =
        ["--cfg=bpf_target_arch=\"x86_64\"", "-Cdebuginfo=2", "-Clink-arg=--btf"].map(String::from).to_vec();
    let mut remap = |from: &Path, to: &str| flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    remap(workspace(), "iostall");
    remap(&target_dir(), "target");
    // A registry's folder is named after its address, which differs behind a mirror.
    for registry in fs::read_dir(cargo_home.join("registry/src"))? {
        remap(&registry?.path(), "crates");
    }
    remap(&library, "rust");
    remap(&library.canonicalize()?, "rust");

    let mut command = toolchain.cargo(&[&linker])?;
    command
        .current_dir(workspace().join("detector-ebpf"))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_TARGET_DIR", target_dir().join("ebpf"))
        .args([subcommand, "--release", "--locked", "--target", "bpfel-unknown-none", "-Zbuild-std=core"]);
    Ok(command)
}

/// Returns the folder that holds `bpf-linker`.
fn install_linker(toolchain: &Toolchain) -> Result<PathBuf> {
    packages::install(&["llvm-22-dev", "libpolly-22-dev"])?;
    let root = cache_dir()?.join(format!("bpf-linker-{LINKER_VERSION}"));
    if !root.join("bin/bpf-linker").exists() {
        toolchain
            .cargo(&[&Path::new(LLVM).join("bin")])?
            .env("LLVM_PREFIX", LLVM)
            .args(["install", "bpf-linker", "--version", LINKER_VERSION, "--locked"])
            .args(["--no-default-features", "--features", "llvm-22", "--root"])
            .arg(&root)
            .run()?;
    }
    Ok(root.join("bin"))
}
