//! Decides which pages of code may run in KVM.
//!
//! An *offender* is an instruction that runs in ring 3 without trapping and gives the host's
//! answer. Nearly every page holds the bytes of one somewhere, since `popf` is a single byte, so
//! what counts is where instructions start. A start is *certain* if the guest has been there, or if
//! a certain instruction falls through to it, branches to it or returns to it from its own call.
//!
//! In each address space, these hold whenever KVM is entered:
//!
//! 1. On an admitted page, `rip` and the translator's entry points are among the *followed* starts.
//! 2. If a followed instruction lies wholly on admitted pages, it is no offender, and those of its
//!    successors that lie on admitted pages are followed too.
//!
//! KVM stops at any page that is not admitted. So it can reach an offender only through an indirect
//! jump or call to code that is not followed. Against that there is only [`guess`].
//!
//! What is followed belongs to a frame ([`flow`]), and is the union over all its mappings. Which
//! page leads to which belongs to an address space. A frame that fails is barred until it changes.

mod flow;
mod guess;
#[cfg(test)]
mod tests;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use relog_cpu::{Cpu, Frame, GuestRam, PAGE_SIZE, Page, Profile, VirtAddr};
use rustc_hash::{FxHashMap, FxHashSet};

use flow::{Exit, Flow};
use guess::RunUp;

const PAGE: u64 = PAGE_SIZE as u64;
const MAX_LENGTH: usize = 15;

/// An address in one of the address spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CodeAddress {
    pub(super) space: usize,
    pub(super) address: VirtAddr,
}

impl CodeAddress {
    fn page(self) -> Self {
        Self { address: self.address.page(), ..self }
    }

    fn plus(self, distance: u64) -> Self {
        Self { address: self.address + distance, ..self }
    }
}

/// A frame that has been scanned.
enum Code {
    Barred,
    Cleared(Box<Cleared>),
}

struct Cleared {
    flow: Flow,
    /// What came before the page when it was last guessed at.
    run_up: RunUp,
    /// The pages at which it is admitted.
    places: Vec<CodeAddress>,
}

#[derive(Default)]
struct Space {
    /// The pages that KVM may execute.
    pages: FxHashMap<VirtAddr, Frame>,
    /// For any page, those from which control can come to it. They may have been unmapped since.
    sources: FxHashMap<VirtAddr, FxHashSet<VirtAddr>>,
}

#[derive(Default)]
pub(super) struct Admission {
    frames: FxHashMap<Frame, Code>,
    spaces: [Space; GuestRam::SPACES],
    /// Certain starts that are still to be followed. It is empty between calls.
    pending: Vec<CodeAddress>,
    /// How many of the translator's entry points have been followed.
    entry_points_seen: u64,
    withdrawn: Vec<CodeAddress>,
}

fn contents(cpu: &Cpu, frame: Frame) -> &Page {
    cpu.ram().page(frame).expect("only RAM is lent")
}

/// Whether it is an offender. Asking the profile costs more than decoding, so the instructions that
/// make up most code are answered here.
fn is_offender(profile: Profile, instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let plain = match instruction.mnemonic() {
        Add | Sub | And | Or | Xor | Cmp | Test | Shl | Shr | Lea | Movzx | Movsxd | Nop | Ret => {
            true
        }
        Mov | Push | Pop => {
            !instruction.op0_register().is_segment_register()
                && !instruction.op1_register().is_segment_register()
        }
        _ => {
            instruction.is_jcc_short_or_near()
                || instruction.is_jmp_short_or_near()
                || instruction.is_call_near()
        }
    };
    !plain && profile.differs_natively(instruction)
}

impl Admission {
    pub(super) fn has_scanned(&self, frame: Frame) -> bool {
        self.frames.contains_key(&frame)
    }

