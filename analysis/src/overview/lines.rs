//! A guest's output as lines, in bounded memory.

use std::collections::VecDeque;

use relog_introspect::{ProcessId, Text};
use relog_replay::Timestamp;
use serde::{Deserialize, Serialize};

const FIRST_LINES: usize = 2000;
const LAST_LINES: usize = 8000;
const LINE_BYTES: usize = 400;

/// Where a line was printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output, or the interactive console.
    Stdout,
    /// Standard error.
    Stderr,
    /// The kernel's messages.
    Kernel,
}

impl From<relog_replay::Stream> for Stream {
    fn from(stream: relog_replay::Stream) -> Self {
        match stream {
            relog_replay::Stream::Stdout => Self::Stdout,
            relog_replay::Stream::Stderr => Self::Stderr,
            relog_replay::Stream::Kernel => Self::Kernel,
        }
    }
}

/// A line of output, without its line break.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// Where it was printed.
    pub stream: Stream,
    /// When its first byte was.
    pub at: Timestamp,
    /// Who printed it. Only a process slice knows: a machine's output is relayed by its init.
    pub process: Option<ProcessId>,
    /// Its first bytes.
    pub text: Text,
    /// Whether it had more.
    pub is_cut: bool,
}

impl Line {
    fn extend(&mut self, bytes: &[u8]) {
        let room = LINE_BYTES.saturating_sub(self.text.0.len());
        self.text.0.extend(bytes.iter().take(room));
        self.is_cut |= bytes.len() > room;
    }
}

/// The first and the last lines of an output, in the order in which they ended.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Lines {
    /// The first.
    pub first: Vec<Line>,
    /// How many came in between.
    pub left_out: u64,
    /// The last.
    pub last: VecDeque<Line>,
    /// For each stream, the line that has not ended.
    open: [Option<Line>; 3],
    /// For each stream, its first line that ended, as an index into `first`. It may have begun in
    /// an earlier segment.
    earliest: [Option<usize>; 3],
}

impl Lines {
    /// Takes in what was printed.
    pub(super) fn print(
        &mut self,
        stream: Stream,
        at: Timestamp,
        process: Option<ProcessId>,
        bytes: &[u8],
    ) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let empty = || Line { stream, at, process, text: Text::default(), is_cut: false };
            let open = &mut self.open[stream as usize];
            open.get_or_insert_with(empty).extend(piece.strip_suffix(b"\n").unwrap_or(piece));
            if let Some(line) = open.take_if(|_| piece.ends_with(b"\n")) {
                self.push(line);
            }
        }
    }

    fn push(&mut self, line: Line) {
        let earliest = &mut self.earliest[line.stream as usize];
        // A stream's first line is always kept.
        if earliest.is_none() || self.first.len() < FIRST_LINES {
            earliest.get_or_insert(self.first.len());
            return self.first.push(line);
        }
        if self.last.len() == LAST_LINES {
            self.last.pop_front();
            self.left_out += 1;
        }
        self.last.push_back(line);
    }

    /// Adds the lines of the next segment.
    pub(super) fn append(&mut self, later: Self) {
        for (index, line) in later.first.into_iter().enumerate() {
            let is_earliest = later.earliest.contains(&Some(index));
            let line = if is_earliest { self.joined(line) } else { line };
            self.push(line);
        }
        self.left_out += later.left_out;
        later.last.into_iter().for_each(|line| self.push(line));
        for line in later.open.into_iter().flatten() {
            let stream = line.stream as usize;
            self.open[stream] = Some(self.joined(line));
        }
    }

    /// The line of which `rest` is the rest.
    fn joined(&mut self, rest: Line) -> Line {
        let Some(mut line) = self.open[rest.stream as usize].take() else { return rest };
        line.extend(&rest.text.0);
        line.is_cut |= rest.is_cut;
        line
    }

    /// Ends the lines that lack their line break.
    pub(super) fn close(&mut self) {
        std::mem::take(&mut self.open).into_iter().flatten().for_each(|line| self.push(line));
    }
}

#[cfg(test)]
mod tests {
    use relog_replay::Position;

    use super::*;

    fn printed(stream: Stream, text: &str) -> Lines {
        let mut lines = Lines::default();
        lines.print(stream, Timestamp { position: Position::START, time: 0 }, None, text.as_ref());
        lines
    }

    #[test]
    fn a_line_goes_on_across_segments_and_other_streams() {
        let mut lines = printed(Stream::Stdout, "one\ntw");
        lines.append(printed(Stream::Stderr, "error\n"));
        lines.append(printed(Stream::Stdout, "o and"));
        lines.append(printed(Stream::Stdout, " a half\nthree"));
        lines.close();
        let texts: Vec<_> = lines.first.iter().map(|line| line.text.lossy()).collect();
        assert_eq!(texts, ["one", "error", "two and a half", "three"]);
    }

    #[test]
    fn the_middle_of_a_long_output_is_counted() {
        let numbers =
            |from: usize| (from..from + 15_000).map(|n| format!("{n}\n")).collect::<String>();
        let mut lines = printed(Stream::Stdout, &numbers(0));
        lines.append(printed(Stream::Stdout, &numbers(15_000)));
        assert_eq!((lines.first.len(), lines.left_out), (FIRST_LINES, 20_000));
        assert_eq!(
            [&lines.last[0].text, &lines.last[7999].text],
            [&"22000".into(), &"29999".into()]
        );
    }
}
