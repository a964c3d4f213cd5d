//! Names and source lines for addresses, and addresses for names.

use std::cell::OnceCell;
use std::ops::Range;

use addr2line::Loader;
use object::{Object, ObjectSymbol, SymbolKind};

use super::elf::Elf;
use super::{Files, Module};

/// Where an instruction came from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    /// The innermost function, inlined or not.
    pub function: Option<String>,
    /// The source file.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
}

/// One name of a function or a variable.
#[derive(Clone, Debug)]
pub struct Definition {
    /// The name, as it is in the file.
    pub name: String,
    /// The addresses in the file.
    pub addresses: Range<u64>,
    /// Whether that code only chooses an implementation, when the file is loaded.
    pub is_resolver: bool,
}

/// The symbols and debug information of one module. Addresses are the process's.
pub struct Symbols {
    module: Module,
    separate: Option<Elf>,
    lines: OnceCell<Option<Loader>>,
}

impl Symbols {
    /// Reads from `module` itself, or from its separate debug file if it was stripped.
    pub fn new(module: Module, files: &Files) -> Self {
        let complete = module.elf.with_tables(|file| file.has_debug_symbols().then_some(()));
        let separate = complete.map_or_else(|| files.debug_file(&module), |()| None);
        Self { module, separate, lines: OnceCell::new() }
    }

    /// The module that this describes.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The addresses of the function or variable `name`. A Rust name is its path, as in `app::main`.
    pub fn find(&self, name: &str) -> Option<Range<u64>> {
        let last = name.rsplit("::").next().unwrap_or(name);
        let matches = |raw: &str| {
            raw == name || raw.contains(last) && addr2line::demangle_auto(raw.into(), None) == name
        };
        self.separate.iter().chain([&*self.module.elf]).find_map(|elf| {
            elf.with_tables(|file| {
                let symbol = file.symbols().chain(file.dynamic_symbols()).find(|symbol| {
                    symbol.is_definition()
                        && symbol.kind() != SymbolKind::Tls
                        && symbol.name().is_ok_and(matches)
                })?;
                let start = symbol.address().wrapping_add(self.module.bias);
                Some(start..start.saturating_add(symbol.size().max(1)))
            })
        })
    }

    /// The shortest name of the symbol that holds `address`. This reads no debug information.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let address = address.wrapping_sub(self.module.bias);
        [&*self.module.elf].into_iter().chain(&self.separate).find_map(|elf| {
            elf.with_tables(|file| {
                let symbols = file.symbols().chain(file.dynamic_symbols());
                let holders =
                    symbols.filter(|symbol| address.wrapping_sub(symbol.address()) < symbol.size());
                holders
                    .filter_map(|symbol| symbol.name().ok())
                    .min_by_key(|name| name.len())
                    .map(str::to_owned)
            })
        })
    }

    /// Every function, with its addresses in the file, in their order. Of several names for one, this
    /// has the shortest.
    pub fn functions(&self) -> Vec<(Range<u64>, String)> {
        let mut functions = Vec::new();
        for elf in [&*self.module.elf].into_iter().chain(&self.separate) {
            elf.with_tables(|file| {
                let symbols = file.symbols().chain(file.dynamic_symbols());
                let code = symbols.filter(|it| it.kind() == SymbolKind::Text && it.size() > 0);
                functions.extend(code.filter_map(|symbol| {
                    let name = addr2line::demangle_auto(symbol.name().ok()?.into(), None);
                    let end = symbol.address().checked_add(symbol.size())?;
                    Some((symbol.address()..end, name.into_owned()))
                }));
                Some(())
            });
        }
        functions.sort_by_key(|(range, name)| (range.start, name.len()));
        functions.dedup_by_key(|(range, _)| range.start);
        functions
    }

    /// Every name of every function.
    pub fn definitions(&self) -> Vec<Definition> {
        self.definitions_of(SymbolKind::Text)
    }

    /// Every name of every variable.
    pub fn variables(&self) -> Vec<Definition> {
        self.definitions_of(SymbolKind::Data)
    }

    fn definitions_of(&self, kind: SymbolKind) -> Vec<Definition> {
        let mut definitions = Vec::new();
        for elf in [&*self.module.elf].into_iter().chain(&self.separate) {
            elf.with_tables(|file| {
                let symbols = file.symbols().chain(file.dynamic_symbols());
                let own = symbols.filter(|it| it.kind() == kind && !it.is_undefined());
                definitions.extend(own.filter_map(|symbol| {
                    Some(Definition {
                        name: symbol.name().ok()?.into(),
                        addresses: symbol.address()..symbol.address().checked_add(symbol.size())?,
                        is_resolver: symbol.elf_symbol().st_type() == object::elf::STT_GNU_IFUNC,
                    })
                }));
                Some(())
            });
        }
        definitions
    }

    /// What is known about the instruction at `address`.
    pub fn locate(&self, address: u64) -> Location {
        let innermost = self.locations(address).into_iter().next().unwrap_or_default();
        let symbol = || {
            let name = self.lines()?.find_symbol(address.wrapping_sub(self.module.bias))?;
            Some(addr2line::demangle_auto(name.into(), None).into_owned())
        };
        Location { function: innermost.function.or_else(symbol), ..innermost }
    }

    /// The place of that instruction, and then those of the calls that were inlined around it.
    pub fn locations(&self, address: u64) -> Vec<Location> {
        let address = address.wrapping_sub(self.module.bias);
        let mut frames = self.lines().and_then(|lines| lines.find_frames(address).ok());
        std::iter::from_fn(|| frames.as_mut()?.next().ok()?)
            .map(|frame| Location {
                function: frame.function.and_then(|name| Some(name.demangle().ok()?.into_owned())),
                file: frame.location.as_ref().and_then(|place| place.file).map(str::to_owned),
                line: frame.location.and_then(|place| place.line),
            })
            .collect()
    }

    fn lines(&self) -> Option<&Loader> {
        let path = &self.separate.as_ref().unwrap_or(&self.module.elf).path;
        self.lines.get_or_init(|| Loader::new(path).ok()).as_ref()
    }
}
