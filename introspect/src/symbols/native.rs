//! Callers and source lines in machine code, with what each file says read only once.

use std::cell::OnceCell;
use std::path::PathBuf;

use relog_cpu::VirtAddr;
use rustc_hash::FxHashMap;

use super::epilogue::Epilogue;
use super::unwind::{Frame, ReadWord, Unwinder};
use super::{Files, Functions, Location, Module, Symbols};

/// What one file says, however many address spaces have it.
struct Loaded {
    symbols: Symbols,
    unwinder: OnceCell<Option<Unwinder>>,
    /// By the address of the next instruction, in code that has no tables.
    epilogues: FxHashMap<u64, Vec<Epilogue>>,
    functions: OnceCell<Functions>,
    locations: FxHashMap<u64, Location>,
}

/// The symbols and unwinding tables of a guest's programs and libraries.
pub struct NativeCode {
    /// Finds them.
    pub files: Files,
    loaded: FxHashMap<PathBuf, Loaded>,
}

impl NativeCode {
    /// Nothing is read yet.
    pub fn new(files: Files) -> Self {
        Self { files, loaded: FxHashMap::default() }
    }

    fn load(&mut self, module: &Module) -> &mut Loaded {
        self.loaded.entry(module.path().into()).or_insert_with(|| Loaded {
            symbols: Symbols::new(module.clone(), &self.files),
            unwinder: OnceCell::new(),
            epilogues: FxHashMap::default(),
            functions: OnceCell::new(),
            locations: FxHashMap::default(),
        })
    }

    /// The symbols of a module's file, at the place where that was first seen.
    pub fn symbols(&mut self, module: &Module) -> &Symbols {
        &self.load(module).symbols
    }

    /// What is at an address of `module`.
    pub fn locate(&mut self, module: &Module, address: u64) -> Location {
        let Loaded { symbols, locations, .. } = self.load(module);
        let address = address.wrapping_sub(module.bias).wrapping_add(symbols.module().bias);
        // The C library's lines help nobody, and unpacking them takes longer than a query.
        let locate = || match is_c_library(module) {
            true => Location::default(),
            false => symbols.locate(address),
        };
        let named = || {
            let location = locate();
            Location {
                function: location.function.or_else(|| symbols.name_at(address)),
                ..location
            }
        };
        locations.entry(address).or_insert_with(named).clone()
    }

    /// The function at an address of `module`, and not one that was inlined there. This reads no
    /// debug information.
    pub fn function(&mut self, module: &Module, address: u64) -> Option<&str> {
        let Loaded { symbols, functions, .. } = self.load(module);
        let functions = functions.get_or_init(|| Functions(symbols.functions()));
        functions.name_at(address.wrapping_sub(module.bias))
    }

    /// The same, and then the calls that were inlined around it.
    pub fn locate_with_callers(&mut self, module: &Module, address: u64) -> Vec<Location> {
        let mut all = vec![self.locate(module, address)];
        if all[0].line.is_some() {
            let symbols = self.symbols(module);
            let address = address.wrapping_sub(module.bias).wrapping_add(symbols.module().bias);
            all.extend(symbols.locations(address).into_iter().skip(1));
        }
        all
    }

    /// The caller of `frame`, whose code is in `module`.
    pub fn caller(&mut self, module: &Module, frame: Frame, read: ReadWord) -> Option<Frame> {
        let Loaded { unwinder, epilogues, .. } = self.load(module);
        let unwinder = unwinder.get_or_init(|| Unwinder::open(module.path())).as_ref();
        let address = frame.pc.wrapping_sub(module.bias);
        let by_tables = unwinder.and_then(|it| it.caller(frame, module.bias, read));
        if by_tables.is_some() || unwinder.is_some_and(|it| it.covers(address)) {
            return by_tables;
        }
        let next = address.wrapping_add(frame.is_in_call.into());
        let code = |at: u64, bytes: &mut [u8]| {
            module.read_constant(VirtAddr(at.wrapping_add(module.bias)), bytes)
        };
        let ways = epilogues.entry(next).or_insert_with(|| Epilogue::all(next, code));
        ways.iter().find_map(|way| way.caller(frame, read))
    }
}

fn is_c_library(module: &Module) -> bool {
    let name = module.path().file_name().unwrap_or_default().as_encoded_bytes();
    [&b"libc.so"[..], b"libc-", b"ld-linux", b"ld-musl"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}
