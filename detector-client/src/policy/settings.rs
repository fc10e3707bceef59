use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::pattern::{self, Quoted};
use super::{Key, Policy, ValueError};
use crate::duration;
use crate::text::{nearest, quoted};

/// The most text that one key can hold.
const MAX_VALUE_BYTES: usize = 4096;

/// The keys that someone has set, as they wrote them. Every value in here is known to be valid.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings(BTreeMap<Key, Vec<String>>);

/// Whether a duration such as `25:61:61` is refused or added up.
#[derive(Clone, Copy, PartialEq)]
enum Durations {
    Strict,
    Lenient,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SettingsError {
    #[error("{name} is not a policy key: {}", cure_for_key(*nearest))]
    UnknownKey { name: String, nearest: Option<Key> },
    #[error("{0} cannot be read: in a comment, write it like iostall:timeout=10m")]
    Unclear(String),
    #[error("{}: {cause}", key.name())]
    Value { key: Key, cause: ValueError },
    #[error("{}: the value is longer than {MAX_VALUE_BYTES} bytes, which is the limit", .0.name())]
    TooLong(Key),
    #[error("{0} needs a value, as in {0}={1}")]
    NoValue(&'static str, &'static str),
    #[error("{}: give one pattern, and join several with |", .0.name())]
    SeveralPatterns(Key),
    #[error("{0}: put the whole pattern in quotes, as in {0}='step [0-9]{{1,3}}'")]
    Unquoted(&'static str),
    #[error("{0}: write each key as {0}=VALUE, with a comma before it. A pattern that holds this goes in quotes")]
    Punctuation(&'static str),
    #[error("{0} needs a process of yours to run in: start the program with `iostall run --{0} ...`")]
    ActionWithoutProcess(&'static str),
}

fn cure_for_key(nearest: Option<Key>) -> String {
    match nearest {
        Some(key) => format!("did you mean {}?", key.name()),
        None => format!("the keys are {}", Key::ALL.iter().map(|key| key.name()).collect::<Vec<_>>().join(", ")),
    }
}

/// Whether a word is `iostall`, perhaps misspelt. `install` is as close, but is a real word and so is excluded.
pub fn resembles_program(word: &str) -> bool {
    nearest(word, ["iostall", "install"]) == Some("iostall")
}

fn key_named(name: &str) -> Result<Key, SettingsError> {
    Key::named(name).ok_or_else(|| SettingsError::UnknownKey { name: quoted(name), nearest: Key::nearest(name) })
}

fn check(key: Key, values: &[String], durations: Durations) -> Result<(), ValueError> {
    let mut policy = Policy::default();
    policy.apply(key, values)?;
    if let Some(flaw) = flaw_in_duration(key, values).filter(|_| durations == Durations::Strict) {
        return Err(duration::DurationError::Irregular { text: quoted(&values.concat()), flaw }.into());
    }
    policy.progress.as_deref().map(pattern::check).transpose()?;
    policy.fatal.as_deref().map(pattern::check_fatal).transpose()?;
    Ok(())
}

fn flaw_in_duration(key: Key, values: &[String]) -> Option<&'static str> {
    if key.is_duration() { duration::flaw_in_fields(&values.concat()) } else { None }
}

/// Finds a key in one part of an option that lacks its comma or its `=`, and would pass for a name or a pattern.
fn swallowed_key(part: &str) -> Option<Key> {
    let after_gap =
        part.split_once('=').into_iter().flat_map(|(_, value)| value.trim().split([' ', '\t', ';']).skip(1));
    let with_colon = || {
        let (name, value) = part.split_once(':')?;
        // A program can be named like a key: `ignore=sh,timeout:sleep,progress:pv` names five.
        let value = value.trim().trim_matches(['"', '\'']);
        let is_value =
            |key| value.starts_with(|c: char| c.is_ascii_digit()) || Settings::default().set(key, &[value]).is_ok();
        Key::named(name).filter(|&key| key != Key::Progress && (key.name().contains('-') || is_value(key)))
    };
    after_gap.filter_map(|word| Key::named(word.split_once('=')?.0)).next().or_else(with_colon)
}

impl Settings {
    /// Sets a key. A list may come in several values, each split at `,` and `:`.
    pub fn set<S: AsRef<str>>(&mut self, key: Key, values: &[S]) -> Result<(), SettingsError> {
        self.insert(key, values, Durations::Strict)
    }

    fn insert<S: AsRef<str>>(&mut self, key: Key, values: &[S], durations: Durations) -> Result<(), SettingsError> {
        if values.iter().map(|value| value.as_ref().len() + 1).sum::<usize>() > MAX_VALUE_BYTES {
            return Err(SettingsError::TooLong(key));
        }
        let mut items = Vec::new();
        // Spaces are part of a pattern.
        for value in values.iter().map(|value| if key.is_pattern() { value.as_ref() } else { value.as_ref().trim() }) {
            let is_command_line = key.is_action() && value.contains(char::is_whitespace);
            if key.is_list() && !is_command_line {
                items.extend(value.split([',', ':']).map(str::trim).filter(|item| !item.is_empty()).map(String::from));
            } else {
                items.push(value.to_owned());
            }
        }
        if key.is_pattern() && items.len() != 1 {
            return Err(SettingsError::SeveralPatterns(key));
        }
        check(key, &items, durations).map_err(|cause| SettingsError::Value { key, cause })?;
        self.0.insert(key, items);
        Ok(())
    }

    /// Reads a scheduler option such as `timeout=10m,count=write:read`. A bare duration first is the timeout.
    /// A pattern with a comma in it stands in single or double quotes.
    pub fn parse(text: &str) -> Result<Self, SettingsError> {
        Self::parse_with(text, Durations::Strict)
    }

    fn parse_with(text: &str, durations: Durations) -> Result<Self, SettingsError> {
        let mut words = text.split(|c: char| !c.is_alphabetic() && !"-_".contains(c));
        if words.next().is_some_and(|it| resembles_program(it) || it.to_lowercase().starts_with("iostall")) {
            return Err(SettingsError::Unclear(quoted(text)));
        }
        let ((text, patterns), mut groups) = (Quoted::hide(text), Vec::<(Key, Vec<&str>)>::new());
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let is_command = part.split_once('=').and_then(|(name, _)| Key::named(name)).is_some_and(Key::is_action);
            if let Some(key) = swallowed_key(part).filter(|_| !is_command) {
                return Err(SettingsError::Punctuation(key.name()));
            }
            match (part.split_once('='), groups.last_mut()) {
                (setting, Some((key, values)))
                    if key.is_pattern()
                        && !Quoted::is_stand_in(values[0])
                        && setting.is_none_or(|(name, _)| Key::nearest(name).is_none()) =>
                {
                    return Err(SettingsError::Unquoted(key.name()));
                }
                (Some((name, value)), _) => groups.push((key_named(name)?, vec![value.trim()])),
                (None, Some((key, values))) if key.is_list() => values.push(part),
                (None, None) if part.starts_with(|c: char| c.is_ascii_digit()) => {
                    groups.push((Key::Timeout, vec![part]))
                }
                (None, _) => {
                    let key = key_named(part)?;
                    return Err(SettingsError::NoValue(key.name(), key.value_name()));
                }
            }
        }
        let mut settings = Self::default();
        for (key, values) in groups {
            if key.is_pattern() && settings.0.contains_key(&key) {
                return Err(SettingsError::SeveralPatterns(key));
            }
            if key.is_pattern() && values[0].starts_with(['"', '\'']) {
                return Err(SettingsError::Unquoted(key.name()));
            }
            let values: Vec<_> = values.iter().map(|it| patterns.restore(it, str::to_owned)).collect();
            settings.insert(key, &values, durations)?;
        }
        Ok(settings)
    }

    /// The same for an option from a job's owner. It refuses actions, since no process of theirs is there to run one.
    ///
    /// The job is already running, and a refusal could leave it with a shorter timeout than it asked for. So a duration
    /// such as `25:61:61` is added up, and `remarks` says so.
    pub fn parse_owners(text: &str) -> Result<Self, SettingsError> {
        let settings = Self::parse_with(text, Durations::Lenient)?;
        settings.refuse_actions().map(|()| settings)
    }

    pub fn refuse_actions(&self) -> Result<(), SettingsError> {
        self.0
            .keys()
            .find(|key| key.is_action())
            .map_or(Ok(()), |it| Err(SettingsError::ActionWithoutProcess(it.name())))
    }

    /// Whether a scheduler option opts out instead of giving a policy.
    pub fn is_off(text: &str) -> bool {
        text.trim().eq_ignore_ascii_case("off")
    }

    /// Notes on values that their writer may have meant differently. To Slurm's `--time`, a bare number is minutes.
    pub fn remarks(&self) -> Vec<String> {
        let remark = |(key, values): (Key, &[String])| {
            let value = values.concat();
            if let Some(flaw) = flaw_in_duration(key, values) {
                let read_as = duration::format(duration::parse_lenient(&value).ok()?);
                return Some(format!("{}={value} was read as {read_as}, though {flaw}", key.name()));
            }
            let seconds = value.parse::<f64>().ok().filter(|&seconds| key.is_duration() && seconds > 0.0)?;
            let unit = if seconds == 1.0 { "second" } else { "seconds" };
            Some(format!("{}={value} was read as {value} {unit}: write {value}m for minutes", key.name()))
        };
        self.iter().filter_map(remark).collect()
    }

    /// Reads settings that a job is already running with. A duration such as `25:61:61` is added up.
    pub fn deserialize_lenient<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SettingsVisitor(Durations::Lenient))
    }

