//! The frames of a sample, by their names.

use std::path::PathBuf;

use relog_introspect::scripts::{self, Caller, Place};
use relog_introspect::symbols::{Files, Functions};
use relog_introspect::{
    CurrentTask, Mapping, Process, ProcessId, Profile, Symbols, Text, Tid, Tracker,
};
use relog_recording::Reader;
use relog_replay::Replay;

use super::Code;

/// A deeper stack loses its outer frames.
const MOST_FRAMES: usize = 256;

pub(crate) struct Stacks {
    user: scripts::Stacks,
    kernel: Functions,
    tracker: Option<Tracker>,
}

impl Stacks {
    pub fn new(recording: &Reader, sysroot: Option<PathBuf>) -> Self {
        let header = recording.header();
        Self {
            user: scripts::Stacks::new(Files::new(sysroot)).with_root_of(header),
            kernel: kernel_functions(&Symbols::decode(&header.kernel_symbols)),
            tracker: Profile::decode(&header.kernel_profile).ok().map(Tracker::new),
        }
    }

    pub fn take_warnings(&mut self) -> impl Iterator<Item = String> {
        // Nobody has a copy of relog's own init to name with --sysroot.
        self.user.take_warnings().into_iter().filter(|warning| !warning.contains(" /.relog/init "))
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
        let known = replay.processes().get(id).zip(replay.registers(thread));
        let Some((process, registers)) = known else { return Vec::new() };
        let mut callers = replay.with_memory(id, |memory| {
            self.user.callers(process, registers, memory, MOST_FRAMES + 1)
        });
        let deeper = (callers.len() > MOST_FRAMES).then(|| (Code::Native, "[deeper]".into()));
        callers.truncate(MOST_FRAMES);
        let names = callers.into_iter().rev().filter_map(|caller| self.name(process, caller));
        deeper.into_iter().chain(names).collect()
    }

    fn name(&mut self, process: &Process, caller: Caller) -> Option<(Code, String)> {
        Some(match caller {
            Caller::Native(address) => match self.user.function_at(process, address) {
                Some(function) => (Code::Native, Text::from(function).to_string()),
                None => (Code::Native, name_of(process.mapping_at(address)?)),
            },
            Caller::Script(_, Place { function, file, .. }) => {
                let [function, file] = [function, file.as_ref().map(file_name)]
                    .map(|text| text.map_or("??".into(), |text| text.to_string()));
                (Code::Script, format!("{function} ({file})"))
            }
        })
    }
}

/// A kernel's symbols have no sizes, so each reaches to the next.
fn kernel_functions(symbols: &Symbols) -> Functions {
    let pairs = symbols.iter().zip(symbols.iter().skip(1));
    let functions = pairs.filter(|(symbol, _)| symbol.is_function);
    Functions(functions.map(|(it, next)| (it.address..next.address, it.name.into())).collect())
}

/// What stands for a function whose name is not known.
fn name_of(mapping: &Mapping) -> String {
    match file_name(&mapping.path) {
        name if name.0.is_empty() => "[anonymous]".into(),
        name if mapping.is_file() => format!("[{name}]"),
        _ => mapping.path.to_string(),
    }
}

fn file_name(path: &Text) -> Text {
    Text(path.0.rsplit(|&byte| byte == b'/').next().unwrap_or_default().into())
}
