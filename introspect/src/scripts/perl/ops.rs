//! The tree of operations.
//!
//! A statement starts with an operation that makes it current. In a block of one statement, such
//! as most bodies of an `if`, the compiler leaves that in the tree but never runs it. Here such a
//! statement is *bare*.

use super::data::Data;

const NEXT: u64 = 0;
/// The next sibling, or after the last the parent.
const SIBLING_OR_PARENT: u64 = 8;
/// In an operation that was made null, its former type.
const FORMER_TYPE: u64 = 24;
const BITS: u64 = 32;
const FLAGS: u64 = 34;
const FIRST_CHILD: u64 = 40;
const TYPE_MASK: u16 = 0x1ff;
const HAS_SIBLING: u16 = 0x4000;
const HAS_CHILDREN: u8 = 4;
const NULL: u16 = 0;
/// The most operations that one walk visits.
const MAX_VISITS: usize = 1 << 16;

impl Data<'_> {
    pub fn op_type(self, op: u64) -> Option<u16> {
        Some(self.memory.u16(op, BITS)? & TYPE_MASK)
    }

    fn is_statement_type(self, kind: u16) -> bool {
        (self.layout.op_statement..=self.layout.op_statement + 1).contains(&kind)
    }

    pub fn is_statement(self, op: u64) -> bool {
        self.op_type(op).is_some_and(|kind| self.is_statement_type(kind))
    }

    fn is_bare_statement(self, op: u64) -> bool {
        self.op_type(op) == Some(NULL)
            && self.memory.u16(op, FORMER_TYPE).is_some_and(|kind| self.is_statement_type(kind))
    }

    fn sibling(self, op: u64) -> Option<u64> {
        let has_sibling = self.memory.u16(op, BITS)? & HAS_SIBLING != 0;
        self.memory.pointer(op, SIBLING_OR_PARENT).filter(|_| has_sibling)
    }

    fn first_child(self, op: u64) -> Option<u64> {
        let has_children = self.memory.u8(op, FLAGS)? & HAS_CHILDREN != 0;
        has_children.then(|| self.memory.pointer(op, FIRST_CHILD))?
    }

    /// The bare statement within `statement` that holds an operation which is `wanted`, or else
    /// `statement` itself.
    pub fn closest(self, statement: u64, wanted: impl Fn(u64) -> bool) -> u64 {
        let mut pending = Vec::from_iter(self.sibling(statement).map(|op| (op, statement)));
        for _ in 0..MAX_VISITS {
            let Some((op, within)) = pending.pop() else { break };
            if wanted(op) {
                return within;
            } else if self.is_statement(op) {
                // What follows would have been current.
                continue;
            }
            let after = if self.is_bare_statement(op) { op } else { within };
            pending.extend(self.sibling(op).map(|sibling| (sibling, after)));
            pending.extend(self.first_child(op).map(|child| (child, within)));
        }
        statement
    }

    /// The statement of a call that will return to `op`.
    pub fn closest_to_call(self, statement: u64, op: u64) -> u64 {
        self.closest(statement, |it| {
            self.memory.pointer(it, NEXT) == Some(op)
                && self.op_type(it) == Some(self.layout.op_call)
        })
    }

    /// The bare statements that begin with `op`, outermost first.
    pub fn bare_statements_begun(self, op: u64) -> Vec<u64> {
        let (mut begun, mut at) = (Vec::new(), op);
        for _ in 0..MAX_VISITS {
            let is_last = self.sibling(at).is_none();
            let Some(next) = self.memory.pointer(at, SIBLING_OR_PARENT) else { break };
            let first = is_last.then(|| self.first_child(next)).flatten();
            if self.is_statement(first.unwrap_or(next)) {
                break;
            }
            if let Some(first) = first.filter(|&first| self.is_bare_statement(first))
                && self.op_type(next) == Some(self.layout.op_scope)
            {
                if self.first_to_run(first) != Some(op) {
                    break;
                }
                begun.insert(0, first);
            }
            at = next;
        }
        begun
    }

    fn first_to_run(self, statement: u64) -> Option<u64> {
        let chain = std::iter::successors(Some(statement), |&op| self.memory.pointer(op, NEXT));
        chain.take(MAX_VISITS).find(|&op| self.op_type(op) != Some(NULL))
    }

    /// Whether `op` comes right after `earlier` among its siblings, and so begins no block.
    pub fn follows(self, earlier: u64, op: u64) -> bool {
        self.sibling(earlier) == Some(op)
    }
}
