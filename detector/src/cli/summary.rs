//! `iostall summary`: gathers records from this node, from files or from the cluster.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use detector_client::text::printable;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;

use super::args::SummaryArgs;
use super::cluster::Nodes;
use super::{output, queries};
use crate::cluster::{Fetched, NodesByRemark};
use crate::summary::Collector;

const MAX_TIMEOUTS: usize = 16;
const MAX_LINE_BYTES: usize = 1 << 20;

pub fn run(socket: &Path, args: SummaryArgs) -> Result<ExitCode> {
    let SummaryArgs { files, since, by, mut timeouts, json, scope } = args;
    ensure!(timeouts.len() <= MAX_TIMEOUTS, "--try takes at most {MAX_TIMEOUTS} timeouts");
    timeouts.sort();
    timeouts.dedup();
    let (mut collector, mut silent, mut notes) = (Collector::new(by, since), NodesByRemark::default(), Vec::new());
    if scope.is_cluster() {
        let nodes = Nodes::find(socket, &scope)?;
        (silent, notes) = read_cluster(&nodes, since, &mut collector)?;
        ensure!(silent.count() < nodes.names.len(), "no node answered: {}", silent.lines("").join("; "));
    } else if files.is_empty() {
        let bar = progress(None, "{spinner} {human_pos} records");
        notes = queries::read_history(socket, None, since, |record| collector.add(record).map(|()| bar.inc(1)))?;
    } else {
        read_files(&files, &mut collector)?;
    }
    let mut summary = collector.finish(&timeouts);
    summary.caveats.extend(notes.into_iter().chain(silent.lines(" did not answer")));
    queries::print(&if json {
        let mut fields = serde_json::to_value(&summary)?;
        fields["unanswered"] = silent.nodes().collect();
        fields["rule"] = output::rules(&summary).into();
        queries::json_line(&fields)?
    } else {
        output::summary(&summary)
    })?;
    Ok(ExitCode::SUCCESS)
}

/// It is drawn only on a terminal.
fn progress(length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are fixed");
    length.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Returns the nodes that did not answer, and the others' notes.
fn read_cluster(
    nodes: &Nodes,
    since: Option<Timestamp>,
    collector: &mut Collector,
) -> Result<(NodesByRemark, Vec<String>)> {
    let bar = progress(Some(nodes.names.len() as u64), "{bar:40} {pos} of {len} nodes");
    let (mut silent, mut noted) = (NodesByRemark::default(), NodesByRemark::default());
    let take = |node: &str, fetched| {
        match fetched {
            Fetched::Page { records, notes } => {
                for note in notes.iter() {
                    noted.add(node, note);
                }
                let added = records.into_iter().try_for_each(|record| collector.add(record));
                return added.with_context(|| format!("a record of {node}"));
            }
            Fetched::End(end) => end.unwrap_or_else(|cause| silent.add_failure(node, &cause)),
        }
        bar.inc(1);
        Ok(())
    };
    let selection = (None, since.map(|it| it.to_string()));
    nodes.runtime.block_on(nodes.cluster.fetch_history(0, nodes.names.clone(), selection, take))?;
    Ok((silent, noted.lines("")))
}

fn read_files(files: &[PathBuf], collector: &mut Collector) -> Result<()> {
    let size = |path: &PathBuf| path.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
    let bar = match files.iter().map(size).sum() {
        Some(total) => progress(Some(total), "{bar:40} {bytes} of {total_bytes}"),
        None => progress(None, "{spinner} {bytes}"),
    };
    for path in files {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".into() } else { printable(&path.to_string_lossy()) };
        let is_timeout = path.to_str().is_some_and(|it| detector_client::duration::parse(it).is_ok());
        let hint = if is_timeout { " (put commas between the timeouts of --try)" } else { "" };
        let unreadable = || format!("cannot read {name}{hint}");
        let file: Box<dyn Read> =
            if is_stdin { Box::new(std::io::stdin()) } else { Box::new(File::open(path).with_context(unreadable)?) };
        let (mut reader, mut line) = (BufReader::with_capacity(1 << 16, bar.wrap_read(file)), Vec::new());
        for number in 1.. {
            line.clear();
            if reader.by_ref().take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line).with_context(unreadable)?
                == 0
            {
                break;
            }
            add_line(&line, collector).with_context(|| format!("{name}:{number}"))?;
        }
    }
    Ok(())
}

fn add_line(line: &[u8], collector: &mut Collector) -> Result<()> {
    ensure!(line.len() <= MAX_LINE_BYTES, "the line is longer than 1 MiB, which is the limit");
    let line = str::from_utf8(line).ok().context("it is not UTF-8 text: unpack the file, or save it as UTF-8")?;
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.is_empty() {
        return Ok(());
    }
    // pdsh and clush put the node's name before each line.
    let labelled = line.split_once(": ").filter(|(node, _)| !node.contains(['{', '[', ' ']));
    let record = serde_json::from_str(labelled.map_or(line, |(_, rest)| rest)).map_err(|cause| {
        let cause: String = cause.to_string().replace("line 1 ", "").chars().take(200).collect();
        anyhow!("it is not a line of `iostall history --json`: {cause}")
    })?;
    collector.add(record)
}
