//! Builds the .deb and .rpm packages, for glibc 2.28 so that they run on RHEL 8.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::packages;
use crate::shell::{Run, cargo, fresh_dir, target_dir, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const OLDEST_GLIBC: u32 = 28;
const CONFIG: &str = "etc/iostall/iostall.toml";

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Deb,
    Rpm,
}

struct Package {
    name: &'static str,
    version: String,
    summary: String,
    /// In the syntax of each format.
    deb_relations: String,
    rpm_relations: String,
}

/// A package's files, laid out as they are to be installed.
struct Tree {
    root: PathBuf,
    format: Format,
}

impl Tree {
    fn new(package: &Package, format: Format) -> Result<Self> {
        let root = target_dir().join("dist/trees").join(package.name);
        fresh_dir(&root)?;
        let tree = Self { root, format };
        for licence in ["LICENSE-MIT", "LICENSE-APACHE"] {
            tree.add(&workspace().join(licence), &format!("usr/share/doc/{}/{licence}", package.name))?;
        }
        Ok(tree)
    }

    fn library_dir(&self) -> &'static str {
        if self.format == Format::Deb { "usr/lib/x86_64-linux-gnu" } else { "usr/lib64" }
    }

    fn add(&self, from: &Path, to: &str) -> Result<()> {
        let is_program =
            fs::metadata(from).with_context(|| from.display().to_string())?.permissions().mode() & 0o100 != 0;
        Command::new("install")
            .args(["-D", "-m", if is_program { "755" } else { "644" }])
            .arg(from)
            .arg(self.root.join(to))
            .run()
    }

    /// Adds the files of a folder whose names end with `suffix`.
    fn add_all(&self, from: &Path, suffix: &str, to: &str) -> Result<()> {
        let names = fs::read_dir(from)?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
        names
            .filter(|name| name.ends_with(suffix))
            .try_for_each(|name| self.add(&from.join(&name), &format!("{to}/{name}")))
    }

    fn link(&self, target: &str, at: &str) -> Result<()> {
        Ok(std::os::unix::fs::symlink(target, self.root.join(at))?)
    }
}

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
    let units = if tree.format == Format::Deb { "lib/systemd/system" } else { "usr/lib/systemd/system" };
    tree.add_all(&packaging, ".service", units)?;
    tree.add_all(&packaging.join("slurm"), "", "usr/libexec/iostall")?;
    tree.add_all(&packaging.join("monitoring"), "", "usr/share/iostall")?;
    tree.add_all(&packaging.join("examples"), "", "usr/share/doc/iostall/examples")?;
    tree.add_all(&workspace().join("docs"), ".md", "usr/share/doc/iostall")
}

pub fn spank(release: &str) -> Result<Vec<PathBuf>> {
    let (year, month) = release.split_once('.').context("name a Slurm release, such as 24.11")?;
    let next = format!("{year}.{:02}", month.parse::<u8>().context("name a Slurm release, such as 24.11")? + 1);
    let plugin = compile(&["iostall-spank"], "libiostall_spank.so", Some(release))?;
    let package = Package {
        name: "iostall-spank",
        version: format!("{VERSION}+slurm{release}"),
        summary: format!("The --iostall and --io-watchdog options for Slurm {release}"),
        deb_relations: format!(
            "Breaks: slurm-wlm-basic-plugins (<< {release}), slurm-wlm-basic-plugins (>= {next}), slurm-smd (<< {release}), slurm-smd (>= {next})"
        ),
        rpm_relations: format!("Conflicts: slurm < {release}\nConflicts: slurm >= {next}"),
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
    // This machine's libgcc_s needs this machine's glibc. The one where the package is installed will not.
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

fn pack(package: &Package, fill: impl Fn(&Tree) -> Result<()>) -> Result<Vec<PathBuf>> {
    let build = |format| {
        let tree = Tree::new(package, format)?;
        fill(&tree)?;
        if format == Format::Deb { deb(package, &tree) } else { rpm(package, &tree) }
    };
    [Format::Deb, Format::Rpm].into_iter().map(build).collect()
}

fn deb(package: &Package, tree: &Tree) -> Result<PathBuf> {
    let Package { name, version, summary, deb_relations, .. } = package;
    let control = tree.root.join("DEBIAN");
    fs::create_dir(&control)?;
    let fields = format!(
        "Package: {name}\nVersion: {version}\nArchitecture: amd64\nSection: admin\nPriority: optional\n\
         Maintainer: The iostall developers\n{deb_relations}\nDescription: {summary}\n"
    );
    fs::write(control.join("control"), fields)?;
    if tree.root.join(CONFIG).exists() {
        fs::write(control.join("conffiles"), format!("/{CONFIG}\n"))?;
        tree.add_all(&workspace().join("packaging/debian"), "", "DEBIAN")?;
    }
    let file = target_dir().join(format!("dist/{name}_{version}_amd64.deb"));
    Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "--build"]).arg(&tree.root).arg(&file).read()?;
    Ok(file)
}

fn rpm(package: &Package, tree: &Tree) -> Result<PathBuf> {
    let Package { name, version, summary, rpm_relations, .. } = package;
    let files =
        Command::new("find").args([".", "!", "-type", "d", "-printf", "/%P\\n"]).current_dir(&tree.root).read()?;
    let files = files.replace(&format!("/{CONFIG}"), &format!("%config(noreplace) /{CONFIG}"));
    let has_service = tree.root.join(CONFIG).exists();
    let scripts =
        if has_service { fs::read_to_string(workspace().join("packaging/rpm-scriptlets"))? } else { String::new() };
    let (dist, spec) = (target_dir().join("dist"), tree.root.with_extension("spec"));
    let text = format!(
        "Name: {name}\nVersion: {version}\nRelease: 1\nSummary: {summary}\nLicense: MIT OR Apache-2.0\n{rpm_relations}\n\
         %description\n{summary}.\n{scripts}\n%files\n%defattr(-,root,root,-)\n{files}\n"
    );
    fs::write(&spec, text)?;
    let definitions = [
        format!("_topdir {}/trees/rpm", dist.display()),
        format!("_rpmdir {}", dist.display()),
        "_build_name_fmt %%{NAME}-%%{VERSION}-1.x86_64.rpm".into(),
        "_build_id_links none".into(),
    ];
    let mut command = Command::new("rpmbuild");
    command
        .args(["-bb", "--quiet", "--buildroot"])
        .arg(&tree.root)
        .args(definitions.iter().flat_map(|it| ["--define", it]))
        .arg(spec)
        .read()?;
    Ok(dist.join(format!("{name}-{version}-1.x86_64.rpm")))
}
