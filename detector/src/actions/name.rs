//! What an action is called in logs and reports. Its command line is never shown, because it may hold a secret.

use std::sync::LazyLock;

use regex::Regex;

use super::STACKS;

/// The name of a line whose program cannot be told.
const SHELL: &str = "sh";

/// Any number of `NAME=value` words, and then the program. A value with a substitution or a backslash does not match,
/// since a mistake about where it ends would show a part of it.
static PROGRAM: LazyLock<Regex> = LazyLock::new(|| {
    let value = r#"(?:'[^']*'|"[^"`$\\]*"|[^ \t\n'"`\\;&|<>(){}])*"#;
    let program = r#"[^ \t\n'"`\\;&|<>(){}=]+"#;
    let pattern = format!(r"^[ \t\n]*(?:[A-Za-z_][A-Za-z0-9_]*={value}[ \t\n]+)*({program})(?:[ \t\n;&|<>]|$)");
    Regex::new(&pattern).expect("the pattern is valid")
});

pub fn program_name(action: &str) -> &str {
    match PROGRAM.captures(action).and_then(|found| found.get(1)).map(|name| name.as_str()) {
        // The output of the built-in action goes to the job's owner, so no other action may have its name.
        Some(name) if name != STACKS || action == STACKS => name,
        _ => SHELL,
    }
}

/// Puts the program's name in place of the action's lines, which bash quotes when it finds a syntax error.
pub fn without_command_line(output: &str, action: &str) -> String {
    let name = format!("`{}'", program_name(action));
    action.lines().fold(output.to_owned(), |output, line| output.replace(&format!("`{line}'"), &name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_program_is_named() {
        let cases = [
            ("stacks", "stacks"),
            ("/etc/iostall/post", "/etc/iostall/post"),
            ("URL=https://chat/secret?a=b post", "post"),
            (" A='a secret&' B=\"a secret\" C=$D ./post secret", "./post"),
            ("curl https://chat/secret", "curl"),
            ("date>secret", "date"),
            ("A=$(echo secret secret) post", "sh"),
            ("A=${B:-a secret } post", "sh"),
            ("A=a\\ secret post", "sh"),
            ("A=b;post secret", "sh"),
            ("A='a secret", "sh"),
            ("A=secret", "sh"),
            ("A=b stacks", "sh"),
        ];
        for (action, name) in cases {
            assert_eq!([program_name(action), program_name(name)], [name; 2], "{action}");
        }
    }

    #[test]
    fn a_shell_that_repeats_the_line_does_not_show_it() {
        assert_eq!(without_command_line("eval: line 1: `A=secret post )'", "A=secret post )"), "eval: line 1: `post'");
    }
}
