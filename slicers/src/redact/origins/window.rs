//! Steps through the instructions before a write, and walks them backwards.

use relog_cpu::Unobserved;
use relog_recording::Level;
use relog_replay::{Injected, Stop};
use relog_taint_engine::{Cell, CellSpan, Grade, Label, Link, NextStep, Source, Stepper};
use rustc_hash::FxHashMap;

use super::bit_fields::{BitFields, BitUse};
use super::characters::{Characters, Executed};
use super::history::History;
use super::{Aim, Origins, Seed, WINDOW, Wanted};
use crate::error::Error;
use crate::stages::ProgressSink;

/// The most instructions that are held at once, when windows overlap.
const LONGEST: u64 = 100_000;

/// What changed the machine on its way to a count.
enum Change {
    Instruction(Executed),
    /// `rdrand`, or a device's register.
    Supplied(Executed),
    Memory(Injected),
    Registers,
}

/// What a byte is to the secret.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It is the secret's byte, or was copied to it.
    Secret,
    /// It went into the computation of the secret's byte, in this window.
    Operand,
    /// It was copied to such an operand. What it was computed from is not followed.
    Ingredient,
}

/// Follows each wanted byte back through its window. Returns those that are older.
pub(super) fn walk(
    history: &mut History,
    mut wanted: Vec<Wanted>,
    origins: &mut Origins,
    characters: &mut Characters,
    progress: &mut dyn ProgressSink,
) -> Result<Vec<Wanted>, Error> {
    let mut older = Vec::new();
    if wanted.is_empty() {
        return Ok(older);
    }
    wanted.sort_by_key(|each| each.byte.count);
    let first = history.start();
    let (mut stepper, mut next) = (Stepper::default(), NextStep::Instruction);
    let mut rest = &wanted[..];
    while let Some(head) = rest.first() {
        let overlap = |[a, b]: &[Wanted; 2]| {
            let (distance, length) = (b.byte.count - a.byte.count, b.byte.count - head.byte.count);
            distance <= b.reach && (distance == 0 || length < LONGEST)
        };
        let group;
        (group, rest) =
            rest.split_at(1 + rest.array_windows().take_while(|pair| overlap(pair)).count());
        let starts = group.iter().map(|each| each.byte.count.saturating_sub(each.reach));
        let earliest = starts.min().unwrap_or(0);
        let stretch = history.stretch_of(earliest);
        let is_first = group.len() + rest.len() == wanted.len();
        if is_first || history.stretches[stretch].start > history.replay.count() {
            history.rewind(stretch);
            next = NextStep::Instruction;
        }
        let replay = &mut history.replay;
        let start = earliest.max(replay.count());
        let end = group[group.len() - 1].byte.count;

        let (mut changes, mut bit_fields) = (Vec::new(), BitFields::default());
        loop {
            let count = replay.count();
            let stepping = (start..end).contains(&count);
            stepper.begin(replay.cpu(), if stepping { next } else { NextStep::Absence });
            let registers = replay.cpu().registers().gpr;
            let stop = match stepping {
                true => replay.step(&mut Unobserved)?,
                false => replay.run(if count < start { start } else { end }, &mut Unobserved)?,
            };
            let now = replay.count();
            next = next.after(replay, &stop, now != count);
            if let Some(effect) =
                stepper.end(replay.cpu(), replay.processes().last_running()).filter(|_| stepping)
            {
                let change = if matches!(stop, Stop::Supplied(..)) {
                    Change::Supplied
                } else {
                    Change::Instruction
                };
                let step = Executed::new(effect, bit_fields.pass(effect), registers, replay.cpu());
                changes.push((now, change(step)));
            }
            if now > start {
                changes.extend(replay.injected().iter().map(|each| (now, Change::Memory(*each))));
                if stop == Stop::Stitched
                    || stop == Stop::Returned && replay.level() == Level::Process
                {
                    changes.push((now, Change::Registers));
                }
            }
            progress.advance(replay.time());
            if stop == Stop::End || stop == Stop::Limit && now >= end {
                break;
            }
        }

        // A byte can rest in a register for long, where only stepping finds its last write.
        let reach = group.iter().map(|each| 4 * each.reach).fold(0, u64::max).min(LONGEST);
        let mut walk = Walk { live: FxHashMap::default(), origins, characters };
        let mut group = group.iter().rev().peekable();
        for (count, change) in changes.iter().rev() {
            while let Some(each) = group.next_if(|each| each.byte.count >= *count) {
                walk.enter(each);
            }
            walk.undo(*count, change);
        }
        group.for_each(|each| walk.enter(each));
        let mut left = Vec::new();
        for (cell, (role, label)) in std::mem::take(&mut walk.live) {
            let byte = Seed { count: start, cell, label };
            match (role, cell.address()) {
                (Role::Operand | Role::Ingredient, None) => {}
                _ if start == first => origins.seed(byte, 0),
                _ => left.push(Wanted::new(byte, Aim::Origin)),
            }
        }
        left.extend(characters.leave(start).into_iter().filter(|_| start > first));
        older.extend(left.into_iter().map(|each| match each.byte.cell.address() {
            Some(_) => each,
            None => Wanted { reach, ..each },
        }));
    }
    Ok(older)
}

/// The bytes that matter at some point of a backward walk.
struct Walk<'a> {
    live: FxHashMap<Cell, (Role, Label)>,
    origins: &'a mut Origins,
    characters: &'a mut Characters,
}

