//! Whose is it? A process belongs to every watched cgroup that is its own or an ancestor.

use detector_common::{FREEZER_KEY_BIT, MAX_CGROUP_LEVEL};

use crate::kernel::{LAYOUT, at, pointer, read, supplied};
use crate::maps::CGROUPS;
use crate::stamp::stamp;

/// Stamps the jobs of a task, given its `css_set`. Returns the activities that any of them still wants.
#[inline(always)]
pub fn stamp_task(css_set: u64, activity: u32, failure: u32) -> u32 {
    let mut wanted = stamp_cgroup(pointer(at!(css_set, css_set_unified)), 0, activity, failure);
    if supplied(&LAYOUT.css_set_freezer) != u32::MAX {
        let state = pointer(at!(css_set, css_set_freezer));
        wanted |= stamp_cgroup(pointer(at!(state, css_cgroup)), FREEZER_KEY_BIT, activity, failure);
    }
    wanted
}

/// Walks down from the root, so that no depth of nesting below a job can hide it.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn stamp_cgroup(cgroup: u64, key_bit: u64, activity: u32, failure: u32) -> u32 {
    let own_level: u32 = read(at!(cgroup, cgroup_level));
    let mut wanted = 0;
    for level in 1..MAX_CGROUP_LEVEL + 1 {
        if level > own_level {
            break;
        }
        wanted |= stamp_ancestor(at!(cgroup, cgroup_ancestors) + u64::from(level) * 8, key_bit, activity, failure);
    }
    wanted
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn stamp_ancestor(entry: u64, key_bit: u64, activity: u32, failure: u32) -> u32 {
    let mut id: u64 = read(entry);
    if supplied(&LAYOUT.ancestors_are_pointers) != 0 {
        id = read(at!(pointer(at!(id, cgroup_node)), node_id));
    }
    // SAFETY: the pointer comes from a lookup that succeeded.
    CGROUPS.get_ptr(id | key_bit).map_or(0, |slot| stamp(unsafe { *slot }, activity, failure))
}
