//! What goes into the packages. It is built for glibc 2.28, so that it runs on RHEL 8.

mod formats;
pub mod image;
mod scripts;
pub mod wheel;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use formats::{CONFIG, Format, Package, Tree, pack};

use crate::packages;
use crate::shell::{Run, cargo, fresh_dir, target_dir, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const OLDEST_GLIBC: u32 = 28;

/// Returns the packages. The plugin's are for the Slurm whose header is installed.
pub fn build() -> Result<Vec<PathBuf>> {
    packages::install(&["libslurm-dev"])?;
    let slurm = Command::new("dpkg-query").args(["--show", "--showformat=${Version}", "libslurm-dev"]).read()?;
    let plugin = spank(&slurm.split('.').take(2).collect::<Vec<_>>().join("."))?;
    for program in ["iostall", "io-watchdog"] {
        compile(&["iostall", "--bin", program], program, None)?;
    }
    compile(&["libio-watchdog"], "libio_watchdog.so", None)?;
    let built = target_dir().join("release");
    let manuals = target_dir().join("dist/manuals");
    fresh_dir(&manuals)?;
    Command::new(built.join("iostall")).args(["helper", "manuals"]).arg(&manuals).run()?;
    Command::new("sh").args(["-ec", "gzip -9n ./*.1"]).current_dir(&manuals).run()?;
    let package = Package {
        name: "iostall",
        version: VERSION.into(),
        summary: "Ends batch jobs that have stopped doing I/O".into(),
        deb_relations: format!(
            "Depends: libc6 (>= 2.{OLDEST_GLIBC}), libgcc-s1\nProvides: io-watchdog\nConflicts: io-watchdog"
        ),
        rpm_relations: "Provides: io-watchdog\nObsoletes: io-watchdog < 1".into(),
        scripts: scripts::for_service()?,
    };
    Ok([pack(&package, |tree| lay_out(tree, &built, &manuals))?, plugin].concat())
}

fn lay_out(tree: &Tree, built: &Path, manuals: &Path) -> Result<()> {
    let (packaging, libraries) = (workspace().join("packaging"), tree.library_dir());
    for program in ["iostall", "io-watchdog"] {
        tree.add(&built.join(program), &format!("usr/bin/{program}"))?;
        tree.add(
            &manuals.join(format!("{program}.bash")),
            &format!("usr/share/bash-completion/completions/{program}"),
        )?;
        let zsh = if tree.format == Format::Deb { "vendor-completions" } else { "site-functions" };
        tree.add(&manuals.join(format!("_{program}")), &format!("usr/share/zsh/{zsh}/_{program}"))?;
    }
    tree.add_all(manuals, ".fish", "usr/share/fish/vendor_completions.d")?;
    tree.add_all(manuals, ".1.gz", "usr/share/man/man1")?;
    tree.add(&built.join("libio_watchdog.so"), &format!("{libraries}/libio-watchdog.so.1"))?;
    tree.link("libio-watchdog.so.1", &format!("{libraries}/libio-watchdog.so"))?;
    tree.add_all(&workspace().join("integrations/libio-watchdog/include"), ".h", "usr/include")?;
    tree.add(&packaging.join("iostall.toml"), CONFIG)?;
    tree.add(&packaging.join("frameworks.toml"), "usr/share/doc/iostall/frameworks.toml")?;
    let units = if tree.format == Format::Deb { "lib/systemd/system" } else { "usr/lib/systemd/system" };
    tree.add_all(&packaging, ".service", units)?;
    tree.add_all(&packaging.join("slurm"), "", "usr/libexec/iostall")?;
    tree.add_all(&packaging.join("monitoring"), "", "usr/share/iostall")?;
    tree.add_all(&packaging.join("examples"), "", "usr/share/doc/iostall/examples")?;
    tree.add(&workspace().join("CHANGELOG.md"), "usr/share/doc/iostall/CHANGELOG.md")?;
    tree.add_all(&workspace().join("docs"), ".md", "usr/share/doc/iostall")
}

pub fn spank(release: &str) -> Result<Vec<PathBuf>> {
    let is_release = release.split_once('.').is_some_and(|(year, month)| {
        [year, month].iter().all(|part| part.len() == 2 && part.bytes().all(|byte| byte.is_ascii_digit()))
    });
    ensure!(is_release, "name a Slurm release, such as 24.11");
    let plugin = compile(&["iostall-spank"], "libiostall_spank.so", Some(release))?;
    let package = Package {
        name: "iostall-spank",
        version: format!("{VERSION}+slurm{release}"),
        summary: format!("The --iostall and --io-watchdog options for Slurm {release}"),
        deb_relations: "Enhances: slurmd, slurm-smd".into(),
        // If both are upgraded together, rpm installs Slurm first, so that the plugin's release check sees the new one.
        rpm_relations: "OrderWithRequires: slurm".into(),
        scripts: scripts::for_plugin(release)?,
    };
    pack(&package, |tree| {
        let plugins =
            format!("{}/{}", tree.library_dir(), if tree.format == Format::Deb { "slurm-wlm" } else { "slurm" });
        tree.add(&plugin, &format!("{plugins}/iostall.so"))?;
        tree.link("iostall.so", &format!("{plugins}/io-watchdog.so"))
    })
}

/// Builds one of a package's targets against an old glibc, and returns the file.
fn compile(selection: &[&str], file: &str, slurm_release: Option<&str>) -> Result<PathBuf> {
    packages::install(&["rpm", "binutils", "gcc"])?;
    let prefix = packages::from_conda_forge("sysroot_linux-64", &format!("2.{OLDEST_GLIBC}"))?;
    let sysroot = prefix.join("x86_64-conda-linux-gnu/sysroot").display().to_string();
    // The linker sees this machine's libgcc_s, which needs symbols that the old glibc lacks. They may stay undefined,
    // because the installed program uses that system's own libgcc_s.
    let flags = [
        "-Wl,--allow-shlib-undefined".to_owned(),
        format!("--sysroot={sysroot}"),
        format!("-B{sysroot}/usr/lib64"),
        format!("-L{sysroot}/usr/lib64"),
    ];
    let mut command = cargo();
    command.args(["rustc", "--release", "--locked", "--package"]).args(selection).arg("--");
    command.args(flags.map(|flag| format!("-Clink-arg={flag}")));
    command.envs(slurm_release.map(|release| ("SLURM_RELEASE", release))).run()?;

    let built = target_dir().join("release").join(file);
    let needs = Command::new("readelf").arg("--version-info").arg(&built).read()?;
    let minor = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
    let newest = needs.split("GLIBC_2.").skip(1).filter_map(minor).max().unwrap_or(0);
    ensure!(newest <= OLDEST_GLIBC, "{file} needs glibc 2.{newest}, which RHEL 8 lacks");
    Ok(built)
}
