//! What becomes of taint in memory that an outside hand writes.
//!
//! A device of an original replaces the bytes, and so their taint. An excerpt may instead forget
//! tainted bytes and state them again, so there taint stays unless it is shown to be gone.

use relog_cpu::{Access, Frame, PAGE_SIZE, PhysAddr, Ram};
use relog_recording::Level;
use relog_replay::{ByteSet, Injected, Replay};
use relog_taint_engine::{Cell, CellSpan, Label, Shadow};
use rustc_hash::{FxHashMap, FxHashSet};

use super::handover::Handover;

#[derive(Default)]
pub(super) struct Injections {
    /// The writes to frames with taint since the last stop, in order, and what they replace.
    overwritten: Vec<(PhysAddr, Vec<u8>)>,
    /// Frames with taint that a process slice has emptied, and what they held. It may use their
    /// numbers again for any page of any process.
    vacated: FxHashMap<Frame, Vec<u8>>,
    /// Frames that a gap has written. It may have computed all that they hold from their taint.
    written_in_gap: FxHashSet<Frame>,
}

impl Injections {
    /// Notes that an outside hand is about to write to a frame with taint.
    pub(super) fn note(&mut self, ram: &Ram, access: &Access) {
        let mut old = vec![0; access.length];
        ram.read(access.phys, &mut old);
        self.overwritten.push((access.phys, old));
    }

    /// Relabels what the devices of an original wrote on the way to the last stop.
    pub(super) fn clear_labels(&mut self, shadow: &mut Shadow) {
        self.overwritten.drain(..).for_each(|(at, old)| shadow.clear(at, old.len()));
    }

    /// Relabels what an excerpt injected on the way to the last stop. The order matters, since a
    /// frame can be copied, emptied and filled again between two stops.
    pub(super) fn relabel(&mut self, replay: &Replay, shadow: &mut Shadow, handover: &Handover) {
        self.written_in_gap.extend(replay.hidden_frames());
        let mut overwritten = std::mem::take(&mut self.overwritten).into_iter().peekable();
        let (mut copies, mut refilled) = <(FxHashSet<_>, FxHashSet<_>)>::default();
        for injected in replay.injected() {
            let &Injected { phys, length, changed, copied_from, .. } = injected;
            let old = overwritten.next_if(|(at, old)| (*at, old.len()) == (phys, length));
            let vacated = self.vacated.remove(&phys.frame());
            match (copied_from, old) {
                (Some(from), _) => {
                    copies.insert(phys.frame());
                    shadow.copy(from, phys, length);
                }
                // A copy is patched to be the page that is meant, which nothing need have written.
                (None, Some((_, old))) if changed && !copies.contains(&phys.frame()) => {
                    if clear_changed(replay, shadow, phys, &old) {
                        refilled.insert(phys.frame());
                    }
                }
                (None, Some((_, old))) if !changed && length == PAGE_SIZE => {
                    self.replace_page(replay, shadow, phys.frame(), old, vacated);
                }
                (None, _) => {}
            }
            handover.inject(replay.cpu(), shadow, injected);
        }
        if replay.level() == Level::Machine {
            let by_devices = refilled.difference(&self.written_in_gap);
            by_devices.for_each(|&frame| clear_zeros(replay, shadow, frame));
        }
    }

    /// Follows the emptying of a frame that held `old`, or the filling of one that was empty.
    /// Its taint goes only if it gets a page that has nothing in common with the one it `vacated`.
    fn replace_page(
        &mut self,
        replay: &Replay,
        shadow: &mut Shadow,
        frame: Frame,
        old: Vec<u8>,
        vacated: Option<Vec<u8>>,
    ) {
        if old != [0; PAGE_SIZE] {
            let was_written_in_gap = self.written_in_gap.remove(&frame);
            if !was_written_in_gap && replay.level() == Level::Process {
                self.vacated.insert(frame, old);
            }
        } else if let (Some(vacated), Some(new)) = (vacated, replay.cpu().ram().page(frame))
            && replay.known().is_whole(frame)
            && !share_a_word(&vacated, new)
        {
            shadow.clear(frame.address(), PAGE_SIZE);
        }
    }
}

/// Untaints the bytes from `at` that no longer hold their `old` values. Returns whether there were any.
fn clear_changed(replay: &Replay, shadow: &mut Shadow, at: PhysAddr, old: &[u8]) -> bool {
    let mut has_cleared = false;
    for (cell, &old) in CellSpan::new(Cell::memory(at), old.len()).cells().zip(old) {
        if cell.value(replay.cpu()) != old && shadow.label(cell).is_tainted() {
            shadow.fill(CellSpan::new(cell, 1), Label::CLEAN);
            has_cleared = true;
        }
    }
    has_cleared
}

/// An excerpt stores only the bytes that a device changes. So where a disk fills a frame that some
/// program has left behind, the zeros of both would keep their taint, in a page of another program.
fn clear_zeros(replay: &Replay, shadow: &mut Shadow, frame: Frame) {
    let Some(page) = replay.cpu().ram().page(frame) else { return };
    let zeros = replay.known().bytes(frame) & !ByteSet::nonzero(page);
    zeros.runs().for_each(|run| shadow.clear(frame.address() + run.start as u64, run.len()));
}

/// Whether two pages have the same word, other than zero, at any offset.
fn share_a_word(one: &[u8], other: &[u8]) -> bool {
    let mut words = one.as_chunks::<8>().0.iter().zip(other.as_chunks().0);
    words.any(|(one, other)| one == other && *one != [0; 8])
}
