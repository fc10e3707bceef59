//! Host lists such as `rack[0-1]_n[099-100],login`, which expand as with `scontrol show hostnames`.
//!
//! A step's list is its user's text, so the result is measured before any of it is built.

use std::collections::{BTreeMap, BTreeSet};

use detector_client::text::quoted;

const MAX_HOSTS: u64 = 65_536;
const MAX_NAME_BYTES: usize = 255;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum HostListError {
    #[error("{0} is not a host name or a range of them, such as n[01-16,20]")]
    Malformed(String),
    #[error("the host list has more than {MAX_HOSTS} hosts, which is the limit")]
    TooManyHosts,
    #[error("a host name in {0} is longer than {MAX_NAME_BYTES} bytes, which is the limit")]
    NameTooLong(String),
}

/// The names in the list's own order, with any repeats.
pub fn expand(list: &str) -> Result<Vec<String>, HostListError> {
    let mut in_brackets = false;
    let is_separator = |character: char| {
        in_brackets = character == '[' || (in_brackets && character != ']');
        !in_brackets && (character == ',' || character.is_ascii_whitespace())
    };
    let mut room = MAX_HOSTS;
    let patterns = list.split(is_separator).filter(|text| !text.is_empty()).map(|text| {
        let pattern = Pattern::parse(text, room)?;
        room -= pattern.hosts;
        Ok(pattern)
    });
    Ok(patterns.collect::<Result<Vec<_>, _>>()?.iter().flat_map(Pattern::names).collect())
}

/// The shortest form with one bracket in each item, sorted and without repeats.
pub fn compress<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut numbered: BTreeMap<&str, BTreeSet<(u64, &str)>> = BTreeMap::new();
    let mut items = BTreeSet::new();
    for name in names {
        let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        match digits.parse() {
            Ok(number) => numbered.entry(prefix).or_default().insert((number, digits)),
            Err(_) => items.insert(name.to_owned()),
        };
    }
    for (prefix, numbers) in numbered {
        let mut ranges: Vec<(&str, &str, u64)> = Vec::new();
        for &(number, digits) in &numbers {
            match ranges.last_mut() {
                Some((low, high, last))
                    if number - *last == 1 && digits == format!("{number:0width$}", width = low.len()) =>
                {
                    *high = digits;
                    *last = number;
                }
                _ => ranges.push((digits, digits, number)),
            }
        }
        let show = |&(low, high, _): &(&str, &str, u64)| if low == high { low.into() } else { format!("{low}-{high}") };
        let inside = ranges.iter().map(show).collect::<Vec<String>>().join(",");
        items.insert(if numbers.len() == 1 { format!("{prefix}{inside}") } else { format!("{prefix}[{inside}]") });
    }
    Vec::from_iter(items).join(",")
}

/// One item of the list: a plain name, or text and brackets in turn that end with a bracket.
struct Pattern<'a> {
    plain: &'a str,
    brackets: Vec<(&'a str, Vec<Range>)>,
    hosts: u64,
}

struct Range {
    low: u64,
    high: u64,
    /// The length of the low bound as written. Shorter numbers are padded with zeros.
    width: usize,
}

impl<'a> Pattern<'a> {
    fn parse(text: &'a str, room: u64) -> Result<Self, HostListError> {
        let malformed = || HostListError::Malformed(quoted(text));
        let (mut rest, mut brackets) = (text, Vec::new());
        let (mut hosts, mut longest) = (1_u64, 0);
        while let Some((prefix, after)) = rest.split_once('[').filter(|_| longest <= MAX_NAME_BYTES) {
            let (inside, after) = after.split_once(']').filter(|_| !prefix.contains(']')).ok_or_else(malformed)?;
            let ranges: Vec<Range> =
                inside.split(',').map(Range::parse).collect::<Option<_>>().ok_or_else(malformed)?;
            hosts = hosts.saturating_mul(ranges.iter().map(Range::len).fold(0, u64::saturating_add));
            longest += prefix.len() + ranges.iter().map(Range::longest).max().unwrap_or(0);
            brackets.push((prefix, ranges));
            rest = after;
        }
        if longest + rest.len() > MAX_NAME_BYTES {
            Err(HostListError::NameTooLong(quoted(text)))
        } else if rest.contains(']') || !(rest.is_empty() || brackets.is_empty()) {
            Err(malformed())
        } else if hosts > room {
            Err(HostListError::TooManyHosts)
        } else {
            Ok(Self { plain: rest, brackets, hosts })
        }
    }

    /// Slurm's order: the last bracket changes fastest, and then the first, the second and so on.
    fn names(&self) -> Vec<String> {
        let mut pieces: Vec<Vec<String>> = (self.brackets.iter())
            .map(|(prefix, ranges)| ranges.iter().flat_map(|range| range.names(prefix)).collect())
            .collect();
        let Some(ends) = pieces.pop() else { return vec![self.plain.to_owned()] };
        let name = |index: usize| {
            let (mut name, mut rest) = (String::new(), index / ends.len());
            for choices in &pieces {
                name.push_str(&choices[rest % choices.len()]);
                rest /= choices.len();
            }
            name + &ends[index % ends.len()]
        };
        (0..self.hosts as usize).map(name).collect()
    }
}

