//! The scripts in `tests/jobs`, and their headers.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

const HEALTHY_KINDS: [&str; 6] = ["progressing", "computing", "transferring", "delegating", "waiting", "buffered"];

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// Holds what the job is doing, which is only shown.
    Healthy(&'static str),
    /// It would go on, but sleeps through its timeout, and so has stalled by the promise's own definition.
    Stalls,
    Silent,
    Repeating,
    /// Its noise keeps changing. Holds the pattern for `--progress`.
    NeedsProgress(String),
    /// It looks like a healthy job.
    ReportOnly,
}

impl Kind {
    pub fn is_hung(&self) -> bool {
        !matches!(self, Self::Healthy(_) | Self::Stalls)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Healthy(name) => name,
            Self::Stalls => "stalls",
            Self::Silent => "silent",
            Self::Repeating => "repeating",
            Self::NeedsProgress(_) => "needs-progress",
            Self::ReportOnly => "report-only",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    /// It mostly sleeps.
    Light,
    Busy,
    /// It needs two cores to itself: its threads wait for each other, or its wait for a core would count as work.
    Parallel,
}

pub struct Script {
    pub name: String,
    pub path: PathBuf,
    pub kind: Kind,
    pub load: Load,
    pub needs: Vec<String>,
    /// Python packages. With any, it runs in the frameworks' environment.
    pub pypi: Vec<String>,
    /// The place that the verdict should name, such as `train.py:18`.
    pub culprit: Option<String>,
    /// Of a hung job: what its chain of waits should have, as the keywords of `cause`, and `deadlock`.
    pub causes: Vec<String>,
    pub prepare: Option<String>,
    pub timeout: Duration,
    pub hangs_after: Duration,
    pub is_quick: bool,
}

pub fn dir() -> PathBuf {
    iostall_tests::source("tests/jobs")
}

/// The scripts whose names hold one of `names`, or all if there are none.
pub fn select(names: &[String], only_quick: bool) -> Result<Vec<Script>> {
    let mut scripts = Vec::new();
    for entry in fs::read_dir(dir())? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "sh") {
            scripts.push(read(&path).with_context(|| format!("cannot use {}", path.display()))?);
        }
    }
    scripts.retain(|script| script.is_quick || !only_quick);
    for name in names {
        ensure!(scripts.iter().any(|script| script.name.contains(name)), "no job's name holds {name:?}");
    }
    scripts.retain(|script| names.is_empty() || names.iter().any(|name| script.name.contains(name)));
    scripts.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(scripts)
}

fn read(path: &Path) -> Result<Script> {
    let text = fs::read_to_string(path)?;
    let mut fields = header(&text)?;
    let mut take = |key| fields.remove(key);
    let seconds =
        |value: Option<&str>, default| anyhow::Ok(Duration::from_secs(value.map_or(Ok(default), str::parse)?));
    let script = Script {
        name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
        path: path.to_owned(),
        kind: kind(take("label"), take("kind"), take("progress"))?,
        load: match take("load") {
            None => Load::Light,
            Some("busy") => Load::Busy,
            Some("parallel") => Load::Parallel,
            Some(other) => bail!("load is busy or parallel, not {other}"),
        },
        needs: take("needs").unwrap_or_default().split_whitespace().map(String::from).collect(),
        pypi: take("pypi").unwrap_or_default().split_whitespace().map(String::from).collect(),
        culprit: take("culprit").map(culprit).transpose()?,
        causes: take("cause").unwrap_or_default().split_whitespace().map(String::from).collect(),
        prepare: take("prepare").map(String::from),
        timeout: seconds(take("timeout"), 4).context("timeout is in seconds")?,
        hangs_after: seconds(take("hangs-after"), 3).context("hangs-after is in seconds")?,
        is_quick: match take("quick") {
            None => false,
            Some("yes") => true,
            Some(other) => bail!("quick is yes or left out, not {other}"),
        },
    };
    ensure!(fields.is_empty(), "the header has unknown keys: {:?}", fields.keys());
    ensure!(script.kind.is_hung() != script.causes.is_empty(), "a hung job has a cause, and a healthy one has none");
    Ok(script)
}

/// `field` is a place, or a program in which one line is marked.
fn culprit(field: &str) -> Result<String> {
    if field.contains(':') {
        return Ok(field.into());
    }
    let program = fs::read_to_string(dir().join("programs").join(field))?;
    let marked = program.lines().position(|line| line.ends_with("# CULPRIT"));
    Ok(format!("{field}:{}", marked.with_context(|| format!("no line of {field} ends with # CULPRIT"))? + 1))
}

/// The `# KEY: VALUE` lines between the first bare `#` and the first empty line.
fn header(text: &str) -> Result<BTreeMap<&str, &str>> {
    let lines = text.lines().skip_while(|&line| line != "#").skip(1).take_while(|line| !line.is_empty());
    lines
        .map(|line| {
            let field = line.strip_prefix("# ").and_then(|field| field.split_once(": "));
            field.with_context(|| format!("{line:?} is not `# KEY: VALUE`"))
        })
        .collect()
}

fn kind(label: Option<&str>, kind: Option<&str>, progress: Option<&str>) -> Result<Kind> {
    let healthy = HEALTHY_KINDS.into_iter().find(|&name| Some(name) == kind);
    Ok(match (label, kind, progress, healthy) {
        (Some("healthy"), _, None, Some(name)) => Kind::Healthy(name),
        (Some("healthy"), Some("stalls"), None, _) => Kind::Stalls,
        (Some("hung"), Some("silent"), None, _) => Kind::Silent,
        (Some("hung"), Some("repeating"), None, _) => Kind::Repeating,
        (Some("hung"), Some("needs-progress"), Some(pattern), _) => Kind::NeedsProgress(pattern.into()),
        (Some("hung"), Some("report-only"), None, _) => Kind::ReportOnly,
        _ => bail!("its label, kind and progress do not fit together: see docs/scorecard.md"),
    })
}
