//! The threads, frames and variables of a paused script.

use relog_introspect::scripts::{
    self, Frame, Interpreter, Memory, Runtime, Thread, Value, Variable,
};
use relog_introspect::{Text, Tid};

use super::ScriptSession;

/// The most parts of a value that are listed or searched.
const MAX_PARTS: usize = 10_000;

/// Which of a frame's variables are meant.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// Its own.
    Locals,
    /// Those of its module or package.
    Globals,
}

impl ScriptSession {
    /// The thread that has paused.
    pub fn current_thread(&self) -> Tid {
        self.thread.thread
    }

    /// The threads of its process, with their names.
    pub fn threads(&self) -> Vec<(Tid, Text)> {
        let process = self.replay().processes().get(self.thread.process).into_iter();
        process
            .flat_map(|it| it.threads.iter().map(|&id| (id, it.thread_name(id).clone())))
            .collect()
    }

    fn read<T>(&self, thread: Tid, read: impl FnOnce(&dyn Interpreter, Memory) -> T) -> Option<T> {
        let (replay, process) = (self.replay(), self.thread.process);
        let runtime = Runtime::of(replay.processes().get(process)?)?;
        let control_block = replay.registers(thread)?.fs_base;
        replay.with_memory(process, |memory| {
            let interpreter = runtime.find(Thread { memory, control_block }).ok()??;
            Some(read(&*interpreter, memory))
        })
    }

    /// A thread's frames, innermost first.
    pub fn frames(&self, thread: Tid) -> Vec<Frame> {
        self.read(thread, |interpreter, memory| interpreter.frames(memory, None))
            .unwrap_or_default()
    }

    /// The variables of one of those frames.
    pub fn variables(&self, thread: Tid, frame: &Frame, scope: Scope) -> Vec<Variable> {
        let variables = self.read(thread, |interpreter, memory| match scope {
            Scope::Locals => interpreter.locals(memory, frame),
            Scope::Globals => interpreter.globals(memory, frame),
        });
        variables.unwrap_or_default()
    }

    /// A value as its language writes it.
    pub fn show(&self, thread: Tid, value: Value) -> String {
        self.read(thread, |it, memory| scripts::show(it, memory, value)).unwrap_or_default()
    }

    /// The first of a value's elements or attributes, and whether it has more.
    pub fn parts(&self, thread: Tid, value: Value) -> (Vec<Variable>, bool) {
        self.read(thread, |it, memory| scripts::parts(it, memory, value, MAX_PARTS))
            .unwrap_or_default()
    }

    /// The value of a variable or of a part of it, such as `user.names[0]` or `$form->{name}`.
    pub fn evaluate(&self, thread: Tid, frame: &Frame, expression: &str) -> Result<Value, String> {
        let (name, keys) = parse(expression.trim()).ok_or(
            "relog runs no code; name a variable or a part of one, as in a.b[0] or $h{key}",
        )?;
        // Perl's subroutines see the `my` variables of their file.
        let outermost = self.frames(thread).pop().filter(|it| it.place.file == frame.place.file);
        let scopes = [(frame, Scope::Locals), (frame, Scope::Globals)].into_iter();
        let scopes = scopes.chain(outermost.iter().map(|frame| (frame, Scope::Locals)));
        let variable = scopes
            .map(|(frame, scope)| self.variables(thread, frame, scope))
            .find_map(|all| all.into_iter().rfind(|variable| variable.name == name));
        let mut value = variable.ok_or(format!("there is no variable {name} here"))?.value;
        for key in keys {
            let (parts, is_cut) = self.parts(thread, value);
            let part = parts.into_iter().find(|part| unquoted(&part.name) == unquoted(key));
            value = match (part, is_cut) {
                (Some(part), _) => part.value,
                (None, false) => return Err(format!("{name} has no part {key}")),
                (None, true) => {
                    return Err(format!("{key} is not among the first {MAX_PARTS} parts"));
                }
            };
        }
        Ok(value)
    }
}

fn unquoted(key: &str) -> &str {
    key.trim().trim_matches(['"', '\''])
}

/// A variable's name, and the keys that follow it.
fn parse(expression: &str) -> Option<(String, Vec<&str>)> {
    let word_length =
        |text: &str| text.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(text.len());
    let (sigil, rest) = expression.split_at(usize::from(expression.starts_with(['$', '@', '%'])));
    let (word, mut rest) = rest.split_at(word_length(rest));
    let sigil = match (sigil, rest.chars().next()) {
        ("$", Some('[')) => "@",
        ("$", Some('{')) => "%",
        _ => sigil,
    };
    let mut keys = Vec::new();
    while !rest.is_empty() {
        let key;
        (key, rest) = match rest.strip_prefix("->").unwrap_or(rest).split_at_checked(1)? {
            (".", rest) => rest.split_at(word_length(rest)),
            ("[", rest) => rest.split_once(']')?,
            ("{", rest) => rest.split_once('}')?,
            _ => return None,
        };
        keys.push(key);
    }
    (!word.is_empty()).then(|| (format!("{sigil}{word}"), keys))
}
