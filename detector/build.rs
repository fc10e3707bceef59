//! Refuses to build with an eBPF object that does not come from the present source.

use std::path::Path;

#[path = "../detector-ebpf/source_hash.rs"]
mod source_hash;

use source_hash::{OBJECT, RECORD, SOURCES};

fn main() {
    for path in SOURCES.into_iter().chain([OBJECT, RECORD]) {
        println!("cargo::rerun-if-changed=../{path}");
    }
    let workspace = Path::new("..");
    let recorded = std::fs::read_to_string(workspace.join(RECORD)).unwrap_or_default();
    let problem = match source_hash::record(workspace) {
        Ok(present) if present.lines().eq(recorded.lines()) => return,
        Ok(_) => format!("{OBJECT} was not built from the present source"),
        Err(error) => format!("cannot read {OBJECT} or its source: {error}"),
    };
    println!("cargo::error={problem}. Run `cargo xtask ebpf` and commit the result.");
}
