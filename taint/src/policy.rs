//! How far taint spreads.

use std::fmt;
use std::str::FromStr;

use iced_x86::{Mnemonic, Register};
use relog_cpu::VirtAddr;

use super::choice::{Choices, Content, Program};
use super::effect::{Effect, Link, Source};
use super::{CellSpan, Grade, Label, Shadow};

/// Which dependencies carry taint. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Linkage {
    /// Copies of tainted bytes.
    Copy,
    /// What is computed from them.
    Data,
    /// What is looked up by them, as in encoding to hex or base64, and what is decided by counts of
    /// their values, as a compressor's codes are.
    #[default]
    Index,
    /// What a program writes after a branch on them, until the paths meet.
    Control,
}

impl fmt::Display for Linkage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Copy => "copy",
            Self::Data => "data",
            Self::Index => "index",
            Self::Control => "control",
        })
    }
}

impl FromStr for Linkage {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Copy, Self::Data, Self::Index, Self::Control]
            .into_iter()
            .find(|linkage| linkage.to_string() == text)
            .ok_or("the linkages are copy, data, index and control")
    }
}

/// How far taint spreads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Which dependencies carry taint.
    pub linkage: Linkage,
    /// Whether lengths and addresses that depend on tainted bytes stay tainted.
    ///
    /// If they do, one `malloc` of a secret's length taints the heap's pointers, and through them
    /// all that the program goes on to do. If not, only a pointer that a tainted byte chose
    /// keeps its taint for long.
    pub follow_addresses: bool,
}

impl Policy {
    /// The widest entry of a table of digits or an S-box.
    const NARROW: u8 = 4;

    /// What a byte with this label passes on through this link.
    fn carry(self, label: Label, link: Link) -> Label {
        let Some(grade) = label.grade() else { return label };
        let grade = match link {
            Link::Copy | Link::Immediate | Link::Shuffle => Some(grade),
            _ if grade == Grade::Ingredient || self.linkage == Linkage::Copy => None,
            Link::Lookup { .. } if self.linkage == Linkage::Data => None,
            _ if self.follow_addresses => Some(Grade::Derived),
            Link::Lanes | Link::Mix => Some(grade.min(Grade::Derived)),
            Link::Search => Some(Grade::Position),
            // Wide loads at a tainted offset are how `memcpy` ends and how `malloc` walks its heap.
            Link::Lookup { width, read_only } => {
                let widest = if grade == Grade::Position { Self::NARROW } else { 8 };
                (width <= widest || read_only && label.spreads()).then_some(Grade::Derived)
            }
        };
        grade.map_or(Label::CLEAN, |grade| label.with_grade(grade))
    }
}

/// Moves labels as one effect moved bytes.
pub(crate) struct Propagation<'a> {
    pub policy: Policy,
    pub effect: &'a Effect,
    pub program: Program<'a>,
    pub choices: &'a mut Choices,
    /// The label of the branches that decided that the instruction would run.
    pub control: Label,
}

