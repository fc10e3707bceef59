//! From an address in a process to the file that holds its code.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::rc::Rc;

use super::capture::Target;
use super::memory::Memory;
use super::module::Module;

/// By device, inode and path. All of a job's ranks map the same files, which are parsed only once.
#[derive(Default)]
pub struct Modules(RefCell<HashMap<String, Rc<Module>>>);

pub struct AddressSpace<'a> {
    pid: u32,
    pub memory: &'a Memory,
    mappings: Vec<Mapping<'a>>,
    modules: &'a Modules,
    program: String,
}

struct Mapping<'a> {
    addresses: Range<u64>,
    offset: u64,
    file: (&'a str, &'a str),
    path: &'a str,
    module: OnceCell<Rc<Module>>,
}

/// A place in a program or library.
#[derive(Clone)]
pub struct Location {
    pub module: Rc<Module>,
    /// As in the file's own tables.
    pub address: u64,
    pub is_in_program: bool,
}

impl<'a> AddressSpace<'a> {
    pub fn new(target: &'a Target, modules: &'a Modules) -> Self {
        let program = fs::read_link(format!("/proc/{}/exe", target.pid)).unwrap_or_default();
        Self {
            pid: target.pid,
            memory: &target.memory,
            mappings: target.maps.lines().filter_map(Mapping::parse).collect(),
            modules,
            program: program.to_string_lossy().into_owned(),
        }
    }

    /// `None` unless the address is in the code of a file.
    pub fn locate(&self, address: u64) -> Option<Location> {
        let index = self.mappings.partition_point(|mapping| mapping.addresses.end <= address);
        let mapping = self.mappings.get(index).filter(|mapping| mapping.addresses.contains(&address))?;
        let (module, offset) = (self.module_of(mapping), address - mapping.addresses.start + mapping.offset);
        let address = module.address_at(offset).unwrap_or(offset);
        Some(Location { module, address, is_in_program: mapping.path == self.program })
    }

    /// Where a variable of libc's is. A program that uses the variable has the copy that counts.
    pub fn libc_variable(&self, name: &str) -> Option<u64> {
        let is_libc = |path: &str| ["/libc.so", "/libc-2", "/ld-musl"].iter().any(|start| path.contains(start));
        let in_program = self.mappings.iter().filter(|mapping| mapping.path == self.program);
        in_program.chain(self.mappings.iter().filter(|mapping| is_libc(mapping.path))).find_map(|mapping| {
            let module = self.module_of(mapping);
            let length = mapping.addresses.end - mapping.addresses.start;
            let (offset, address) = module.code_within(mapping.offset..mapping.offset + length)?;
            let bias = (mapping.addresses.start + offset - mapping.offset).wrapping_sub(address);
            Some(module.variable(name)?.wrapping_add(bias))
        })
    }

    fn module_of(&self, mapping: &Mapping) -> Rc<Module> {
        let load = || {
            let key = format!("{:?} {}", mapping.file, mapping.path);
            self.modules.0.borrow_mut().entry(key).or_insert_with(|| Rc::new(self.load(mapping))).clone()
        };
        mapping.module.get_or_init(load).clone()
    }

    fn load(&self, Mapping { addresses, path, .. }: &Mapping) -> Module {
        let root = format!("/proc/{}/root", self.pid);
        match *path {
            "[vdso]" => {
                Module::in_memory(path, self.memory.read(addresses.start, (addresses.end - addresses.start) as usize))
            }
            // This link works even if the program has been rebuilt since it started.
            _ if *path == self.program => Module::open(path, format!("/proc/{}/exe", self.pid), root),
            _ => Module::open(path, format!("{root}{path}"), root),
        }
    }
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let [addresses, access, offset, device, inode, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (hex, (start, end)) = (|text| u64::from_str_radix(text, 16).ok(), addresses.split_once('-')?);
        let path = Some(path.trim_start()).filter(|path| access.contains('x') && !path.is_empty())?;
        let (addresses, offset) = (hex(start)?..hex(end)?, hex(offset)?);
        Some(Self { addresses, offset, file: (device, inode), path, module: OnceCell::new() })
    }
}