    /// Those whose keys are chosen.
    #[must_use]
    pub fn only(&self, is_chosen: impl Fn(Key) -> bool) -> Self {
        let mut chosen = self.clone();
        chosen.0.retain(|key, _| is_chosen(*key));
        chosen
    }

    /// The keys that `other` lacks, or has with another value.
    #[must_use]
    pub fn differing_from(&self, other: &Self) -> Self {
        self.only(|key| self.only(|it| it == key) != other.only(|it| it == key))
    }

    /// Overwrites each key that `newer` sets.
    pub fn update(&mut self, newer: &Self) {
        self.0.extend(newer.0.clone());
    }

    pub fn has(&self, key: Key) -> bool {
        self.0.contains_key(&key)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &[String])> {
        self.0.iter().map(|(key, values)| (*key, values.as_slice()))
    }
}

impl Serialize for Settings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(key, values)| {
            (key.name(), if key.is_list() { serde_json::json!(values) } else { serde_json::json!(values.concat()) })
        }))
    }
}

// Written by hand so that an error arises while its key or value is being read, and so gets that line's number.
impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SettingsVisitor(Durations::Strict))
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        key_named(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

struct SettingsVisitor(Durations);

impl<'de> Visitor<'de> for SettingsVisitor {
    type Value = Settings;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table of policy keys")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Settings, A::Error> {
        let mut settings = Settings::default();
        while let Some(key) = map.next_key()? {
            map.next_value_seed(ValueInto(&mut settings, key, self.0))?;
        }
        Ok(settings)
    }
}

