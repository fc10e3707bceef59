//! Tools, kernels and guests' roots are kept in one place, which all checkouts share.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;

use crate::shell::cache_dir;

/// Locks an entry against other checkouts until the returned file is dropped.
pub fn lock(name: &str) -> Result<File> {
    let file = File::create(cache_dir()?.join(format!("{name}.lock")))?;
    file.lock()?;
    Ok(file)
}

/// Returns an entry's folder, after `make` has filled it once. `name` must change whenever the contents would.
pub fn entry(name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let (dir, _lock) = (cache_dir()?.join(name), lock(name)?);
    let finished = dir.join("finished");
    if !finished.exists() {
        eprintln!("making {name}");
        let start = Instant::now();
        make(&dir)?;
        fs::write(finished, "")?;
        eprintln!("made {name} in {} s", start.elapsed().as_secs());
    }
    Ok(dir)
}
