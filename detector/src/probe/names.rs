//! Process names: the built-in lists, and the compiler from a job's globs to the kernel side's automaton.

use detector_client::policy::glob::{self, Token};
use detector_common::{Comm, FILTER_WORDS, NameFilter};

use crate::conventions::{INSPECTOR_NAME, SIGNAL_PROBE_NAME};
use crate::process_name::SHORT_NAME_BYTES;

/// Programs that wait loops and monitors run. Every exec reads libc, so each of them would look like progress. `date`
/// and `touch` are left out, because people use them as heartbeats.
pub const DEFAULT_IGNORE: [&str; 27] = [
    "sleep",
    "usleep",
    "ps",
    "top",
    "htop",
    "pgrep",
    "pidof",
    "pstree",
    "free",
    "uptime",
    "watch",
    "vmstat",
    "mpstat",
    "iostat",
    "pidstat",
    "squeue",
    "sacct",
    "sstat",
    "sinfo",
    "scontrol",
    "qstat",
    "bjobs",
    "nvidia-smi",
    "rocm-smi",
    "amd-smi",
    "xpu-smi",
    "dcgmi",
];

/// iostall's own processes, whose I/O is never a job's progress.
pub const OWN_PROCESSES: [&str; 4] = ["iostall", SIGNAL_PROBE_NAME, INSPECTOR_NAME, "io-watchdog"];

pub fn comm(name: &str) -> Comm {
    let mut comm = [0; 16];
    for (target, byte) in comm.iter_mut().take(SHORT_NAME_BYTES).zip(name.bytes()) {
        *target = byte;
    }
    comm
}

/// `None` if the globs do not fit. Each takes two positions, and one more for each character but `*`.
pub fn compile(ignore: &[String], target: &[String]) -> Option<Box<NameFilter>> {
    let mut filter = Box::new(NameFilter::EMPTY);
    let mut used = [0; FILTER_WORDS];
    for (pattern, is_target) in ignore.iter().map(|it| (it, false)).chain(target.iter().map(|it| (it, true))) {
        let mut tokens = glob::parse(pattern).ok()?;
        if !tokens.iter().take(SHORT_NAME_BYTES).any(|token| *token == Token::Star) {
            tokens.truncate(SHORT_NAME_BYTES);
        }
        let steps = tokens.iter().filter(|token| **token != Token::Star).count();
        if steps > SHORT_NAME_BYTES {
            continue;
        }
        let word = used.iter().position(|used| used + steps + 2 <= 64)?;
        let mut position = 1u64 << used[word];
        used[word] += steps + 2;
        filter.starts[word] |= position;
        for token in tokens {
            if token == Token::Star {
                filter.stars[word] |= position;
                continue;
            }
            position <<= 1;
            for byte in (1..=u8::MAX).filter(|&byte| token.accepts(byte)) {
                filter.steps[usize::from(byte)][word] |= position;
            }
        }
        position <<= 1;
        filter.steps[0][word] |= position;
        filter.stars[word] |= position;
        *(if is_target { &mut filter.target_ends[word] } else { &mut filter.ignore_ends[word] }) |= position;
    }
    Some(filter)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_long_name_matches_by_the_part_that_the_kernel_keeps() {
        let filter = compile(&[], &["ocean_simulation_v2".into()]).unwrap();
        assert_ne!(filter.matches(&comm("ocean_simulation_v2")).target, 0);
        assert_eq!(filter.matches(&comm("ocean_simulat")).target, 0);
    }

    #[test]
    fn too_many_globs_are_refused() {
        // The figures in the message of `TableError::GlobsTooLong`.
        for (room, length) in [(12, 15), (20, 10), (36, 5)] {
            let globs: Vec<String> = (0..=room).map(|index| format!("{index:0length$}")).collect();
            assert!(compile(&globs[..room], &[]).is_some() && compile(&globs[1..], &globs[..1]).is_none());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_automaton_agrees_with_plain_matching(
            ignore in prop::collection::vec(r"(a|b|\*|\?|\[!a\]){1,6}", 0..12),
            target in prop::collection::vec(r"(a|b|\*|\?|\[a-b\]){1,6}", 0..4),
            name in "[abc]{0,8}",
        ) {
            let found = compile(&ignore, &target).unwrap().matches(&comm(&name));
            let any = |globs: &[String]| globs.iter().any(|pattern| glob::matches(pattern, name.as_bytes()));
            prop_assert_eq!((found.ignore != 0, found.target != 0), (any(&ignore), any(&target)));
        }
    }
}
