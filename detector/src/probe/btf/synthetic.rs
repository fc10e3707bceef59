//! Builds BTF for the tests, in the shape of kernels that cannot be booted.

use super::{ARRAY, Btf, INT, STRUCT, UNION};

/// A name, a type and a byte offset.
type Member<'a> = (&'a str, u32, u32);

/// Each method adds a type, and returns its ID.
#[derive(Default)]
pub struct Builder {
    words: Vec<u32>,
    /// Without the empty name that comes first.
    names: Vec<u8>,
    count: u32,
}

impl Builder {
    pub fn integer(&mut self, bytes: u32) -> u32 {
        self.add(&[0, INT << 24, bytes, bytes * 8])
    }

    pub fn array(&mut self, element: u32) -> u32 {
        self.add(&[0, ARRAY << 24, 0, element, element, 0])
    }

    pub fn structure(&mut self, name: &str, members: &[Member]) -> u32 {
        self.compound(STRUCT, name, members)
    }

    pub fn union(&mut self, name: &str, members: &[Member]) -> u32 {
        self.compound(UNION, name, members)
    }

    pub fn finish(self) -> Btf {
        let length = 4 * self.words.len() as u32;
        let header = [0x0001_eb9f, 24, 0, length, length, self.names.len() as u32 + 1];
        let words = header.into_iter().chain(self.words).flat_map(u32::to_ne_bytes);
        Btf::parse(words.chain([0]).chain(self.names).collect()).unwrap()
    }

    fn compound(&mut self, kind: u32, name: &str, members: &[Member]) -> u32 {
        let mut record = vec![self.name(name), (kind << 24) | members.len() as u32, 0];
        for &(name, id, offset) in members {
            record.extend([self.name(name), id, offset * 8]);
        }
        self.add(&record)
    }

    fn name(&mut self, name: &str) -> u32 {
        let offset = self.names.len() as u32 + 1;
        self.names.extend(name.bytes().chain([0]));
        offset
    }

    fn add(&mut self, record: &[u32]) -> u32 {
        self.words.extend(record);
        self.count += 1;
        self.count
    }
}