impl Range {
    fn parse(text: &str) -> Option<Self> {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let number = |digits: &str| digits.parse().ok().filter(|_| !digits.starts_with('+'));
        Some(Self { low: number(low)?, high: number(high)?, width: low.len() }).filter(|it| it.low <= it.high)
    }

    fn len(&self) -> u64 {
        (self.high - self.low).saturating_add(1)
    }

    fn longest(&self) -> usize {
        self.width.max(self.high.checked_ilog10().unwrap_or(0) as usize + 1)
    }

    fn names(&self, prefix: &str) -> impl Iterator<Item = String> {
        (self.low..=self.high).map(move |number| format!("{prefix}{number:0width$}", width = self.width))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn by_scontrol(list: &str) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let conf = dir.path().join("slurm.conf");
        std::fs::write(&conf, "ClusterName=test\nSlurmctldHost=localhost\n").unwrap();
        let ran = Command::new("scontrol").env("SLURM_CONF", conf).args(["show", "hostnames", list]).output();
        let output = ran.expect("this test needs scontrol, which `cargo xtask test` installs");
        assert!(output.status.success() && output.stderr.is_empty(), "{list}: {output:?}");
        str::from_utf8(&output.stdout).unwrap().lines().map(String::from).collect()
    }

    #[test]
    fn real_sites_names_are_read() {
        let cases = [
            ("gpu_a[1-2]", "gpu_a1 gpu_a2"),
            ("n[099-100]", "n099 n100"),
            ("nid[000998-001001]", "nid000998 nid000999 nid001000 nid001001"),
            ("rack[0-1]_blade[0-1]", "rack0_blade0 rack0_blade1 rack1_blade0 rack1_blade1"),
            ("n[9-010,3],login.site b,b", "n9 n10 n3 login.site b b"),
        ];
        for (list, names) in cases {
            assert_eq!(expand(list).unwrap().join(" "), names);
            assert_eq!(by_scontrol(list).join(" "), names);
        }
    }

    #[test]
    fn neighbours_become_a_range() {
        assert_eq!(compress("n10 n9 n8 n3 login gpu01 n9".split(' ')), "gpu01,login,n[3,8-10]");
    }

    #[test]
    fn mistakes_are_refused() {
        for list in ["n[1", "n1]", "n[]", "n[1,]", "n[2-1]", "n[a]", "n[+1]", "n[[1]]", "n[1-2]b", "n][1]"] {
            assert!(matches!(expand(list), Err(HostListError::Malformed(_))), "{list}");
        }
    }

    #[test]
    fn the_limits_are_exact_and_hostile_lists_exceed_them() {
        assert_eq!(expand("a[1-256]b[1-256]").unwrap().len(), 65_536);
        assert_eq!(expand(&format!("{}[9-10]", "n".repeat(253))).unwrap()[1].len(), 255);
        let many =
            ["a[1-256]b[1-256],c".into(), format!("n[0-{}]", u64::MAX), "[0-9]".repeat(200), "n,".repeat(70_000)];
        for list in many {
            assert_eq!(expand(&list), Err(HostListError::TooManyHosts));
        }
        let long = [
            format!("{}[9-10]", "n".repeat(254)),
            format!("{}[1-65000]", "n".repeat(30_000)),
            format!("n1{}", "[1]".repeat(30_000)),
            format!("n[{}1-2]", "0".repeat(70_000)),
        ];
        for list in long {
            assert!(matches!(expand(&list), Err(HostListError::NameTooLong(_))));
        }
    }

    fn list() -> impl Strategy<Value = String> {
        let low = prop_oneof![0..12_u32, 97..102_u32, 997..1002_u32];
        let range = (low, 0..3_u32, 0..7_usize, 0..7_usize).prop_map(|(low, more, width, high_width)| match more {
            0 => format!("{low:0width$}"),
            _ => format!("{low:0width$}-{:0high_width$}", low + more),
        });
        let bracket = ("[a-c_.-]{1,3}[0-9]?", vec(range, 1..3));
        let bracket = bracket.prop_map(|(prefix, ranges)| format!("{prefix}[{}]", ranges.join(",")));
        let item = prop_oneof![vec(bracket, 1..5).prop_map(|brackets| brackets.concat()), "[a-c_]{0,2}[0-9]{0,4}"];
        vec(item, 1..5).prop_map(|items| format!("n{}", items.join(",n")))
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn lists_expand_as_scontrol_expands_them(list in list()) {
            prop_assert_eq!(expand(&list).unwrap(), by_scontrol(&list));
        }

        #[test]
        fn a_compressed_list_has_the_same_names(list in list()) {
            let names = BTreeSet::from_iter(expand(&list).unwrap());
            let compressed = compress(names.iter().map(String::as_str));
            prop_assert_eq!(BTreeSet::from_iter(expand(&compressed).unwrap()), names);
        }
    }
}
