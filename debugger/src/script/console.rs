//! The commands of `relog debug --script`.

use relog_introspect::scripts::{Frame, Variable};
use relog_introspect::{Text, Tid};
use relog_replay::{Moment, Seconds};

use super::{Breakpoint, Direction, Pause, Scope, ScriptSession, Stride};
use crate::{ParseTime, User};

const HELP: &str = "\
step, next, finish, continue     run forwards (s, n, fin, c)
reverse-step, reverse-next, ...  the same backwards (rs, rn, rfin, rc)
break [FILE:]LINE | FUNCTION     pause there (b); alone, list the breakpoints
catch                            pause where an exception is raised
delete [NUMBER]                  remove one breakpoint, or all
backtrace, up, down, frame N     show the stack (bt), or choose a frame
threads, thread ID               list the threads, or choose one
locals, globals, print NAME      show variables, or one such as a.b[0] or $h{key} (p)
list                             show the source around the line (l)
when, goto TIME | @POSITION      say or change the instant
quit                             end the session (q)";
/// How many lines `list` shows on either side.
const CONTEXT: u32 = 5;

type Answer = Result<String, Box<dyn std::error::Error>>;

/// A session, and the frame that the user has chosen.
pub struct Console {
    session: ScriptSession,
    parse_time: ParseTime,
    thread: Tid,
    frame: usize,
    breakpoints_made: usize,
}

impl Console {
    /// Starts at the innermost frame of the paused thread.
    pub fn new(session: ScriptSession, parse_time: ParseTime) -> Self {
        let thread = session.current_thread();
        Self { session, parse_time, thread, frame: 0, breakpoints_made: 0 }
    }

    /// Carries out a line of input, and returns the answer, in which the guest's text is escaped.
    pub fn execute(&mut self, input: &str, user: &mut dyn User) -> Answer {
        let (command, argument) = input.trim().split_once(' ').unwrap_or((input.trim(), ""));
        let number =
            || argument.trim().parse::<usize>().map_err(|_| format!("{command} takes a number"));
        match (command, argument.trim()) {
            ("help" | "h", _) => Ok(HELP.into()),
            ("break" | "b", "") => Ok(lines(self.session.breakpoints.iter().map(describe))),
            ("break" | "b", place) => self.add(self.parse_breakpoint(place)?),
            ("catch", _) => self.add(Breakpoint::Exception),
            ("delete", "") => {
                Ok(format!("deleted {}", std::mem::take(&mut self.session.breakpoints).len()))
            }
            ("delete", _) => {
                let removed = self.session.breakpoints.remove(&number()?);
                Ok(removed.map(|_| "deleted 1".to_owned()).ok_or("there is no such breakpoint")?)
            }
            ("backtrace" | "bt", _) => {
                let frames = self.session.frames(self.thread).into_iter().enumerate();
                Ok(lines(frames.map(|(index, frame)| format!("#{index} {}", frame.place))))
            }
            ("up", _) => self.choose(self.thread, self.frame + 1),
            ("down", _) => self.choose(self.thread, self.frame.wrapping_sub(1)),
            ("frame", "") => self.show_place(),
            ("frame", _) => self.choose(self.thread, number()?),
            ("threads", _) => Ok(lines(self.session.threads().into_iter().map(|(id, name)| {
                let place = self.session.frames(id).first().map(|it| it.place.to_string());
                let marker = if id == self.thread { '*' } else { ' ' };
                format!("{marker} {id} ({name}) {}", place.unwrap_or_default())
            }))),
            ("thread", _) => self.choose(Tid(number()?.try_into()?), 0),
            ("locals", _) => self.show_variables(Scope::Locals),
            ("globals", _) => self.show_variables(Scope::Globals),
            ("print" | "p", expression) => {
                let value = self.session.evaluate(self.thread, &self.chosen()?, expression)?;
                Ok(self.session.show(self.thread, value))
            }
            ("list" | "l", _) => {
                Ok(self.source_lines(CONTEXT)?.ok_or("the slice lacks this source")?)
            }
            ("when", _) => {
                let now = self.session.replay().now();
                Ok(format!("{} at {}", now.position, Seconds(now.time)))
            }
            ("goto", moment) => {
                let moment = match moment.starts_with('@') {
                    true => Moment::Position(moment.parse()?),
                    false => {
                        Moment::Time((self.parse_time)(moment, self.session.replay().recording())?)
                    }
                };
                let pause = self.session.seek(moment)?;
                self.report(pause)
            }
            _ => {
                let motion = parse_motion(command);
                let (stride, direction) =
                    motion.ok_or(format!("{command:?} is no command; try help"))?;
                let pause = self.session.go(stride, direction, self.thread, user)?;
                self.report(pause)
            }
        }
    }

