//! Saves a flight recorder's window as OUT.1, OUT.2 and so on: on request, and after incidents.

use std::{
    path::{Path, PathBuf},
    sync::{
        Mutex, PoisonError,
        mpsc::{self, Receiver},
    },
    time::{Duration, Instant},
};

use relog_introspect::{Incident, IncidentKind, IncidentWatch, Profile, Symbols};
use relog_recording::Header;
use relog_vmm::{
    Machine,
    log::{Hold, Saver, WindowEnd},
};

use crate::{
    error::{About, Error, Result},
    output::OutputArgs,
    text::seconds,
};

/// A window goes on for this many nanoseconds after its incident, so that it has the process's end.
const AFTERMATH: u64 = 500_000_000;
/// So many incidents can be saved in a row. After that, one more in each `REFILL`.
const BURST: u32 = 5;
const REFILL: Duration = Duration::from_secs(600);

/// A value of `--save-on`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Trigger {
    /// A fault or abort ends a process
    Crash,
    /// The kernel kills a process for lack of memory
    Oom,
    /// The kernel panics
    Panic,
}

/// Prepares to watch the kernel of `header`, or says why that cannot be done.
pub fn incident_watch(header: &Header, triggers: &[Trigger]) -> Result<IncidentWatch> {
    let kind = |trigger: &Trigger| match trigger {
        Trigger::Crash => IncidentKind::Crash,
        Trigger::Oom => IncidentKind::OutOfMemory,
        Trigger::Panic => IncidentKind::Panic,
    };
    let kinds: Vec<_> = triggers.iter().map(kind).collect();
    let symbols = Symbols::decode(&header.kernel_symbols);
    Profile::decode(&header.kernel_profile)
        .and_then(|profile| IncidentWatch::new(profile, &symbols, &kinds))
        .map_err(|error| Error::usage(format_args!("--save-on cannot watch this guest: {error}")))
}

/// An incident on its way from the vCPU's thread.
pub struct Report {
    incident: Incident,
    time: u64,
    /// An earlier save may take longer than the window.
    _hold: Hold,
}

pub struct Windows<'a> {
    saver: Saver,
    output: &'a Path,
    /// The folder in which they are written first.
    drafts: &'a Path,
    /// The last number that was tried.
    number: Mutex<u64>,
}

impl<'a> Windows<'a> {
    pub fn new(saver: Saver, output: &'a Path, drafts: &'a Path) -> Self {
        Self { saver, output, drafts, number: Mutex::new(0) }
    }

    /// Makes `machine` report incidents, until it ends.
    pub fn watch(&self, machine: &mut Machine, watch: IncidentWatch) -> Receiver<Report> {
        let ((sender, reports), saver) = (mpsc::channel(), self.saver.clone());
        machine.set_breakpoints(
            watch.breakpoints(),
            Box::new(move |cpu, time| {
                if let Some(incident) = watch.incident(cpu.ram(), cpu.registers()) {
                    _ = sender.send(Report { incident, time, _hold: saver.hold() });
                }
            }),
        );
        reports
    }

    pub fn save_now(&self) {
        match self.save(WindowEnd::Present) {
            Ok((path, _)) => eprintln!("relog: saved {}", path.display()),
            Err(error) => tracing::error!("{}", error.message.unwrap_or_default()),
        }
    }

    /// Saves a window for each incident, as far as the allowance goes, and names them all.
    pub fn save_incidents(&self, reports: Receiver<Report>) {
        let mut allowance = Allowance { spent_until: Instant::now() };
        let mut saved: Option<(PathBuf, u64)> = None;
        let mut last = None;
        for report in reports {
            // An interrupt at the breakpoint makes the kernel come to it again.
            if last.replace(report.incident.clone()).is_some_and(|last| last == report.incident) {
                continue;
            }
            let what = format!("{} at {:.6}s", report.incident, seconds(report.time));
            if let Some((path, _)) = saved.as_ref().filter(|(_, end)| report.time < *end) {
                eprintln!("relog: also in {}: {what}", path.display());
            } else if let Err(wait) = allowance.take(Instant::now()) {
                tracing::warn!(
                    "not saved: {what}; after so many saves, the next is allowed in {} s",
                    wait.as_secs()
                );
            } else {
                match self.save(WindowEnd::At(report.time + AFTERMATH)) {
                    Ok(new) => eprintln!("relog: saved {}: {what}", saved.insert(new).0.display()),
                    Err(error) => {
                        tracing::error!("not saved: {what}; {}", error.message.unwrap_or_default());
                    }
                }
            }
        }
    }

    /// Saves under the next number that no file has. Returns the file, and the time at its end.
    fn save(&self, end: WindowEnd) -> Result<(PathBuf, u64)> {
        let mut number = self.number.lock().unwrap_or_else(PoisonError::into_inner);
        let path = loop {
            *number += 1;
            let path = self.output.with_added_extension(number.to_string());
            if path.symlink_metadata().is_err() {
                break path;
            }
        };
        let output = OutputArgs { path: path.clone(), force: false };
        let draft = output.create_unguarded_in(self.drafts, &[])?;
        let end = self.saver.save(&draft.file()?, end).about(&path)?;
        draft.commit().map(|()| (path, end))
    }
}

/// Keeps a process that crashes in a loop from filling the disk.
struct Allowance {
    /// Each save moves this on by `REFILL`, and it may be `BURST` of those ahead of the present.
    spent_until: Instant,
}

impl Allowance {
    /// Takes one save, or says how long it is until the next.
    fn take(&mut self, now: Instant) -> std::result::Result<(), Duration> {
        let spent_until = self.spent_until.max(now) + REFILL;
        match spent_until.saturating_duration_since(now + BURST * REFILL) {
            Duration::ZERO => self.spent_until = spent_until,
            wait => return Err(wait),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_in_every_second_of_an_hour_is_saved_ten_times() {
        let start = Instant::now();
        let mut allowance = Allowance { spent_until: start };
        let allowed = |&second: &u64| allowance.take(start + Duration::from_secs(second)).is_ok();
        let saved: Vec<_> = (0..3600).filter(allowed).collect();
        assert_eq!(saved, [0, 1, 2, 3, 4, 600, 1200, 1800, 2400, 3000]);
    }
}
