//! What a guest sees as `/`, beneath an overlay that takes its writes.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::shell::{Run, as_root, workspace};
use crate::{archive, cache, checks, packages};

#[derive(Clone, Copy)]
pub enum Root {
    /// This machine's, with the tests' packages and these.
    Host(&'static [&'static str]),
    /// Another Debian suite, and the packages to install, separated by spaces.
    Suite(&'static str, &'static str),
    Busybox,
}

impl Root {
    /// Returns its folder on this machine, if it has one.
    pub fn prepare(self) -> Result<Option<PathBuf>> {
        match self {
            Self::Host(extra) => {
                packages::install(&[&checks::TEST_PACKAGES, extra].concat()).map(|()| Some("/".into()))
            }
            Self::Suite(suite, packages) => bootstrap(suite, packages).map(Some),
            Self::Busybox => Ok(None),
        }
    }
}

fn bootstrap(suite: &str, contents: &str) -> Result<PathBuf> {
    let name = format!("root-{suite}-{}", hex::encode(&Sha256::digest(contents)[..4]));
    let dir = cache::entry(&name, |dir| {
        packages::install(&["debootstrap"])?;
        std::fs::create_dir_all(dir)?;
        let log = dir.join("log");
        let mut command = as_root(workspace().join("xtask/guest/make-root"));
        command.arg(dir.join("root")).args([suite, &archive::mirror(suite)?]).args(contents.split(' '));
        command.stdout(File::create(&log)?).run().with_context(|| format!("see {}", log.display()))
    })?;
    Ok(dir.join("root"))
}
