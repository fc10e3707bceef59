//! Which words of a comment belong to the policy. To take too much gets the request refused, while to take too little
//! could turn `10 min` into ten seconds, or drop the `on-stall=report` that keeps a job alive.

use detector_client::duration;
use detector_client::policy::pattern::Quoted;
use detector_client::policy::{Key, Settings};

/// The policy at the start of `rest`. It ends at a space or `;`, unless what follows may belong to it. Settings that
/// can only be ours are added from the text around it.
pub fn policy_text(before: &str, rest: &str) -> String {
    let (before, rest) = (tighten(before), tighten(rest));
    let (mut text, mut words) = (String::new(), words_of(&rest).peekable());
    while let Some((word, starts_field)) = words.peek().copied() {
        let last_value = text.rsplit([',', '=']).next().unwrap_or_default();
        let is_other_field = word.split(',').next().is_some_and(|start| start.contains('='));
        let goes_on_a_duration = duration::parse_lenient(last_value).is_ok()
            && (last_value.parse::<f64>().is_ok() || word.starts_with(|c: char| c.is_ascii_digit()))
            && !is_other_field;
        let is_open = text.is_empty() || text.ends_with([',', ':', '=']);
        if starts_with_setting(word) {
            text = if is_open { text + word } else { format!("{text},{word}") };
        } else if starts_field {
            break;
        } else if !is_open && pleads_for_mercy(word) {
            text = format!("{text},{word}");
        } else if is_open || word.starts_with(',') {
            text.push_str(word);
        } else if goes_on_a_duration || ends_in_open_pattern(&text) {
            text = format!("{text} {word}");
        } else {
            break;
        }
        words.next();
    }
    if Settings::is_off(&text) {
        return text;
    }
    let around: Vec<&str> = words_of(&before).chain(words).flat_map(|(word, _)| word.split(',')).collect();
    let strays = (0..around.len()).filter_map(|at| stray_setting(around[at], around.get(at + 1).unwrap_or(&"")));
    Some(text).filter(|text| !text.is_empty()).into_iter().chain(strays).collect::<Vec<_>>().join(",")
}

/// Such a pattern takes the words after it. Cut short, `fatal=CUDA error` would match healthy lines.
fn ends_in_open_pattern(text: &str) -> bool {
    let last_setting = text.rsplit(',').next().and_then(|setting| setting.split_once('='));
    last_setting
        .is_some_and(|(name, value)| Key::named(name).is_some_and(Key::is_pattern) && !Quoted::is_stand_in(value))
}

/// Takes out the spaces around each `=`.
fn tighten(text: &str) -> String {
    text.split('=').map(str::trim).collect::<Vec<_>>().join("=")
}

/// Each word, and whether it is the first after a `;`. A second `iostall:` adds to the first.
fn words_of(text: &str) -> impl Iterator<Item = (&str, bool)> {
    text.split(';').enumerate().flat_map(|(index, field)| {
        let words = field.split_whitespace().map(|word| word.strip_prefix("iostall:").unwrap_or(word));
        words.enumerate().map(move |(position, word)| (word, index > 0 && position == 0))
    })
}

/// Whether the text starts with `KEY=`, perhaps misspelt. A short key is one letter from other words, as `count` is
/// from a site's `mount`, so there the value has to fit too.
pub fn starts_with_setting(text: &str) -> bool {
    let Some((name, rest)) = text.split_once('=') else { return false };
    let value = rest.split([',', ';', ' ']).next().unwrap_or_default();
    // Any value fits a pattern, and a site's `process=` is no misspelt `progress=`.
    let is_near = |key: Key| !key.is_pattern() && (key.name().len() > "target".len() || fits(key, value));
    Key::named(name).is_some() || (!name.trim().contains(' ') && Key::nearest(name).is_some_and(is_near))
}

/// Such as `report`, `--dry-run` or `mode=report`. It is no key, and to drop it would get the job killed.
fn pleads_for_mercy(word: &str) -> bool {
    let letters = |part: &str| part.replace(|c: char| !c.is_ascii_alphabetic(), "").to_ascii_lowercase();
    word.split('=')
        .any(|part| ["report", "reportonly", "dryrun", "nokill", "requeue"].contains(&letters(part).as_str()))
}

fn fits(key: Key, value: &str) -> bool {
    Settings::default().set(key, &[value]).is_ok()
}

/// A setting away from the request, or one without its `=`. Sites have their own `timeout`, `target` or `count`, but
/// nobody else has `on-stall`.
fn stray_setting(word: &str, next_word: &str) -> Option<String> {
    let (name, value) = word.split_once(['=', ':']).unwrap_or((word, ""));
    let value = if value.is_empty() { next_word } else { value };
    let key = Key::nearest(name)?;
    let is_ours = (key.name().contains('-') && word.contains('='))
        || ((key.name().contains('-') || key == Key::Startup) && fits(key, value));
    is_ours.then(|| format!("{name}={value}"))
}
