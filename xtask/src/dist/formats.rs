//! Packs a tree of files as a .deb and as an .rpm.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::scripts::Scripts;
use crate::shell::{Run, fresh_dir, target_dir, workspace};

pub const LICENCES: [&str; 2] = ["LICENSE-MIT", "LICENSE-APACHE"];
pub const CONFIG: &str = "etc/iostall/iostall.toml";

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Deb,
    Rpm,
}

pub struct Package {
    pub name: &'static str,
    pub version: String,
    pub summary: String,
    /// Lines for the control file, and for the head of the spec file.
    pub deb_relations: String,
    pub rpm_relations: String,
    pub scripts: Scripts,
}

/// A package's files, laid out as they are to be installed.
pub struct Tree {
    root: PathBuf,
    pub format: Format,
}

impl Tree {
    fn new(package: &Package, format: Format) -> Result<Self> {
        let root = target_dir().join("dist/trees").join(package.name);
        fresh_dir(&root)?;
        let tree = Self { root, format };
        for licence in LICENCES {
            tree.add(&workspace().join(licence), &format!("usr/share/doc/{}/{licence}", package.name))?;
        }
        Ok(tree)
    }

    pub fn library_dir(&self) -> &'static str {
        if self.format == Format::Deb { "usr/lib/x86_64-linux-gnu" } else { "usr/lib64" }
    }

    pub fn add(&self, from: &Path, to: &str) -> Result<()> {
        let is_program =
            fs::metadata(from).with_context(|| from.display().to_string())?.permissions().mode() & 0o100 != 0;
        Command::new("install")
            .args(["-D", "-m", if is_program { "755" } else { "644" }])
            .arg(from)
            .arg(self.root.join(to))
            .run()
    }

    /// Adds the files of a folder whose names end with `suffix`.
    pub fn add_all(&self, from: &Path, suffix: &str, to: &str) -> Result<()> {
        let names = fs::read_dir(from)?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
        names
            .filter(|name| name.ends_with(suffix))
            .try_for_each(|name| self.add(&from.join(&name), &format!("{to}/{name}")))
    }

    pub fn link(&self, target: &str, at: &str) -> Result<()> {
        Ok(std::os::unix::fs::symlink(target, self.root.join(at))?)
    }
}

pub fn pack(package: &Package, fill: impl Fn(&Tree) -> Result<()>) -> Result<Vec<PathBuf>> {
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
    for (name, text) in &package.scripts.deb {
        fs::write(control.join(name), text)?;
        let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
        fs::set_permissions(control.join(name), fs::Permissions::from_mode(mode))?;
    }
    let file = target_dir().join(format!("dist/{name}_{version}_amd64.deb"));
    Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "--build"]).arg(&tree.root).arg(&file).read()?;
    Ok(file)
}

fn rpm(package: &Package, tree: &Tree) -> Result<PathBuf> {
    let Package { name, version, summary, rpm_relations, .. } = package;
    let files =
        Command::new("find").args([".", "!", "-type", "d", "-printf", "/%P\\n"]).current_dir(&tree.root).read()?;
    let own_dirs = [".", "-type", "d", "-path", "*iostall*", "-printf", "%%dir /%P\\n"];
    let files = files + "\n" + &Command::new("find").args(own_dirs).current_dir(&tree.root).read()?;
    let files = files.replace(&format!("/{CONFIG}"), &format!("%config(noreplace) /{CONFIG}"));
    let scripts = &package.scripts.rpm;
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
