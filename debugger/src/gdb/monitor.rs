//! The `monitor` commands.

use std::fmt::Write;

use gdbstub::target::ext::monitor_cmd::{ConsoleOutput, MonitorCmd};
use relog_replay::{Moment, Position, Seconds, Timestamp, kept_time};

use super::target::Target;
use crate::{Bookmark, Result, Usage};

const HELP: &str = "\
monitor when             the time and the position
monitor goto TIME        go to a time, such as 1.5s or 250ms
monitor goto @POSITION   go to a position, as `monitor when`, `relog strace` and `relog query` print it
monitor goto start|end   go to either end
monitor bookmark         remember this instant, under the next number
monitor bookmarks        list those
monitor restart [N]      go to one, or to where the session started
monitor forget N         remove one
monitor origin VALUE     go to what produced the byte at 0xADDRESS or in $REGISTER, as `origin` does
monitor ps               the processes that exist now; * marks the one that ran last
monitor checkpoints      how much memory the checkpoints take
monitor sync             make the next `continue` stop at once, so that gdb catches up with a goto";

/// The client's bookmarks, which are numbered from 1. One that was removed leaves its slot empty.
#[derive(Default)]
pub(super) struct Bookmarks(Vec<Option<Bookmark>>);

impl Bookmarks {
    fn add(&mut self, bookmark: Bookmark) -> String {
        self.0.push(Some(bookmark));
        format!("checkpoint {}: {}", self.0.len(), describe(bookmark.at))
    }

    fn list(&self) -> String {
        let line = |(number, slot): (usize, &Option<Bookmark>)| {
            Some(format!("checkpoint {number}: {}\n", describe(slot.as_ref()?.at)))
        };
        let lines: String = (1..).zip(&self.0).filter_map(line).collect();
        if lines.is_empty() { "there are no checkpoints".into() } else { lines }
    }

    fn slot(&mut self, number: &str) -> Result<&mut Option<Bookmark>, String> {
        let index = number.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        let slot = index.and_then(|index| self.0.get_mut(index)).filter(|slot| slot.is_some());
        slot.ok_or_else(|| format!("there is no checkpoint {number}"))
    }
}

fn describe(Timestamp { time, position }: Timestamp) -> String {
    format!("time {}s, position {position}", Seconds(time))
}

impl MonitorCmd for Target {
    fn handle_monitor_cmd(&mut self, command: &[u8], mut out: ConsoleOutput<'_>) -> Result<()> {
        let command = String::from_utf8_lossy(command);
        let answer = match command.split_whitespace().collect::<Vec<_>>()[..] {
            ["when"] => self.when(),
            ["goto", destination] => self.go_to(destination)?,
            ["bookmark"] => self.bookmarks.add(self.session.bookmark()),
            ["bookmarks"] => self.bookmarks.list(),
            ["forget", number] => self.bookmarks.slot(number).map_or_else(
                |refusal| refusal,
                |slot| {
                    *slot = None;
                    String::new()
                },
            ),
            ["restart", edge @ ("start" | "end")] => self.go_to(edge)?,
            ["restart"] => self.restart_at(None)?,
            ["restart", number] => match self.bookmarks.slot(number).map(|slot| *slot) {
                Ok(bookmark) => self.restart_at(bookmark)?,
                Err(refusal) => refusal,
            },
            ["origin", value, ..] => self.origin(value)?,
            ["ps"] => self.ps(),
            ["checkpoints"] => {
                let Usage { checkpoints, bytes, budget } = self.session.usage();
                format!("{checkpoints} checkpoints take {} of {} KiB", bytes >> 10, budget >> 10)
            }
            ["sync"] => {
                self.stop_at_once();
                String::new()
            }
            [] | ["help"] => HELP.into(),
            _ => format!("relog has no command {command:?}; it has these:\n{HELP}"),
        };
        // A packet a line, since a long table would overflow one.
        for line in answer.lines() {
            let _ = writeln!(out, "{line}");
            out.flush();
        }
        Ok(())
    }
}

impl Target {
    fn when(&self) -> String {
        describe(self.session.replay().now())
    }

    fn restart_at(&mut self, bookmark: Option<Bookmark>) -> Result<String> {
        match bookmark {
            Some(bookmark) => self.session.go_to_bookmark(bookmark)?,
            None => self.session.restart()?,
        }
        self.leave_position();
        Ok(self.when())
    }

    /// Moves, and says where to or why not.
    fn go_to(&mut self, destination: &str) -> Result<String> {
        let summary = self.session.replay().recording().summary();
        let (kept, start) = (&summary.intervals, summary.extent().start);
        match destination {
            "start" if self.session.began_late() => self.session.seek(Moment::Time(start))?,
            "start" => self.session.go_to(0)?,
            "end" => self.session.go_to(u64::MAX)?,
            _ if destination.starts_with('@') => match destination.parse() {
                Ok(position) => self.go_to_position(position)?,
                Err(refusal) => return Ok(refusal.to_string()),
            },
            _ => {
                let check = |time| kept_time(time, kept).map_err(|error| error.to_string());
                match (self.parse_time)(destination, self.session.replay().recording())
                    .and_then(check)
                {
                    Ok(time) => self.session.seek(Moment::Time(time))?,
                    Err(refusal) => return Ok(refusal),
                }
            }
        }
        self.leave_position();
        Ok(self.when())
    }

    /// A number that is no position of an original counts instructions from where its replay began.
    fn go_to_position(&mut self, position: Position) -> Result<()> {
        if self.session.is_original() && !position.suits_original() {
            self.session.go_to(position.count())
        } else {
            self.session.seek(Moment::Position(position))
        }
    }

    fn ps(&self) -> String {
        let table = self.session.replay().processes();
        let running = table.running().map(|running| running.process);
        let mut text =
            format!("  {:>7} {:>7} {:>7}  {:<16} COMMAND", "PID", "PPID", "THREADS", "NAME");
        for process in table.processes().iter().filter(|process| process.end.is_none()) {
            let mark = if running == Some(process.id) { '*' } else { ' ' };
            let (pid, parent) = (process.id.pid, process.parent.map_or(0, |parent| parent.pid));
            let words: Vec<_> = process.program.argv.iter().map(ToString::to_string).collect();
            let (threads, name, command) = (process.threads.len(), &process.name, words.join(" "));
            let _ = write!(
                text,
                "\n{mark} {pid:>7} {parent:>7} {threads:>7}  {name:<16} {command:.200}"
            );
        }
        text
    }
}