    fn chosen(&self) -> Result<Frame, &'static str> {
        self.session.frames(self.thread).into_iter().nth(self.frame).ok_or("no script runs here")
    }

    fn choose(&mut self, thread: Tid, frame: usize) -> Answer {
        if frame >= self.session.frames(thread).len() {
            return Err("there is no such frame of a script".into());
        }
        (self.thread, self.frame) = (thread, frame);
        self.show_place()
    }

    fn parse_breakpoint(&self, place: &str) -> Result<Breakpoint, &'static str> {
        let (file, line) = place.rsplit_once(':').unwrap_or(("", place));
        Ok(match (file, line.parse()) {
            ("", Ok(line)) => {
                let file = self.chosen()?.place.file.ok_or("name the file, as in app.py:12")?;
                Breakpoint::Line(file.lossy().into(), line)
            }
            (_, Ok(line)) => Breakpoint::Line(file.into(), line),
            (_, Err(_)) => Breakpoint::Function(place.into()),
        })
    }

    fn add(&mut self, breakpoint: Breakpoint) -> Answer {
        self.breakpoints_made += 1;
        let answer = describe((&self.breakpoints_made, &breakpoint));
        self.session.breakpoints.insert(self.breakpoints_made, breakpoint);
        Ok(answer)
    }

    fn report(&mut self, pause: Pause) -> Answer {
        (self.thread, self.frame) = (self.session.current_thread(), 0);
        let reason = match pause {
            Pause::Stepped => String::new(),
            Pause::Breakpoint(number) => format!("breakpoint {number}, "),
            Pause::Exception(text) => format!("{text}, in "),
            Pause::Start => "the first line, ".into(),
            Pause::End => "the last line, ".into(),
            Pause::Interrupted => "interrupted, ".into(),
        };
        Ok(reason + &self.show_place()?)
    }

    fn show_place(&self) -> Answer {
        Ok(lines([self.chosen()?.place.to_string()].into_iter().chain(self.source_lines(0)?)))
    }

    fn show_variables(&self, scope: Scope) -> Answer {
        let variables = self.session.variables(self.thread, &self.chosen()?, scope);
        let show = |Variable { name, value }| {
            format!("{name} = {}", self.session.show(self.thread, value))
        };
        Ok(lines(variables.into_iter().map(show)))
    }

    /// The chosen frame's line and some around it, if the slice has them.
    fn source_lines(&self, context: u32) -> Result<Option<String>, Box<dyn std::error::Error>> {
        let place = self.chosen()?.place;
        let Some((file, line)) = place.file.zip(place.line) else { return Ok(None) };
        let Some(source) = self.session.source(&file)? else { return Ok(None) };
        let near = (1u32..)
            .zip(source.split(|&byte| byte == b'\n'))
            .filter(|(at, _)| at.abs_diff(line) <= context);
        Ok(Some(lines(near.map(|(at, text)| {
            // Escaping would double the script's own backslashes.
            let parts = text.trim_ascii_end().split(|&byte| byte == b'\\');
            let escaped = parts.map(|part| Text(part.into()).to_string().replace("\\t", "\t"));
            let marker = if at == line { '>' } else { ' ' };
            format!("{marker}{at:5}  {}", escaped.collect::<Vec<_>>().join("\\"))
        }))))
    }
}

fn lines(all: impl Iterator<Item = String>) -> String {
    all.collect::<Vec<_>>().join("\n")
}

fn describe((number, breakpoint): (&usize, &Breakpoint)) -> String {
    match breakpoint {
        Breakpoint::Line(file, line) => {
            format!("breakpoint {number} at {}:{line}", Text::from(file.as_str()))
        }
        Breakpoint::Function(name) => format!("breakpoint {number} in {name}"),
        Breakpoint::Exception => format!("breakpoint {number} at exceptions"),
    }
}

fn parse_motion(command: &str) -> Option<(Stride, Direction)> {
    let reversed = command.strip_prefix("reverse-").or(command.strip_prefix('r'));
    let stride = match reversed.unwrap_or(command) {
        "step" | "s" => Stride::Step,
        "next" | "n" => Stride::Next,
        "finish" | "fin" => Stride::Finish,
        "continue" | "c" => Stride::Continue,
        _ => return None,
    };
    Some((stride, if reversed.is_some() { Direction::Backwards } else { Direction::Forwards }))
}
