//! Stepping and continuing by lines. Going backwards is a search forwards from each earlier checkpoint.

use relog_introspect::scripts::{EventKind, Frame, Place};
use relog_introspect::{RunningThread, Tid};
use relog_replay::{Mark, Moment, ScriptFollower, Stop, Timeline};

use super::ScriptSession;
use crate::{Error, Result, User};

/// Which way to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// As time runs.
    Forwards,
    /// Against it.
    Backwards,
}

/// How far to go, unless a breakpoint comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stride {
    /// To the thread's nearest line.
    Step,
    /// To its nearest line that is not in a deeper call.
    Next,
    /// To its nearest line in a caller.
    Finish,
    /// All the way.
    Continue,
}

/// Why a script has paused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pause {
    /// It has come as far as was asked.
    Stepped,
    /// The line has the breakpoint with this number.
    Breakpoint(usize),
    /// It raises this exception.
    Exception(String),
    /// There is nothing earlier.
    Start,
    /// This is the last line that runs.
    End,
    /// The user asked.
    Interrupted,
}

/// Where a stride began.
#[derive(Clone, Copy)]
struct Origin {
    stride: Stride,
    thread: Tid,
    depth: usize,
}

fn advance(timeline: &mut Timeline, follower: &mut ScriptFollower, limit: u64) -> Result<Stop> {
    follower.evictions().for_each(|frame| timeline.evict(frame));
    let stop = timeline.advance(limit.min(follower.limit()), follower)?;
    follower.note(timeline.replay(), &stop);
    Ok(stop)
}

/// The thread that has an event at the present stop.
fn active(timeline: &Timeline, follower: &ScriptFollower) -> Option<RunningThread> {
    timeline.replay().running().filter(|_| !follower.events().is_empty())
}

/// The frames of that thread.
fn frames(timeline: &Timeline, follower: &ScriptFollower, who: RunningThread) -> Vec<Frame> {
    let read = |it| {
        timeline.replay().with_memory(who.process, |memory| {
            relog_introspect::scripts::Interpreter::frames(it, memory, None)
        })
    };
    follower.interpreter().map(read).unwrap_or_default()
}

/// Whether a place is in one of the modules that Python has built in.
fn is_frozen(place: &Place) -> bool {
    place.file.as_ref().is_some_and(|file| file.0.starts_with(b"<frozen "))
}

/// Whether an outermost frame is part of Python's own start, which includes finding a codec.
fn is_startup(place: &Place) -> bool {
    is_frozen(place) || place.file.iter().any(|file| file.lossy().contains("/encodings/"))
}

/// Goes to the first line that runs once the interpreter has started and has compiled its script.
pub(super) fn find_start(
    timeline: &mut Timeline,
    follower: &mut ScriptFollower,
) -> Result<(Mark, RunningThread)> {
    let mut first = None;
    while advance(timeline, follower, u64::MAX)? != Stop::End {
        let Some(who) = active(timeline, follower) else { continue };
        first.get_or_insert((timeline.mark(), who));
        if is_frozen(&follower.events()[0].place) {
            continue;
        }
        let frames = frames(timeline, follower, who);
        let compiles =
            |it: &Frame| it.place.function.iter().any(|name| name.0.ends_with(b"::BEGIN"));
        if frames.last().is_some_and(|it| !is_startup(&it.place)) && !frames.iter().any(compiles) {
            return Ok((timeline.mark(), who));
        }
    }
    let (mark, who) = first.ok_or_else(|| Error::NoScript(follower.warnings()))?;
    timeline.go_to(mark)?;
    Ok((mark, who))
}

impl ScriptSession {
    /// Moves, with `thread` as the one that steps.
    pub fn go(
        &mut self,
        stride: Stride,
        direction: Direction,
        thread: Tid,
        user: &mut dyn User,
    ) -> Result<Pause> {
        let origin = Origin { stride, thread, depth: self.frames(thread).len() };
        match direction {
            Direction::Forwards => self.forwards(origin, user),
            Direction::Backwards => self.backwards(origin, user),
        }
    }

