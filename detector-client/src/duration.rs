//! Durations as people and Slurm write them.

use std::time::Duration;

use crate::text::quoted;

pub const LONGEST: Duration = Duration::from_secs(365 * DAY);

const DAY: u64 = 86_400;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DurationError {
    #[error("{0} is not a duration: write it like 90s, 10m, 1.5h, 1h30m or 01:30:00")]
    Malformed(String),
    #[error("{0} could be minutes and seconds or hours and minutes: write HH:MM:SS, or use units as in 10m30s")]
    Ambiguous(String),
    #[error("{0} is longer than 365 days, which is the limit")]
    TooLong(String),
    #[error("{text} is not a duration, because {flaw}")]
    Irregular { text: String, flaw: &'static str },
}

pub fn parse(text: &str) -> Result<Duration, DurationError> {
    let duration = parse_lenient(text)?;
    match flaw_in_fields(text) {
        Some(flaw) => Err(DurationError::Irregular { text: quoted(text), flaw }),
        None => Ok(duration),
    }
}

/// Also takes fields that a clock would not show, as in `25:61:61`, and adds them up. It is for the values of jobs
/// that are already running, whose owners can no longer correct them.
pub fn parse_lenient(text: &str) -> Result<Duration, DurationError> {
    let lower = text.trim().to_ascii_lowercase();
    let seconds = match lower.split(':').collect::<Vec<_>>()[..] {
        // After a number of days, Slurm reads hours first.
        [hours] if hours.contains('-') => clock(hours, "0", "0"),
        [hours, minutes] if hours.contains('-') => clock(hours, minutes, "0"),
        [plain] => number(plain).or_else(|| with_units(plain)),
        [first, second] if number(first).is_some() && number(second).is_some() => {
            return Err(DurationError::Ambiguous(quoted(text)));
        }
        [hours, minutes, seconds] => clock(hours, minutes, seconds),
        _ => None,
    };
    let seconds = seconds.ok_or_else(|| DurationError::Malformed(quoted(text)))?;
    from_seconds(seconds).ok_or_else(|| DurationError::TooLong(quoted(text)))
}

/// `None` for what is negative, too long or not a number.
pub fn from_seconds(seconds: f64) -> Option<Duration> {
    (0.0..=LONGEST.as_secs_f64()).contains(&seconds).then(|| Duration::from_micros((seconds * 1e6).round() as u64))
}

fn is_numeric(character: char) -> bool {
    character.is_ascii_digit() || character == '.'
}

fn number(text: &str) -> Option<f64> {
    text.chars().all(is_numeric).then(|| text.parse().ok())?
}

fn with_units(mut text: &str) -> Option<f64> {
    let mut total = None;
    while !text.is_empty() {
        let (amount, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let unit = match unit.trim() {
            "ms" | "msec" | "millisecond" | "milliseconds" => 0.001,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => DAY as f64,
            "w" | "week" | "weeks" => 7.0 * DAY as f64,
            _ => return None,
        };
        *total.get_or_insert(0.0) += number(amount)? * unit;
        text = rest;
    }
    total
}

fn clock(hours: &str, minutes: &str, seconds: &str) -> Option<f64> {
    let (days, hours) = hours.split_once('-').unwrap_or(("0", hours));
    Some(((number(days)? * 24.0 + number(hours)?) * 60.0 + number(minutes)?) * 60.0 + number(seconds)?)
}

/// What is wrong with the fields of `DAYS-HOURS:MINUTES:SECONDS`. The first may be as large as it likes.
pub fn flaw_in_fields(text: &str) -> Option<&'static str> {
    let fields: Vec<&str> = text.trim().split(['-', ':']).collect();
    let (_, leading) = fields.split_last()?;
    if leading.iter().any(|field| field.contains('.')) {
        return Some("only its last field may have a fraction");
    }
    let reaches = |field: &str, limit| number(field).is_some_and(|value| value >= limit);
    let has_days = text.contains('-');
    if has_days && reaches(fields[1], 24.0) {
        return Some("hours after days must be under 24");
    }
    let mut after_hours = fields.iter().skip(if has_days { 2 } else { 1 });
    after_hours.any(|field| reaches(field, 60.0)).then_some("minutes and seconds after hours must be under 60")
}

/// The two largest units, such as `1h30m`, in a form that `parse` reads.
pub fn format(duration: Duration) -> String {
    let millis = duration.as_millis() as u64;
    let seconds = millis / 1000;
    let pair = |big: u64, big_unit: &str, small: u64, small_unit: &str| match small {
        0 => format!("{big}{big_unit}"),
        _ => format!("{big}{big_unit}{small}{small_unit}"),
    };
    match seconds {
        0 if millis > 0 => format!("{millis}ms"),
        0..10 => format!("{}s", (millis / 100) as f64 / 10.0),
        10..60 => format!("{seconds}s"),
        60..3600 => pair(seconds / 60, "m", seconds % 60, "s"),
        3600..DAY => pair(seconds / 3600, "h", seconds % 3600 / 60, "m"),
        _ => pair(seconds / DAY, "d", seconds % DAY / 3600, "h"),
    }
}

pub fn format_seconds(seconds: f64) -> String {
    format(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn reads_every_documented_form() {
        let forms = [
            ("90", 90.0),
            ("1.5h", 5400.0),
            ("500ms", 0.5),
            ("1h30m", 5400.0),
            ("1h 30m", 5400.0),
            ("10 min", 600.0),
            (" 2H ", 7200.0),
            ("01:30:00", 5400.0),
            ("1-00:00:00", 86400.0),
            ("2-12", 216_000.0),
            ("3-0:00", 259_200.0),
            ("0-1:30", 5400.0),
            ("365d", 31_536_000.0),
            ("100:59:59.5", 363_599.5),
            ("1-23:59:59", 172_799.0),
        ];
        for (text, seconds) in forms {
            assert_eq!(parse(text), Ok(Duration::from_secs_f64(seconds)), "{text}");
        }
    }

    #[test]
    fn refuses_the_rest_and_says_why() {
        for text in [
            "",
            "m",
            "-5s",
            "1h30",
            "1,5h",
            "1e3",
            "nan",
            "inf",
            "10 parsecs",
            "1:2:3:4",
            "1..2s",
            "2-",
            "5-10m",
            "1-2-3",
            "-1:30",
        ] {
            assert!(matches!(parse(text), Err(DurationError::Malformed(_))), "{text}");
        }
        assert!(matches!(parse("10:30"), Err(DurationError::Ambiguous(_))));
        assert!(matches!(parse("366d"), Err(DurationError::TooLong(_))));
        assert!(matches!(parse(&"9".repeat(400)), Err(DurationError::TooLong(_))));
    }

    #[test]
    fn fields_that_no_clock_shows_are_refused_but_can_still_be_read() {
        let cases = [
            ("25:61:61", "under 60", 93_721),
            ("0:60:00", "under 60", 3600),
            ("0:00:60", "under 60", 60),
            ("0-1:60", "under 60", 7200),
            ("1-24", "under 24", 172_800),
            ("0-24:00:00", "under 24", 86_400),
            ("1.5:00:00", "fraction", 5400),
            ("0:1.5:00", "fraction", 90),
            ("0.5-0", "fraction", 43_200),
        ];
        for (text, cause, seconds) in cases {
            assert!(parse(text).unwrap_err().to_string().contains(cause), "{text}");
            assert_eq!(parse_lenient(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn what_is_printed_reads_back_nearly_the_same(millis in 0..LONGEST.as_millis() as u64, shift in 0..30u32) {
            let duration = Duration::from_millis(millis >> shift);
            let read = parse(&format(duration)).unwrap();
            prop_assert!(read <= duration && read >= duration.mul_f64(0.9));
        }

        #[test]
        fn no_text_gives_more_than_the_limit(text in "[0-9dhms:. é-]{0,12}") {
            prop_assert!(parse(&text).unwrap_or_default() <= LONGEST);
        }
    }
}
