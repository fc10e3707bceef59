//! A process's mappings, and the files that hold its code.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::rc::Rc;

use super::module::Module;
use crate::mapping::{Mapping, mappings};

/// Each takes a descriptor.
const MAX_FILES: usize = 4096;

/// One process's mappings, in the order of their addresses.
#[derive(Default)]
pub struct Maps {
    /// Every mapping's addresses.
    pub ranges: Vec<Range<u64>>,
    pub code: Vec<Code>,
    pub stack_end: Option<u64>,
    pub has_shared_memory: bool,
    program: String,
}

/// An executable mapping that has a name.
pub struct Code {
    pub mapping: Mapping,
    pub module: Rc<Module>,
}

impl Code {
    /// The address as the file's own tables have it.
    pub fn address_in_file(&self, address: u64) -> u64 {
        let offset = address - self.mapping.addresses.start + self.mapping.offset;
        self.module.address_at(offset).unwrap_or(offset)
    }
}

impl Maps {
    pub fn code_at(&self, address: u64) -> Option<&Code> {
        let index = self.code.partition_point(|code| code.mapping.addresses.end <= address);
        self.code.get(index).filter(|code| code.mapping.addresses.contains(&address))
    }

    pub fn is_program(&self, code: &Code) -> bool {
        code.mapping.path == self.program
    }

    pub fn program(&self) -> Option<&Code> {
        self.code.iter().find(|code| self.is_program(code))
    }
}

/// All of a job's ranks map the same files, which are opened and parsed only once.
#[derive(Default)]
pub struct Modules(HashMap<FileId, Rc<Module>>);

/// The device, the inode and the path.
type FileId = ((u32, u32), u64, String);

impl Modules {
    /// Takes root. It parses no file, and needs no right to read one.
    pub fn read_maps(&mut self, pid: u32) -> io::Result<Maps> {
        let program = fs::read_link(format!("/proc/{pid}/exe"))?.to_string_lossy().into_owned();
        let root = open_path(&format!("/proc/{pid}/root")).map(Rc::new);
        let mut maps = Maps { program, ..Maps::default() };
        for mapping in mappings(pid)? {
            let mapping = mapping?;
            maps.ranges.push(mapping.addresses.clone());
            maps.has_shared_memory |= mapping.is_shared_data();
            if mapping.path == "[stack]" {
                maps.stack_end = Some(mapping.addresses.end);
            } else if mapping.is_executable && !mapping.path.is_empty() {
                maps.code.push(Code { module: self.module_of(pid, &mapping, root.clone()), mapping });
            }
        }
        Ok(maps)
    }

    fn module_of(&mut self, pid: u32, mapping: &Mapping, root: Option<Rc<File>>) -> Rc<Module> {
        let has_room = self.0.len() < MAX_FILES;
        let open = || {
            // This is the very file that is mapped, even in a container or after it has been replaced.
            let Range { start, end } = mapping.addresses;
            let file = has_room.then(|| open_path(&format!("/proc/{pid}/map_files/{start:x}-{end:x}"))).flatten();
            Rc::new(Module::new(&mapping.path, file, root))
        };
        self.0.entry((mapping.device, mapping.inode, mapping.path.clone())).or_insert_with(open).clone()
    }
}

/// Such a descriptor gives no access. The file is opened again through it, with the rights of the job's owner.
fn open_path(path: &str) -> Option<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()
}
