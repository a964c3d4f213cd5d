//! Tells a decoder's table from a buffer.
//!
//! `gunzip` makes a byte by cutting some bits out of its input and looking them up in a table that it
//! has built. That load looks like a copy from any writable buffer, apart from where its address came
//! from. So this follows *bit fields*: values that were masked or shifted out of others, and the
//! indices and addresses that are made of them.

use iced_x86::{Mnemonic, OpKind};
use relog_taint_engine::{Cell, Effect, Link, Source};
use rustc_hash::FxHashSet;

/// What an instruction had to do with bit fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BitUse {
    None,
    /// Its result is one, or an address that one chose.
    Makes,
    /// It loaded up to four bytes from such an address.
    LooksUp,
}

/// The first bytes of the bit fields that the instructions so far have left.
#[derive(Default)]
pub(super) struct BitFields(FxHashSet<Cell>);

impl BitFields {
    /// Goes forwards over an instruction.
    pub fn pass(&mut self, effect: &Effect) -> BitUse {
        let bit_use = self.use_by(effect);
        for (to, sources) in effect.assignments() {
            match bit_use {
                BitUse::Makes if !sources.is_empty() => self.0.insert(to.cell(0)),
                _ => self.0.remove(&to.cell(0)),
            };
        }
        bit_use
    }

    fn use_by(&self, effect: &Effect) -> BitUse {
        use Mnemonic::*;
        let Some(instruction) = effect.instruction else { return BitUse::None };
        let fields = || effect.sources().iter().filter(|it| self.0.contains(&it.from.cell(0)));
        let is_address = |source: &Source| matches!(source.link, Link::Lookup { .. });
        if fields().any(|source| matches!(source.link, Link::Lookup { width: ..=4, .. })) {
            return BitUse::LooksUp;
        }
        let makes = match instruction.mnemonic() {
            // A pointer that is aligned stays a pointer.
            And | Bextr | Bzhi | Pext | Shr | Shrx => effect.addresses == 0,
            Movzx if instruction.op1_kind() == OpKind::Register => true,
            Mov | Movzx | Movsxd | Cdqe | Lea | Add | Or | Shl | Shlx | Imul => {
                fields().any(|source| !is_address(source))
            }
            _ => false,
        };
        if makes { BitUse::Makes } else { BitUse::None }
    }
}
