//! One program or library: its symbols, its line numbers and its unwind tables.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use addr2line::Context;
use addr2line::gimli::{self, Dwarf, EndianSlice, NativeEndian, SectionId};
use detector_client::protocol::Frame;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

type Elf = object::File<'static>;
type LineTables = Context<EndianSlice<'static, NativeEndian>>;

/// Nothing is parsed until it is first needed, which is after the inspector has dropped its privileges.
pub struct Module {
    /// As the process sees it.
    pub path: String,
    /// The file, and the root folder of a process that maps it. Both are `O_PATH` descriptors.
    descriptor: Option<File>,
    root: Option<Rc<File>>,
    /// `None` if the file cannot be read, or is not for a 64-bit processor.
    elf: OnceCell<Option<Elf>>,
    lines: OnceCell<Option<LineTables>>,
    symbols: RefCell<HashMap<u64, Option<String>>>,
    variables: RefCell<HashMap<String, Option<u64>>>,
}

/// A path by which a descriptor's file can be opened again.
fn path_of(descriptor: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd())
}

/// Opening a device or a FIFO could block, or have an effect.
fn open_if_regular(descriptor: &File) -> Option<File> {
    descriptor.metadata().ok()?.is_file().then(|| File::open(path_of(descriptor)).ok())?
}

fn map_file(descriptor: &File) -> Option<Elf> {
    let file = open_if_regular(descriptor)?;
    // SAFETY: the owner can change the file under the mapping, which can only crash this process of theirs.
    let mapped = unsafe { memmap2::Mmap::map(&file) }.ok()?;
    // The inspector is short-lived, and needs each file to its end.
    parse(Box::leak(Box::new(mapped)))
}

fn parse(bytes: &'static [u8]) -> Option<Elf> {
    object::File::parse(bytes).ok().filter(Object::is_64)
}

fn line_tables(elf: &Elf) -> Option<LineTables> {
    let section = |id: SectionId| {
        let bytes = match elf.section_by_name(id.name()).and_then(|section| section.uncompressed_data().ok()) {
            Some(Cow::Borrowed(bytes)) => bytes,
            Some(Cow::Owned(bytes)) => bytes.leak(),
            None => &[],
        };
        Ok::<_, gimli::Error>(EndianSlice::new(bytes, NativeEndian))
    };
    Context::from_dwarf(Dwarf::load(section).ok()?).ok()
}

impl Module {
    pub fn new(path: &str, descriptor: Option<File>, root: Option<Rc<File>>) -> Self {
        Self {
            path: path.trim_end_matches(" (deleted)").to_owned(),
            descriptor,
            root,
            elf: OnceCell::new(),
            lines: OnceCell::new(),
            symbols: RefCell::default(),
            variables: RefCell::default(),
        }
    }

    /// For code that has no file.
    pub fn take_bytes_from(&self, read: impl FnOnce() -> Vec<u8>) {
        self.elf.get_or_init(|| parse(read().leak()));
    }

    fn elf(&self) -> Option<&Elf> {
        self.elf.get_or_init(|| map_file(self.descriptor.as_ref()?)).as_ref()
    }

