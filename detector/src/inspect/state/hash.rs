//! A hash of memory that is the sum of its words' hashes. So parts can be hashed apart, at different times, and added.

/// More than any machine has processors.
const MAX_PROCESSORS: u64 = 8192;

/// Each word's address and hash. A zero adds nothing, and so neither does a page that has only been read.
pub fn words(start: u64, bytes: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    let words = bytes.as_chunks::<8>().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
    (start..).step_by(8).zip(words).map(|(address, word)| (address, hash_word(address, word)))
}

pub fn sum(start: u64, bytes: &[u8]) -> u64 {
    words(start, bytes).fold(0, |sum, (_, hash)| sum.wrapping_add(hash))
}

fn hash_word(address: u64, word: u64) -> u64 {
    // The kernel writes a thread's processor twice into the first word of its rseq area, whenever the thread moves.
    let processor = word >> 32;
    if address.is_multiple_of(32) && processor < MAX_PROCESSORS && word == (processor << 32 | processor) {
        return 0;
    }
    if word == 0 { 0 } else { mix(word ^ mix(address)) }
}

/// The last step of SplitMix64.
fn mix(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(words: &[u64]) -> u64 {
        sum(4096, &words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<u8>>())
    }

    #[test]
    fn every_change_shows_but_the_processor_in_an_rseq_area() {
        let hashes = [[1, 2], [2, 1], [1, 3], [0, 3], [3, 0], [1, 5 << 32 | 5]].map(|words| hash(&words));
        assert_eq!(std::collections::BTreeSet::from(hashes).len(), hashes.len());
        assert_eq!(hash(&[5 << 32 | 5, 7]), hash(&[9 << 32 | 9, 7]));
    }
}
