//! Gives the unwinder a thread and tables that are made up, as a job's can be.

use std::rc::Rc;

use super::capture::Snapshot;
use super::unwind::unwind;
use crate::inspect::address_space::AddressSpace;
use crate::inspect::maps::{Code, Maps};
use crate::inspect::memory::Memory;
use crate::inspect::module::Module;
use crate::mapping::mappings;

/// The tables are those of this process's vDSO, with the bits in `damage` flipped. Returns the number of frames.
pub fn unwind_damaged_tables(registers: [u64; 3], stack: [u64; 16], damage: &[u8]) -> usize {
    let pid = std::process::id();
    let memory = Memory::open(pid, nix::unistd::getuid().as_raw()).expect("a process may read itself");
    let mut own = mappings(pid).expect("a process has mappings").map_while(Result::ok);
    let mapping = own.find(|it| it.path == "[vdso]").expect("a process has a vDSO");
    let (start, length) = (mapping.addresses.start, mapping.addresses.end - mapping.addresses.start);

    let mut image = memory.read(start, length as usize);
    let whole = Module::new(&mapping.path, None, None);
    whole.take_bytes_from(|| image.clone());
    let (tables, _) = whole.section(".eh_frame_hdr").expect("the vDSO has tables");
    for (byte, bits) in image[tables as usize..].iter_mut().zip(damage) {
        *byte ^= bits;
    }
    let module = Rc::new(Module::new(&mapping.path, None, None));
    module.take_bytes_from(|| image);
    let mut maps = Maps::default();
    maps.code.push(Code { mapping, module });

    // Half of all words point into the code, or a walk would hardly ever take a second step.
    let word = |value: u64| if value.is_multiple_of(2) { start + value / 2 % length } else { value };
    let [instruction, stack_pointer, frame_pointer] = registers;
    let snapshot = Snapshot {
        instruction: word(instruction),
        stack_pointer,
        frame_pointer: Some(frame_pointer).filter(|&it| it != 0),
        link: None,
        stack: stack.into_iter().flat_map(|it| word(it).to_ne_bytes()).collect(),
    };
    unwind(&snapshot, &AddressSpace { maps: &maps, memory: &memory }).len()
}

#[cfg(test)]
#[test]
fn a_stack_pointer_at_the_end_of_memory_ends_the_walk() {
    let longest = (0..4096).map(|offset| unwind_damaged_tables([2 * offset, u64::MAX, 0], [0; 16], &[])).max();
    assert_eq!(longest, Some(1));
}
