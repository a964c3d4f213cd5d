//! A thread's stack, with native and script frames together.

use std::collections::BTreeSet;
use std::iter;
use std::ops::Range;

use relog_cpu::Registers;
use relog_recording::Header;

use super::{Language, MAX_FRAMES, Memory, Place, Runtimes, Thread, Unsupported};
use crate::symbols::{self, Files, NativeCode};
use crate::{Process, Text};

/// A frame in any language.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StackFrame {
    /// The language.
    pub language: Language,
    /// What is known of its function, source file and line.
    pub place: Place,
    /// For native code, the path of its mapping and its offset in that file.
    pub code: Option<(Text, u64)>,
}

/// A frame whose native code has not been looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    /// Machine code at this address.
    Native(u64),
    /// A script.
    Script(Language, Place),
}

/// Reads stacks, and remembers what it has learnt of the guest's files.
pub struct Stacks {
    native: NativeCode,
    runtimes: Runtimes,
    unsupported: BTreeSet<Unsupported>,
}

impl Stacks {
    /// `files` finds the programs and libraries, which only native frames need.
    pub fn new(files: Files) -> Self {
        let (runtimes, unsupported) = Default::default();
        Self { native: NativeCode::new(files), runtimes, unsupported }
    }

    /// Also looks for those in the folder that a recording's root was made from.
    pub fn with_root_of(mut self, header: &Header) -> Self {
        self.native.files = self.native.files.with_root_of(header);
        self
    }

    /// What it has read of the guest's programs and libraries.
    pub fn native(&mut self) -> &mut NativeCode {
        &mut self.native
    }

    /// The stack of the thread with these registers, innermost first. Script frames take the place
    /// of their interpreter's, except for those that the innermost has called.
    pub fn read(
        &mut self,
        process: &Process,
        registers: &Registers,
        memory: Memory,
    ) -> Vec<StackFrame> {
        let callers = self.callers(process, registers, memory, MAX_FRAMES).into_iter();
        let frames = callers.flat_map(|caller| match caller {
            Caller::Native(address) => self.describe(process, address),
            Caller::Script(language, place) => vec![StackFrame { language, place, code: None }],
        });
        frames.collect()
    }

    /// Like [`read`](Self::read), but quick. It unwinds no more than `most` native frames.
    pub fn callers(
        &mut self,
        process: &Process,
        registers: &Registers,
        memory: Memory,
        most: usize,
    ) -> Vec<Caller> {
        let natives = self.unwind(process, symbols::Frame::of(registers), memory, most);
        let runtime = self.runtimes.of(process).cloned();
        let thread = Thread { memory, control_block: registers.fs_base };
        let found = runtime.as_ref().map_or(Ok(None), |runtime| runtime.find(thread));
        let found = found.map_err(|version| self.unsupported.insert(version));
        let (Some(runtime), Ok(Some(interpreter))) = (runtime, found) else {
            return natives.iter().map(|frame| Caller::Native(frame.pc)).collect();
        };

        let language = interpreter.language();
        let scripted = |frame: super::Frame| Caller::Script(language, frame.place);
        let frames = interpreter.frames(memory, natives.first().map(|frame| frame.rsp));
        let (mut pending, mut stack) = (frames.into_iter().peekable(), Vec::new());
        let mut is_in_script = false;
        for (index, native) in natives.iter().enumerate() {
            let is_interpreter =
                process.mapping_at(native.pc).is_some_and(|it| it.path == runtime.path);
            let end = natives.get(index + 1).map_or(native.rsp, |caller| caller.rsp);
            let is_here = |frame: &super::Frame| is_interpreter && frame.anchor < Some(end);
            while let Some(frame) = pending.next_if(is_here) {
                stack.push(scripted(frame));
                is_in_script = true;
            }
            if !(is_interpreter && is_in_script) {
                stack.push(Caller::Native(native.pc));
            }
        }
        stack.extend(pending.map(scripted));
        stack
    }

    /// The native function at an address, if its file was found and names it.
    pub fn function_at(&mut self, process: &Process, address: u64) -> Option<&str> {
        let module = self.module_at(process, address)?;
        self.native.function(&module, address)
    }

    /// Where a process has the function or variable `name`. Its program comes before its libraries.
    pub fn find_symbol(&mut self, process: &Process, name: &str) -> Option<Range<u64>> {
        self.native.files.modules(process).iter().find_map(|module| {
            let symbols = self.native.symbols(module);
            let found = symbols.find(name)?;
            let start = found.start.wrapping_sub(symbols.module().bias).wrapping_add(module.bias);
            Some(start..start.saturating_add(found.end - found.start))
        })
    }

    /// What has made stacks less than whole. Each cause is named once.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let files = self.native.files.take_warnings().into_iter().map(|it| it.to_string());
        let versions = std::mem::take(&mut self.unsupported).into_iter().map(|it| it.to_string());
        versions.chain(files).collect()
    }

    fn unwind(
        &mut self,
        process: &Process,
        innermost: symbols::Frame,
        memory: Memory,
        most: usize,
    ) -> Vec<symbols::Frame> {
        let frames = iter::successors(Some(innermost), |&frame| {
            let module = self.module_at(process, frame.pc)?;
            let caller = self.native.caller(&module, frame, &|at| memory.u64(at, 0))?;
            (caller.rsp > frame.rsp && process.mapping_at(caller.pc).is_some()).then_some(caller)
        });
        frames.take(most).collect()
    }

    fn module_at(&mut self, process: &Process, address: u64) -> Option<symbols::Module> {
        let mapping = process.mapping_at(address).filter(|mapping| mapping.is_file())?;
        self.native.files.module(mapping, &process.program)
    }

    /// The frame at `address`, and those that it was inlined into.
    fn describe(&mut self, process: &Process, address: u64) -> Vec<StackFrame> {
        let locations = match self.module_at(process, address) {
            Some(module) => self.native.locate_with_callers(&module, address),
            None => vec![symbols::Location::default()],
        };
        let text = |text: String| Text(text.into_bytes());
        let code = match process.mapping_at(address).filter(|it| !it.path.0.is_empty()) {
            Some(it) => (it.path.clone(), it.offset.wrapping_add(address - it.range.start)),
            None => (Text::default(), address),
        };
        let frame = |symbols::Location { function, file, line }| {
            let place = Place { function: function.map(text), file: file.map(text), line };
            StackFrame { language: Language::Native, place, code: Some(code.clone()) }
        };
        locations.into_iter().map(frame).collect()
    }
}
