//! How far taint spreads.

use std::fmt;
use std::str::FromStr;

use super::effect::{Effect, Link, Source};
use super::{Grade, Label, Shadow};

/// Which dependencies carry taint. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Linkage {
    /// Copies of tainted bytes.
    Copy,
    /// What is computed from them.
    Data,
    /// What is looked up by them, as in encoding to hex or base64.
    #[default]
    Index,
}

impl fmt::Display for Linkage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Copy => "copy",
            Self::Data => "data",
            Self::Index => "index",
        })
    }
}

impl FromStr for Linkage {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Copy, Self::Data, Self::Index]
            .into_iter()
            .find(|linkage| linkage.to_string() == text)
            .ok_or("the linkages are copy, data and index")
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
    /// all that the program goes on to do. If not, they lose their taint soon.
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

    /// Moves labels as the effect moved bytes. Returns whether it made a new position.
    pub(crate) fn apply(self, effect: &Effect, shadow: &mut Shadow, new: &mut Vec<Label>) -> bool {
        new.clear();
        let mut positions = false;
        let (mut shared, mut all): (&[Source], _) = (&[], Label::CLEAN);
        for (to, sources) in effect.assignments() {
            if !std::ptr::eq(shared, sources) {
                let whole = sources.iter().filter(|source| !source.link.is_bytewise());
                let carried = whole.map(|source| self.carry(shadow.join(source.from), source.link));
                (shared, all) = (sources, carried.fold(Label::CLEAN, Label::join));
            }
            let start = new.len();
            new.resize(start + to.length(), all);
            for source in sources.iter().filter(|source| source.link.is_bytewise()) {
                for (labels, offset) in shadow.pieces(source.from) {
                    for (new, &label) in new[start..].iter_mut().skip(offset).zip(labels) {
                        positions |= source.link == Link::Search && label.spreads();
                        *new = new.join(self.carry(label, source.link));
                    }
                }
            }
        }

        let mut rest = &mut new[..];
        for (to, _) in effect.assignments() {
            let labels;
            (labels, rest) = rest.split_at_mut(to.length());
            let address = to.whole_gpr().is_some_and(|index| effect.addresses >> index & 1 != 0);
            for label in &mut *labels {
                match label.grade() {
                    Some(Grade::Derived) if address && !self.follow_addresses => {
                        *label = label.with_grade(Grade::Position);
                        positions = true;
                    }
                    Some(Grade::Position) if !to.is_register() => *label = Label::CLEAN,
                    _ => {}
                }
            }
            shadow.write(to, labels);
        }
        positions
    }
}
