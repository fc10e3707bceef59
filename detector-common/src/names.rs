/// A process name as the kernel keeps it: at most 15 bytes, padded with zeros.
pub type Comm = [u8; 16];

/// Values in the map of names that every job treats alike.
pub mod name_class {
    /// On the default `ignore` list.
    pub const IGNORED_BY_DEFAULT: u32 = 1;
    /// iostall or the scheduler: never progress.
    pub const NEVER_PROGRESS: u32 = 2;
    /// A launcher's rendezvous: its traffic is neither progress nor work.
    pub const RENDEZVOUS: u32 = 3;
}

pub const FILTER_WORDS: usize = 4;

/// A job's `ignore` and `target` globs as a bit-parallel automaton, so that matching has no branches to verify.
///
/// Each bit is a position in one glob, and no glob spans two words. A glob's last step is the name's closing zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct NameFilter {
    /// The positions that each byte may step into.
    pub steps: [[u64; FILTER_WORDS]; 256],
    pub starts: [u64; FILTER_WORDS],
    /// Ends, and positions followed by `*`. They stay reached whatever comes next.
    pub stars: [u64; FILTER_WORDS],
    pub ignore_ends: [u64; FILTER_WORDS],
    pub target_ends: [u64; FILTER_WORDS],
}

/// Each field is non-zero if a glob of that list matched.
#[derive(Clone, Copy, Default)]
pub struct NameMatch {
    pub ignore: u64,
    pub target: u64,
}

impl NameFilter {
    pub const EMPTY: Self = Self {
        steps: [[0; FILTER_WORDS]; 256],
        starts: [0; FILTER_WORDS],
        stars: [0; FILTER_WORDS],
        ignore_ends: [0; FILTER_WORDS],
        target_ends: [0; FILTER_WORDS],
    };

    #[inline(always)]
    pub fn matches(&self, name: &Comm) -> NameMatch {
        let mut reached = self.starts;
        for &byte in name {
            let steps = &self.steps[usize::from(byte)];
            for word in 0..FILTER_WORDS {
                reached[word] = ((reached[word] << 1) & steps[word]) | (reached[word] & self.stars[word]);
            }
        }
        let mut found = NameMatch::default();
        for (word, reached) in reached.into_iter().enumerate() {
            found.ignore |= reached & self.ignore_ends[word];
            found.target |= reached & self.target_ends[word];
        }
        found
    }
}
