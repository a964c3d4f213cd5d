//! Replays forwards and recognises whatever a debugger would stop for.

use std::ops::Range;

use relog_cpu::{PhysAddr, VirtAddr, gpr};
use relog_introspect::{Change, Mapping, ProcessEvent, Tid};
use relog_replay::{Mark, Stop};

use super::watch::WatchpointObserver;
use super::{Reason, Session, is_long};
use crate::Result;

/// Something to stop for, which has just happened.
pub(super) struct Hit {
    pub reason: Reason,
    /// The thread that did it, if it is one of the debugged process.
    pub thread: Option<Tid>,
    /// Where a run backwards stops for it.
    pub before: Mark,
}

/// One run forwards.
pub(super) struct Scan {
    watcher: WatchpointObserver,
    /// Where the debugged process has programs and libraries.
    code: Vec<Range<u64>>,
    /// Whether `code` has changed since the process last ran.
    loaded: bool,
    /// The gap that has been crossed, until the next interval is ready to run.
    gap: Option<Range<u64>>,
}

fn is_code(mapping: &Mapping) -> bool {
    mapping.rights.execute && mapping.is_file()
}

impl Scan {
    /// Starts at the session's position. `space` is the address space of its watchpoints.
    pub fn new(session: &mut Session, space: PhysAddr) -> Self {
        // A condition reads the memory of the vCPU that has come to it.
        session.viewpoint = None;
        let watcher =
            WatchpointObserver::new(&session.watchpoints, session.focus.is_none().then_some(space));
        let gap = session.visits().gap.clone().filter(is_long);
        let mut scan = Self { watcher, code: Self::code(session), loaded: false, gap };
        session.timeline.set_breakpoints(session.breakpoints.iter().copied());
        scan.locate(session);
        scan
    }

    fn code(session: &Session) -> Vec<Range<u64>> {
        let mappings = session.process().into_iter().flat_map(|process| process.mappings.values());
        mappings.filter(|mapping| is_code(mapping)).map(|mapping| mapping.range.clone()).collect()
    }

    fn locate(&mut self, session: &Session) {
        if let Some(tables) = session.page_tables() {
            self.watcher.locate(session.replay().cpu().ram(), tables);
        }
    }

    /// Replays to the next stop, which is at `limit` at the latest.
    pub fn next(&mut self, session: &mut Session, limit: u64) -> Result<(Stop, Option<Hit>)> {
        let from = session.timeline.mark();
        let limit = if self.watcher.passing { limit.min(from.count + 1) } else { limit };
        let stop = session.timeline.advance(limit, &mut self.watcher)?;
        let watched =
            if self.watcher.is_empty() { None } else { self.watched(session, &stop, from) };
        let other = self.other(session, &stop);
        Ok((stop, watched.or(other)))
    }

    /// A watchpoint that was hit on the way from `from`.
    fn watched(&mut self, session: &Session, stop: &Stop, from: Mark) -> Option<Hit> {
        let now = session.timeline.mark();
        let moved = now.count > from.count;
        let touched = self.watcher.touched.take().filter(|_| self.watcher.passing && moved);
        // The observer cannot stop the delivery of a trap, so that runs by itself too.
        self.watcher.passing =
            matches!(stop, Stop::Stopped | Stop::Entering(_)) || self.watcher.passing && !moved;
        if !matches!(stop, Stop::Limit | Stop::Stopped | Stop::Entering(_)) {
            self.locate(session);
        }
        let last_instruction = Mark::before(now.count.saturating_sub(1));
        let (watchpoint, before) = match touched {
            Some(watchpoint) => (watchpoint, last_instruction),
            None => {
                let after_gap = session.visits().after_gap;
                let watchpoint = self.watcher.written(session.replay().injected(), after_gap)?;
                (watchpoint, session.last_seen().map_or(last_instruction, |(at, _)| at))
            }
        };
        Some(Hit { reason: Reason::Watchpoint(watchpoint), thread: session.running(), before })
    }

    /// The fork or other system call that has just returned, if it is one to stop for.
    fn returned(session: &Session) -> Option<Reason> {
        let departure = session.visits().departures.get(&session.running()?)?;
        let (call, result) = (departure.call?, session.replay().cpu().registers().gpr[gpr::RAX]);
        let pid = || u32::try_from(result).ok().filter(|&pid| pid != 0);
        let child = departure.child.map(|child| child.pid).or_else(pid);
        match child.filter(|_| departure.is_fork && session.stops_at_forks) {
            Some(child) => Some(Reason::Forked(child)),
            None => session.system_calls.contains(call).then_some(Reason::CallReturn(call)),
        }
    }

    /// Anything else that `stop` means.
    fn other(&mut self, session: &Session, stop: &Stop) -> Option<Hit> {
        let now = session.timeline.mark();
        let here = |reason, thread| Some(Hit { reason, thread, before: now });
        match stop {
            Stop::Breakpoint => {
                let (thread, rip) = (session.running()?, session.replay().cpu().registers().rip);
                let condition = session.conditions.get(&VirtAddr(rip));
                here(Reason::Breakpoint, Some(thread))
                    .filter(|_| condition.is_none_or(|holds| holds(session, thread)))
            }
            Stop::Entering(_) => {
                let thread = session.running()?;
                let call = session.visits().departures.get(&thread)?.call?;
                here(Reason::CallEntry(call), Some(thread))
                    .filter(|_| session.system_calls.contains(call))
            }
            Stop::Gap(gap) => {
                self.gap = Some(gap.clone()).filter(is_long);
                None
            }
            Stop::Stitched if session.focus.is_none() => here(Reason::Gap(self.gap.take()?), None),
            Stop::Returned => {
                let loaded = self.loaded && session.running().is_some();
                if loaded {
                    self.loaded = false;
                }
                if let Some(gap) = self.gap.take() {
                    return here(Reason::Gap(gap), None);
                }
                if let Some(reason) = Self::returned(session) {
                    return here(reason, session.running());
                }
                let (before, _) = session.last_seen().filter(|_| loaded)?;
                Some(Hit { reason: Reason::Loaded, thread: None, before })
            }
            Stop::Process(ProcessEvent { process, change }) if session.focus == Some(*process) => {
                match change {
                    Change::Signal(it) => return here(Reason::Signal(it.number), Some(it.thread)),
                    Change::Exec { .. } => self.loaded = true,
                    Change::Mappings { range, mappings } => {
                        let replaced = self.code.iter().any(|code| range.contains(&code.start));
                        if replaced || mappings.iter().any(is_code) {
                            let old = std::mem::replace(&mut self.code, Self::code(session));
                            self.loaded |= old != self.code;
                        }
                    }
                    _ => {}
                }
                None
            }
            _ => None,
        }
    }
}
