//! How a record is stored: as one line of JSON that carries its format's version.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

pub fn encode(record: impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(&Versioned { format: FORMAT, record }).expect("records hold only UTF-8 text");
    line.push(b'\n');
    line
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match serde_json::from_slice::<Versioned<serde_json::Value>>(bytes)? {
        Versioned { format: FORMAT, record } => Ok(serde_json::from_value(record)?),
        Versioned { format, .. } => Err(anyhow!("it has format {format}, from a newer iostall")),
    }
}

/// Writes a temporary file and renames it, so that a reader never sees partial content.
pub fn write_atomically(path: &Path, content: &[u8], sync: bool) -> io::Result<()> {
    let temporary = path.with_extension("new");
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
        file.write_all(content)?;
        fs::rename(&temporary, path)?;
        if sync { file.sync_all().and(File::open(path.parent().unwrap_or(path))?.sync_all()) } else { Ok(()) }
    };
    write().inspect_err(|_| drop(fs::remove_file(&temporary)))
}

pub fn append_line(path: &Path, line: &[u8]) -> io::Result<()> {
    let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
    let (length, mut last) = (file.metadata()?.len(), *b"\n");
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    // If a crash left the last line unfinished, start a new one, so that this one stays readable.
    let whole = if last == *b"\n" { line.to_vec() } else { [b"\n", line].concat() };
    file.write_all(&whole).inspect_err(|_| drop(file.set_len(length)))
}
