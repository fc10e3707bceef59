//! Reads structure offsets and function signatures from the kernel's BTF. aya does not expose members, and the
//! parsers on crates.io build every type in memory, where this one only indexes them.

#[cfg(test)]
pub mod synthetic;

use std::collections::HashMap;

use anyhow::{Context, Result};

const PATH: &str = "/sys/kernel/btf/vmlinux";

const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const VOLATILE: u32 = 9;
const CONST: u32 = 10;
const RESTRICT: u32 = 11;
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;
const VARIABLE: u32 = 14;
const SECTION: u32 = 15;
const DECLARATION_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

pub struct Btf {
    bytes: Vec<u8>,
    strings: usize,
    /// Where each type's record starts. Type 0, `void`, has none.
    records: Vec<u32>,
    /// From a kind and a name's offset to the first such type.
    by_name: HashMap<(u32, u64), u32>,
}

#[derive(Clone, Copy)]
struct Type {
    name: u32,
    kind: u32,
    entries: usize,
    has_bitfields: bool,
    /// The size, or the type that this one refers to.
    detail: u32,
    /// Where its members, parameters or values start.
    body: usize,
}

pub struct Signature {
    /// For each parameter, the name of the structure that it points to.
    pub parameters: Vec<Option<String>>,
    pub returns_int: bool,
}

impl Btf {
    pub fn of_running_kernel() -> Result<Self> {
        let bytes = std::fs::read(PATH).with_context(|| {
            format!("this kernel has no BTF at {PATH}: boot one built with CONFIG_DEBUG_INFO_BTF=y, with /sys mounted")
        })?;
        Self::parse(bytes).with_context(|| {
            format!("{PATH} is not valid BTF: boot a kernel built with CONFIG_DEBUG_INFO_BTF=y, with /sys mounted")
        })
    }

    fn parse(bytes: Vec<u8>) -> Option<Self> {
        let mut btf = Self { bytes, strings: 0, records: vec![0], by_name: HashMap::new() };
        (btf.word(0)? & 0xffff == 0xeb9f).then_some(())?;
        let header = btf.word(4)? as usize;
        let mut at = header + btf.word(8)? as usize;
        let end = at + btf.word(12)? as usize;
        btf.strings = header + btf.word(16)? as usize;
        while at < end {
            let id = btf.records.len() as u32;
            btf.records.push(at as u32);
            let record = btf.get(id)?;
            if matches!(record.kind, STRUCT | ENUM | TYPEDEF | FUNCTION) && record.name != 0 {
                let key = (record.kind, hash(btf.name(record.name)));
                btf.by_name.entry(key).or_insert(id);
            }
            at = record.body
                + match record.kind {
                    INT | VARIABLE | DECLARATION_TAG => 4,
                    ARRAY => 12,
                    STRUCT | UNION | SECTION | ENUM64 => 12 * record.entries,
                    ENUM | PROTOTYPE => 8 * record.entries,
                    _ => 0,
                };
        }
        Some(btf)
    }

