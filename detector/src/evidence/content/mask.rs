//! Takes out of a line the figures that may be clocks, and reads their values. Bare numbers stay: `step 7` is not `step 8`.

use std::borrow::Cow;
use std::sync::LazyLock;

use jiff::civil::Date;
use regex::bytes::Regex;

const FIGURES: &str = r"(?x-u)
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
    ";

/// Colours, cursor movements and window titles.
const ESCAPES: &str = r"(?-u)\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[()][0-9A-Z]|[78=>M])";

/// Further figures in a line stay in it, which bounds the memory for a line.
const MAX_FIGURES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Figure {
    pub kind: Kind,
    /// In seconds, or for a rate, in each second.
    pub value: f64,
    /// What its last digit stands for.
    pub resolution: f64,
    /// It is a progress bar's rate, or may be the time that the bar expects to need.
    pub is_estimate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// With a unit, as `3.5s`.
    Duration,
    /// As `07:14:52`.
    Time,
    /// As `07:14`. It is read as minutes and seconds, but may be hours and minutes.
    MinutesOrHours,
    Rate,
}

/// Returns the line with one space for each run of figures and padding, and the figures.
pub fn mask_figures(line: &[u8], is_redrawn: bool) -> (Vec<u8>, Vec<Figure>) {
    static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new(FIGURES).expect("it is valid"));
    let (mut masked, mut figures, mut end) = (Vec::with_capacity(line.len()), Vec::<Figure>::new(), 0);
    for found in REGEX.find_iter(line) {
        if figures.len() == MAX_FIGURES {
            break;
        }
        let before = &line[end..found.start()];
        append(&mut masked, before);
        append(&mut masked, b" ");
        end = found.end();
        let Some(figure) = Figure::read(&String::from_utf8_lossy(found.as_bytes())) else { continue };
        match figures.last_mut() {
            Some(last) if before.trim_ascii().is_empty() && last.is_continued_by(&figure) => {
                last.value += figure.value;
                last.resolution = figure.resolution;
            }
            _ => figures.push(Figure { is_estimate: is_labelled_as_estimate(before, &line[end..]), ..figure }),
        }
    }
    append(&mut masked, &line[end..]);

    // Some bars, as curl's, do not say which of their times is the estimate.
    let has_several_times = figures.iter().filter(|it| it.kind == Kind::Time).count() > 1;
    let is_bar =
        figures.iter().any(|it| it.is_estimate) || (is_redrawn && (figures.len() > 1 || masked.contains(&b'%')));
    for figure in &mut figures {
        figure.is_estimate |= match figure.kind {
            Kind::Rate => is_bar,
            Kind::Time => is_redrawn && has_several_times,
            Kind::Duration | Kind::MinutesOrHours => false,
        };
    }
    (masked, figures)
}

/// Padding follows the width of what has changed, so each run of it becomes one space.
fn append(masked: &mut Vec<u8>, text: &[u8]) {
    for &byte in text {
        if !byte.is_ascii_whitespace() {
            masked.push(byte);
        } else if masked.last() != Some(&b' ') {
            masked.push(b' ');
        }
    }
}

/// Given the text on either side of a figure. tqdm writes `elapsed<remaining`.
fn is_labelled_as_estimate(before: &[u8], after: &[u8]) -> bool {
    let is_label = |word: Option<&[u8]>| {
        word.is_some_and(|word| ["eta", "remaining", "left"].iter().any(|it| word.eq_ignore_ascii_case(it.as_bytes())))
    };
    let is_no_letter = |byte: &u8| !byte.is_ascii_alphanumeric();
    before == b"<"
        || is_label(before.rsplit(is_no_letter).find(|word| !word.is_empty()))
        || is_label(after.trim_ascii_start().split(is_no_letter).next())
}

impl Figure {
    /// `text` is a match of `FIGURES`. A date without a time has no value.
    fn read(text: &str) -> Option<Self> {
        const DATE_LENGTH: usize = "2026-12-25".len();
        let has_unit = text.ends_with(|it: char| it.is_ascii_alphabetic());
        let starts_with_date = matches!(text.as_bytes(), [_, _, _, _, b'-' | b'/', _, _, b'-' | b'/', ..]);
        if starts_with_date && text.len() > DATE_LENGTH {
            Self::read_time(text[DATE_LENGTH + 1..].trim_end_matches('Z'))
        } else if text.contains(':') {
            Self::read_time(text)
        } else if !has_unit {
            None
        } else if let Some((amount, per)) = text.split_once('/') {
            Some(Self::read_rate(amount, per))
        } else {
            Some(Self::read_duration(text))
        }
    }

    fn new(kind: Kind, value: f64, resolution: f64) -> Self {
        Self { kind, value, resolution, is_estimate: false }
    }

    fn read_time(text: &str) -> Option<Self> {
        let parts: Vec<&str> = text.split([':', '.', ',', '-']).collect();
        let value = parts.iter().take(3).try_fold(0.0, |sum, part| Some(sum * 60.0 + part.parse::<f64>().ok()?))?;
        let kind = if parts.len() == 2 { Kind::MinutesOrHours } else { Kind::Time };
        let (fraction, resolution) = parts.get(3).map_or((0.0, 1.0), |digits| read_number(&format!("0.{digits}")));
        Some(Self::new(kind, value + fraction, resolution))
    }

