//! Points direct branches at their targets once those have been translated, and away again.

use super::asm::JUMP;
use super::flow::write_head;
use super::{Age, Translator, routines};
use crate::VirtAddr;

/// A guess that has been wrong this often is given up.
const MOST_GUESSES: u8 = 4;

/// A direct branch to code that may not exist yet.
#[derive(Clone, Copy)]
pub(super) struct Link {
    /// Where the branch ends.
    pub(super) end: u32,
    pub(super) kind: LinkKind,
}

#[derive(Clone, Copy)]
pub(crate) enum LinkKind {
    /// Within a page.
    Near,
    /// From a block to another page, if a look-up gives the same code as last time.
    Guess {
        /// Where the constant ends that is added to that code, and the sum that means yes.
        constant: u32,
        expected: i32,
        /// Where the jump ends that is taken otherwise.
        wrong: u32,
        guesses: u8,
    },
    /// From a region to another page.
    Far {
        target: VirtAddr,
        /// The code that asks for the link.
        exit: u32,
        /// The code that does without it.
        look_up: u32,
    },
}

/// Names a [`Link`].
#[derive(Clone, Copy)]
pub(crate) struct LinkId(pub(crate) u32);

impl Translator {
    pub(crate) fn link_kind(&self, id: LinkId) -> LinkKind {
        self.links[id.0 as usize].kind
    }

    /// Points a branch at `code`, which stands for the `entry` of a table of blocks.
    pub(crate) fn link(&mut self, id: LinkId, entry: u32, code: u32) {
        let Link { end, kind } = &mut self.links[id.0 as usize];
        let (end, mut code) = (*end, code);

        if let LinkKind::Guess { constant, expected, wrong, guesses } = kind {
            *guesses += 1;
            self.buffer.write(*constant - 4, &(*expected as u32).wrapping_sub(entry).to_le_bytes());
            if *guesses == MOST_GUESSES {
                // Address spaces disagree about the target, and would take turns to patch this.
                self.buffer.write(*wrong - 4, &[0; 4]);
                code = routines::JUMP;
            }
        }
        self.point(end, code);
    }

    /// Makes a [far](LinkKind::Far) branch look its target up.
    pub(crate) fn link_by_look_up(&mut self, id: LinkId) {
        if let Link { end, kind: LinkKind::Far { look_up, .. } } = self.links[id.0 as usize] {
            self.point(end, look_up);
        }
    }

    /// Makes a branch from another page ask for its link again.
    pub(crate) fn unlink(&mut self, id: LinkId) {
        match self.links[id.0 as usize] {
            Link { end, kind: LinkKind::Far { exit, .. } } => self.point(end, exit),
            // A guess is taken only while a table still holds its target.
            Link { kind: LinkKind::Near | LinkKind::Guess { .. }, .. } => {}
        }
    }

    pub(super) fn point(&mut self, end: u32, code: u32) {
        self.buffer.write(end - 4, &code.wrapping_sub(end).to_le_bytes());
    }

    pub(super) fn head_at(&self, entry: u32) -> Option<u32> {
        self.area_of(entry).heads.get(entry)
    }

    /// Where direct branches come to an entry of a bound page. A head is written if it has none.
    pub(crate) fn head_of(&mut self, entry: u32, page: u16, address: VirtAddr) -> u32 {
        self.head_at(entry).unwrap_or_else(|| {
            self.write_in(Age::of(entry));
            let head = self.hot.here();
            write_head(&mut self.hot, &mut self.cold, page, address);
            self.hot.jump(entry);
            self.commit();
            head
        })
    }

    /// Removes a jump if it is the last thing written, so that the next block takes its place. That
    /// must not be a region, which may go to another area.
    pub(crate) fn fall_through(&mut self, id: LinkId) -> bool {
        let Link { end, kind } = self.links[id.0 as usize];
        let last = matches!(kind, LinkKind::Near)
            && end == self.areas[Age::Young as usize].end
            && self.buffer.bytes()[end as usize - 5] == JUMP
            && !self.is_full();
        if last {
            let young = &mut self.areas[Age::Young as usize];
            young.end -= 5;
            young.unchecked = young.unchecked.min(young.end);
        }
        last
    }
}
