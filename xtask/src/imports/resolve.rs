//! Finds out what each path refers to, through imports, re-exports and globs.

use super::parse::{Modules, Path};

/// One mention of a path in a module.
pub struct Dependency {
    pub from: Path,
    pub file: String,
    pub line: usize,
    pub written: String,
    /// The modules that the path's own segments name. A re-export can lead from the last of them to `target`.
    pub named: Vec<Path>,
    pub target: Target,
}

#[derive(Clone)]
pub enum Target {
    Module(Path),
    /// An item that this module defines.
    ItemIn(Path),
    /// The full path of something in another crate. Local variables and the prelude end up here too.
    External(Path),
}

impl Dependency {
    /// The crate's modules that it depends on.
    pub fn modules(&self) -> impl Iterator<Item = &Path> {
        let defining = match &self.target {
            Target::Module(module) | Target::ItemIn(module) => Some(module),
            Target::External(_) => None,
        };
        self.named.iter().chain(defining)
    }
}

pub fn dependencies(modules: &Modules) -> Vec<Dependency> {
    let mut resolver = Resolver { modules, in_progress: Vec::new() };
    let mut found = Vec::new();
    for (from, module) in modules {
        for mention in &module.mentions {
            let (named, target) = resolver.resolve(from, &mention.path);
            // Outside `use`, a lone name is never a module: it is a variable of the same name.
            if !mention.is_in_use && mention.path.len() == 1 && matches!(target, Target::Module(_)) {
                continue;
            }
            let (from, file, written) = (from.clone(), module.file.clone(), mention.path.join("::"));
            found.push(Dependency { from, file, line: mention.line, written, named, target });
        }
    }
    found
}

struct Resolver<'a> {
    modules: &'a Modules,
    /// The lookups under way. Without this, `use anyhow::anyhow` and mutual globs would recurse for ever.
    in_progress: Vec<(Path, String)>,
}

impl Resolver<'_> {
    /// Also returns the modules that the segments name.
    fn resolve(&mut self, from: &Path, path: &[String]) -> (Vec<Path>, Target) {
        let (mut named, mut target) = (Vec::new(), Target::Module(from.clone()));
        for (index, segment) in path.iter().enumerate() {
            target = match target {
                Target::Module(module) => match (segment.as_str(), self.look_up(&module, segment)) {
                    ("crate", _) => Target::Module(Path::new()),
                    ("self", _) => Target::Module(module),
                    ("super", _) => Target::Module(module[..module.len().saturating_sub(1)].to_vec()),
                    (_, Some(found)) => found,
                    (_, None) if index == 0 => Target::External(vec![segment.clone()]),
                    // A macro defines it.
                    (_, None) => Target::ItemIn(module),
                },
                Target::External(prefix) => Target::External([prefix, vec![segment.clone()]].concat()),
                Target::ItemIn(_) => break,
            };
            if let Target::Module(module) = &target {
                named.push(module.clone());
            }
        }
        (named, target)
    }

    fn look_up(&mut self, path: &Path, name: &str) -> Option<Target> {
        let (module, child) = (self.modules.get(path)?, [path.as_slice(), &[name.into()]].concat());
        if self.modules.contains_key(&child) {
            return Some(Target::Module(child));
        }
        if module.defined.contains(name) {
            return Some(Target::ItemIn(path.clone()));
        }
        let lookup = (path.clone(), name.to_owned());
        if ["crate", "self", "super"].contains(&name) || self.in_progress.contains(&lookup) {
            return None;
        }
        self.in_progress.push(lookup);
        let found = match module.imports.get(name) {
            Some(imported) => Some(self.resolve(path, imported).1),
            None => module.globs.iter().find_map(|glob| match self.resolve(path, glob).1 {
                Target::Module(source) => self.look_up(&source, name),
                _ => None,
            }),
        };
        self.in_progress.pop();
        found
    }
}
