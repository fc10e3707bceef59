//! What iostall knows about frameworks: `packaging/frameworks.toml`, which explains each list, and what the site adds.

use std::sync::OnceLock;

use anyhow::{Result, ensure};
use detector_client::policy::glob::Globs;
use detector_client::text::quoted;
use serde::{Deserialize, Serialize};

use crate::process_name::SHORT_NAME_BYTES;

const BUILT_IN: &str = include_str!("../../packaging/frameworks.toml");
const MAX_RENDEZVOUS: usize = 64;

static KNOWN: OnceLock<Frameworks> = OnceLock::new();

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Frameworks {
    pub monitors: Globs,
    pub files: Globs,
    pub rendezvous: Vec<String>,
    pub servers: Globs,
    pub relays: Globs,
    pub services: Globs,
    pub packages: Globs,
    pub wait_libraries: Globs,
    pub collective_libraries: Globs,
    pub collective_functions: Globs,
    pub collective_threads: Globs,
    pub collective_mappings: Globs,
    pub rank_threads: Globs,
    pub ranks: Vec<Launcher>,
}

/// The names of the variables by which a launcher tells a process its rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Launcher {
    pub rank: String,
    pub size: Option<String>,
    pub local_size: Option<String>,
    pub node: Option<String>,
}

impl Launcher {
    pub fn new(rank: &str, size: Option<&str>) -> Self {
        Self { rank: rank.into(), size: size.map(String::from), local_size: None, node: None }
    }
}

/// Only the built-in lists, in a process that has not called `install`.
pub fn known() -> &'static Frameworks {
    KNOWN.get_or_init(built_in)
}

/// Must come before the first call of `known`.
pub fn install(frameworks: Frameworks) {
    KNOWN.set(frameworks).expect("nothing has asked for the frameworks yet");
}

fn built_in() -> Frameworks {
    toml::from_str(BUILT_IN).expect("the built-in file is valid")
}

impl Frameworks {
    /// The built-in lists with these additions.
    pub fn with_built_in(&self) -> Self {
        let mut all = built_in();
        for (list, more) in [
            (&mut all.monitors, &self.monitors),
            (&mut all.files, &self.files),
            (&mut all.servers, &self.servers),
            (&mut all.relays, &self.relays),
            (&mut all.services, &self.services),
            (&mut all.rank_threads, &self.rank_threads),
            (&mut all.packages, &self.packages),
            (&mut all.wait_libraries, &self.wait_libraries),
            (&mut all.collective_libraries, &self.collective_libraries),
            (&mut all.collective_functions, &self.collective_functions),
            (&mut all.collective_threads, &self.collective_threads),
            (&mut all.collective_mappings, &self.collective_mappings),
        ] {
            list.extend(more);
        }
        all.rendezvous.extend(self.rendezvous.iter().cloned());
        all.ranks.extend(self.ranks.iter().cloned());
        all
    }

    /// For a site's additions.
    pub fn check(&self) -> Result<()> {
        let rendezvous = self.with_built_in().rendezvous;
        ensure!(rendezvous.len() <= MAX_RENDEZVOUS, "frameworks.rendezvous has room for {MAX_RENDEZVOUS} names");
        for name in rendezvous {
            ensure!(
                (1..=SHORT_NAME_BYTES).contains(&name.len()) && !name.contains(['*', '?', '[', '/']),
                "frameworks.rendezvous: {} is not a process's name as /proc/PID/comm has it",
                quoted(&name)
            );
        }
        Ok(())
    }
}
