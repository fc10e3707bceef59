//! Whose is it? A process belongs to every watched cgroup that is its own or an ancestor.

use detector_common::{FREEZER_KEY_BIT, MAX_CGROUP_LEVEL, MAX_NESTED_JOBS, Slot};

use crate::kernel::{LAYOUT, at, pointer, read, supplied};
use crate::maps::{CGROUPS, SLOTS};

/// Slot numbers, packed 16 bits each. An indexed array would multiply the paths that the verifier has to walk.
#[derive(Default)]
#[repr(C)]
pub struct Jobs {
    low: u64,
    high: u64,
    overflow: u64,
}

const _: () = assert!(MAX_NESTED_JOBS == 8);

impl Jobs {
    /// Adds the jobs of a task, given its `css_set`.
    #[inline(always)]
    pub fn add_task(&mut self, css_set: u64) {
        self.add_cgroup(pointer(at!(css_set, css_set_unified)), 0);
        if supplied(&LAYOUT.css_set_freezer) != 0 {
            let state = pointer(at!(css_set, css_set_freezer));
            self.add_cgroup(pointer(at!(state, css_cgroup)), FREEZER_KEY_BIT);
        }
    }

    /// Walks down from the root, so that no depth of nesting below a job can hide it.
    #[inline(never)]
    pub fn add_cgroup(&mut self, cgroup: u64, key_bit: u64) {
        let own_level: u32 = read(at!(cgroup, cgroup_level));
        for level in 1..MAX_CGROUP_LEVEL + 1 {
            if level > own_level {
                break;
            }
            let mut id: u64 = read(at!(cgroup, cgroup_ancestors) + u64::from(level) * 8);
            if supplied(&LAYOUT.ancestors_are_pointers) != 0 {
                id = read(at!(pointer(at!(id, cgroup_node)), node_id));
            }
            if let Some(slot) = CGROUPS.get_ptr(id | key_bit) {
                self.overflow |= self.high >> 48;
                self.high = (self.high << 16) | (self.low >> 48);
                // SAFETY: the pointer comes from a lookup that succeeded.
                self.low = (self.low << 16) | u64::from(unsafe { *slot });
            }
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.low == 0
    }

    #[inline(always)]
    pub fn overflowed(&self) -> bool {
        self.overflow != 0
    }

    #[inline(always)]
    pub fn for_each(&mut self, mut visit: impl FnMut(&mut Slot)) {
        for _ in 0..MAX_NESTED_JOBS {
            let index = (self.low & 0xffff) as u32;
            if index == 0 {
                break;
            }
            self.low = (self.low >> 16) | (self.high << 48);
            self.high >>= 16;
            if let Some(slot) = SLOTS.get_ptr_mut(index) {
                // SAFETY: the lookup succeeded. Other cores write the slot too, but only whole, aligned fields, and
                // any one of their values will do.
                visit(unsafe { &mut *slot });
            }
        }
    }
}