    fn read_rate(amount: &str, per: &str) -> Self {
        let (number, unit) = split_number(amount);
        let (number, _) = read_number(number);
        let value = match unit.trim_start().as_bytes() {
            b"s" => 1.0 / number,
            b"ms" => 1e3 / number,
            [b'k' | b'K', b'B' | b'b' | b'i', ..] => number * 1e3 / seconds_in(per),
            [b'M', b'B' | b'b' | b'i', ..] => number * 1e6 / seconds_in(per),
            [b'G', b'B' | b'b' | b'i', ..] => number * 1e9 / seconds_in(per),
            _ => number / seconds_in(per),
        };
        Self::new(Kind::Rate, value, 0.0)
    }

    fn read_duration(mut text: &str) -> Self {
        let mut figure = Self::new(Kind::Duration, 0.0, 0.0);
        while !text.is_empty() {
            let (number, rest) = split_number(text);
            let (unit, rest) = rest.split_at(rest.find(|it: char| it.is_ascii_digit()).unwrap_or(rest.len()));
            let ((number, resolution), unit) = (read_number(number), seconds_in(unit.trim_start()));
            figure.value += number * unit;
            figure.resolution = resolution * unit;
            text = rest;
        }
        figure
    }

    /// As `1min` is by `3.2s`.
    fn is_continued_by(&self, next: &Self) -> bool {
        self.kind == Kind::Duration
            && next.kind == Kind::Duration
            && self.resolution >= 60.0
            && next.value <= self.resolution
    }
}

fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(text.len()))
}

/// Its value, and what its last digit stands for. A rate that is not known yet has no digits, and counts as zero.
fn read_number(text: &str) -> (f64, f64) {
    let decimals = text.split_once('.').map_or(0, |(_, decimals)| decimals.len());
    (text.parse().unwrap_or(0.0), 0.1f64.powi(decimals as i32))
}

fn seconds_in(unit: &str) -> f64 {
    match unit {
        "ns" => 1e-9,
        "us" | "µs" => 1e-6,
        "ms" | "msec" | "msecs" | "millisecond" | "milliseconds" => 1e-3,
        _ if unit.starts_with('m') => 60.0,
        _ if unit.starts_with('h') => 3600.0,
        "d" => 86_400.0,
        _ => 1.0,
    }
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

/// Takes out what differs between two lines about the same probe: the client's port, or how long it took to fail.
pub fn strip_probe_details(line: &[u8]) -> Cow<'_, [u8]> {
    const DETAILS: &str = r"(?x-u)
        ( \b \d{1,3} (?:\.\d{1,3}){3} | \[ [[:xdigit:]:.]+ \] | ::1 | \b localhost )
        (?: : | \x20 port \x20 | ['\x22] , \x20 )
        (?: 3[2-9] | [45]\d | 6[0-5] ) \d{3} \b
      | ( (?i: failed \x20 to \x20 connect \x20 .* | timed \x20 out ) \x20 after ) \x20 \d+ \x20 (?: ms | milliseconds )";
    static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new(DETAILS).expect("it is valid"));
    REGEX.replace_all(line, b"$1$2")
}

pub fn strip_escapes(line: &[u8]) -> Cow<'_, [u8]> {
    static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new(ESCAPES).expect("it is valid"));
    REGEX.replace_all(line, b"")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn are_alike(lines: [&str; 2]) -> bool {
        let [first, second] =
            lines.map(|line| mask_figures(&strip_probe_details(&strip_escapes(line.as_bytes())), false).0);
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
    fn lines_that_differ_only_in_a_clients_port_are_alike() {
        let lines = [
            r#"INFO: 127.0.0.1:PORT - "GET /health HTTP/1.1" 200"#,
            "Connection closed by 10.0.0.7 port PORT",
            "Connection from ('10.0.0.7', PORT)",
            "accepted [fe80::1]:PORT",
        ];
        for line in lines {
            let with = |port| line.replace("PORT", port);
            assert!(are_alike([&with("34567"), &with("60999")]), "{line}");
            assert!(!are_alike([&with("8000"), &with("8001")]), "a scan of servers' ports: {line}");
        }
        assert!(!are_alike(["chr1:34567", "chr1:45678"]));
    }

    #[test]
    fn the_time_that_a_connection_took_to_fail_is_no_measurement() {
        let differs = |line: &str| {
            let [first, second] = ["0", "2"].map(|time| line.replace("TIME", time));
            strip_probe_details(first.as_bytes()) != strip_probe_details(second.as_bytes())
        };
        assert!(!differs("curl: (7) Failed to connect to 127.0.0.1 port 8000 after TIME ms: Connection refused"));
        assert!(!differs("curl: (28) Connection timed out after 500TIME milliseconds"));
        assert!(differs("curl: (28) Operation timed out after 5000 milliseconds with TIME bytes received"));
        assert!(differs("converged after TIME ms"));
    }

    #[test]
    fn each_kind_of_figure_is_read_in_seconds_or_for_each_second() {
        let line = b"2026-12-25T07:14:52.5Z 1/2/2026 1:01:10,25 [02:03] 1hr 2min  3.5s, 250ms 2s 1.5 kB/s 4s/it ?it/s";
        let values: Vec<f64> = mask_figures(line, false).1.iter().map(|figure| figure.value).collect();
        assert_eq!(values, [26_092.5, 3670.25, 123.0, 3723.5, 0.25, 2.0, 1500.0, 0.25]);
        assert_eq!(mask_figures(b"?it/s", false).1[0].value, 0.0);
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
