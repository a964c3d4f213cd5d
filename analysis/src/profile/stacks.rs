//! The frames of a sample, by their names.

use std::ops::Range;
use std::path::PathBuf;

use relog_cpu::VirtAddr;
use relog_introspect::symbols::{Files, Frame, Module, Symbols, Unwinder};
use relog_introspect::{CurrentTask, Mapping, ProcessId, Profile, Text, Tid, Tracker};
use relog_recording::Reader;
use relog_replay::Replay;
use rustc_hash::FxHashMap;

use super::Code;

/// A deeper stack loses its outer frames.
const MOST_FRAMES: usize = 256;

/// Functions in address order.
struct Functions(Vec<(Range<u64>, String)>);

/// What one file of the host says.
struct Source {
    functions: Functions,
    unwinder: Option<Unwinder>,
}

pub(crate) struct Stacks {
    files: Files,
    sources: FxHashMap<PathBuf, Source>,
    kernel: Functions,
    tracker: Option<Tracker>,
}

impl Functions {
    fn name_at(&self, address: u64) -> Option<&str> {
        let after = self.0.partition_point(|(range, _)| range.start <= address);
        let (range, name) = self.0.get(after.checked_sub(1)?)?;
        range.contains(&address).then_some(name)
    }

    /// A kernel's symbols have no sizes, so each reaches to the next.
    fn of_kernel(recording: &Reader) -> Self {
        let symbols = relog_introspect::Symbols::decode(&recording.header().kernel_symbols);
        let pairs = symbols.iter().zip(symbols.iter().skip(1));
        let functions = pairs.filter(|(symbol, _)| symbol.is_function);
        Self(functions.map(|(it, next)| (it.address..next.address, it.name.into())).collect())
    }
}

impl Stacks {
    pub fn new(recording: &Reader, sysroot: Option<PathBuf>) -> Self {
        Self {
            files: Files::new(sysroot),
            sources: FxHashMap::default(),
            kernel: Functions::of_kernel(recording),
            tracker: Profile::decode(&recording.header().kernel_profile).ok().map(Tracker::new),
        }
    }

    pub fn take_warnings(&mut self) -> impl Iterator<Item = String> {
        let warnings = self.files.take_warnings().into_iter().map(|warning| warning.to_string());
        // Nobody has a copy of relog's own init to name with --sysroot.
        warnings.filter(|warning| !warning.contains(" /.relog/init "))
    }

    pub fn current_task(&self, replay: &Replay) -> Option<CurrentTask> {
        self.tracker.as_ref()?.current_task(replay.cpu().ram())
    }

    /// The kernel's function at an address. Those of modules have no names.
    pub fn kernel(&self, address: u64) -> String {
        Text::from(self.kernel.name_at(address).unwrap_or("[kernel]")).to_string()
    }

    /// A thread's frames in user mode, outermost first.
    pub fn user(&mut self, replay: &Replay, id: ProcessId, thread: Tid) -> Vec<(Code, String)> {
        let mut names = Vec::new();
        self.unwind(replay, id, thread, &mut names);
        names.into_iter().rev().map(|name| (Code::Native, name)).collect()
    }

    fn unwind(
        &mut self,
        replay: &Replay,
        id: ProcessId,
        thread: Tid,
        names: &mut Vec<String>,
    ) -> Option<()> {
        let (process, tables) = (replay.processes().get(id)?, replay.page_tables(id)?);
        let read = |address| {
            let mut word = [0; 8];
            let is_whole = replay.read(tables, VirtAddr(address), &mut word) == word.len();
            is_whole.then(|| u64::from_le_bytes(word))
        };
        let mut frame = Frame::of(replay.registers(thread)?);
        while names.len() < MOST_FRAMES {
            let mapping = process.mapping_at(frame.pc)?;
            let module = mapping.is_file().then(|| self.files.module(mapping, &process.program));
            let Some(module) = module.flatten() else {
                names.push(name_of(mapping));
                return None;
            };
            let source = self.source(&module);
            let function = source.functions.name_at(frame.pc.wrapping_sub(module.bias));
            names.push(function.map_or_else(|| name_of(mapping), |it| Text::from(it).to_string()));
            frame = source.unwinder.as_ref()?.caller(frame, module.bias, &read)?;
        }
        names.push("[deeper]".into());
        None
    }

    fn source(&mut self, module: &Module) -> &Source {
        self.sources.entry(module.path().into()).or_insert_with(|| Source {
            functions: Functions(Symbols::new(module.clone(), &self.files).functions()),
            unwinder: Unwinder::open(module.path()),
        })
    }
}

/// What stands for a function whose name is not known.
fn name_of(mapping: &Mapping) -> String {
    match mapping.path.0.rsplit(|&byte| byte == b'/').next().unwrap_or_default() {
        [] => "[anonymous]".into(),
        name if mapping.is_file() => format!("[{}]", Text(name.into())),
        _ => mapping.path.to_string(),
    }
}
