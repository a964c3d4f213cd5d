//! Prints stacks, for the verbs that show them.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use relog_cpu::Trap;
use relog_introspect::scripts::{Place, StackFrame, Stacks};
use relog_introspect::strace::{Line, What};
use relog_introspect::symbols::Files;
use relog_introspect::{ProcessId, RunningThread, Text, Tid};
use relog_replay::{Replay, Stop};
use serde_json::{Value, json};

use crate::error::{About, Result};

#[derive(clap::Args)]
pub struct SysrootArgs {
    /// A folder with the guest's programs and libraries, for native frames
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
}

impl SysrootArgs {
    /// This may start a helper, so call it before entering the sandbox.
    pub fn stacks(&self) -> Result<Stacks> {
        self.sysroot.iter().try_for_each(|folder| folder.read_dir().map(drop).about(folder))?;
        Ok(Stacks::new(Files::new(self.sysroot.clone())))
    }
}

/// The stack of a thread now, which is empty if the recording lacks its registers.
pub fn read(
    stacks: &mut Stacks,
    replay: &Replay,
    process: ProcessId,
    thread: Tid,
) -> Vec<StackFrame> {
    let frames = replay.stack(stacks, process, thread);
    stacks.take_warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    frames
}

/// One indented line for each frame, each after a line break.
pub fn to_text(frames: &[StackFrame]) -> String {
    let line = |StackFrame { language, place, code }: &StackFrame| match (code, &place.function) {
        (Some((path, offset)), function) if place.line.is_none() => {
            let name = function.as_ref().map_or("??".into(), Text::to_string);
            format!("\n    {language:6}  {name} in {path}+{offset:#x}")
        }
        _ => format!("\n    {language:6}  {place}"),
    };
    frames.iter().map(line).collect()
}

pub fn to_json(frames: &[StackFrame]) -> Value {
    let object = |frame: &StackFrame| {
        let mut object = place_to_json(&frame.place);
        object["language"] = frame.language.to_string().into();
        if let Some((path, offset)) = &frame.code {
            object["module"] = path.lossy().into();
            object["offset"] = format!("{offset:#x}").into();
        }
        object
    };
    frames.iter().map(object).collect()
}

pub fn place_to_json(Place { function, file, line }: &Place) -> Value {
    let [function, file] = [function, file].map(|text| text.as_ref().map(Text::lossy));
    json!({ "function": function, "file": file, "line": line })
}

/// The stacks of the system calls in progress, if they are wanted.
pub struct CallStacks {
    stacks: Option<Stacks>,
    pending: HashMap<(ProcessId, Tid), Vec<StackFrame>>,
}

/// The stack of one line of a trace, if it has one.
pub struct CallStack(Option<Vec<StackFrame>>);

impl CallStacks {
    pub fn new(stacks: Option<Stacks>) -> Self {
        Self { stacks, pending: HashMap::new() }
    }

    /// Reads the stack of a selected process that is about to make a call.
    pub fn note(&mut self, replay: &Replay, stop: &Stop, selected: Option<&BTreeSet<ProcessId>>) {
        if let (Stop::Entering(Trap::Syscall), Some(stacks)) = (stop, &mut self.stacks)
            && let Some(RunningThread { process, thread, .. }) = replay.running()
            && selected.is_none_or(|selected| selected.contains(&process))
        {
            self.pending.insert((process, thread), read(stacks, replay, process, thread));
        }
    }

    pub fn take<T>(&mut self, line: &Line<T>) -> CallStack {
        let is_call = matches!(line.what, What::Call(_));
        CallStack(is_call.then(|| self.pending.remove(&(line.process, line.thread))).flatten())
    }
}

impl CallStack {
    pub fn text(&self) -> String {
        self.0.as_deref().map(to_text).unwrap_or_default()
    }

    pub fn add_to(&self, mut call: Value) -> Value {
        if let Some(frames) = &self.0 {
            call["frames"] = to_json(frames);
        }
        call
    }
}