impl Walk<'_> {
    fn enter(&mut self, wanted: &Wanted) {
        let Seed { cell, label, .. } = wanted.byte;
        match wanted.aim {
            Aim::Origin if label.spreads() => self.follow(cell, Role::Secret, label),
            Aim::Origin => self.follow(cell, Role::Ingredient, label),
            Aim::Clue(lookup, clue) => self.characters.enter(cell, lookup, clue),
            Aim::Age(_) => {}
        }
    }

    fn follow(&mut self, cell: Cell, role: Role, label: Label) {
        if role == Role::Secret {
            self.live.insert(cell, (role, label));
        } else {
            self.live.entry(cell).or_insert((role, label.with_grade(Grade::Ingredient)));
        }
    }

    fn undo(&mut self, count: u64, change: &Change) {
        let from_outside = |cell: &Cell| match change {
            Change::Memory(injected) => cell.is_in(injected),
            _ => cell.address().is_none(),
        };
        match change {
            Change::Instruction(step) => self.undo_step(count, step, false),
            Change::Supplied(step) => self.undo_step(count, step, true),
            Change::Memory(_) | Change::Registers => {
                let source = |cell: Cell| match (change, cell.address()) {
                    (Change::Memory(Injected { copied_from: Some(from), phys, .. }), Some(at)) => {
                        Some(Cell::memory(*from + (at.0 - phys.0)))
                    }
                    _ => None,
                };
                // A pointer that comes back from a gap or from the kernel is most likely the same.
                self.characters.undo_injection(from_outside, |cell| source(cell).unwrap_or(cell));
                let taken: Vec<_> = self.live.extract_if(|cell, _| from_outside(cell)).collect();
                for (cell, (role, label)) in taken {
                    match (source(cell), change) {
                        (Some(from), _) => self.follow(from, role, label),
                        (None, Change::Registers) if role != Role::Secret => {}
                        (None, _) => self.origins.seed(Seed { count, cell, label }, 0),
                    }
                }
            }
        }
    }

    fn undo_step(&mut self, count: u64, step: &Executed, supplied: bool) {
        let (effect, choosers) = (&step.effect, self.characters.undo(count, step));
        let mut written = Vec::new();
        for (to, sources) in effect.assignments().rev() {
            for (index, cell) in to.cells().enumerate() {
                written.extend(self.live.remove(&cell).map(|live| (to, index, sources, live)));
            }
        }
        for (to, index, sources, (role, label)) in written {
            let seed = Seed { count, cell: to.cell(index), label };
            let is_address = to.whole_gpr().is_some_and(|gpr| effect.addresses >> gpr & 1 != 0)
                && step.bit_use != BitUse::Makes;
            let computed = sources.iter().any(|source| match source.link {
                Link::Lanes | Link::Mix | Link::Search => true,
                link => is_table(link),
            });
            if role == Role::Secret && step.bit_use == BitUse::LooksUp {
                // It may also be a ring buffer, so what it loaded is followed as well.
                self.origins.seed(seed, WINDOW);
                self.follow_index(sources, label);
            }
            let copied = sources.iter().find(|source| source.link == Link::Copy);
            if let Some(source) = copied.filter(|_| role == Role::Secret)
                && self.characters.adopt(count, step, source.from.cell(index), label)
                && !computed
            {
                self.origins.seed(seed, 1);
                continue;
            }
            if role == Role::Secret && computed {
                self.origins.seed(seed, WINDOW);
            } else if supplied || !to.is_register() {
                self.origins.seed(seed, 1);
            }
            match role {
                Role::Secret if !computed => self.follow_copy(sources, index, label),
                _ if is_address || supplied => {}
                Role::Ingredient if computed => {}
                Role::Ingredient => self.follow_operands(sources, index, role, label),
                Role::Secret | Role::Operand => {
                    self.follow_operands(sources, index, Role::Operand, label)
                }
            }
        }
        for (cell, label) in choosers {
            if !self.characters.adopt(count, step, cell, label) {
                self.follow(cell, Role::Secret, label);
            }
        }
    }

    fn follow_copy(&mut self, sources: &[Source], index: usize, label: Label) {
        for source in sources {
            let role = match source.link {
                // One byte at a computed address may be a digit from a table in variable memory.
                Link::Lookup { width: 1, .. } => Role::Operand,
                Link::Lookup { .. } => continue,
                _ => Role::Secret,
            };
            read_for(source, index).cells().for_each(|cell| self.follow(cell, role, label));
        }
    }

    fn follow_index(&mut self, sources: &[Source], label: Label) {
        for source in sources.iter().filter(|source| matches!(source.link, Link::Lookup { .. })) {
            source.from.cells().for_each(|cell| self.follow(cell, Role::Operand, label));
        }
    }

    /// Of a load from a constant table it is the index that matters; of any other, the data.
    fn follow_operands(&mut self, sources: &[Source], index: usize, role: Role, label: Label) {
        let from_table = sources.iter().any(|source| is_table(source.link));
        for source in sources {
            let matters = match source.link {
                Link::Immediate => false,
                Link::Lookup { .. } => from_table,
                _ => source.from.is_register() || !from_table,
            };
            if matters {
                read_for(source, index).cells().for_each(|cell| self.follow(cell, role, label));
            }
        }
    }
}

fn is_table(link: Link) -> bool {
    matches!(link, Link::Lookup { width: ..=4, read_only: true })
}

/// The bytes of a source that the written byte at `index` depends on.
fn read_for(source: &Source, index: usize) -> CellSpan {
    if source.link.is_bytewise() { source.from.part(index, 1) } else { source.from }
}
