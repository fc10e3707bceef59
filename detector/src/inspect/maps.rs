//! A process's mappings, and the files that hold its code.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::rc::Rc;

use super::module::Module;
use crate::process::lines;

/// Each takes a descriptor.
const MAX_FILES: usize = 4096;

pub struct Mapping {
    pub addresses: Range<u64>,
    pub offset: u64,
    pub is_writable: bool,
    pub is_executable: bool,
    is_shared: bool,
    /// The device and the inode.
    file: (String, u64),
    pub path: String,
}

impl Mapping {
    /// Takes a line of `maps`. procfs refuses the whole list for one path that is not UTF-8.
    pub fn parse(line: &str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let access = fields.next()?;
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            offset: hex(fields.next()?)?,
            is_writable: access.contains('w'),
            is_executable: access.contains('x'),
            is_shared: access.contains('s'),
            file: (fields.next()?.to_owned(), fields.next()?.parse().ok()?),
            path: fields.next().unwrap_or_default().trim_start().to_owned(),
        })
    }

    /// Other processes can write to it. Every worker of a Python pool maps named semaphores, which hold no data.
    pub fn is_shared_data(&self) -> bool {
        self.is_shared && self.is_writable && !self.file_name().starts_with("sem.")
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// One process's mappings, in the order of their addresses.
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
pub struct Modules(HashMap<((String, u64), String), Rc<Module>>);

impl Modules {
    /// Takes root. It parses no file, and needs no right to read one.
    pub fn read_maps(&mut self, pid: u32) -> io::Result<Maps> {
        let program = fs::read_link(format!("/proc/{pid}/exe"))?.to_string_lossy().into_owned();
        let root = open_path(&format!("/proc/{pid}/root")).map(Rc::new);
        let mut maps =
            Maps { ranges: Vec::new(), code: Vec::new(), stack_end: None, has_shared_memory: false, program };
        for line in lines(&format!("/proc/{pid}/maps"))? {
            let Some(mapping) = Mapping::parse(&String::from_utf8_lossy(&line?)) else { continue };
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
        self.0.entry((mapping.file.clone(), mapping.path.clone())).or_insert_with(open).clone()
    }
}

/// Such a descriptor gives no access. The file is opened again through it, with the rights of the job's owner.
fn open_path(path: &str) -> Option<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()
}
