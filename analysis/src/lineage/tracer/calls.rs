//! Bytes that a process reads, writes to a pipe or its like, prints, or gets as its arguments.
//!
//! The kernel's copy in a pipe must get other numbers than the writer's. So the writer's buffer is
//! *lent*: it has the pipe's numbers during the call, and gets its own back at the return.

use relog_introspect::io::{Direction, File, Piece};
use relog_introspect::{Change, ProcessEvent, ProcessId};
use relog_replay::{Output, Stop};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Tracer;
use crate::io::Seen;
use crate::lineage::error::Result;
use crate::lineage::graph::{Action, Crossing, Parents, Run};
use crate::lineage::numbering::parents_of;
use crate::lineage::place::Site;
use crate::lineage::traffic::{Call, CallKey, Channel, INIT, News, length_of, printed};
use crate::network::part_of;

/// The kernel moves no more in one call.
const LONGEST_CALL: u64 = 1 << 31;

#[derive(Default)]
pub(super) struct Calls {
    /// How many bytes have been read from each stream, and written to it.
    sizes: FxHashMap<(Site, Direction), u64>,
    loans: FxHashMap<CallKey, Loan>,
    /// Who last put something in each pipe without a write, as `sendfile` does.
    splicers: FxHashMap<Site, Action>,
    /// The processes that have called exec and not run since.
    launched: FxHashSet<ProcessId>,
    /// The streams that init uses.
    of_init: FxHashSet<Site>,
}

/// A write in progress.
struct Loan {
    site: Site,
    offset: u64,
    length: u64,
    pieces: Vec<Piece>,
    /// The node of its bytes, if any have numbers.
    node: Option<usize>,
}

impl Calls {
    /// The pipes through which init relays the console.
    pub fn relays(&self) -> Vec<Site> {
        let does_relay =
            [Site::Stdin, Site::Stdout, Site::Stderr].iter().any(|it| self.of_init.contains(it));
        self.of_init
            .iter()
            .filter(|site| does_relay && matches!(site, Site::Pipe(_)))
            .cloned()
            .collect()
    }

    pub fn cross_gap(&mut self) {
        self.loans.clear();
    }

    /// Counts bytes that pass one end of a stream, and returns the offset of the first.
    fn advance(&mut self, site: &Site, direction: Direction, length: u64) -> u64 {
        let size = self.sizes.entry((site.clone(), direction)).or_default();
        std::mem::replace(size, *size + length)
    }
}

