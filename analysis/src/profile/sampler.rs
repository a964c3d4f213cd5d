//! Samples one segment.

use std::ops::Range;

use relog_cpu::bits::vector;
use relog_cpu::{Exception, Trap, Unobserved, gpr};
use relog_introspect::{Change, ProcessEvent, ProcessId, Text, Tid};
use relog_recording::Reader;
use relog_replay::{Replay, Result, Stop, segment};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use syscalls::x86_64::Sysno;

use super::scales::{Sample, Scales};
use super::stacks::Stacks;
use super::{Code, Profile, Sampling};
use crate::segments::{Analysis, Question};

/// So many samples are wanted if the guest runs an instruction in each nanosecond.
const SAMPLES: u64 = 20_000;
/// The bounds on the mean number of instructions between two samples.
const PERIODS: Range<u64> = 1000..200_000;

/// Whether a part lists its samples, besides their sums.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Order {
    Kept,
    Dropped,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sampler {
    sampling: Sampling,
    order: Order,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    pub profile: Profile,
    pub samples: Vec<Sample>,
}

impl Sampler {
    pub(super) fn new(sampling: &Sampling, order: Order) -> Self {
        Self { sampling: sampling.clone(), order }
    }

    fn period(&self) -> u64 {
        let Range { start, end } = self.sampling.times;
        (end.saturating_sub(start) / SAMPLES).clamp(PERIODS.start, PERIODS.end)
    }
}

impl Analysis for Sampler {
    type Part = Part;
    type Player = (Replay, Stacks);

    fn question(&self) -> Option<Question> {
        Some(Question::Profile(self.clone()))
    }

    fn segments(&self, recording: &Reader) -> Range<usize> {
        let Range { start, end } = self.sampling.times;
        segment::at_time(recording, start.saturating_sub(1))..segment::at_time(recording, end) + 1
    }

    fn open(&self, recording: &Reader, segment: usize) -> Result<(Self::Player, usize)> {
        let (replay, opened) = Replay::open_segment(recording, segment)?;
        Ok(((replay, Stacks::new(recording, self.sampling.sysroot.clone())), opened))
    }

    fn reopen(&self, _: &Reader, (replay, _): &mut Self::Player, segment: usize) -> Option<usize> {
        replay.reopen_segment(segment)
    }

    fn play(
        &self,
        (replay, stacks): &mut Self::Player,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Part, Option<usize>)> {
        let mut pass = Pass::new(&self.sampling, replay, stacks);
        // A fixed period could keep step with a loop. The seed is the same in every replay.
        let (period, mut random) = (self.period(), fastrand::Rng::with_seed(replay.time()));
        let mut after = |replay: &Replay| replay.count() + period / 2 + random.u64(..period);
        let mut due = after(replay);
        let next = loop {
            match replay.run(due, &mut Unobserved) {
                Ok(Stop::End) => break replay.next_segment(),
                Ok(_) if replay.now().has_reached(self.sampling.range.end) => break None,
                Ok(Stop::Limit) => {
                    pass.sample(replay);
                    due = after(replay);
                    progress(replay.time());
                }
                Ok(Stop::Entering(trap)) => pass.enter(replay, trap),
                Ok(Stop::Process(event)) => pass.follow(replay, &event),
                Ok(_) => {}
                Err(error) => {
                    pass.profile.divergences.push(error.to_string());
                    replay.recover(error)?;
                }
            }
        };

        let Pass { mut profile, scales, .. } = pass;
        let mut samples = scales.finish(period);
        samples.iter().for_each(|sample| profile.tree.charge(sample.stack, sample.weight));
        profile.warnings.extend(stacks.take_warnings());
        if self.order == Order::Dropped {
            samples = Vec::new();
        }
        Ok((Part { profile, samples }, next))
    }
}

struct Pass<'a> {
    sampling: &'a Sampling,
    stacks: &'a mut Stacks,
    profile: Profile,
    scales: Scales,
    /// How each thread last entered the kernel, and its rax then.
    entries: FxHashMap<Tid, (Trap, u64)>,
}

