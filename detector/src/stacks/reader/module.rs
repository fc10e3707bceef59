//! One program or library: its symbols, its line numbers and its unwind tables.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use addr2line::Loader;
use detector_client::protocol::Frame;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};

pub struct Module {
    /// As the process sees it.
    pub path: String,
    /// `None` if the file cannot be read, or is not for a 64-bit processor.
    file: Option<object::File<'static>>,
    /// Where it and its separate debug file can be opened from here.
    reachable_at: String,
    root: String,
    lines: OnceCell<Option<Loader>>,
    symbols: RefCell<HashMap<u64, Option<String>>>,
    variables: RefCell<HashMap<String, Option<u64>>>,
}

impl Module {
    pub fn open(path: &str, reachable_at: String, root: String) -> Self {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&reachable_at);
        // SAFETY: the owner can change the file under the mapping, which can only crash this process of theirs.
        let mapped = file.and_then(|file| unsafe { memmap2::Mmap::map(&file) });
        // The reader is short-lived, and needs each file to its end.
        let bytes = mapped.map_or(&[][..], |mapped| &Box::leak(Box::new(mapped))[..]);
        Self { reachable_at, root, ..Self::parse(path, bytes) }
    }

    pub fn in_memory(path: &str, bytes: Vec<u8>) -> Self {
        Self::parse(path, bytes.leak())
    }

    fn parse(path: &str, bytes: &'static [u8]) -> Self {
        let (reachable_at, root, lines, symbols, variables) = Default::default();
        let file = object::File::parse(bytes).ok().filter(Object::is_64);
        let path = path.trim_end_matches(" (deleted)").to_owned();
        Self { path, file, reachable_at, root, lines, symbols, variables }
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub fn address_at(&self, offset: u64) -> Option<u64> {
        self.file.as_ref()?.segments().find_map(|segment| {
            let (start, length) = segment.file_range();
            offset.checked_sub(start).filter(|&inside| inside < length)?.checked_add(segment.address())
        })
    }

    /// The offset and the address of some code in this part of the file.
    pub fn code_within(&self, offsets: Range<u64>) -> Option<(u64, u64)> {
        let text = self.file.as_ref()?.section_by_name(".text")?;
        Some((text.file_range()?.0, text.address())).filter(|(offset, _)| offsets.contains(offset))
    }

    /// A section's address and content.
    pub fn section(&self, name: &str) -> Option<(u64, &'static [u8])> {
        let section = self.file.as_ref()?.section_by_name(name)?;
        Some((section.address(), section.data().ok()?))
    }

    pub fn variable(&self, name: &str) -> Option<u64> {
        let find = || {
            let mut symbols = self.file.as_ref()?.dynamic_symbols();
            symbols.find(|it| it.is_definition() && it.name() == Ok(name)).map(|it| it.address())
        };
        *self.variables.borrow_mut().entry(name.to_owned()).or_insert_with(find)
    }

    /// A search for each address takes no memory, where an index of PyTorch's symbols would take much.
    fn symbol(&self, address: u64) -> Option<String> {
        let find = || {
            let file = self.file.as_ref()?;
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
        let mut found =
            self.lines.get_or_init(|| self.load_lines()).as_ref().and_then(|it| it.find_frames(address).ok());
        while let Some(Ok(Some(frame))) = found.as_mut().map(|it| it.next()) {
            let function = frame.function.as_ref().and_then(|it| Some(it.demangle().ok()?.into_owned()));
            let Some((file, line)) = frame.location.and_then(|it| it.file.zip(it.line)) else { continue };
            let function = function.or_else(|| self.symbol(address)).unwrap_or_else(|| "?".into());
            frames.push(Frame { function, file: Some(file.to_owned()), line: Some(line), address: None });
        }
        if frames.is_empty() { vec![self.frame(address)] } else { frames }
    }

    fn load_lines(&self) -> Option<Loader> {
        let file = self.file.as_ref()?;
        if file.section_by_name(".debug_info").is_some() {
            return Loader::new(&self.reachable_at).ok();
        }
        let (root, folder) = (&self.root, Path::new(&self.path).parent()?.display());
        let by_id = file.build_id().ok().flatten().map(hex::encode).filter(|id| id.len() > 2);
        let by_id = by_id.map(|id| format!("{root}/usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..]));
        let link = file.gnu_debuglink().ok().flatten().map(|(name, _)| String::from_utf8_lossy(name));
        let by_link = link.iter().flat_map(|name| ["", ".debug/"].map(|below| format!("{root}{folder}/{below}{name}")));
        // A debug file from another build would give wrong lines.
        let fits = |path: &String| {
            Self::open("", path.clone(), String::new())
                .file
                .is_some_and(|it| it.build_id().ok() == file.build_id().ok())
        };
        Loader::new(by_id.into_iter().chain(by_link).find(fits)?).ok()
    }
}