    fn word(&self, at: usize) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.bytes.get(at..)?.first_chunk()?))
    }

    fn name(&self, offset: u32) -> &[u8] {
        let rest = self.bytes.get(self.strings + offset as usize..).unwrap_or_default();
        std::ffi::CStr::from_bytes_until_nul(rest).map_or(&[], |name| name.to_bytes())
    }

    fn get(&self, id: u32) -> Option<Type> {
        let at = *self.records.get(id as usize).filter(|_| id != 0)? as usize;
        let info = self.word(at + 4)?;
        Some(Type {
            name: self.word(at)?,
            kind: (info >> 24) & 0x7f,
            entries: (info & 0xff_ffff) as usize,
            has_bitfields: info >> 31 != 0,
            detail: self.word(at + 8)?,
            body: at + 12,
        })
    }

    fn id(&self, kind: u32, name: &str) -> Option<u32> {
        let id = *self.by_name.get(&(kind, hash(name.as_bytes())))?;
        (self.name(self.get(id)?.name) == name.as_bytes()).then_some(id)
    }

    fn find(&self, kind: u32, name: &str) -> Option<Type> {
        self.get(self.id(kind, name)?)
    }

    pub fn structure_id(&self, name: &str) -> Option<u32> {
        self.id(STRUCT, name)
    }

    pub fn function_id(&self, name: &str) -> Option<u32> {
        self.id(FUNCTION, name)
    }

    /// The type behind typedefs and qualifiers.
    fn bare(&self, id: u32) -> Option<Type> {
        let found = self.get(id)?;
        if matches!(found.kind, TYPEDEF | VOLATILE | CONST | RESTRICT | TYPE_TAG) {
            self.bare(found.detail)
        } else {
            Some(found)
        }
    }

    /// The byte offset of a path such as `dentry.d_name.name`. Members of anonymous unions are found too.
    pub fn offset(&self, path: &str) -> Option<u32> {
        Some(self.follow(path)?.0)
    }

    /// The size of one element, if the path leads to an array of integers.
    pub fn element_size(&self, path: &str) -> Option<u32> {
        let array = self.follow(path)?.1.filter(|it| it.kind == ARRAY)?;
        Some(self.bare(self.word(array.body)?).filter(|it| it.kind == INT)?.detail)
    }

    fn follow(&self, path: &str) -> Option<(u32, Option<Type>)> {
        let mut names = path.split('.');
        let (mut offset, mut parent) = (0, self.find(STRUCT, names.next()?));
        for name in names {
            let (within, id) = self.member(parent?, name)?;
            offset += within;
            parent = self.bare(id);
        }
        Some((offset, parent))
    }

    fn member(&self, parent: Type, name: &str) -> Option<(u32, u32)> {
        (0..parent.entries).filter(|_| matches!(parent.kind, STRUCT | UNION)).find_map(|index| {
            let at = parent.body + 12 * index;
            let (member_name, id, bits) = (self.name(self.word(at)?), self.word(at + 4)?, self.word(at + 8)?);
            let offset = if parent.has_bitfields { bits & 0xff_ffff } else { bits } / 8;
            if member_name.is_empty() {
                self.member(self.bare(id)?, name).map(|(within, id)| (offset + within, id))
            } else {
                (member_name == name.as_bytes()).then_some((offset, id))
            }
        })
    }

    pub fn enum_value(&self, name: &str, variant: &str) -> Option<u32> {
        let found = self.find(ENUM, name)?;
        let mut entries = (0..found.entries).map(|index| found.body + 8 * index);
        self.word(entries.find(|&at| self.word(at).is_some_and(|it| self.name(it) == variant.as_bytes()))? + 4)
    }

    pub fn function(&self, name: &str) -> Option<Signature> {
        self.signature(self.get(self.find(FUNCTION, name)?.detail)?)
    }

    /// A tracepoint's arguments, as a raw tracepoint program gets them.
    pub fn tracepoint(&self, name: &str) -> Option<Signature> {
        let pointer = self.bare(self.find(TYPEDEF, &format!("btf_trace_{name}"))?.detail)?;
        let mut signature = self.signature(self.bare(pointer.detail)?)?;
        signature.parameters = signature.parameters.get(1..)?.to_vec();
        Some(signature)
    }

    fn signature(&self, prototype: Type) -> Option<Signature> {
        let pointee = |index: usize| {
            let pointer = self.bare(self.word(prototype.body + 8 * index + 4)?).filter(|it| it.kind == POINTER)?;
            Some(String::from_utf8_lossy(self.name(self.bare(pointer.detail)?.name)).into_owned())
        };
        (prototype.kind == PROTOTYPE).then(|| Signature {
            parameters: (0..prototype.entries).map(pointee).collect(),
            returns_int: self.bare(prototype.detail).is_some_and(|result| result.kind == INT && result.detail == 4),
        })
    }
}

/// FNV-1a. Keeping hashes instead of 100,000 names halves the time that indexing takes.
fn hash(name: &[u8]) -> u64 {
    name.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_running_kernel() {
        let btf = Btf::of_running_kernel().unwrap();
        assert_eq!(btf.offset("list_head.prev"), Some(8));
        assert_eq!(btf.offset("qstr.len"), Some(4), "a member of an anonymous union");
        assert_eq!(btf.offset("list_head.nothing"), None);
        let write = btf.function("vfs_write").unwrap();
        assert_eq!(
            (write.parameters.len(), write.parameters[0].as_deref(), write.returns_int),
            (4, Some("file"), false)
        );
        assert_eq!(btf.tracepoint("sys_exit").unwrap().parameters, [Some("pt_regs".into()), None]);
    }

    #[test]
    fn refuses_what_is_cut_short() {
        let whole = std::fs::read(PATH).unwrap();
        for length in [0, 3, 24, 1000] {
            assert!(Btf::parse(whole[..length].to_vec()).is_none());
        }
    }
}