/// Whose work a sample is.
enum Owner {
    Thread(ProcessId, Tid),
    Kernel(Tid, Text),
}

impl<'a> Pass<'a> {
    fn new(sampling: &'a Sampling, replay: &Replay, stacks: &'a mut Stacks) -> Self {
        let (profile, mut scales, entries): (_, Scales, _) = Default::default();
        for process in replay.processes().processes() {
            scales.reset(process.id, Some(process.cpu_time));
        }
        Self { sampling, stacks, profile, scales, entries }
    }

    fn enter(&mut self, replay: &Replay, trap: Trap) {
        if let Some(running) = replay.running() {
            self.entries.insert(running.thread, (trap, replay.cpu().registers().gpr[gpr::RAX]));
        }
    }

    fn follow(&mut self, replay: &Replay, &ProcessEvent { process, ref change }: &ProcessEvent) {
        match *change {
            // A process that was found after a gap has used time that no sample stands for.
            Change::Started { since, .. } => {
                self.scales.reset(process, since.map_or(Some(0), |_| None))
            }
            Change::CpuTime(total) if self.has_begun(replay) => self.scales.charge(process, total),
            Change::CpuTime(total) => self.scales.reset(process, Some(total)),
            Change::ThreadExited(thread) => _ = self.entries.remove(&thread),
            _ => {}
        }
    }

    fn has_begun(&self, replay: &Replay) -> bool {
        replay.now().has_reached(self.sampling.range.start)
    }

    fn owner(&self, replay: &Replay) -> Owner {
        let (table, kernel) = (replay.processes(), || Owner::Kernel(Tid(0), "kernel".into()));
        let last = table.running().map(|it| Owner::Thread(it.process, it.thread));
        if replay.cpu().system().is_user() {
            return last.unwrap_or_else(kernel);
        }
        match self.stacks.current_task(replay) {
            Some(task) if table.get(task.process).is_some() => {
                Owner::Thread(task.process, task.thread)
            }
            Some(task) if !task.name.0.is_empty() => Owner::Kernel(task.thread, task.name),
            // An excerpt may lack the bytes that tell.
            _ => kernel(),
        }
    }

    fn sample(&mut self, replay: &Replay) {
        let (process, thread, name) = match self.owner(replay) {
            Owner::Thread(id, thread) => {
                let name = replay.processes().get(id).map(|process| process.name.to_string());
                (Some(id), thread, name.unwrap_or_default())
            }
            Owner::Kernel(thread, name) => (None, thread, format!("[{name}]")),
        };
        let wanted = self.sampling.processes.as_ref();
        let is_wanted = wanted.is_none_or(|wanted| process.is_some_and(|id| wanted.contains(&id)));
        if !is_wanted || !self.has_begun(replay) {
            return;
        }

        let mut frames = process.map_or_else(Vec::new, |id| self.stacks.user(replay, id, thread));
        if !replay.cpu().system().is_user() {
            let entry = self.entries.get(&thread).filter(|_| process.is_some());
            frames.extend(entry.map(|&(trap, rax)| (Code::Kernel, entry_name(trap, rax))));
            frames.push((Code::Kernel, self.stacks.kernel(replay.cpu().registers().rip)));
        }
        let tree = &mut self.profile.tree;
        let root = tree.child(None, Code::Process, name);
        let call = |caller, (code, name)| tree.child(Some(caller), code, name);
        let stack = frames.into_iter().fold(root, call);
        let pid = process.map_or(0, |id| id.pid);
        self.scales.add(process, Sample { time: replay.time(), pid, thread, stack, weight: 0 });
    }
}

fn entry_name(trap: Trap, rax: u64) -> String {
    match trap {
        Trap::Syscall => match Sysno::new(rax as usize) {
            Some(call) => format!("sys_{}", call.name()),
            None => "[system call]".into(),
        },
        Trap::Exception(Exception { vector: vector::PAGE_FAULT, .. }) => "[page fault]".into(),
        Trap::Exception(_) | Trap::Software { .. } | Trap::Descriptor => "[exception]".into(),
        Trap::Interrupt(_) | Trap::Switch(_) => "[interrupt]".into(),
    }
}
