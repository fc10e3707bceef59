//! Which module may import which.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::resolve::{Dependency, Target};

const CORE: &str = "core";
const ALL_OTHERS: &str = "*";
/// Top-level modules, from the top. Each may import from its own layer and those below.
const LAYERS: [&[&str]; 10] = [
    &["cli"],
    &["compat"],
    &["run"],
    &["daemon"],
    &["scheduler", "explain"],
    &["cluster"],
    &["evidence", "stacks"],
    &["inspect"],
    &[ALL_OTHERS],
    &[CORE],
];

/// What does I/O or reads a clock. The core must do neither, so that tests can simulate it.
const IMPURE_STD_MODULES: [&str; 6] = ["fs", "io", "net", "process", "thread", "env"];
const IMPURE_CRATES: [&str; 2] = ["tokio", "tracing"];
const CLOCKS: [&str; 2] = ["Instant", "SystemTime"];

const SCHEDULERS: [&str; 2] = ["slurm", "kubernetes"];
/// Besides the scheduler's own folder.
const MAY_NAME_SCHEDULERS: [&str; 3] = ["scheduler/wiring.rs", "scheduler/mod.rs", "cli/"];

pub fn violations(dependencies: &[Dependency]) -> Vec<String> {
    let mut found = cycles(dependencies);
    // Only the first mention in a file is shown, since a bad import is usually used many times.
    let mut shown = BTreeSet::new();
    for dependency in dependencies {
        for problem in
            [upward_import(dependency), impurity(dependency), names_scheduler(dependency)].into_iter().flatten()
        {
            if shown.insert((&dependency.file, problem.clone())) {
                found.push(format!("{}: {problem}", location(dependency)));
            }
        }
    }
    found
}

fn location(dependency: &Dependency) -> String {
    format!("{}:{} ({})", dependency.file, dependency.line, dependency.written)
}

fn upward_import(dependency: &Dependency) -> Option<String> {
    let find = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name));
    let depth = |name: &str| find(name).or(find(ALL_OTHERS));
    // What lib.rs holds is above every layer, since it exports from all of them.
    let from = dependency.from.first().filter(|_| dependency.file != "lib.rs")?;
    let above = dependency.modules().filter_map(|module| module.first()).find(|to| depth(to) < depth(from))?;
    Some(format!("`{from}` may not import `{above}`, which is in a higher layer"))
}

fn impurity(dependency: &Dependency) -> Option<String> {
    dependency.from.first().filter(|top| *top == CORE)?;
    let path: Vec<&str> = match &dependency.target {
        Target::External(path) => path.iter().map(String::as_str).collect(),
        Target::ItemIn(module) if module.is_empty() => return Some(format!("`{CORE}` may not import from lib.rs")),
        _ => return None,
    };
    let what = match path[..] {
        ["std", module, ..] if IMPURE_STD_MODULES.contains(&module) => format!("std::{module}"),
        [name, ..] if IMPURE_CRATES.contains(&name) => name.to_owned(),
        _ => CLOCKS.into_iter().find(|clock| path.contains(clock))?.to_owned(),
    };
    Some(format!("`{CORE}` may not use `{what}`: pass the value in, or return an effect"))
}

/// An item that the wiring re-exports is free to use, so only the path as written counts.
fn names_scheduler(dependency: &Dependency) -> Option<String> {
    let is_named = |name: &&str| dependency.named.iter().any(|module| module.iter().take(2).eq(["scheduler", name]));
    let name = SCHEDULERS.into_iter().find(is_named)?;
    let folder = format!("scheduler/{name}/");
    let allowed = [&[folder.as_str()], &MAY_NAME_SCHEDULERS[..]].concat();
    let is_allowed = allowed.iter().any(|prefix| dependency.file.starts_with(prefix));
    (!is_allowed).then(|| format!("only {} may refer to `{name}`", allowed.join(", ")))
}

/// For each module, the siblings that it imports, each with the first mention that does so.
type Graph<'a> = BTreeMap<&'a [String], BTreeMap<&'a [String], &'a Dependency>>;

fn cycles(dependencies: &[Dependency]) -> Vec<String> {
    let mut graph = Graph::new();
    for dependency in dependencies {
        for to in dependency.modules() {
            // The paths part at two siblings, unless one module is inside the other.
            if let Some(fork) = dependency.from.iter().zip(to).position(|(from, to)| from != to) {
                graph.entry(&dependency.from[..=fork]).or_default().entry(&to[..=fork]).or_insert(dependency);
            }
        }
    }
    let mut shown = BTreeSet::new();
    let cycles = graph.keys().filter_map(|start| shortest_cycle(&graph, start));
    let distinct = cycles.filter(|cycle| shown.insert(cycle.iter().copied().collect::<BTreeSet<_>>()));
    let describe = |cycle: Vec<&[String]>| {
        let names: Vec<String> = cycle.iter().map(|module| module.join("::")).collect();
        let steps: Vec<String> = cycle.windows(2).map(|pair| location(graph[pair[0]][pair[1]])).collect();
        format!("cycle: {}\n    {}", names.join(" -> "), steps.join("\n    "))
    };
    distinct.map(describe).collect()
}

/// A breadth-first search. The result begins and ends with `start`.
fn shortest_cycle<'a>(graph: &Graph<'a>, start: &'a [String]) -> Option<Vec<&'a [String]>> {
    let (mut routes, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(route) = routes.pop_front() {
        for &next in graph.get(route.last()?).into_iter().flat_map(BTreeMap::keys) {
            let longer = [route.as_slice(), &[next]].concat();
            if next == start {
                return Some(longer);
            }
            if seen.insert(next) {
                routes.push_back(longer);
            }
        }
    }
    None
}
