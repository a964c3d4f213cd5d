//! Turns the graph into places and steps.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use rangemap::RangeSet;
use relog_introspect::Text;
use relog_replay::Position;

use super::graph::{Action, Crossing, Node, Parents, Run, parts_in};
use super::numbering::Numbering;
use super::place::Site;
use super::tracer::Trace;
use super::traffic::INIT;
use super::{Query, Way};
use crate::io::Unseen;

/// The answer to a question.
#[derive(Clone, Debug)]
pub struct Lineage {
    /// The bytes in question.
    pub asked: Part,
    /// All other bytes that the flow reaches, by place, in the order in which they got there.
    pub places: Vec<Part>,
    /// How they got there, oldest first.
    pub steps: Vec<Step>,
    /// The gaps at which a trail may have stopped.
    pub gaps: Vec<Gap>,
    /// What else the recording does not show.
    pub unseen: Unseen,
}

/// Some bytes of one place.
#[derive(Clone, Debug)]
pub struct Part {
    /// The place. Besides those that can be asked about there are `pipe:`, `socket:`, `device:`,
    /// `descriptor:` and `arguments:`.
    pub place: Text,
    /// A connection's other end, or that a file is gone.
    pub about: Option<String>,
    /// The bytes, in order.
    pub bytes: Vec<Bytes>,
}

/// Bytes that follow each other.
#[derive(Clone, Debug)]
pub struct Bytes {
    /// Their offsets.
    pub range: Range<u64>,
    /// Up to [`Self::QUOTED`] of the first, as far as the recording holds them.
    pub start: Text,
}

impl Bytes {
    /// How many bytes of a range are kept to be shown.
    pub const QUOTED: u64 = 48;
}

/// All that one process has moved or computed from one place to another.
#[derive(Clone, Debug)]
pub struct Step {
    /// The bytes that it used. Without any, it made them itself, as far as can be told.
    pub from: Option<Part>,
    /// The bytes that came of them.
    pub to: Part,
    /// The first system call to read them, unless they were mapped or moved within the kernel.
    pub read: Option<Action>,
    /// Their first writing. For a packet within the guest, that is its sending.
    pub write: Action,
    /// Forwards, the offsets of those bytes in question that have come this way.
    pub carries: Vec<Range<u64>>,
}

/// Something that the recording leaves out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    /// The guest times. It is empty where redaction has cut instructions.
    pub times: Range<u64>,
    /// The position at which it lies.
    pub at: Position,
}

/// Some bytes of one site.
#[derive(Default)]
struct Extent {
    offsets: Numbering,
    numbers: RangeSet<u64>,
}

impl Extent {
    fn add(&mut self, node: &Node, numbers: Range<u64>) {
        self.offsets.set(node.offset_of(numbers.start)..node.offset_of(numbers.end), numbers.start);
        self.numbers.insert(numbers);
    }
}

/// What tells steps apart: the sites that they lead from and to, and the pids that read and wrote.
type StepKey<'a> = (Option<&'a Site>, &'a Site, Option<u32>, u32);

struct Draft<'a> {
    /// The index of the first node that it leads to.
    order: usize,
    from: Extent,
    to: Extent,
    read: Option<&'a Action>,
    write: &'a Action,
}

/// Bytes that have been put in a site, on their way back to the site before.
#[derive(Clone)]
struct Trail<'a> {
    to: Range<u64>,
    /// Whether each of them goes with one byte of those that the trail has come to.
    is_bytewise: bool,
    read: Option<&'a Action>,
    write: Option<&'a Action>,
}

struct Teller<'a> {
    trace: &'a Trace,
    way: Way,
    /// The numbers of all the bytes that the flow reaches.
    flow: RangeSet<u64>,
    drafts: BTreeMap<StepKey<'a>, Draft<'a>>,
}

