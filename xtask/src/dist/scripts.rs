//! What the package managers run when they install and remove each package.

use std::fs;

use anyhow::Result;

use super::formats::CONFIG;
use crate::shell::workspace;

pub struct Scripts {
    /// The files beside `control`, by name.
    pub deb: Vec<(&'static str, String)>,
    /// Sections of the spec file.
    pub rpm: String,
}

pub fn for_service() -> Result<Scripts> {
    let packaging = workspace().join("packaging");
    let mut deb = vec![("conffiles", format!("/{CONFIG}\n"))];
    for name in ["postinst", "prerm", "postrm"] {
        deb.push((name, fs::read_to_string(packaging.join("debian").join(name))?));
    }
    Ok(Scripts { deb, rpm: fs::read_to_string(packaging.join("rpm-scriptlets"))? })
}

/// These refuse to install the plugin if Slurm is of another release, and warn if Slurm's release changes later.
pub fn for_plugin(release: &str) -> Result<Scripts> {
    let functions = fs::read_to_string(workspace().join("integrations/spank/check-release"))?;
    let check = format!("check_release {release}");
    let watched = ["slurm-wlm", "slurm"].map(|dir| format!("interest-noawait /usr/lib/x86_64-linux-gnu/{dir}\n"));
    let deb = vec![
        ("preinst", format!("{functions}[ \"$1\" = abort-upgrade ] || {check}\n")),
        ("postinst", format!("{functions}[ \"$1\" != triggered ] || {check} || true\n")),
        ("triggers", watched.concat()),
    ];
    Ok(Scripts { deb, rpm: format!("%pre\n{functions}{check}\n\n%triggerin -- slurm\n{functions}{check} || true\n") })
}
