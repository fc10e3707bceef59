//! The hash that ties the checked-in object to its source. The daemon's build script and xtask both include this file.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

pub const OBJECT: &str = "detector-ebpf/prebuilt/detector.bpf.o";
pub const RECORD: &str = "detector-ebpf/prebuilt/detector.sha256";

/// Everything that the object is built from, relative to the workspace.
pub const SOURCES: [&str; 5] = [
    "detector-common/Cargo.toml",
    "detector-common/src",
    "detector-ebpf/Cargo.lock",
    "detector-ebpf/Cargo.toml",
    "detector-ebpf/src",
];

/// What `RECORD` holds if the object was built from the present source.
pub fn record(workspace: &Path) -> io::Result<String> {
    let mut files = Vec::new();
    for source in SOURCES {
        collect(workspace, source.into(), &mut files)?;
    }
    files.sort();
    let mut source = Sha256::new();
    for file in files {
        source.update(file.as_os_str().as_encoded_bytes());
        // Git may check text out with either line ending.
        source.update(Sha256::digest(fs::read_to_string(workspace.join(file))?.replace("\r\n", "\n")));
    }
    let object = Sha256::digest(fs::read(workspace.join(OBJECT))?);
    Ok(format!("source {}\nobject {}\n", hex::encode(source.finalize()), hex::encode(object)))
}

fn collect(workspace: &Path, path: PathBuf, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if workspace.join(&path).is_dir() {
        for entry in fs::read_dir(workspace.join(&path))? {
            collect(workspace, path.join(entry?.file_name()), files)?;
        }
    } else if path.extension().is_some_and(|extension| ["rs", "toml", "lock"].iter().any(|known| extension == *known)) {
        files.push(path);
    }
    Ok(())
}