impl Lineage {
    pub(super) fn new(trace: &Trace, query: &Query) -> io::Result<Self> {
        let flow = match query.way {
            Way::Backwards => trace.graph.ancestors(&trace.asked, None),
            Way::Forwards => trace.graph.descendants(&trace.asked),
        };
        let mut teller =
            Teller { trace, way: query.way, flow: flow.clone(), drafts: BTreeMap::new() };
        let (mut asked, mut places) = (Extent::default(), BTreeMap::new());
        for numbers in flow.iter() {
            for (index, run) in trace.graph.runs_within(numbers) {
                let node = &trace.graph.nodes[index];
                let Some(site) = teller.site(node) else { continue };
                parts_in(&trace.asked, &run.bytes).for_each(|numbers| asked.add(node, numbers));
                for numbers in trace.asked.gaps(&run.bytes) {
                    places.entry(site).or_insert((index, Extent::default())).1.add(node, numbers);
                }
                teller.trace_back(index, site, run);
            }
        }

        let mut places: Vec<_> = places.into_iter().collect();
        places.sort_by_key(|(_, (order, _))| *order);
        let start = teller
            .bytes(&asked)?
            .into_iter()
            .next()
            .filter(|it| it.range.start == trace.asked_bytes.start);
        let bytes = Bytes {
            range: trace.asked_bytes.clone(),
            start: start.map(|it| it.start).unwrap_or_default(),
        };
        Ok(Self {
            asked: Part { place: query.place.name.clone(), about: None, bytes: vec![bytes] },
            places: places
                .iter()
                .map(|(site, (_, extent))| teller.part(site, extent))
                .collect::<io::Result<_>>()?,
            steps: teller.steps()?,
            gaps: teller.gaps(),
            unseen: trace.unseen.clone(),
        })
    }
}

