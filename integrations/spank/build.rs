//! Slurm loads only plugins that were built for its own release, which is read from its header or from `SLURM_RELEASE`.

use std::{env, fs};

const HEADER: &str = "/usr/include/slurm/slurm_version.h";

fn from_release(release: &str) -> Option<u32> {
    let mut numbers = release.split('.').map(|number| number.parse::<u8>().ok().map(u32::from));
    Some((numbers.next()?? << 16) | (numbers.next()?? << 8))
}

fn from_header() -> Option<u32> {
    let header = fs::read_to_string(HEADER).ok()?;
    let number = header.lines().find_map(|line| line.strip_prefix("#define SLURM_VERSION_NUMBER"))?;
    u32::from_str_radix(number.trim().strip_prefix("0x")?, 16).ok()
}

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-env-changed=SLURM_RELEASE");
    println!("cargo::rerun-if-changed={HEADER}");
    let Some(version) = env::var("SLURM_RELEASE").map_or_else(|_| from_header(), |release| from_release(&release))
    else {
        println!("cargo::error=which Slurm is the plugin for? Install {HEADER}, or set SLURM_RELEASE, as in 24.11");
        return Ok(());
    };
    fs::write(env::var("OUT_DIR").map_err(std::io::Error::other)? + "/version.rs", format!("{version:#x}"))
}
