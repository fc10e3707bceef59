//! The layout of `--help`, and its examples.

use clap::{Command, CommandFactory};

use super::args::Cli;

/// Every other command is listed as a user's.
const FOR_ADMINISTRATORS: [&str; 9] =
    ["daemon", "doctor", "summary", "disarm", "arm", "watch", "unwatch", "metrics", "slurm"];

/// What is done, and the arguments that do it. They are shown for the command that is their first word.
const EXAMPLES: &[(&str, &str)] = &[
    ("Kill it after 10 minutes without I/O", "run -t 10m -- ./solver"),
    ("Also end a job that only repeats itself", "run -t 10m --on-repeat kill -- python train.py"),
    ("Find out which timeout it needs", "run --learn -- ./solver"),
    ("Follow one job", "status --watch 123_4"),
    ("Follow the events of all your jobs", "events --follow"),
    ("See why your latest job was killed", "report"),
    ("See where a live job is", "stacks 123_4"),
    ("List last month's jobs", "history --since 30d"),
    ("Allow longer silences from now on", "set --timeout 3h"),
    ("Before a long silent phase, in the job's script", "pause 2h"),
    ("The same from outside the job", "pause 2h --job 123_4"),
    ("Try a configuration file", "daemon --check --config iostall.toml"),
    ("List the nodes that need attention", "doctor --cluster"),
    ("Compare three timeouts after a dry run", "summary --cluster --since 7d --by partition --try 30m,1h,2h"),
    ("Kill nothing during maintenance", "disarm --cluster --for 4h --reason storage-upgrade"),
    ("From a scheduler's prolog", "watch 42 --cgroup /sys/fs/cgroup/jobs/42 --wait --uid 1000 --timeout 1h"),
];

pub fn command() -> Command {
    let command = Cli::command();
    let (users, administrators) = (list(&command, false), list(&command, true));
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\nCommands for users:\n{users}\n\
         Commands for administrators:\n{administrators}\nOptions:\n{{options}}\n\n\
         Start with `iostall run -t 10m -- ./solver`. `iostall COMMAND --help` has each command's flags and examples."
    );
    command.help_template(template).mut_subcommands(|command| match examples(command.get_name()) {
        examples if examples.is_empty() => command,
        examples => command.after_help(format!("Examples:{examples}")),
    })
}

fn list(command: &Command, for_administrators: bool) -> String {
    let is_listed =
        |it: &&Command| !it.is_hide_set() && FOR_ADMINISTRATORS.contains(&it.get_name()) == for_administrators;
    let line = |it: &Command| format!("  {:9}{}\n", it.get_name(), it.get_about().cloned().unwrap_or_default());
    command.get_subcommands().filter(is_listed).map(line).collect()
}

fn examples(name: &str) -> String {
    let own = EXAMPLES.iter().filter(|(_, arguments)| arguments.split(' ').next() == Some(name));
    own.map(|(purpose, arguments)| format!("\n  # {purpose}\n  iostall {arguments}")).collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn every_example_is_accepted_and_shown() {
        for (_, arguments) in EXAMPLES {
            let words: Vec<&str> = ["iostall"].into_iter().chain(arguments.split(' ')).collect();
            Cli::try_parse_from(&words).unwrap_or_else(|error| panic!("{arguments}: {error}"));
            let help = command().try_get_matches_from(["iostall", words[1], "--help"]).unwrap_err().to_string();
            assert!(help.contains(arguments), "{help}");
        }
    }

    #[test]
    fn every_argument_is_described() {
        for command in command().get_subcommands().filter(|it| !it.is_hide_set()) {
            let bare: Vec<_> = command.get_arguments().filter(|it| it.get_help().is_none()).collect();
            assert!(bare.is_empty(), "{}: {bare:?}", command.get_name());
        }
    }

    #[test]
    fn users_commands_come_before_administrators() {
        let help = command().render_help().to_string();
        let (users, administrators) = help.split_once("Commands for administrators:").unwrap();
        assert!(users.contains("\n  stacks ") && !users.contains("helper"), "{help}");
        assert!(FOR_ADMINISTRATORS.iter().all(|name| administrators.contains(&format!("\n  {name} "))), "{help}");
    }
}
