//! The things that happen at one time, which the page shows in lanes and in lists.

use relog_introspect::{ProcessId, Text, signal_name};
use relog_replay::Timestamp;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::data::{keep_last, seconds, shortened};
use crate::files::{FileChange, FileEvent};
use crate::io::Actor;
use crate::network::Connection;
use crate::overview::{Life, Line, Lines, Stream};

const PATH_CHARS: usize = 300;

#[derive(Serialize)]
pub(super) struct Entry {
    time: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    end: Option<f64>,
    position: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    process: Option<usize>,
    kind: String,
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
}

/// The processes that have had each pid, oldest first.
pub(super) struct Pids<'a>(FxHashMap<u32, Vec<&'a Life>>);

impl<'a> Pids<'a> {
    pub fn new(lives: &'a [Life]) -> Self {
        let mut pids: FxHashMap<_, Vec<_>> = FxHashMap::default();
        lives.iter().for_each(|life| pids.entry(life.id.pid).or_default().push(life));
        Self(pids)
    }

    /// The process that did something at `time`. A connection may be older than its process.
    fn find(&self, actor: &Actor, time: u64) -> Option<ProcessId> {
        let mut lives = self.0.get(&actor.pid)?.iter();
        Some(lives.find(|life| life.end.is_none_or(|end| end.time >= time))?.id)
    }
}

/// Makes the entries of each kind, in order of time.
pub(super) struct Entries<'a> {
    /// Where each process is among those of the page.
    pub index: &'a FxHashMap<ProcessId, usize>,
    pub most: usize,
    pub omissions: &'a mut Vec<String>,
}

impl Entries<'_> {
    fn entry(&self, at: Timestamp, process: Option<ProcessId>, kind: &str, text: String) -> Entry {
        Entry {
            time: seconds(at.time),
            end: None,
            position: at.position.to_string(),
            process: process.and_then(|id| self.index.get(&id).copied()),
            kind: kind.into(),
            text,
            note: None,
        }
    }

    pub fn lines(&mut self, lines: &Lines) -> Vec<Entry> {
        let mut all: Vec<&Line> = lines.first.iter().chain(&lines.last).collect();
        all.sort_by_key(|line| line.at.position);
        let kept = keep_last(all, self.most, "lines of output", self.omissions);
        if lines.left_out > 0 {
            self.omissions.push(format!(
                "{} lines from the middle of the output are left out. relog replay prints them all.",
                lines.left_out
            ));
        }
        let cut = kept.iter().filter(|line| line.is_cut).count();
        if cut > 0 {
            self.omissions.push(format!("{cut} long lines of output are cut."));
        }
        let entry = |line: &Line| {
            let kind = match line.stream {
                Stream::Stdout => "stdout",
                Stream::Stderr => "stderr",
                Stream::Kernel => "kernel",
            };
            let bytes = line.text.0.strip_suffix(b"\r").unwrap_or(&line.text.0);
            let columns =
                bytes.split(|&byte| byte == b'\t').map(|column| Text(column.into()).to_string());
            let text =
                columns.collect::<Vec<_>>().join("\t") + if line.is_cut { "…" } else { "" };
            self.entry(line.at, line.process, kind, text)
        };
        kept.into_iter().map(entry).collect()
    }

    pub fn signals(&mut self, lives: &[&Life]) -> Vec<Entry> {
        let earlier: u64 = lives.iter().map(|life| life.earlier_signals).sum();
        if earlier > 0 {
            self.omissions.push(format!(
                "{earlier} early signals of processes that got many are left out. relog strace lists them all."
            ));
        }
        let of_each = lives.iter().map(|life| life.signals.iter().map(|signal| (life.id, signal)));
        let mut all: Vec<_> = of_each.flatten().collect();
        all.sort_by_key(|(_, (at, _))| at.position);
        let kept = keep_last(all, self.most, "signals", self.omissions);
        let entries = kept.into_iter().map(|(process, &(at, signal))| {
            let place = signal.address.map(|address| format!(" at {address:#x}"));
            let text =
                format!("{}{}", signal_name(signal.number.into()), place.unwrap_or_default());
            let note = format!(
                "{} in thread {}",
                if signal.handled { "handled" } else { "fatal" },
                signal.thread
            );
            Entry { note: Some(note), ..self.entry(at, Some(process), "signal", text) }
        });
        entries.collect()
    }

    pub fn files(&mut self, events: &[FileEvent], pids: &Pids) -> Vec<Entry> {
        let kept =
            keep_last(events.iter().collect(), self.most, "changes to files", self.omissions);
        let short = |path: &Text| shortened(path.to_string(), PATH_CHARS);
        let entry = |FileEvent { path, change, at, by }: &FileEvent| {
            let note = match change {
                FileChange::Write(bytes) => Some(format!("bytes {bytes:?}")),
                FileChange::Truncate(size) => Some(format!("to {size} bytes")),
                FileChange::Rename(from) => Some(format!("from {}", short(from))),
                FileChange::Create | FileChange::Delete => None,
            };
            Entry { note, ..self.entry(*at, pids.find(by, at.time), change.name(), short(path)) }
        };
        kept.into_iter().map(entry).collect()
    }

    pub fn connections(&mut self, all: &[Connection], pids: &Pids) -> Vec<Entry> {
        let kept = keep_last(all.iter().collect(), self.most, "connections", self.omissions);
        let entry = |connection: &Connection| {
            let Connection { id, endpoints, owner, start, end, received, sent, .. } = connection;
            let process = owner.as_ref().and_then(|owner| pids.find(owner, start.time));
            let text = format!("{} ↔ {}", endpoints.local, endpoints.remote);
            Entry {
                end: end.map(|end| seconds(end.time)),
                note: Some(format!("id {id}, {received} bytes received, {sent} sent")),
                ..self.entry(*start, process, &endpoints.protocol.to_string(), text)
            }
        };
        kept.into_iter().map(entry).collect()
    }
}