impl Tracer<'_> {
    pub(super) fn see_calls(&mut self, news: &News) -> Result {
        if let Some(call) = &news.entered {
            self.enter(call)?;
        }
        match &news.returned {
            Some((call, length)) if call.direction == Direction::In => self.read(call, *length)?,
            Some((call, length)) => self.end_loan(call.key, *length)?,
            None => {}
        }
        news.uses.iter().for_each(|&file| _ = self.note_splice(file));
        match &news.seen {
            Seen::Stop(Stop::Output(output)) => self.print(output)?,
            Seen::Stop(Stop::Process(ProcessEvent { process, change: Change::Exec { .. } })) => {
                self.calls.launched.insert(*process);
            }
            Seen::Stop(Stop::Returned) => {
                let running = self.traffic.replay().running().map(|it| it.process);
                if let Some(process) = running.filter(|it| self.calls.launched.remove(it)) {
                    self.launch(process)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn is_init_running(&self) -> bool {
        self.traffic.replay().running().is_some_and(|it| it.process.pid == INIT)
    }

    fn enter(&mut self, call: &Call) -> Result {
        if let (Channel::Stream(site), true) = (&call.channel, self.is_init_running()) {
            self.calls.of_init.insert(site.clone());
        }
        match (&call.channel, call.direction) {
            (_, Direction::In)
            | (Channel::Stored(_) | Channel::Stream(Site::Stdout | Site::Stderr), _) => {}
            (Channel::Internet(endpoints, _), _) => {
                let pieces = self.traffic.pieces(&call.buffers, LONGEST_CALL);
                let mut runs = parents_of(self.shadow(), 0, &pieces);
                runs.retain(|run| run.parents != Parents::None);
                self.note_sender(endpoints, &runs);
            }
            (Channel::Stream(site), _) => self.lend(call, site.clone())?,
        }
        Ok(())
    }

    fn note_splice(&mut self, file: File) -> Option<()> {
        let kernel =
            self.traffic.kernel().filter(|it| it.watch.view().allows(file, Direction::Out))?;
        let Channel::Stream(site @ (Site::Pipe(_) | Site::NamedPipe(_))) =
            kernel.channel(file, Direction::Out)?
        else {
            return None;
        };
        let (by, thread) = self.traffic.actor()?;
        if !self.calls.loans.keys().any(|&(writer, _)| writer == thread) {
            self.calls
                .splicers
                .insert(site, Action { by, at: self.traffic.replay().now(), line: None });
        }
        Some(())
    }

    fn lend(&mut self, call: &Call, site: Site) -> Result {
        let pieces = self.traffic.pieces(&call.buffers, LONGEST_CALL);
        let length = length_of(&pieces);
        let offset = self.calls.advance(&site, Direction::Out, length);
        let runs = self.runs_for(&site, offset, &pieces);
        let node = (!runs.is_empty()).then_some(self.trace.graph.nodes.len());
        let action = self.action_on(&runs);
        self.put(site.clone(), action, runs, offset, &pieces)?.stamp(
            self.shadow(),
            offset,
            &pieces,
        );
        self.calls.loans.insert(call.key, Loan { site, offset, length, pieces, node });
        Ok(())
    }

    fn end_loan(&mut self, key: CallKey, written: u64) -> Result {
        let Some(Loan { site, offset, length, pieces, node }) = self.calls.loans.remove(&key)
        else {
            return Ok(());
        };
        // Unless another writer has come between, the stream goes on where this one got to.
        if let Some(size) = self
            .calls
            .sizes
            .get_mut(&(site, Direction::Out))
            .filter(|size| **size == offset + length)
        {
            *size = offset + written;
        }
        let Some(node) = node else { return Ok(()) };

        // Another thread may have changed the buffer. What it has not has the numbers that were lent.
        let lent = self.trace.graph.nodes[node].numbering();
        let mut former = Vec::new();
        for run in parents_of(self.shadow(), offset, &pieces) {
            let Parents::Each(first) = run.parents else { continue };
            for (bytes, number) in lent.within(&run.bytes) {
                if number == first + (bytes.start - run.bytes.start) {
                    let numbers = number..number + (bytes.end - bytes.start);
                    let graph = &self.trace.graph;
                    let offset_of = |number| graph.nodes[node].offset_of(number);
                    former.extend(graph.runs_within(&numbers).map(
                        |(_, Run { bytes, parents })| Run {
                            bytes: offset_of(bytes.start)..offset_of(bytes.end),
                            parents,
                        },
                    ));
                }
            }
        }
        self.give_back(former, offset, &pieces)?;
        self.trace.graph.cut(node, offset + written);
        Ok(())
    }

    /// Labels the bytes from `offset`, which lie in `pieces`, with the parents that `runs` have.
    fn give_back(&mut self, mut runs: Vec<Run>, offset: u64, pieces: &[Piece]) -> Result {
        let computed = runs.extract_if(.., |run| matches!(run.parents, Parents::All(_))).collect();
        let mut numbering = self.add(Crossing::Kept, None, computed)?;
        for Run { bytes, parents } in runs {
            if let Parents::Each(first) = parents {
                numbering.set(bytes, first);
                continue;
            }
            for piece in
                part_of(pieces, (bytes.start - offset) as usize..(bytes.end - offset) as usize)
            {
                self.shadow().clear(piece.at, piece.length);
            }
        }
        numbering.stamp(self.shadow(), offset, pieces);
        Ok(())
    }

    fn read(&mut self, call: &Call, length: u64) -> Result {
        let pieces = self.traffic.pieces(&call.buffers, length);
        match &call.channel {
            Channel::Internet(endpoints, Some(sequence)) => {
                self.stamp_received(endpoints, *sequence, &pieces);
            }
            Channel::Stream(site) => self.take_in(site, length, &pieces)?,
            Channel::Internet(..) | Channel::Stored(_) => {}
        }
        let mut runs = parents_of(self.shadow(), 0, &pieces);
        runs.retain(|run| run.parents != Parents::None);
        // What a file held before the recording is first seen here.
        for run in runs.iter().filter(|_| matches!(call.channel, Channel::Stored(_))) {
            if let Parents::Each(first) = run.parents
                && !self
                    .trace
                    .texts
                    .missing(&(first..first + (run.bytes.end - run.bytes.start)))
                    .is_empty()
            {
                self.keep_text(first, run.bytes.clone(), &pieces)?;
            }
        }
        let action = self.action_on(&runs);
        self.add(Crossing::Read, action, runs)?.stamp(self.shadow(), 0, &pieces);
        Ok(())
    }

    /// Numbers the bytes that were read from a stream and that nobody was seen to put there.
    fn take_in(&mut self, site: &Site, length: u64, pieces: &[Piece]) -> Result {
        let offset = self.calls.advance(site, Direction::In, length);
        // Init sets the clock from the kernel's command line, which would taint every time there is.
        let is_setting = matches!(site, Site::Device(_)) && self.is_init_running();
        if is_setting || !self.survey.shows_kernel && self.is_program(pieces) {
            return Ok(());
        }
        let (mut runs, splicer) =
            (self.runs_for(site, offset, pieces), self.calls.splicers.get(site).cloned());
        let was_written = |run: &Run| {
            let parents = run.parent_ranges().next().unwrap_or_default();
            let mut nodes = self
                .trace
                .graph
                .runs_within(&parents)
                .map(|(node, _)| &self.trace.graph.nodes[node]);
            nodes.any(|node| matches!(&node.crossing, Crossing::Put(own) if own == site))
        };
        let may_be_new = splicer.is_some() || *site == Site::Stdin;
        runs.retain(|run| run.parents == Parents::None || may_be_new && !was_written(run));
        self.put(site.clone(), splicer, runs, offset, pieces)?.stamp(self.shadow(), offset, pieces);
        // What was spliced has not been counted as written.
        let written = self.calls.sizes.entry((site.clone(), Direction::Out)).or_default();
        if matches!(site, Site::Pipe(_) | Site::NamedPipe(_)) {
            *written = (offset + length).max(*written);
        }
        Ok(())
    }

    /// Whether some bytes are the start of a program or a library.
    fn is_program(&self, pieces: &[Piece]) -> bool {
        let mut start = [0; 4];
        let ram = self.traffic.replay().cpu().ram();
        pieces.first().and_then(|piece| ram.read(piece.at, &mut start)).is_some()
            && start == *b"\x7fELF"
    }

    fn print(&mut self, output: &Output) -> Result {
        let Some((site, pieces)) = printed(output) else { return Ok(()) };
        let offset = self.calls.advance(&site, Direction::Out, output.bytes.len() as u64);
        self.forget_unknown(&pieces);
        let runs = self.runs_for(&site, offset, &pieces);
        let action = self.action_on(&runs);
        self.put(site, action, runs, offset, &pieces).map(drop)
    }

    fn launch(&mut self, process: ProcessId) -> Result {
        let Some(pieces) = self.traffic.view().and_then(|view| view.arguments()) else {
            return Ok(());
        };
        let site = Site::Arguments(process.pid);
        let offset = self.calls.advance(&site, Direction::Out, length_of(&pieces));
        // Arguments are as much a program as an input, so they are no sources.
        let mut runs = parents_of(self.shadow(), offset, &pieces);
        runs.retain(|run| run.parents != Parents::None);
        let action = self.action_on(&runs);
        self.put(site, action, runs, offset, &pieces)?.stamp(self.shadow(), offset, &pieces);
        Ok(())
    }
}
