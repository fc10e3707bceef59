//! Cuts an io-watchdog configuration file into statements.

use anyhow::{Result, anyhow, bail, ensure};

pub struct Statement {
    pub line: usize,
    pub keyword: String,
    /// What follows the keyword, with its quotes.
    rest: String,
}

/// The quote character that is open, if any.
#[derive(Default)]
struct Quotes(Option<char>);

impl Quotes {
    /// Returns whether the character is a quote that opens or closes.
    fn take(&mut self, character: char) -> bool {
        match (self.0, character) {
            (None, '"' | '\'') => self.0 = Some(character),
            (Some(open), _) if open == character => self.0 = None,
            _ => return false,
        }
        true
    }

    fn are_open(&self) -> bool {
        self.0.is_some()
    }
}

pub fn statements(text: &str) -> Result<Vec<Statement>, (usize, anyhow::Error)> {
    let mut found = Vec::new();
    for (line, content) in (1..).zip(text.lines()) {
        let (mut quotes, mut parts) = (Quotes::default(), vec![String::new()]);
        for character in content.chars() {
            quotes.take(character);
            match (character, parts.last_mut()) {
                ('#', _) if !quotes.are_open() => break,
                (';', _) if !quotes.are_open() => parts.push(String::new()),
                (_, Some(part)) => part.push(character),
                (_, None) => {}
            }
        }
        if let Some(open) = quotes.0 {
            return Err((line, anyhow!("a {open} is not closed on its line")));
        }
        found.extend(parts.iter().map(|part| part.trim()).filter(|part| !part.is_empty()).map(|part| {
            let (keyword, rest) =
                part.split_at(part.find(|c: char| c.is_whitespace() || c == '=').unwrap_or(part.len()));
            Statement { line, keyword: keyword.to_owned(), rest: rest.trim().to_owned() }
        }));
    }
    Ok(found)
}

/// Splits outside quotes, and takes the quotes off.
fn words(text: &str, is_separator: impl Fn(char) -> bool) -> Vec<String> {
    let (mut quotes, mut words) = (Quotes::default(), Vec::new());
    let mut word = String::new();
    for character in text.chars() {
        if quotes.take(character) {
        } else if !quotes.are_open() && is_separator(character) {
            words.push(std::mem::take(&mut word));
        } else {
            word.push(character);
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}

impl Statement {
    fn after_equals(&self) -> Result<&str> {
        let text = self.rest.strip_prefix('=').unwrap_or(&self.rest).trim();
        ensure!(!words(text, |_| false).is_empty(), "{} needs a value", self.keyword);
        Ok(text)
    }

    pub fn value(&self) -> Result<String> {
        Ok(words(self.after_equals()?, |_| false).concat())
    }

    pub fn list(&self) -> Result<Vec<String>> {
        Ok(words(self.after_equals()?, |c| c == ',' || c.is_whitespace()))
    }

    /// Parses `NAME = COMMAND`. Quotes around the whole command are removed, and any others are left for the shell.
    pub fn definition(&self) -> Result<(String, String)> {
        let (name, command) = self.rest.split_once('=').unwrap_or_default();
        let ([name], command) = (&words(name, char::is_whitespace)[..], command.trim()) else {
            bail!("write `action NAME = COMMAND` to define an action, or `actions = LIST` to choose some");
        };
        let inner = ['"', '\'']
            .into_iter()
            .find_map(|quote| command.strip_prefix(quote)?.strip_suffix(quote).filter(|it| !it.contains(quote)));
        let command = inner.unwrap_or(command);
        ensure!(!command.trim().is_empty(), "the action has no command");
        Ok((name.clone(), command.to_owned()))
    }
}