impl<'a> Teller<'a> {
    /// The site of a node, if it is one to tell of.
    fn site(&self, node: &'a Node) -> Option<&'a Site> {
        match &node.crossing {
            Crossing::Put(site) if !self.trace.relays.contains(site) => Some(site),
            _ => None,
        }
    }

    /// Adds the steps that lead to a run of the node with this index.
    fn trace_back(&mut self, index: usize, site: &'a Site, run: Run) {
        let graph = &self.trace.graph;
        let write = graph.nodes[index].action.as_ref();
        let mut pending =
            vec![(Trail { to: run.bytes.clone(), is_bytewise: true, read: None, write }, run)];
        while let Some((trail, run)) = pending.pop() {
            if run.parents == Parents::None && self.way == Way::Backwards {
                self.add(index, site, &trail, None);
            }
            let is_bytewise = trail.is_bytewise && matches!(run.parents, Parents::Each(_));
            for parents in run.parent_ranges() {
                for numbers in parts_in(&self.flow, &parents).collect::<Vec<_>>() {
                    for (older, run) in graph.runs_within(&numbers) {
                        let mut trail = Trail { is_bytewise, ..trail.clone() };
                        if is_bytewise {
                            let child = |parent: u64| parent - parents.start + trail.to.start;
                            trail.to = child(run.bytes.start)..child(run.bytes.end);
                        }
                        let node = &graph.nodes[older];
                        match self.site(node) {
                            Some(from) => {
                                self.add(index, site, &trail, Some((from, node, run.bytes)))
                            }
                            None => pending.push((trail.through(node), run)),
                        }
                    }
                }
            }
        }
    }

    fn add(
        &mut self,
        index: usize,
        site: &'a Site,
        trail: &Trail<'a>,
        from: Option<(&'a Site, &'a Node, Range<u64>)>,
    ) {
        let sender = from.as_ref().and_then(|(_, node, _)| node.action.as_ref());
        let Some(write) = trail.write.or(sender) else { return };
        let key =
            (from.as_ref().map(|it| it.0), site, trail.read.map(|it| it.by.pid), write.by.pid);
        let draft = self.drafts.entry(key).or_insert_with(|| {
            let (from, to) = Default::default();
            Draft { order: index, from, to, read: trail.read, write }
        });
        draft.to.add(&self.trace.graph.nodes[index], trail.to.clone());
        if let Some((_, node, numbers)) = from {
            draft.from.add(node, numbers);
        }
    }

    fn steps(&self) -> io::Result<Vec<Step>> {
        let mut drafts: Vec<_> = self.drafts.iter().collect();
        drafts
            .sort_by_key(|(_, draft)| (draft.order, draft.from.numbers.first().map(|it| it.start)));
        let step = |(&(from, to, ..), draft): (&StepKey, &Draft)| {
            Ok(Step {
                from: from.map(|site| self.part(site, &draft.from)).transpose()?,
                to: self.part(to, &draft.to)?,
                read: draft.read.cloned(),
                write: draft.write.clone(),
                carries: self.carried_by(&draft.from.numbers),
            })
        };
        drafts.into_iter().map(step).collect()
    }

    /// Forwards, the offsets of the bytes in question that some others were made from.
    fn carried_by(&self, numbers: &RangeSet<u64>) -> Vec<Range<u64>> {
        if self.way == Way::Backwards {
            return Vec::new();
        }
        let (graph, mut offsets) = (&self.trace.graph, RangeSet::new());
        for numbers in graph.ancestors(numbers, Some(&self.flow)).intersection(&self.trace.asked) {
            for (index, Run { bytes, .. }) in graph.runs_within(&numbers) {
                let node = &graph.nodes[index];
                offsets.insert(node.offset_of(bytes.start)..node.offset_of(bytes.end));
            }
        }
        offsets.into_iter().collect()
    }

    fn part(&self, site: &Site, extent: &Extent) -> io::Result<Part> {
        let name = &self.trace.names[site];
        Ok(Part {
            place: name.place.clone(),
            about: name.about.clone(),
            bytes: self.bytes(extent)?,
        })
    }

    fn bytes(&self, extent: &Extent) -> io::Result<Vec<Bytes>> {
        let mut all: Vec<Bytes> = Vec::new();
        for (range, first) in extent.offsets.within(&(0..u64::MAX)) {
            if all.last().is_none_or(|last| last.range.end != range.start) {
                all.push(Bytes { range: range.start..range.start, start: Text::default() });
            }
            let last = all.last_mut().expect("there is one now");
            let quoted = last.start.0.len() as u64;
            if quoted == last.range.end - last.range.start {
                let more = (range.end - range.start).min(Bytes::QUOTED - quoted);
                last.start.0.extend(self.trace.texts.prefix(&(first..first + more))?);
            }
            last.range.end = range.end;
        }
        Ok(all)
    }

    /// Forwards, the gaps after the first of the bytes in question. Backwards, those before the last
    /// byte that has no parents and did not come from outside.
    fn gaps(&self) -> Vec<Gap> {
        let graph = &self.trace.graph;
        let runs = |numbers: &'a Range<u64>| graph.runs_within(numbers);
        let nodes_before = match self.way {
            Way::Forwards => {
                let first = self.trace.asked.iter().flat_map(runs).next();
                first.map_or(0, |(index, _)| index + 1)..usize::MAX
            }
            Way::Backwards if self.trace.asked.is_empty() => 0..usize::MAX,
            Way::Backwards => {
                let is_end = |(index, run): &(usize, Run)| {
                    let is_outside = matches!(
                        graph.nodes[*index].crossing,
                        Crossing::Put(Site::Received(_) | Site::Stdin)
                    );
                    run.parents == Parents::None && !is_outside
                };
                let ends =
                    self.flow.iter().flat_map(|numbers| graph.runs_within(numbers)).filter(is_end);
                0..ends.map(|(index, _)| index + 1).max().unwrap_or(0)
            }
        };
        let gaps = self.trace.gaps.iter().filter(|(_, nodes)| nodes_before.contains(nodes));
        gaps.map(|(gap, _)| gap.clone()).collect()
    }
}

impl<'a> Trail<'a> {
    /// The trail beyond a node that is no site to tell of.
    fn through(self, node: &'a Node) -> Self {
        let action = node.action.as_ref();
        match node.crossing {
            Crossing::Read => Self { read: self.read.or(action), ..self },
            // Whoever has written to init's pipe is the one who has printed.
            Crossing::Put(_) if self.read.is_some_and(|read| read.by.pid == INIT) => {
                Self { read: None, write: action.or(self.write), ..self }
            }
            Crossing::Put(_) | Crossing::Kept => self,
        }
    }
}
