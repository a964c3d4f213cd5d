//! Bringing a replay to the moment that is to be dumped.

use std::collections::HashMap;

use relog_cpu::Unobserved;
use relog_introspect::{Change, Process, ProcessId, ProcessTable, Selector, Signal};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};

use super::{Core, CoreError};

/// A stop at which a process leaves user mode. Unlike a count, it is the same wherever a replay
/// starts.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Departure {
    time: u64,
    /// How many of the process's departures came before it at the same time.
    repeat: u64,
}

/// The last departure of each process.
#[derive(Default)]
struct Departures(HashMap<ProcessId, Departure>);

impl Departures {
    fn note(&mut self, replay: &Replay, stop: &Stop) {
        if let (Stop::Entering(_) | Stop::Gap(_) | Stop::End, Some(running)) =
            (stop, replay.running())
        {
            let time = replay.time();
            let earlier = self.0.get(&running.process).filter(|last| last.time == time);
            let repeat = earlier.map_or(0, |last| last.repeat + 1);
            self.0.insert(running.process, Departure { time, repeat });
        }
    }
}

impl Core {
    /// The process as it was at a guest time. It is chosen among those alive then.
    pub fn at(
        recording: &Reader,
        selector: Option<&Selector>,
        time: u64,
    ) -> Result<Self, CoreError> {
        let replay = Replay::at(recording, time)?;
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
        let (mut departures, mut crashes) = (Departures::default(), HashMap::<_, Signal>::new());
        loop {
            let stop = replay.run(u64::MAX, &mut Unobserved)?;
            departures.note(&replay, &stop);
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
        let last = *departures.0.get(&process).ok_or(CoreError::NeverRan(process.pid))?;
        drop(replay);

        let mut replay = Replay::open(recording, last.time.saturating_sub(1))?;
        let mut departures = Departures::default();
        loop {
            let stop = replay.run(u64::MAX, &mut Unobserved)?;
            departures.note(&replay, &stop);
            if departures.0.get(&process) == Some(&last) {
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
