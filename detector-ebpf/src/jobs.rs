//! Finds a process's jobs. It belongs to every watched cgroup that is its own or an ancestor.

use detector_common::{FREEZER_KEY_BIT, MAX_CGROUP_LEVEL, ancestry};

use crate::kernel::{LAYOUT, at, pointer, read, supplied};
use crate::maps::CGROUPS;
use crate::stamp::stamp;

/// Without an array of ancestors, a process nested deeper than this below its job's cgroup is not found.
const MAX_PARENTS: u32 = 256;

/// Stamps the jobs of a task, given its `css_set`. Returns what they want, as `stamp` adds it up.
#[inline(always)]
pub fn stamp_task(css_set: u64, activity: u32, failure: u32) -> u64 {
    let mut wanted = stamp_cgroup(pointer(at!(css_set, css_set_unified)), 0, activity, failure, 0);
    if supplied(&LAYOUT.css_set_freezer) != u32::MAX {
        let state = pointer(at!(css_set, css_set_freezer));
        wanted = stamp_cgroup(pointer(at!(state, css_cgroup)), FREEZER_KEY_BIT, activity, failure, wanted);
    }
    wanted
}

/// Walks down from the root, so that no depth of nesting below a job can hide it.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn stamp_cgroup(cgroup: u64, key_bit: u64, activity: u32, failure: u32, mut wanted: u64) -> u64 {
    if supplied(&LAYOUT.ancestry) == ancestry::PARENTS {
        return stamp_parents(cgroup, key_bit, activity, failure, wanted);
    }
    let own_level: u32 = read(at!(cgroup, cgroup_level));
    // A root is never a job, but the self-test of a hybrid node may bind the freezer's.
    if key_bit != 0 {
        wanted = stamp_ancestor(at!(cgroup, cgroup_ancestors), key_bit, activity, failure, wanted);
    }
    for level in 1..MAX_CGROUP_LEVEL + 1 {
        if level > own_level {
            break;
        }
        wanted =
            stamp_ancestor(at!(cgroup, cgroup_ancestors) + u64::from(level) * 8, key_bit, activity, failure, wanted);
    }
    wanted
}

#[inline(always)]
fn stamp_parents(mut cgroup: u64, key_bit: u64, activity: u32, failure: u32, mut wanted: u64) -> u64 {
    for _ in 0..=MAX_PARENTS {
        if cgroup == 0 {
            break;
        }
        wanted = stamp_ancestor(cgroup, key_bit, activity, failure, wanted);
        cgroup = parent_of(cgroup);
    }
    wanted
}

/// Zero for a root, because the read through its null parent faults.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn parent_of(cgroup: u64) -> u64 {
    pointer(at!(pointer(at!(cgroup, cgroup_ancestors)), css_cgroup))
}

/// `entry` is the address of an entry in the array of ancestors, or for `ancestry::PARENTS` of the cgroup.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn stamp_ancestor(entry: u64, key_bit: u64, activity: u32, failure: u32, wanted: u64) -> u64 {
    let id = match supplied(&LAYOUT.ancestry) {
        ancestry::IDS => read(entry),
        ancestry::POINTERS => inode_number(pointer(entry)),
        _ => inode_number(entry),
    };
    // SAFETY: the pointer comes from a lookup that succeeded.
    CGROUPS.get_ptr(id | key_bit).map_or(wanted, |slot| stamp(unsafe { *slot }, activity, failure, wanted))
}

#[inline(always)]
fn inode_number(cgroup: u64) -> u64 {
    let id: u64 = read(at!(pointer(at!(cgroup, cgroup_node)), node_id));
    if supplied(&LAYOUT.node_id_is_narrow) != 0 { id & 0xffff_ffff } else { id }
}