    /// Takes a first look at a frame, which the guest maps after the code in `before`.
    /// [`Self::forget`] must come before the frame next changes.
    pub(super) fn scan(&mut self, cpu: &Cpu, frame: Frame, before: Option<&Page>) {
        let run_up = before.map_or(RunUp::NONE, RunUp::end_of);
        let cleared = Cleared { flow: Flow::default(), run_up, places: Vec::new() };
        self.frames.insert(frame, Code::Cleared(Box::new(cleared)));
        if let Err(offender) = guess::search(cpu.profile(), &run_up, contents(cpu, frame)) {
            self.bar(frame, &offender);
        }
    }

    /// Admits a frame at a page, if it has been scanned and nothing speaks against it.
    pub(super) fn admit(&mut self, cpu: &Cpu, page: CodeAddress, frame: Frame) {
        let Some(cleared) = self.cleared(frame) else { return };
        cleared.places.push(page);
        let exits = cleared.flow.exits().to_vec();
        self.pending.extend(entry_points(cpu, page, frame));
        self.spaces[page.space].pages.insert(page.address, frame);

        self.guess_again(cpu, page);
        self.guess_again(cpu, page.plus(PAGE));
        self.leave(cpu, page, &exits);
        self.enter(cpu, page);
        self.follow_pending(cpu);
    }

    /// Follows `rip`, which is where KVM is about to start.
    pub(super) fn follow(&mut self, cpu: &Cpu, rip: CodeAddress) {
        self.pending.push(rip);
        self.follow_pending(cpu);
    }

    /// Follows the entry points that the translator has found since the last call.
    pub(super) fn follow_translator(&mut self, cpu: &Cpu) {
        match cpu.entry_points_after(self.entry_points_seen) {
            Some(recent) => {
                for &(frame, offset) in recent {
                    let Some(Code::Cleared(cleared)) = self.frames.get(&frame) else { continue };
                    self.pending.extend(cleared.places.iter().map(|page| page.plus(offset.into())));
                }
            }
            None => {
                for (space, Space { pages, .. }) in self.spaces.iter().enumerate() {
                    for (&address, &frame) in pages {
                        self.pending.extend(entry_points(
                            cpu,
                            CodeAddress { space, address },
                            frame,
                        ));
                    }
                }
            }
        }
        self.entry_points_seen = cpu.entry_points_found();
        self.follow_pending(cpu);
    }

    pub(super) fn is_admitted(&self, place: CodeAddress) -> bool {
        self.frame_at(place).is_some()
    }

    /// The pages that have lost their admission since the last call. KVM must not execute them.
    pub(super) fn take_withdrawn(&mut self) -> Vec<CodeAddress> {
        std::mem::take(&mut self.withdrawn)
    }

    /// Withdraws a frame whose contents may change.
    pub(super) fn forget(&mut self, frame: Frame) {
        if let Some(Code::Cleared(cleared)) = self.frames.remove(&frame) {
            cleared.places.iter().for_each(|&page| self.unmap(page));
            self.withdrawn.extend(cleared.places);
        }
    }

    /// Notes that KVM no longer has a page.
    pub(super) fn unmap(&mut self, page: CodeAddress) {
        let frame = self.spaces[page.space].pages.remove(&page.address);
        if let Some(cleared) = frame.and_then(|frame| self.cleared(frame)) {
            cleared.places.retain(|&other| other != page);
        }
    }

    /// The same for all pages of an address space.
    pub(super) fn unmap_space(&mut self, space: usize) {
        for frame in std::mem::take(&mut self.spaces[space]).pages.into_values() {
            if let Some(cleared) = self.cleared(frame) {
                cleared.places.retain(|page| page.space != space);
            }
        }
    }

    fn cleared(&mut self, frame: Frame) -> Option<&mut Cleared> {
        match self.frames.get_mut(&frame)? {
            Code::Cleared(cleared) => Some(cleared),
            Code::Barred => None,
        }
    }

    fn frame_at(&self, place: CodeAddress) -> Option<Frame> {
        self.spaces[place.space].pages.get(&place.address.page()).copied()
    }

