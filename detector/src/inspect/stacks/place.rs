//! What Python and native stacks have in common: their bounds, and the choice among several looks.

use detector_client::protocol::{Frame, Stack};

const MAX_FRAMES: usize = 24;
const MAX_TEXT_CHARACTERS: usize = 200;

/// Keeps the innermost frames of the user's, and of a library's the calls that led in and those that wait.
pub fn bounded(mut stack: Stack) -> Stack {
    // Recursion shows once.
    stack.frames.dedup();
    stack.frames.truncate(MAX_FRAMES);
    stack.library_frames.dedup();
    if let Some(excess) = stack.library_frames.len().checked_sub(MAX_FRAMES) {
        stack.library_frames.drain(MAX_FRAMES / 2..MAX_FRAMES / 2 + excess);
    }
    for Frame { function, file, address, .. } in stack.frames.iter_mut().chain(&mut stack.library_frames) {
        keep_start(function);
        if let Some(address) = address {
            keep_start(address);
        }
        if let Some(file) = file {
            *file = file.chars().skip(file.chars().count().saturating_sub(MAX_TEXT_CHARACTERS)).collect();
        }
    }
    if let Some(call) = &mut stack.call {
        keep_start(call);
    }
    stack
}

fn keep_start(text: &mut String) {
    *text = text.chars().take(MAX_TEXT_CHARACTERS).collect();
}

/// The most frequent of several looks at one thread, and whether most of them agree with it.
pub fn most_frequent(mut looks: Vec<Stack>) -> Option<(Stack, bool)> {
    let votes = |look: &Stack| {
        looks.iter().filter(|other| other.frames == look.frames && other.communicates == look.communicates).count()
    };
    // A look that found none of the user's frames may have lost its way.
    let best = (0..looks.len()).max_by_key(|&index| (!looks[index].frames.is_empty(), votes(&looks[index])))?;
    let has_majority = votes(&looks[best]) * 2 > looks.len();
    Some((looks.swap_remove(best), has_majority))
}
