//! The requests that do not move the session: breakpoints, frames, variables and sources.

use std::path::{Path, PathBuf};

use relog_introspect::scripts::{self, Frame, Variable};
use relog_introspect::{Selector, Text, Tid};
use relog_recording::Reader;
use serde_json::{Value, json};

use crate::script::{Breakpoint, Scope, ScriptSession};

const CHECKPOINT_MEMORY: usize = 1 << 30;

type Failure = Box<dyn std::error::Error>;
pub type Answer = Result<Value, Failure>;

/// What a number that the client was given stands for, until the session moves.
#[derive(Clone)]
enum Handle {
    Frame(Tid, Frame),
    Scope(Tid, Frame, Scope),
    Value(Tid, scripts::Value),
}

pub struct Target {
    pub session: ScriptSession,
    /// Folders of the guest, each with the editor's copy of it.
    folders: Vec<(PathBuf, PathBuf)>,
    handles: Vec<Handle>,
    /// The files that the client knows by number.
    sources: Vec<Text>,
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The element of `all` that a number from 1 up stands for.
fn numbered<'a, T>(all: &'a [T], number: &Value) -> Result<&'a T, &'static str> {
    let index = number.as_u64().and_then(|number| (number as usize).checked_sub(1));
    index
        .and_then(|index| all.get(index))
        .ok_or("that reference is unknown, or is from an earlier pause")
}

impl Target {
    pub fn launch(arguments: &Value) -> Result<Self, Failure> {
        let path =
            arguments["recording"].as_str().ok_or("give the path of a slice as \"recording\"")?;
        let process = match &arguments["process"] {
            Value::Null => None,
            Value::String(name) => Some(name.parse::<Selector>()?),
            pid => Some(pid.to_string().parse()?),
        };
        let recording =
            Reader::open(Path::new(path)).map_err(|error| format!("{path}: {error}"))?;
        let session = ScriptSession::open(&recording, process.as_ref(), CHECKPOINT_MEMORY);
        let session = session.map_err(|error| format!("{path}: {error}"))?;
        let folders = arguments["sourceMap"].as_object().into_iter().flatten();
        let folders =
            folders.filter_map(|(guest, local)| Some((guest.into(), local.as_str()?.into())));
        Ok(Self { session, folders: folders.collect(), handles: Vec::new(), sources: Vec::new() })
    }

    pub fn forget_handles(&mut self) {
        self.handles.clear();
    }

    pub fn thread(&self, arguments: &Value) -> Tid {
        arguments["threadId"].as_u64().map_or(self.session.current_thread(), |id| Tid(id as u32))
    }

    pub fn answer(&mut self, command: &str, arguments: &Value) -> Answer {
        match command {
            "setBreakpoints" => {
                let file = self.guest_path(&arguments["source"])?;
                let lines = items(&arguments["breakpoints"]).filter_map(|it| it["line"].as_u64());
                let new = lines.map(|line| Breakpoint::Line(file.clone(), line as u32));
                Ok(self.replace(|old| matches!(old, Breakpoint::Line(its, _) if *its == file), new))
            }
            "setFunctionBreakpoints" => {
                let names = items(&arguments["breakpoints"]).filter_map(|it| it["name"].as_str());
                let new = names.map(|name| Breakpoint::Function(name.into()));
                Ok(self.replace(|old| matches!(old, Breakpoint::Function(_)), new))
            }
            "setExceptionBreakpoints" => {
                let new = items(&arguments["filters"]).map(|_| Breakpoint::Exception);
                Ok(self.replace(|old| *old == Breakpoint::Exception, new))
            }
            "threads" => {
                let threads = self.session.threads().into_iter();
                let threads = threads
                    .map(|(id, name)| json!({ "id": id.0, "name": format!("{id} ({name})") }));
                Ok(json!({ "threads": threads.collect::<Value>() }))
            }
            "stackTrace" => self.stack_trace(arguments),
            "scopes" => {
                let (thread, frame) = self.frame(&arguments["frameId"])?;
                let scopes = [("Locals", Scope::Locals), ("Globals", Scope::Globals)].map(
                    |(name, scope)| {
                        let handle = self.hand_out(Handle::Scope(thread, frame.clone(), scope));
                        json!({ "name": name, "variablesReference": handle, "expensive": false })
                    },
                );
                Ok(json!({ "scopes": scopes }))
            }
            "variables" => self.variables(&arguments["variablesReference"]),
            "evaluate" => {
                let (thread, frame) = self.frame(&arguments["frameId"])?;
                let expression = arguments["expression"].as_str().unwrap_or_default();
                let (text, handle) =
                    self.describe(thread, self.session.evaluate(thread, &frame, expression)?);
                Ok(json!({ "result": text, "variablesReference": handle }))
            }
            "source" => {
                let text =
                    self.session.source(numbered(&self.sources, &arguments["sourceReference"])?)?;
                Ok(
                    json!({ "content": String::from_utf8_lossy(text.ok_or("the slice lacks this source")?) }),
                )
            }
            // The run that it was meant for has ended by now.
            "pause" => Ok(json!({})),
            _ => Err(format!("relog does not answer {command:?}").into()),
        }
    }

