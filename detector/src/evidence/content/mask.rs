//! Takes out of a line what changes with the time alone. Bare numbers stay: `step 7` is not `step 8`.

use std::borrow::Cow;
use std::sync::LazyLock;

use jiff::civil::Date;
use regex::bytes::Regex;

const CLOCKS: &str = r"(?x-u)
    (?:
        # Dates. A day without its year or its month's name changes too seldom to matter.
        \b \d{4} [-/] [01]\d [-/] [0-3]\d (?: [T_-] [0-2]\d [:.-] [0-5]\d [:.-] [0-6]\d (?:[.,]\d+)? Z? | \b )
      | \b [0-3]?\d [./] [0-3]?\d [./] (?:19|20)\d\d \b
        # Times of day, and times elapsed. Two parts need both digits, since `3:17` may be an epoch and a step.
      | \b (?: \d{1,3} : [0-5]\d : [0-6]\d (?:[.,:]\d+)? | \d\d : [0-5]\d ) \b
        # Rates, and their inverses such as `s/it`.
      | (?: \b \d+ (?:\.\d+)? | \? ) \x20? (?: [A-Za-z]* / (?: s | sec | min | h ) | m?s / [A-Za-z]+ ) \b
        # Durations. Apart from its number, an `m` is as likely a metre, and a `d` anything.
      | \b (?: \d+ (?:\.\d+)? (?: [dhms] | min ) )+ \b
      | \b \d+ (?:\.\d+)? \x20? (?: [num]?s | \xC2\xB5s | m?secs? | (?:milli)?seconds? | mins? | minutes? | hrs? | hours? ) \b
        # Padding follows the width of what has changed.
      | \s
    )+";

/// Colours, cursor movements and window titles.
const ESCAPES: &str = r"(?-u)\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[()][0-9A-Z]|[78=>M])";

pub fn mask_clocks(line: &[u8]) -> Cow<'_, [u8]> {
    static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new(CLOCKS).expect("it is valid"));
    REGEX.replace_all(line, b" ")
}

/// The dates in a line that are not within a day of `today`, each with its time. They are a job's data, and no clock.
pub fn other_days(line: &[u8], today: Date) -> Vec<&[u8]> {
    static REGEX: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u)\b(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})(?:[ T_-][\d:.-]+)?").expect("it is valid")
    });
    let is_today = |parts: [&[u8]; 3]| {
        let [a, b, c] = parts.map(|part| String::from_utf8_lossy(part).parse::<i16>().unwrap_or_default());
        let dates = [(a, b, c), (c, b, a), (c, a, b)].map(|(year, month, day)| Date::new(year, month as i8, day as i8));
        dates.into_iter().flatten().any(|date| (date - today).get_days().abs() <= 1)
    };
    let dates = REGEX.captures_iter(line).map(|found| found.extract());
    let has_year = |parts: &[&[u8]; 3]| parts[0].len() == 4 || parts[2].len() == 4;
    dates.filter(|(_, parts)| has_year(parts) && !is_today(*parts)).map(|(whole, _)| whole).collect()
}

/// Speeds and flows have the shape of a rate, and are a job's data too.
pub fn measurements(line: &[u8]) -> Vec<&[u8]> {
    static REGEX: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)[\d.]+ ?(?:[kcm]?m|k?g|m?[lL]|rad|deg|ft|mol)/").expect("it is valid"));
    REGEX.find_iter(line).map(|found| found.as_bytes()).collect()
}

pub fn strip_escapes(line: &[u8]) -> Cow<'_, [u8]> {
    static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new(ESCAPES).expect("it is valid"));
    REGEX.replace_all(line, b"")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn are_alike(lines: [&str; 2]) -> bool {
        let [first, second] = lines.map(|line| mask_clocks(&strip_escapes(line.as_bytes())).into_owned());
        first == second
    }

    #[test]
    fn lines_that_differ_only_in_their_clocks_are_alike() {
        let pairs = [
            ["2026-12-25 23:59:59,123 no answer yet", "2026-12-26 00:00:00,004 no answer yet"],
            ["2026-12-25T07:14:52.120Z waiting", "2026-12-25T07:15:02.003Z waiting"],
            ["[Fri Dec 25 07:14:52 2026] waiting", "[Fri Dec 25 07:15:52 2026] waiting"],
            ["I1225 07:14:52.123456 41 a.cc:10] waiting", "I1225 07:14:53.000017 41 a.cc:10] waiting"],
            [" 60%|###  | 60/100 [00:09<00:06, 6.61it/s]", " 60%|###  | 60/100 [1:01:10<40:46, 61.17s/it]"],
            ["0/9 [00:00<?, ?it/s]", "0/9 [00:07<?, ?it/s]"],
            ["[##   ] | 12% Completed | 901.52 ms", "[##   ] | 12% Completed |  1min  3.2s"],
            ["still waiting after 10 seconds", "still waiting after 1m30s"],
            ["\x1b[31m-\x1b[0m fetch 0:00:05 1.2 MB/s", "\x1b[2K\x1b[35m-\x1b[0m fetch 0:00:06 980 kB/s"],
        ];
        for pair in pairs {
            assert!(are_alike(pair), "{pair:?}");
        }
    }

    #[test]
    fn a_date_is_a_clock_only_if_it_is_about_today() {
        let line = b"2026-12-27T00:10:00 26.12.2026 12/25/2026 got 2020-01-01 04:00:00 and 1/2/2026 from 10.0.0.1";
        assert_eq!(other_days(line, Date::constant(2026, 12, 26)), [&b"2020-01-01 04:00:00"[..], b"1/2/2026"]);
    }

    #[test]
    fn a_speed_is_no_rate_of_progress() {
        assert_eq!(measurements(b"wind 12.34 m/s, 6.61it/s, 1.2 MB/s, 3 items/s"), [b"12.34 m/"]);
    }

    #[test]
    fn any_other_number_makes_a_line_new() {
        let pairs = [
            ["step 7", "step 8"],
            ["07:14:52 step 7 took 1.5s", "07:14:53 step 8 took 1.5s"],
            ["60/100 [00:09<00:06]", "61/100 [00:09<00:06]"],
            ["epoch 3:17", "epoch 3:18"],
            ["loss 0.25", "loss 0.24"],
            ["depth 10 m", "depth 11 m"],
            ["12 samples", "13 samples"],
            ["wrote 10 MB", "wrote 11 MB"],
            ["chr1:1000-2000", "chr1:2000-3000"],
            ["t=1766646892", "t=1766646893"],
            ["run_12s.dat", "run_13s.dat"],
        ];
        for pair in pairs {
            assert!(!are_alike(pair), "{pair:?}");
        }
    }
}
