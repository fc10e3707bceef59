//! Finds the file of a function that was pickled. cloudpickle keeps its name and its lines, but from 3.1 not its file.

use std::collections::BTreeMap;

use detector_client::protocol::Frame;

use super::capture::Target;
use super::ranks::Process;

/// What cloudpickle puts in place of the file.
pub const FILE: &str = "<dynamic-code>";
const UNKNOWN_FILE: &str = "pickled code";
const MAX_CANDIDATES: usize = 16;

/// The function is looked for in the files that the job's other frames are in, such as the script that has sent it.
pub fn name_files(processes: &mut [Process], targets: &[Target]) {
    let is_pickled = |frame: &Frame| frame.file.as_deref() == Some(FILE);
    if !processes.iter_mut().flat_map(frames_of).any(|frame| is_pickled(frame)) {
        return;
    }
    let mut sources = BTreeMap::new();
    for process in processes.iter_mut() {
        let Some(target) = targets.iter().find(|target| target.pid == process.pid) else { continue };
        for file in frames_of(process).filter_map(|frame| frame.file.clone()).filter(|file| file.ends_with(".py")) {
            if sources.len() < MAX_CANDIDATES {
                sources.entry(file).or_insert_with_key(|file| target.read_file(file).unwrap_or_default());
            }
        }
    }
    for frame in processes.iter_mut().flat_map(frames_of).filter(|frame| is_pickled(frame)) {
        let has_it = |source: &str| frame.line.is_some_and(|line| has_function_at(source, &frame.function, line));
        let found: Vec<&String> = sources.iter().filter(|(_, source)| has_it(source)).map(|(file, _)| file).collect();
        frame.file = Some(if let [file] = found[..] { file.clone() } else { UNKNOWN_FILE.into() });
    }
}

fn frames_of(process: &mut Process) -> impl Iterator<Item = &mut Frame> {
    process.others.iter_mut().map(|(_, stack)| stack).chain([&mut process.main]).flat_map(|stack| &mut stack.frames)
}

fn has_function_at(source: &str, function: &str, line: u32) -> bool {
    let above: Vec<&str> = source.lines().take(line as usize).collect();
    let Some(own_line) = above.last().filter(|_| above.len() == line as usize) else { return false };
    let name = function.rsplit('.').next().unwrap_or(function);
    match name {
        "<lambda>" => return own_line.contains("lambda"),
        "<genexpr>" | "<listcomp>" | "<dictcomp>" | "<setcomp>" => return own_line.contains(" for "),
        _ => {}
    }
    // The nearest definition above that is indented less than every line since.
    let mut least_indent = usize::MAX;
    for line in above.iter().rev() {
        let code = line.trim_start();
        let indent = line.len() - code.len();
        if code.is_empty() || code.starts_with(['#', ')']) || indent >= least_indent {
            continue;
        }
        if let Some(definition) = code.trim_start_matches("async ").strip_prefix("def ") {
            return definition.split(['(', '[']).next() == Some(name);
        }
        least_indent = indent;
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_taken_only_if_that_line_is_in_that_function() {
        let source = "class A:\n    def fit(\n        self,\n    ):\n        def inner():\n            pass\n\n        if x:\n            wait()\nwait()\n";
        let found = |function, line| has_function_at(source, function, line);
        assert_eq!([found("A.fit", 9), found("A.fit.<locals>.inner", 6)], [true; 2]);
        assert_eq!([found("inner", 9), found("fit", 10), found("fit", 11), found("<lambda>", 9)], [false; 4]);
    }
}
