//! Which code of an address space is its C library, and where the known functions start.

use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use rangemap::RangeSet;
use relog_cpu::VirtAddr;
use relog_introspect::Process;
use relog_introspect::symbols::{Definition, Module, NativeCode, Symbols};
use rustc_hash::FxHashMap;

use super::functions::{FUNCTIONS, Function};

/// The most bytes of a resolver that are decoded.
const LONGEST_RESOLVER: u64 = 4096;

/// Whose `malloc` it is, which says what lies around a block.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Allocator {
    Glibc,
    Musl,
    #[default]
    Other,
}

/// What one file holds, by its own addresses.
#[derive(Default)]
struct Library {
    functions: Vec<(u64, &'static Function)>,
    allocator: Option<Allocator>,
    /// The code and data that belong to the C library.
    runtime: RangeSet<u64>,
    is_loader: bool,
}

/// The files that have been read.
#[derive(Default)]
pub struct Libraries(FxHashMap<PathBuf, Rc<Library>>);

/// The code of one address space.
#[derive(Clone, Default)]
pub struct Code {
    modules: Vec<Module>,
    /// The modules that hold some of the C library.
    runtime: Vec<(Module, Rc<Library>)>,
    pub functions: FxHashMap<u64, &'static Function>,
    /// `None` until a C library is there.
    pub allocator: Option<Allocator>,
}

impl Code {
    /// Follows the mappings of `process`, and returns whether its code has changed.
    pub fn update(
        &mut self,
        process: &Process,
        native: &mut NativeCode,
        known: &mut Libraries,
    ) -> bool {
        let modules = native.files.modules(process);
        if modules == self.modules {
            return false;
        }
        *self = Self { modules, ..Self::default() };
        let mut allocators = Vec::new();
        for module in &self.modules {
            let read = || Rc::new(Library::read(module, native.symbols(module)));
            let library = known.0.entry(module.path().into()).or_insert_with(read).clone();
            for &(address, function) in &library.functions {
                self.functions.entry(address.wrapping_add(module.bias)).or_insert(function);
            }
            allocators.extend(library.allocator);
            if !library.runtime.is_empty() {
                self.runtime.push((module.clone(), library));
            }
        }
        if allocators.iter().any(|&allocator| allocator != Allocator::Other) {
            // A second one has taken the place of the C library's.
            let is_replaced = allocators.len() > 1;
            self.allocator = Some(if is_replaced { Allocator::Other } else { allocators[0] });
        }
        true
    }

    pub fn module_at(&self, address: u64) -> Option<&Module> {
        self.modules.iter().find(|module| module.contains(address))
    }

    /// Whether the address is in the code or the static data of the C library or its loader.
    pub fn is_runtime(&self, address: u64) -> bool {
        self.runtime_at(address).is_some()
    }

    /// Whether it is in glibc's loader, which has string functions of its own, without names.
    pub fn is_loader(&self, address: u64) -> bool {
        self.runtime_at(address).is_some_and(|library| library.is_loader)
    }

    fn runtime_at(&self, address: u64) -> Option<&Library> {
        let (module, library) = self.runtime.iter().find(|(module, _)| module.contains(address))?;
        library.runtime.contains(&address.wrapping_sub(module.bias)).then_some(library)
    }
}

impl Library {
    fn read(module: &Module, symbols: &Symbols) -> Self {
        let definitions = symbols.definitions();
        let defines = |names: &[&str]| definitions.iter().any(|it| names.contains(&&*it.name));
        let file = module.path().file_name().unwrap_or_default().to_string_lossy();
        let is_named = |prefixes: &[&str]| prefixes.iter().any(|it| file.starts_with(it));
        let whole = || std::iter::once(0..u64::MAX).collect();
        if is_named(&["ld-linux", "ld-2.", "libpthread"]) {
            return Self { runtime: whole(), is_loader: is_named(&["ld-"]), ..Self::default() };
        } else if !defines(&["malloc"]) {
            return Self::default();
        }
        let allocator = match defines(&["__libc_start_main"]) {
            false => Allocator::Other,
            true if defines(&["__libc_memalign"]) => Allocator::Glibc,
            true => Allocator::Musl,
        };
        let runtime = match allocator {
            Allocator::Other => RangeSet::new(),
            _ if module.is_program => linked_runtime(&definitions, &symbols.variables()),
            _ => whole(),
        };
        let is_wanted = |it: &&Function| allocator != Allocator::Other || it.role.is_allocator();
        let mut functions = Vec::new();
        for function in FUNCTIONS.iter().filter(is_wanted) {
            for definition in definitions.iter().filter(|it| it.name == function.name) {
                let starts = match definition.is_resolver {
                    true => implementations(module, &definition.addresses),
                    false => vec![definition.addresses.start],
                };
                functions.extend(starts.into_iter().map(|start| (start, function)));
            }
        }
        Self { functions, allocator: Some(allocator), runtime, is_loader: false }
    }
}

/// The part of a static program that is the C library, as far as names tell.
fn linked_runtime(functions: &[Definition], variables: &[Definition]) -> RangeSet<u64> {
    const CODE: [&str; 9] =
        ["__", "_IO_", "_dl_", "_int_", "pthread_", "sem_", "start_thread", "clone", "tcache"];
    // A lock of the program's must never be among these, or it would order nothing.
    const DATA: [&str; 7] = [
        "_IO_",
        "_dl_",
        "__nptl_",
        "__default_pthread_",
        "__exit_funcs",
        "list_all_lock",
        "main_arena",
    ];
    let starts = |it: &Definition, all: &[&str]| all.iter().any(|start| it.name.starts_with(start));
    let functions = functions.iter().filter(|it| starts(it, &CODE));
    let variables = variables.iter().filter(|it| starts(it, &DATA));
    let ranges = functions.chain(variables).map(|it| it.addresses.clone());
    ranges.filter(|range| !range.is_empty()).collect()
}

/// Every function that a resolver could choose. A stripped glibc has no names for them.
fn implementations(module: &Module, resolver: &Range<u64>) -> Vec<u64> {
    let mut bytes = vec![0; (resolver.end - resolver.start).min(LONGEST_RESOLVER) as usize];
    let length =
        module.read_constant(VirtAddr(resolver.start.wrapping_add(module.bias)), &mut bytes);
    Decoder::with_ip(64, &bytes[..length], resolver.start, DecoderOptions::NONE)
        .into_iter()
        .filter(|it| it.mnemonic() == Mnemonic::Lea && it.is_ip_rel_memory_operand())
        .map(|it| it.ip_rel_memory_address())
        .collect()
}
