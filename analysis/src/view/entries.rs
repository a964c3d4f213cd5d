//! The things that happen at one time, which the page shows in lanes and in lists.

use relog_introspect::{ProcessId, Text, signal_name};
use relog_replay::Timestamp;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::data::{keep_last, seconds};
use crate::overview::{Life, Line, Lines, Stream};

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
}
