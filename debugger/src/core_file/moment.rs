//! Bringing a replay to the moment that is to be dumped.

use std::collections::HashMap;

use relog_cpu::Unobserved;
use relog_introspect::{Change, Process, ProcessId, ProcessTable, Selector, Signal};
use relog_recording::Reader;
use relog_replay::{Moment, Position, Replay, Stop, opening_time};

use super::{Core, CoreError};

/// The process that leaves user mode at `stop`, if one does.
fn departing(replay: &Replay, stop: &Stop) -> Option<ProcessId> {
    let leaves = matches!(stop, Stop::Entering(_) | Stop::Gap(_) | Stop::End);
    replay.running().filter(|_| leaves).map(|running| running.process)
}

impl Core {
    /// The process as it was at `moment`. It is chosen among those alive then.
    pub fn at(
        recording: &Reader,
        selector: Option<&Selector>,
        moment: Moment,
    ) -> Result<Self, CoreError> {
        let replay = Replay::at(recording, moment)?;
        let time = replay.time();
        replay.require_processes()?;
        let mut alive = ProcessTable::default();
        replay.processes().catch_up(&alive).iter().for_each(|event| alive.apply(time, event));
        let process = choose(&alive, selector, |_| false)?;
        if process.threads.iter().all(|&thread| replay.registers(thread).is_none()) {
            return Err(CoreError::NeverRan(process.id.pid));
        }
        Ok(Self { process: process.id, replay, signal: None })
    }

    /// The process as it last left user mode, before the kernel tore it down. With no selector this
    /// is the only process, or the only one that crashed. `progress` is told guest times.
    pub fn at_end(
        recording: &Reader,
        selector: Option<&Selector>,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Self, CoreError> {
        let mut replay = Replay::open(recording, 0)?;
        replay.require_processes()?;
        let mut departures = HashMap::<ProcessId, Position>::new();
        let mut crashes = HashMap::<ProcessId, Signal>::new();
        loop {
            let stop = replay.run(u64::MAX, &mut Unobserved)?;
            if let Some(process) = departing(&replay, &stop) {
                departures.insert(process, replay.position());
            }
            match stop {
                Stop::End => break,
                Stop::Process(event) => match event.change {
                    Change::Signal(signal) if !signal.handled => {
                        _ = crashes.entry(event.process).or_insert(signal)
                    }
                    _ => {}
                },
                _ => progress(replay.time()),
            }
        }
        let process =
            choose(replay.processes(), selector, |process| crashes.contains_key(&process.id))?.id;
        let last = *departures.get(&process).ok_or(CoreError::NeverRan(process.pid))?;
        drop(replay);

        let from = opening_time(recording, Moment::Position(last))?;
        let mut replay = Replay::open(recording, from)?;
        loop {
            let stop = replay.run(u64::MAX, &mut Unobserved)?;
            if departing(&replay, &stop) == Some(process) && replay.position() == last {
                return Ok(Self { replay, process, signal: crashes.remove(&process) });
            } else if matches!(stop, Stop::End) {
                return Err(CoreError::NeverRan(process.pid));
            }
            progress(replay.time());
        }
    }
}

fn choose<'a>(
    table: &'a ProcessTable,
    selector: Option<&Selector>,
    crashed: impl Fn(&Process) -> bool,
) -> Result<&'a Process, CoreError> {
    let all = table.processes();
    let crashed: Vec<&Process> = all.iter().filter(|process| crashed(process)).collect();
    match (selector, all, &crashed[..]) {
        (Some(selector), ..) => Ok(table.select_one(selector)?),
        (None, [only], _) | (None, _, &[only]) => Ok(only),
        (None, ..) => Err(CoreError::Unchosen(all.len())),
    }
}