impl Propagation<'_> {
    /// Returns whether it made a new position. `new` is a buffer.
    pub fn apply(self, shadow: &mut Shadow, new: &mut Vec<Label>) -> bool {
        new.clear();
        let (mut positions, mut through) = (false, None);
        let mut carry = |label: Label, link| {
            let carried = self.carry(label, link);
            if carried.choice() != label.choice() && carried.choice().is_some() {
                through = label.choice();
            }
            positions |=
                carried.grade() == Some(Grade::Position) && label.grade() > carried.grade();
            carried
        };
        let (mut shared, mut all): (&[Source], _) = (&[], self.control);
        for (to, sources) in self.effect.assignments() {
            if !std::ptr::eq(shared, sources) {
                let whole = sources.iter().filter(|source| !source.link.is_bytewise());
                let carried = whole.map(|source| carry(shadow.join_all(source.from), source.link));
                (shared, all) =
                    (sources, carried.fold(self.control, |all, it| shadow.join(all, it)));
            }
            let start = new.len();
            new.resize(start + to.length(), all);
            for source in sources.iter().filter(|source| source.link.is_bytewise()) {
                for (labels, offset) in
                    shadow.halves(source.from).iter().zip([0, source.from.split()])
                {
                    for (new, &label) in new[start..].iter_mut().skip(offset).zip(*labels) {
                        if label.is_tainted() {
                            *new = shadow.join(*new, carry(label, source.link));
                        }
                    }
                }
            }
        }

        let mut rest = &mut new[..];
        for (to, sources) in self.effect.assignments() {
            let labels;
            (labels, rest) = rest.split_at_mut(to.length());
            for same in labels.chunk_by_mut(|a, b| a == b).filter(|same| same[0].is_tainted()) {
                let settled = self.settle(same[0], to, sources);
                positions |= settled != same[0] && settled.grade() == Some(Grade::Position);
                same.fill(settled);
            }
            shadow.write(to, labels);
        }
        let next = self.choices.next().number;
        if new.iter().filter_map(|label| label.choice()).any(|choice| choice.number == next) {
            self.choices.advance(shadow, through.map(|choice| (choice, self.address())));
        }
        positions
    }

    /// That of the instruction.
    fn address(&self) -> VirtAddr {
        VirtAddr(self.effect.instruction.map_or(0, |instruction| instruction.ip()))
    }

    fn carry(&self, label: Label, link: Link) -> Label {
        let Some(choice) = label.choice() else {
            let carried = self.policy.carry(label, link);
            let is_tally = carried.is_tainted() && self.makes_tally(label, link);
            return if is_tally { carried.as_tally() } else { carried };
        };
        let position = label.with_grade(Grade::Position);
        match (link, self.effect.load) {
            (Link::Lookup { .. }, Some(load)) => match self.program.content(load) {
                Content::Data => label.with_grade(Grade::Derived),
                Content::Pointer => {
                    let next = self.choices.next_through(choice, self.address());
                    next.map_or(position, |it| label.with_choice(it))
                }
                Content::Count => position,
                Content::Shared => Label::CLEAN,
            },
            (Link::Search, _) => position,
            _ => label,
        }
    }

    /// A tally begins where a tainted index picks a counter, and lasts through copies and comparisons.
    fn makes_tally(&self, label: Label, link: Link) -> bool {
        use Mnemonic::{Add, Cmp, Inc, Test};
        let Some(instruction) = &self.effect.instruction else { return false };
        let counts = || match instruction.mnemonic() {
            Inc => true,
            Add => instruction.try_immediate(1).is_ok_and(|step| step == 1),
            _ => false,
        };
        match link {
            Link::Lookup { .. } => {
                label.spreads() && instruction.memory_index() != Register::None && counts()
            }
            Link::Copy | Link::Shuffle => label.is_tally(),
            _ => label.is_tally() && matches!(instruction.mnemonic(), Cmp | Test),
        }
    }

    /// What becomes of a label in the place that it is written to.
    fn settle(&self, label: Label, to: CellSpan, sources: &[Source]) -> Label {
        let is_in =
            |registers: u16| to.whole_gpr().is_some_and(|index| registers >> index & 1 != 0);
        let is_pointer = is_in(self.effect.user_pointers);
        let is_moved = || sources.iter().any(|it| matches!(it.link, Link::Copy | Link::Shuffle));
        let position =
            if to.is_register() { label.with_grade(Grade::Position) } else { Label::CLEAN };
        match label.grade() {
            Some(Grade::Derived)
                if is_in(self.effect.addresses) && !self.policy.follow_addresses =>
            {
                // The kernel lays out a program's arguments by their lengths, and chooses nothing.
                let is_programs = is_pointer && self.program.cpu.system().is_user();
                let chooses = is_programs && self.policy.linkage >= Linkage::Index;
                if chooses { label.with_choice(self.choices.next()) } else { position }
            }
            Some(Grade::Chosen) if !is_pointer && !is_moved() => position,
            Some(Grade::Position) => position,
            _ => label,
        }
    }
}
