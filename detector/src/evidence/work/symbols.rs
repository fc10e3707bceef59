//! The dynamic symbols of a program or library. A file that cannot be read has none.

use std::fs::File;
use std::ops::Range;

use object::read::ReadCache;
use object::{Object, ObjectSegment, ObjectSymbol};

/// Users choose the file, and its tables are read whole.
const MAX_FILE_BYTES: u64 = 256 << 20;

pub struct Symbols(Option<ReadCache<File>>);

impl Symbols {
    pub fn read(path: &str) -> Self {
        let is_small = |file: &File| file.metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_FILE_BYTES);
        Self(File::open(path).ok().filter(is_small).map(ReadCache::new))
    }

    fn parse(&self) -> Option<object::File<'_, &ReadCache<File>>> {
        object::File::parse(self.0.as_ref()?).ok()
    }

    /// Where in the file the functions with such names are.
    pub fn functions(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Range<u64>> {
        let Some(file) = self.parse() else { return Vec::new() };
        let offset_of = |address: u64| {
            file.segments().find_map(|it| {
                address.checked_sub(it.address()).filter(|at| *at < it.size())?.checked_add(it.file_range().0)
            })
        };
        let wanted =
            file.dynamic_symbols().filter(|symbol| symbol.is_definition() && symbol.name().is_ok_and(&is_wanted));
        wanted
            .filter_map(|symbol| offset_of(symbol.address()).map(|start| start..start.saturating_add(symbol.size())))
            .collect()
    }

    /// Relative to where the file is loaded. `None` for a 32-bit file.
    pub fn address_of(&self, name: &str) -> Option<u64> {
        let file = self.parse().filter(Object::is_64)?;
        file.dynamic_symbols().find(|it| it.is_definition() && it.name() == Ok(name)).map(|it| it.address())
    }

    pub fn imports(&self, name: &str) -> bool {
        self.parse().is_some_and(|file| file.dynamic_symbols().any(|it| it.is_undefined() && it.name() == Ok(name)))
    }
}