    /// A path by which this process can open the file.
    pub fn reachable_at(&self) -> Option<String> {
        self.descriptor.as_ref().map(path_of)
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub fn address_at(&self, offset: u64) -> Option<u64> {
        self.elf()?.segments().find_map(|segment| {
            let (start, length) = segment.file_range();
            offset.checked_sub(start).filter(|&inside| inside < length)?.checked_add(segment.address())
        })
    }

    /// The offset and the address of some code in this part of the file.
    pub fn code_within(&self, offsets: Range<u64>) -> Option<(u64, u64)> {
        let text = self.elf()?.section_by_name(".text")?;
        Some((text.file_range()?.0, text.address())).filter(|(offset, _)| offsets.contains(offset))
    }

    /// A section's address and content.
    pub fn section(&self, name: &str) -> Option<(u64, &'static [u8])> {
        let section = self.elf()?.section_by_name(name)?;
        Some((section.address(), section.data().ok()?))
    }

    pub fn variable(&self, name: &str) -> Option<u64> {
        let find = || {
            let mut symbols = self.elf()?.dynamic_symbols();
            symbols.find(|it| it.is_definition() && it.name() == Ok(name)).map(|it| it.address())
        };
        *self.variables.borrow_mut().entry(name.to_owned()).or_insert_with(find)
    }

    pub fn imports(&self, name: &str) -> bool {
        self.elf().is_some_and(|elf| elf.dynamic_symbols().any(|it| it.is_undefined() && it.name() == Ok(name)))
    }

    /// The addresses of the exported functions with such names.
    pub fn functions(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Range<u64>> {
        let symbols = self.elf().into_iter().flat_map(|elf| elf.dynamic_symbols());
        let wanted = symbols.filter(|symbol| symbol.is_definition() && symbol.name().is_ok_and(&is_wanted));
        wanted.map(|symbol| symbol.address()..symbol.address().saturating_add(symbol.size())).collect()
    }

    /// The addresses of the functions with such names, exported or not. The names are not demangled.
    pub fn all_functions(&self, is_wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Range<u64>> {
        let symbols = self.elf().into_iter().flat_map(|elf| elf.dynamic_symbols().chain(elf.symbols()));
        let wanted = symbols.filter(move |it| it.kind() == SymbolKind::Text && it.name().is_ok_and(&is_wanted));
        wanted.map(|symbol| symbol.address()..symbol.address().saturating_add(symbol.size()))
    }

    /// A search for each address takes no memory, where an index of PyTorch's symbols would take much.
    fn symbol(&self, address: u64) -> Option<String> {
        let find = || {
            let file = self.elf()?;
            let holding = file.dynamic_symbols().chain(file.symbols()).filter(|it| {
                address.checked_sub(it.address()).is_some_and(|inside| inside < it.size())
                    && it.kind() == SymbolKind::Text
            });
            // Of several names for one function, the shortest is the one that people call.
            let name = holding.filter_map(|it| it.name().ok()).min_by_key(|name| name.len())?;
            Some(addr2line::demangle_auto(name.into(), None).into_owned())
        };
        self.symbols.borrow_mut().entry(address).or_insert_with(find).clone()
    }

    pub fn frame(&self, address: u64) -> Frame {
        let function = self.symbol(address).unwrap_or_else(|| "?".into());
        Frame { function, address: Some(format!("{}+{address:#x}", self.name())), ..Frame::default() }
    }

    /// Innermost first: there are several if functions were inlined.
    pub fn frames_with_lines(&self, address: u64) -> Vec<Frame> {
        let mut frames = Vec::new();
        let tables = self.lines.get_or_init(|| self.load_lines());
        let mut found = tables.as_ref().and_then(|it| it.find_frames(address).skip_all_loads().ok());
        while let Some(Ok(Some(frame))) = found.as_mut().map(|it| it.next()) {
            let function = frame.function.as_ref().and_then(|it| Some(it.demangle().ok()?.into_owned()));
            let Some((file, line)) = frame.location.and_then(|it| it.file.zip(it.line)) else { continue };
            let function = function.or_else(|| self.symbol(address)).unwrap_or_else(|| "?".into());
            frames.push(Frame { function, file: Some(file.to_owned()), line: Some(line), address: None });
        }
        if frames.is_empty() { vec![self.frame(address)] } else { frames }
    }

    fn load_lines(&self) -> Option<LineTables> {
        let elf = self.elf()?;
        if elf.section_by_name(".debug_info").is_some() {
            return line_tables(elf);
        }
        let folder = Path::new(&self.path).parent()?.display();
        let by_id = elf.build_id().ok().flatten().map(hex::encode).filter(|id| id.len() > 2);
        let by_id = by_id.map(|id| format!("/usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..]));
        let link = elf.gnu_debuglink().ok().flatten().map(|(name, _)| String::from_utf8_lossy(name));
        let by_link = link.iter().flat_map(|name| ["", ".debug/"].map(|below| format!("{folder}/{below}{name}")));
        let mut candidates =
            by_id.into_iter().chain(by_link).filter_map(|path| map_file(&self.find_in_root(path.as_ref())?));
        // A debug file from another build would give wrong lines.
        line_tables(&candidates.find(|candidate| candidate.build_id().ok() == elf.build_id().ok())?)
    }

    /// Opens another file of the job that has this one mapped.
    pub fn open_in_root(&self, path: &Path) -> Option<File> {
        open_if_regular(&self.find_in_root(path)?)
    }

    /// Neither an absolute link nor `..` leads out of the job's root.
    fn find_in_root(&self, path: &Path) -> Option<File> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let descriptor: OwnedFd = openat2(self.root.as_deref()?, path, flags, Mode::empty(), resolve).ok()?;
        Some(descriptor.into())
    }
}
