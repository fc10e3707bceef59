//! The names that a process goes by: the kernel's short one, its program, and the script or module that it runs.

use detector_client::policy::glob::Globs;

use crate::process::{command_line, process_name};

/// The kernel keeps this much of a process's name.
pub const SHORT_NAME_BYTES: usize = 15;
/// Of a longer path, the end is kept.
const MAX_PATH_CHARACTERS: usize = 255;

/// The programs that run a script, without the version that may end their names.
const INTERPRETERS: [&str; 19] = [
    "python", "pypy", "ipython", "perl", "ruby", "node", "lua", "luajit", "julia", "R", "Rscript", "java", "sh",
    "bash", "dash", "zsh", "ksh", "csh", "tcsh",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessName {
    pub short: String,
    /// `argv[0]`. Empty if the arguments are not known.
    program: String,
    script: Option<String>,
}

impl ProcessName {
    /// `None` if the process has gone.
    pub fn of(pid: u32) -> Option<Self> {
        Some(Self::new(process_name(pid)?, &command_line(pid)))
    }

    /// Each of the `arguments` ends with a zero.
    pub fn new(short: String, arguments: &[u8]) -> Self {
        let arguments = String::from_utf8_lossy(arguments);
        let mut words = arguments.split('\0');
        let program = words.next().unwrap_or_default();
        let interpreter = base_name(program).split(|it: char| it.is_ascii_digit()).next().unwrap_or_default();
        let script = INTERPRETERS.contains(&interpreter).then(|| script_among(words, interpreter)).flatten();
        Self { short, program: end_of(program), script: script.filter(|it| !it.is_empty()).map(end_of) }
    }

    /// Without its folder.
    pub fn script(&self) -> Option<&str> {
        self.script.as_deref().map(base_name)
    }

    /// The name that says most to a person.
    pub fn shown(&self) -> &str {
        self.script().unwrap_or(&self.short)
    }

    pub fn has_arguments(&self) -> bool {
        !self.program.is_empty()
    }

    /// Only a glob with a `/` is compared with whole paths.
    pub fn matches(&self, globs: &Globs) -> bool {
        let room = if self.has_arguments() { usize::MAX } else { SHORT_NAME_BYTES };
        globs.matches_kept(&self.short, room) || self.paths().any(|path| globs.matches_path(path))
    }

    /// Any glob is compared with whole paths too. That suits lists in which a name too many does no harm.
    pub fn matches_loosely(&self, globs: &Globs) -> bool {
        self.matches(globs) || self.paths().any(|path| globs.matches(path))
    }

    fn paths(&self) -> impl Iterator<Item = &str> {
        let paths = [Some(self.program.as_str()).filter(|_| self.has_arguments()), self.script.as_deref()];
        paths.into_iter().flatten().map(|path| path.trim_start_matches("./"))
    }
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn end_of(path: &str) -> String {
    path.chars().skip(path.chars().count().saturating_sub(MAX_PATH_CHARACTERS)).collect()
}

fn script_among<'a>(mut words: impl Iterator<Item = &'a str>, interpreter: &str) -> Option<&'a str> {
    // The letters of the options that give code in place of a script, and of those that take the next word.
    let (gives_code, takes_word) = match interpreter {
        "java" => return words.skip_while(|word| *word != "-jar").nth(1),
        "R" => return words.find_map(|word| word.strip_prefix("--file=")),
        "python" | "pypy" | "ipython" => ("c", "WX"),
        "julia" => ("eE", "tpJL"),
        shell if shell.ends_with("sh") => ("cs", "oO"),
        _ => ("eE", "Ir"),
    };
    while let Some(word) = words.next() {
        let Some(letters) = word.strip_prefix('-') else { return Some(word) };
        if letters.starts_with('-') {
            continue;
        }
        let is_special =
            |letter| gives_code.contains(letter) || takes_word.contains(letter) || (letter == 'm' && gives_code == "c");
        let Some(at) = letters.find(is_special) else { continue };
        let (letter, attached) = letters[at..].split_at(1);
        if gives_code.contains(letter) {
            return None;
        }
        let value = if attached.is_empty() { words.next()? } else { attached };
        if letter == "m" {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(command: &str) -> ProcessName {
        ProcessName::new("short".into(), command.replace(' ', "\0").as_bytes())
    }

    #[test]
    fn an_interpreter_is_named_by_its_script() {
        let cases = [
            ("/env/bin/python3.13 -u ./train.py --lr 1", Some("train.py")),
            ("python -W ignore -X dev -Werror /a/train.py", Some("train.py")),
            ("python -um ipykernel_launcher -f a.json", Some("ipykernel_launcher")),
            ("python -mtorch.distributed.run a.py", Some("torch.distributed.run")),
            ("python -c pass a.py", None),
            ("python", None),
            ("bash -euo pipefail job.sh", Some("job.sh")),
            ("sh -ec ls", None),
            ("/usr/lib/R/bin/exec/R --no-echo --file=fit.R", Some("fit.R")),
            ("julia -t 4 --project=. run.jl", Some("run.jl")),
            ("perl -ne print file", None),
            ("java -Xmx1g -jar /opt/gatk.jar Call", Some("gatk.jar")),
            ("./solver input.py", None),
            ("shuffle input.txt", None),
        ];
        for (command, script) in cases {
            assert_eq!(name(command).script(), script, "{command}");
        }
    }

    #[test]
    fn a_folder_that_happens_to_match_does_not_make_a_process_ignored() {
        let (globs, name) = (Globs::of(&["*mon*".into()]), name("/home/simon/bin/python /home/simon/train.py"));
        assert_eq!([name.matches(&globs), name.matches_loosely(&globs)], [false, true]);
    }
}