    fn replace(
        &mut self,
        is_old: impl Fn(&Breakpoint) -> bool,
        new: impl Iterator<Item = Breakpoint>,
    ) -> Value {
        let all = &mut self.session.breakpoints;
        let first = all.last_key_value().map_or(1, |(last, _)| last + 1);
        all.retain(|_, old| !is_old(old));
        let added = (first..).zip(new).map(|(number, breakpoint)| {
            let mut answer = json!({ "id": number, "verified": true });
            if let Breakpoint::Line(_, line) = breakpoint {
                answer["line"] = line.into();
            }
            all.insert(number, breakpoint);
            answer
        });
        json!({ "breakpoints": added.collect::<Value>() })
    }

    fn guest_path(&self, source: &Value) -> Result<String, &'static str> {
        if let Ok(file) = numbered(&self.sources, &source["sourceReference"]) {
            return Ok(file.lossy().into());
        }
        let path = Path::new(source["path"].as_str().ok_or("the source has no path")?);
        let mapped = self
            .folders
            .iter()
            .find_map(|(guest, local)| Some(guest.join(path.strip_prefix(local).ok()?)));
        Ok(mapped.as_deref().unwrap_or(path).display().to_string())
    }

    /// The editor's copy of a file if it has one, and otherwise a number for the slice's.
    fn source(&mut self, file: Text) -> Value {
        let path = PathBuf::from(&*file.lossy());
        let name = path.file_name().unwrap_or_default().display().to_string();
        let local = self
            .folders
            .iter()
            .find_map(|(guest, local)| Some(local.join(path.strip_prefix(guest).ok()?)));
        if let Some(local) = local {
            return json!({ "name": name, "path": local.display().to_string() });
        }
        let index =
            self.sources.iter().position(|known| *known == file).unwrap_or(self.sources.len());
        if index == self.sources.len() {
            self.sources.push(file);
        }
        json!({ "name": name, "path": path.display().to_string(), "sourceReference": index + 1 })
    }

    fn hand_out(&mut self, handle: Handle) -> usize {
        self.handles.push(handle);
        self.handles.len()
    }

    fn frame(&self, id: &Value) -> Result<(Tid, Frame), &'static str> {
        match numbered(&self.handles, id)? {
            Handle::Frame(thread, frame) => Ok((*thread, frame.clone())),
            _ => Err("that is no frame"),
        }
    }

    fn stack_trace(&mut self, arguments: &Value) -> Answer {
        let thread = self.thread(arguments);
        let frames = self.session.frames(thread);
        let number = |key: &str| arguments[key].as_u64().filter(|&it| it > 0).map(|it| it as usize);
        let wanted = frames.iter().skip(number("startFrame").unwrap_or(0));
        let described = wanted.take(number("levels").unwrap_or(usize::MAX)).map(|frame| {
            let name = frame.place.function.as_ref().map_or("??".into(), Text::to_string);
            let id = self.hand_out(Handle::Frame(thread, frame.clone()));
            let mut object = json!({ "id": id, "name": name, "line": frame.place.line.unwrap_or(0), "column": 1 });
            if let Some(file) = frame.place.file.clone() {
                object["source"] = self.source(file);
            }
            object
        });
        Ok(json!({ "stackFrames": described.collect::<Value>(), "totalFrames": frames.len() }))
    }

    /// A value's text, and a handle for its parts or else zero.
    fn describe(&mut self, thread: Tid, value: scripts::Value) -> (String, usize) {
        let has_parts = !self.session.parts(thread, value).0.is_empty();
        let handle = if has_parts { self.hand_out(Handle::Value(thread, value)) } else { 0 };
        (self.session.show(thread, value), handle)
    }

    fn variables(&mut self, handle: &Value) -> Answer {
        let (thread, (variables, is_cut)) = match numbered(&self.handles, handle)? {
            Handle::Scope(thread, frame, scope) => {
                (*thread, (self.session.variables(*thread, frame, *scope), false))
            }
            Handle::Value(thread, value) => (*thread, self.session.parts(*thread, *value)),
            Handle::Frame(..) => return Err("that is a frame".into()),
        };
        let described = variables.into_iter().map(|Variable { name, value }| {
            let (text, handle) = self.describe(thread, value);
            json!({ "name": name, "value": text, "variablesReference": handle })
        });
        let rest = is_cut.then(
            || json!({ "name": "...", "value": "more are not shown", "variablesReference": 0 }),
        );
        Ok(json!({ "variables": described.chain(rest).collect::<Value>() }))
    }
}