struct ValueInto<'a>(&'a mut Settings, Key, Durations);

impl<'de> DeserializeSeed<'de> for ValueInto<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_as_text {
    ($($method:ident $kind:ty),+) => {
        $(fn $method<E: de::Error>(self, value: $kind) -> Result<(), E> {
            self.0.insert(self.1, &[value.to_string()], self.2).map_err(E::custom)
        })+
    };
}

impl<'de> Visitor<'de> for ValueInto<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} in quotes", self.1.value_name())
    }

    visit_as_text!(visit_str &str, visit_bool bool, visit_i64 i64, visit_u64 u64, visit_f64 f64);

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let mut values: Vec<String> = Vec::new();
        while let Some(value) = items.next_element()? {
            values.push(value);
        }
        self.0.insert(self.1, &values, self.2).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::policy::{Outcome, Source};

    fn policy(text: &str) -> Policy {
        Policy::default().with(&Settings::parse(text).unwrap())
    }

    #[test]
    fn lists_take_commas_and_colons() {
        let read = policy("01:30:00,count=write,read:net,ignore=a:b,on-stall=Report,signal=usr1");
        assert_eq!(read.timeout, Duration::from_secs(5400));
        assert_eq!(read.blocked_limit(), Duration::from_secs(4 * 5400));
        assert!(read.count.contains(Source::NetReceive) && !read.count.contains(Source::Stdout));
        assert_eq!((read.ignore, read.on_stall), (vec!["a".into(), "b".into()], Outcome::Report));
        assert_eq!(read.signal.map(|signal| signal.as_str()), Some("SIGUSR1"));
    }

    #[test]
    fn a_program_can_be_named_like_a_key() {
        let names = policy("ignore=sh,timeout:sleep,signal:b,progress:pv").ignore;
        assert_eq!(names, ["sh", "timeout", "sleep", "signal", "b", "progress", "pv"]);
        for text in ["timeout:1hh", "on-stall:reprot", "signal: TERM", "startup:'2h'", "fatal:NCCL"] {
            assert!(
                matches!(Settings::parse(&format!("ignore=sh,{text}")), Err(SettingsError::Punctuation(_))),
                "{text}"
            );
        }
    }

    #[test]
    fn a_source_can_be_taken_out() {
        let count = policy("count=default,-stderr:net").count;
        assert_eq!([Source::Stdout, Source::Stderr, Source::NetSend].map(|it| count.contains(it)), [true, false, true]);
    }

    #[test]
    fn a_pattern_keeps_what_stands_in_its_quotes() {
        let read = policy(r#"progress='step=\d{1,3}, loss ', Fatal = "can't go on",timeout=5m"#);
        assert_eq!(
            (read.progress.unwrap(), read.fatal.unwrap()),
            (r"step=\d{1,3}, loss ".into(), "can't go on".into())
        );
        assert_eq!(policy("progress=step=[0-9]+,timeout=5m").progress.unwrap(), "step=[0-9]+");
        assert_eq!(policy("progress=none").progress, None);
    }

    #[test]
    fn neither_a_working_job_nor_one_that_opts_out_fares_worse_than_a_stalled_one() {
        let busy = |text| policy(text).busy_outcome();
        assert_eq!([busy(""), busy("on-busy=kill")], [Outcome::Report, Outcome::Kill]);
        assert_eq!(
            [busy("on-stall=report,on-busy=kill"), busy("on-stall=requeue,on-busy=kill")],
            [Outcome::Report, Outcome::Requeue]
        );
        let under_site = |text| policy("on-repeat=kill").with(&Settings::parse(text).unwrap()).on_repeat.outcome();
        assert_eq!(
            [under_site("on-stall=report"), under_site("on-stall=report,on-repeat=kill")],
            [Outcome::Report, Outcome::Kill]
        );
    }

    #[test]
    fn an_action_with_spaces_is_one_command_line() {
        let mut settings = Settings::default();
        settings.set(Key::Action, &["a,b", "echo c, d"]).unwrap();
        assert_eq!(Policy::default().with(&settings).action, ["a", "b", "echo c, d"]);
    }

    #[test]
    fn mistakes_name_the_key_and_the_cure() {
        let mistakes = [
            ("timout=1h", "'timout' is not a policy key: did you mean timeout?"),
            ("limit=1h", "'limit' is not a policy key: the keys are timeout, "),
            ("timeout=50ms", "timeout: '50ms' is shorter than 100ms"),
            ("timeout", "timeout needs a value"),
            ("count=", "count: '' is not valid"),
            ("warn-at=80", "warn-at: '80' is not valid: write a share"),
            ("signal=LOUD", "signal: 'loud' is not valid"),
            ("warn-signal=KILL", "warn-signal: 'kill' is not valid: write a signal that a program can handle"),
            ("on-warn=stacks", "on-warn: 'stacks' is not valid: write 'iostall stacks"),
            ("target=a[", "target: 'a[' has a '['"),
            ("count=-stderr", "count: '-stderr' is not valid: write one or more"),
            ("on-repeat=warn", "on-repeat: 'warn' is not valid: write notify"),
            ("progress=step [0-9]{1,3}", "progress: put the whole pattern in quotes"),
            ("fatal='CUDA error", "fatal: put the whole pattern in quotes"),
            ("fatal=NaN,fatal=Xid", "fatal: give one pattern, and join several with |"),
            ("fatal=(", "fatal: '(' is not a regular expression: unclosed group"),
        ];
        for (text, message) in mistakes {
            let error = Settings::parse(text).unwrap_err().to_string();
            assert!(error.starts_with(message), "{error}");
        }
    }

    #[test]
    fn only_a_duration_without_a_unit_is_remarked_on() {
        let remarks = |text| Settings::parse(text).unwrap().remarks();
        assert_eq!(remarks("30"), ["timeout=30 was read as 30 seconds: write 30m for minutes"]);
        assert_eq!(remarks("timeout=9,startup=9,launch-timeout=9,blocked-timeout=9,grace=1.5").len(), 5);
        assert_eq!(remarks("timeout=30s,startup=2-12,blocked-timeout=4x,grace=0,signal=15,ignore=7"), [""; 0]);
    }

    #[test]
    fn an_irregular_duration_is_refused_unless_a_job_is_running_with_it() {
        for key in Key::ALL.iter().filter(|key| key.is_duration()).map(|key| key.name()) {
            let (text, json) = (format!("{key}=0:90:00"), serde_json::json!({ key: "0:90:00" }));
            assert!(Settings::parse(&text).unwrap_err().to_string().contains("under 60"));
            assert!(Settings::deserialize(&json).is_err());
            let stored = Settings::deserialize_lenient(&json).unwrap();
            assert_eq!(Policy::default().with(&stored), policy(&format!("{key}=90m")));
            assert!(Settings::parse_owners(&text).unwrap().remarks()[0].contains("was read as 1h30m"));
        }
    }

    #[test]
    fn settings_survive_json() {
        let settings = Settings::parse("timeout=10 min,count=write:read,ignore=none,startup=none").unwrap();
        assert_eq!(serde_json::from_value::<Settings>(serde_json::to_value(&settings).unwrap()).unwrap(), settings);
    }
}
