//! Turns a message into `notify` commands for the standard input of `scontrol`, which `ps` does not show.
//!
//! scontrol takes a command from each line. Built with readline, it also takes control characters and bytes over 127
//! for editing keys, and some of those end the line. Built without, it reads what follows 4095 bytes as a new command.
//! So a job's text stays text only if it is printable ASCII, in lines that are short enough.

/// scontrol refuses a line of over 128 words. This leaves room for the command and the label.
const MAX_WORDS: usize = 120;
const MAX_TEXT_BYTES: usize = 3000;
/// Each command is a call to the controller.
const MAX_COMMANDS: usize = 10;
const LEFT_OUT: &str = "the rest is in `iostall report`";

/// One command for each line of `text`, or several if it is long. Each ends with a newline.
pub fn commands(job: u32, label: &str, text: &str) -> Vec<String> {
    let mut messages: Vec<String> = text.lines().flat_map(|line| wrap(&to_ascii(line))).collect();
    if messages.len() > MAX_COMMANDS {
        messages.truncate(MAX_COMMANDS - 1);
        messages.push(LEFT_OUT.into());
    }
    messages.iter().map(|message| format!("notify {job} {label} {message}\n")).collect()
}

fn to_ascii(line: &str) -> String {
    let mut ascii = String::new();
    for character in line.chars() {
        if character == ' ' || character.is_ascii_graphic() {
            ascii.push(character);
        } else {
            ascii.extend(character.escape_default());
        }
    }
    ascii
}

/// Runs of spaces become one, as they would in scontrol.
fn wrap(ascii: &str) -> Vec<String> {
    let mut messages: Vec<String> = Vec::new();
    let mut words_in_last = 0;
    for word in ascii.split_whitespace().flat_map(|word| word.as_bytes().chunks(MAX_TEXT_BYTES)) {
        let word = String::from_utf8_lossy(word);
        match messages.last_mut() {
            Some(last) if words_in_last < MAX_WORDS && last.len() + word.len() < MAX_TEXT_BYTES => {
                last.push(' ');
                last.push_str(&word);
                words_in_last += 1;
            }
            _ => {
                messages.push(word.into_owned());
                words_in_last = 1;
            }
        }
    }
    messages
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_one_message() {
        let expected = ["notify 7 iostall: no I/O.\n", "notify 7 iostall: rank 1 caf\\u{e9}.py:3\n"];
        assert_eq!(commands(7, "iostall:", "no I/O.\n\nrank 1   café.py:3"), expected);
    }

    #[test]
    fn no_text_ends_a_command_or_outgrows_scontrols_limits() {
        let every_character: String = (0..=0x2ff).filter_map(char::from_u32).collect();
        for text in [every_character, "a ".repeat(500), "é".repeat(2000), "word ".repeat(100_000)] {
            let commands = commands(u32::MAX, "iostall: step 4294967295:", &text);
            assert!((2..=MAX_COMMANDS).contains(&commands.len()));
            for command in commands {
                let line = command.strip_suffix('\n').unwrap();
                assert!(line.starts_with("notify 4294967295 iostall: "));
                assert!(line.bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{line}");
                assert!(command.len() < 4096 && line.split(' ').count() < 128);
            }
        }
    }

    #[test]
    fn what_is_left_out_is_said() {
        assert!(commands(7, "iostall:", &"line\n".repeat(11))[9].contains(LEFT_OUT));
        assert!(!commands(7, "iostall:", &"line\n".repeat(10)).concat().contains(LEFT_OUT));
    }
}
