//! Links the object to the kernel's function `bpf_rdonly_cast`, which aya cannot do. With it, the programs follow a
//! descriptor to its file by plain loads instead of four helper calls.

use detector_common::{CAST_PLACEHOLDER, Layout};

use super::btf::Btf;

const CALL: u8 = 0x85;
/// In an instruction's second byte: its number is a function's BTF ID, and not a helper's.
const KERNEL_FUNCTION: u8 = 2 << 4;

fn call(kind: u8, number: u32) -> [u8; 8] {
    let [a, b, c, d] = number.to_le_bytes();
    [CALL, kind, 0, 0, a, b, c, d]
}

/// Leaves both as they are if the kernel lacks the function.
pub fn link(object: &mut [u8], layout: &mut Layout, btf: &Btf) {
    let Some((function, socket)) = btf.function_id("bpf_rdonly_cast").zip(btf.structure_id("socket")) else { return };
    layout.socket_type = socket;
    // Instructions are eight bytes long, and their sections are aligned to that.
    for word in object.as_chunks_mut().0.iter_mut().filter(|word| **word == call(0, CAST_PLACEHOLDER)) {
        *word = call(KERNEL_FUNCTION, function);
    }
}