    fn bar(&mut self, frame: Frame, offender: &Instruction) {
        tracing::debug!(frame = %frame.address(), %offender, "barred from KVM");
        self.forget(frame);
        self.frames.insert(frame, Code::Barred);
    }

    /// Repeats the guess at a page, if the admitted page before it is not what the last one took.
    fn guess_again(&mut self, cpu: &Cpu, page: CodeAddress) -> Option<()> {
        let (frame, before) =
            self.frame_at(page).zip(self.frame_at(page.plus(PAGE.wrapping_neg())))?;
        let run_up = RunUp::end_of(contents(cpu, before));
        let last = std::mem::replace(&mut self.cleared(frame)?.run_up, run_up);
        if last != run_up
            && let Err(offender) = guess::search(cpu.profile(), &run_up, contents(cpu, frame))
        {
            self.bar(frame, &offender);
        }
        Some(())
    }

    fn follow_pending(&mut self, cpu: &Cpu) {
        while let Some(start) = self.pending.pop() {
            let Some(frame) = self.frame_at(start) else { continue };
            let cleared = self.cleared(frame).expect("an admitted frame is cleared");
            match cleared.flow.follow(cpu.profile(), contents(cpu, frame), start.address.offset()) {
                Ok(exits) if exits.is_empty() => {}
                Ok(exits) => {
                    for page in cleared.places.clone() {
                        self.leave(cpu, page, &exits);
                    }
                }
                Err(offender) => self.bar(frame, &offender),
            }
        }
    }

    /// Takes the exits that lead to a newly admitted page.
    fn enter(&mut self, cpu: &Cpu, page: CodeAddress) {
        let sources = self.spaces[page.space].sources.get(&page.address).cloned();
        for address in sources.into_iter().flatten() {
            let source = CodeAddress { address, ..page };
            let leads_here = |exit: &Exit| match *exit {
                Exit::To(distance) => source.plus(distance).page() == page,
                Exit::Straddler(_) => true,
            };
            if let Some(cleared) = self.frame_at(source).and_then(|frame| self.cleared(frame)) {
                let exits: Vec<_> =
                    cleared.flow.exits().iter().copied().filter(leads_here).collect();
                self.leave(cpu, source, &exits);
            }
        }
    }

    /// Takes exits of a page: links it to their pages, and queues their starts.
    fn leave(&mut self, cpu: &Cpu, page: CodeAddress, exits: &[Exit]) {
        for &exit in exits {
            match exit {
                Exit::To(distance) => self.go(page, page.plus(distance)),
                Exit::Straddler(offset) => self.straddle(cpu, page, offset),
            }
        }
    }

    /// Judges an instruction that goes on in the next page, or leaves it until that is admitted.
    fn straddle(&mut self, cpu: &Cpu, page: CodeAddress, offset: usize) {
        let next = page.plus(PAGE);
        self.link(page, next);
        let Some((first, second)) = self.frame_at(page).zip(self.frame_at(next)) else { return };
        let bytes =
            [&contents(cpu, first)[offset..], &contents(cpu, second)[..MAX_LENGTH]].concat();
        let instruction =
            Decoder::with_ip(64, &bytes, offset as u64, DecoderOptions::NONE).decode();
        if is_offender(cpu.profile(), &instruction) {
            return self.bar(second, &instruction);
        }
        for distance in flow::successors(&instruction) {
            self.go(page, page.plus(distance));
        }
    }

    fn go(&mut self, page: CodeAddress, start: CodeAddress) {
        self.link(page, start.page());
        self.pending.push(start);
    }

    fn link(&mut self, page: CodeAddress, target: CodeAddress) {
        self.spaces[page.space].sources.entry(target.address).or_default().insert(page.address);
    }
}

/// Where the translator has entered a frame, as places in a page that maps it.
fn entry_points(cpu: &Cpu, page: CodeAddress, frame: Frame) -> impl Iterator<Item = CodeAddress> {
    cpu.entry_points(frame).into_iter().map(move |offset| page.plus(offset.into()))
}