    /// Goes to a time or a position, which may be in the middle of a line. If no script runs
    /// there, it goes to the last line before.
    pub fn seek(&mut self, moment: Moment) -> Result<Pause> {
        self.timeline.seek(moment)?;
        self.thread = self.replay().processes().running().unwrap_or(self.thread);
        if self.timeline.mark() <= self.start {
            return self.arrive(self.start, self.thread, Pause::Start);
        } else if !self.frames(self.thread.thread).is_empty() {
            return Ok(Pause::Stepped);
        }
        self.backwards(
            Origin { stride: Stride::Step, thread: self.thread.thread, depth: 0 },
            &mut (),
        )
    }

    fn arrive(&mut self, mark: Mark, thread: RunningThread, pause: Pause) -> Result<Pause> {
        self.timeline.go_to(mark)?;
        self.thread = self.replay().running().unwrap_or(thread);
        Ok(pause)
    }

    /// Why to pause at the present events of `who`, if at all.
    fn reason(&self, origin: Origin, who: RunningThread) -> Option<Pause> {
        let events = self.follower.events();
        for event in events {
            let hit = self.breakpoints.iter().find(|(_, breakpoint)| breakpoint.fits(event));
            match (hit, &event.kind) {
                (Some(_), EventKind::Exception(text)) => {
                    return Some(Pause::Exception(text.clone()));
                }
                (Some((&number, _)), _) => return Some(Pause::Breakpoint(number)),
                (None, _) => {}
            }
        }
        let line = events.iter().find(|event| !matches!(event.kind, EventKind::Exception(_)))?;
        let depth = || frames(&self.timeline, &self.follower, who).len();
        let is_far_enough = || match origin.stride {
            Stride::Step => true,
            Stride::Next => depth() <= origin.depth,
            Stride::Finish => depth() < origin.depth,
            Stride::Continue => false,
        };
        (who.thread == origin.thread && !is_frozen(&line.place) && is_far_enough())
            .then_some(Pause::Stepped)
    }

    fn forwards(&mut self, origin: Origin, user: &mut dyn User) -> Result<Pause> {
        let mut last = (self.timeline.mark(), self.thread);
        self.follower.restart(self.timeline.replay());
        let pause = loop {
            let stop = advance(&mut self.timeline, &mut self.follower, u64::MAX)?;
            if let Some(who) = active(&self.timeline, &self.follower) {
                last = (self.timeline.mark(), who);
                if let Some(pause) = self.reason(origin, who) {
                    break pause;
                }
            }
            match stop {
                Stop::Output(output) => user.show(&output),
                Stop::End => break Pause::End,
                _ if user.interrupts() => break Pause::Interrupted,
                _ => {}
            }
        };
        self.arrive(last.0, last.1, pause)
    }

    fn backwards(&mut self, origin: Origin, user: &mut dyn User) -> Result<Pause> {
        let present = self.timeline.mark();
        let mut end = present;
        while end > self.start
            && let Some(start) = self.timeline.checkpoint_before(end)
        {
            self.timeline.go_to(start)?;
            self.follower.restart(self.timeline.replay());
            let mut last = None;
            while self.timeline.mark() < end {
                let limit = end.limit_from(self.timeline.mark());
                if advance(&mut self.timeline, &mut self.follower, limit)? == Stop::End {
                    break;
                } else if user.interrupts() {
                    return self.arrive(present, self.thread, Pause::Interrupted);
                }
                let mark = self.timeline.mark();
                if let Some(who) = active(&self.timeline, &self.follower)
                    && (self.start..present).contains(&mark)
                {
                    last = self.reason(origin, who).map(|pause| (mark, who, pause)).or(last);
                }
            }
            if let Some((mark, who, pause)) = last {
                return self.arrive(mark, who, pause);
            }
            end = start;
        }
        self.arrive(self.start, self.thread, Pause::Start)
    }
}
