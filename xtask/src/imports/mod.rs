//! `cargo xtask imports`: keeps the direction of imports between the modules in `detector/src`.

mod parse;
mod resolve;
mod rules;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};

use crate::shell::workspace;

const SOURCE: &str = "detector/src";

pub fn check() -> Result<()> {
    let dir = workspace().join(SOURCE);
    let violations = violations(&|file| std::fs::read_to_string(dir.join(file)).ok())?;
    ensure!(violations.is_empty(), "imports in {SOURCE} break the rules:\n\n{}", violations.join("\n"));
    println!("imports in {SOURCE} follow the rules");
    Ok(())
}

fn violations(read: parse::ReadFile) -> Result<Vec<String>> {
    let modules = parse::library(read)?;
    Ok(rules::violations(&resolve::dependencies(&modules)))
}
