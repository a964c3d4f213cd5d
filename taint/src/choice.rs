//! Pointers that a secret chose.
//!
//! # The idea
//!
//! An interpreter turns a character into the address of a cached object, keeps that address in a
//! list, and later reads the character back through it. So an address in a program that is computed
//! from a secret byte, or looked up by one, is a *choice*. It keeps its taint in memory, and taints
//! what is loaded through it.
//!
//! Left at that, one choice would taint the whole heap. Three rules contain it:
//!
//! - What the chosen object shares with its neighbours, such as its type, says nothing of the choice.
//! - A choice is followed through [`DEEPEST`] further pointers, as from a bucket to its entry's text.
//!   A walk along a list, as past the other entries of that bucket, counts as one.
//! - A choice is *retired* when the program builds something where it points. It was then a cursor
//!   or a block from an allocator, and what is there has labels of its own.
//!
//! # Invariants
//!
//! - Copies of a choice, and offsets from it, share its number, so they are retired together.
//! - No number is given out while a label still has it.

use relog_cpu::{Cpu, VirtAddr};
use relog_introspect::Process;

use super::effect::{Effect, Load, Store};
use super::{Label, Shadow};

/// How many pointers are followed from a choice.
const DEEPEST: u8 = 2;
/// How many more steps along a list count with the first.
const LONGEST_WALK: u8 = 8;
/// A word that its page holds this often belongs to no one object.
const COMMON: usize = 8;

/// Which choice a pointer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Choice {
    pub number: u16,
    /// How many pointers lie between it and the secret byte.
    pub depth: u8,
}

impl Choice {
    pub const NUMBER_BITS: u32 = 14;
    /// The number of the choices that have outlived their own. It is never retired.
    const LASTING: u16 = 0;
}

/// What a load through a choice fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    /// A character, a number or a hash.
    Data,
    Pointer,
    /// A length or a count of references.
    Count,
    /// The same as other choices would have given.
    Shared,
}

/// A program's memory just after a step.
#[derive(Clone, Copy)]
pub(crate) struct Program<'a> {
    pub cpu: &'a Cpu,
    pub process: Option<&'a Process>,
}

impl Program<'_> {
    fn word(self, at: VirtAddr) -> Option<u64> {
        let mut bytes = [0; 8];
        self.cpu.read_virtual(at, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    fn is_pointer(self, value: u64) -> bool {
        match self.process {
            Some(process) => process.mapping_at(value).is_some(),
            None => self.cpu.translate(VirtAddr(value)).is_some_and(|page| page.user),
        }
    }

    /// Whether the page has many more of the aligned word of `N` bytes at `at`, which is not zero.
    fn is_common<const N: usize>(self, at: VirtAddr) -> bool {
        let frame = self.cpu.translate(at).map(|page| page.phys.frame());
        let Some(page) = frame.and_then(|frame| self.cpu.ram().page(frame)) else { return false };
        let words = page.as_chunks::<N>().0;
        let word = words[at.offset() / N];
        word != [0; N] && words.iter().filter(|&&other| other == word).count() >= COMMON
    }

    pub fn content(self, Load { at, width }: Load) -> Content {
        match width {
            // The kernel reads no header of an object, only the text that it was handed.
            ..=4 if self.cpu.system().is_user() && self.is_common::<4>(at) => Content::Shared,
            ..=4 => Content::Data,
            5..=8 if self.is_common::<8>(at) => Content::Shared,
            5..=7 => Content::Data,
            8 => match self.word(at) {
                Some(value) if self.is_pointer(value) => Content::Pointer,
                // What is left is a character, or too large to count anything.
                Some(..0x20 | 0x100..=0xffff_ffff | u64::MAX) => Content::Count,
                _ => Content::Data,
            },
            // Wide loads at a tainted offset are how `memcpy` ends.
            _ => Content::Shared,
        }
    }

    /// Whether a store builds something new, rather than count a reference or cache a hash.
    fn builds(self, store: &Store) -> bool {
        match store.width {
            ..4 => store.is_at_pointer,
            4..8 => false,
            8 => self.word(store.at).is_some_and(|value| {
                let may_be_count = store.is_at_pointer && u32::try_from(value).is_ok();
                value == 0 || self.is_pointer(value) && !may_be_count
            }),
            _ => true,
        }
    }
}

/// What is known of the choices that have one number.
#[derive(Clone, Copy, Default)]
struct History {
    is_retired: bool,
    /// The instruction that loaded it through another choice, and how often in a row that has done so.
    walk: Option<(VirtAddr, u8)>,
}

/// The choices so far.
pub(crate) struct Choices {
    /// By their numbers. The next to be given out is its length.
    histories: Vec<History>,
}

impl Default for Choices {
    fn default() -> Self {
        Self { histories: vec![History::default()] }
    }
}

impl Choices {
    /// The choice that the present step makes from a secret byte, if it makes one.
    pub fn next(&self) -> Choice {
        Choice { number: self.histories.len() as u16, depth: 0 }
    }

    /// The choice that the instruction `at` loads through another, unless that lies too deep.
    pub fn next_through(&self, choice: Choice, at: VirtAddr) -> Option<Choice> {
        let is_walking = (1..=LONGEST_WALK).contains(&self.steps_taken(choice, at));
        let depth = choice.depth + u8::from(!is_walking);
        (depth <= DEEPEST).then(|| Choice { depth, ..self.next() })
    }

    /// How many loads in a row the instruction `at` made on the way to a choice.
    fn steps_taken(&self, choice: Choice, at: VirtAddr) -> u8 {
        let walk = self.histories[usize::from(choice.number)].walk;
        walk.filter(|walk| walk.0 == at).map_or(0, |walk| walk.1)
    }

    /// Notes that a step has used [`Self::next`], and `through` which choice and where it loaded that.
    pub fn advance(&mut self, shadow: &mut Shadow, through: Option<(Choice, VirtAddr)>) {
        let walk = through.map(|(choice, at)| (at, self.steps_taken(choice, at).saturating_add(1)));
        self.histories.push(History { is_retired: false, walk });
        if self.histories.len() < 1 << Choice::NUMBER_BITS {
            return;
        }
        shadow.relabel(|label| match label.choice() {
            Some(_) if self.is_retired(label) => Label::CLEAN,
            Some(choice) => label.with_choice(Choice { number: Choice::LASTING, ..choice }),
            None => label,
        });
        *self = Self::default();
    }

    fn is_retired(&self, label: Label) -> bool {
        label.choice().is_some_and(|choice| self.histories[usize::from(choice.number)].is_retired)
    }

    /// Retires the choice that the step stored through, if it built something there.
    pub fn note_store(&mut self, effect: &Effect, shadow: &mut Shadow, program: Program) {
        let Some(store) = &effect.store else { return };
        let Some(choice) = shadow.strongest(store.pointer).choice() else { return };
        if choice.number != Choice::LASTING && program.builds(store) {
            self.histories[usize::from(choice.number)].is_retired = true;
            let labels = shadow.registers_mut().iter_mut();
            labels.filter(|label| self.is_retired(**label)).for_each(|it| *it = Label::CLEAN);
        }
    }

    /// Untaints the retired choices among the bytes of a step. Those in memory wait for this.
    pub fn forget_retired(&self, effect: &Effect, shadow: &mut Shadow) {
        for span in effect.spans().filter(|span| !span.is_register()) {
            if !self.is_retired(shadow.strongest(span)) {
                continue;
            }
            for index in 0..span.length() {
                if self.is_retired(shadow.label(span.cell(index))) {
                    shadow.fill(span.part(index, 1), Label::CLEAN);
                }
            }
        }
    }
}
