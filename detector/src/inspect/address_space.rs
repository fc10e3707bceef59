//! From an address in a process to the file that holds its code.

use std::rc::Rc;

use super::maps::{Code, Maps};
use super::memory::Memory;
use super::module::Module;

const LIBC_NAMES: [&str; 3] = ["libc.so", "libc-2", "ld-musl"];

pub struct AddressSpace<'a> {
    pub maps: &'a Maps,
    pub memory: &'a Memory,
}

/// A place in a program or library.
#[derive(Clone)]
pub struct Location {
    pub module: Rc<Module>,
    /// As in the file's own tables.
    pub address: u64,
    pub is_in_program: bool,
}

impl AddressSpace<'_> {
    /// `None` unless the address is in the code of a file.
    pub fn locate(&self, address: u64) -> Option<Location> {
        let code = self.maps.code_at(address)?;
        let addresses = &code.mapping.addresses;
        if code.mapping.path == "[vdso]" {
            code.module
                .take_bytes_from(|| self.memory.read(addresses.start, (addresses.end - addresses.start) as usize));
        }
        let address = code.address_in_file(address);
        Some(Location { module: code.module.clone(), address, is_in_program: self.maps.is_program(code) })
    }

    /// Where a variable of libc's is. A program that uses the variable has the copy that counts.
    pub fn libc_variable(&self, name: &str) -> Option<u64> {
        let is_libc = |code: &&Code| LIBC_NAMES.iter().any(|start| code.mapping.file_name().starts_with(start));
        let in_program = self.maps.code.iter().filter(|code| self.maps.is_program(code));
        in_program.chain(self.maps.code.iter().filter(is_libc)).find_map(|Code { mapping, module }| {
            let length = mapping.addresses.end - mapping.addresses.start;
            let (offset, address) = module.code_within(mapping.offset..mapping.offset + length)?;
            let bias = (mapping.addresses.start + offset - mapping.offset).wrapping_sub(address);
            Some(module.variable(name)?.wrapping_add(bias))
        })
    }
}
