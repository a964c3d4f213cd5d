//! `monitor origin`, which gdb's `origin` calls with an address or a register.

use relog_cpu::{Registers, VirtAddr};
use relog_replay::time::ranges_text;
use relog_taint_engine::layout;

use super::target::Target;
use crate::Result;
use crate::session::{Held, Past, Producer};

const USAGE: &str = "origin takes what has an address, as in `origin total` or `origin ($node->size)`, \
                     or a register such as $rax or $xmm0";

impl Target {
    /// Goes to what produced a value's first byte, and says what that is or why not.
    pub(super) fn origin(&mut self, value: &str) -> Result<String> {
        let Some(held) = self.parse_value(value) else { return Ok(USAGE.into()) };
        let Some(Past { copies, producer }) = self.session.go_to_origin(held)? else {
            return Ok(format!(
                "the recording does not hold the memory at {value}: it is unmapped, left out or redacted"
            ));
        };
        self.leave_position();
        let copies = copies.iter().map(|(position, address)| {
            format!("copied at {position}, by the instruction at {:#x}\n", address.0)
        });
        let position = self.session.replay().position();
        let producer = match producer {
            Producer::Instruction => format!("produced at {position}, by the next instruction"),
            Producer::Reading => {
                format!("read from outside at {position}, by the next instruction")
            }
            Producer::SystemCall => {
                format!("input at {position}, from the next instruction's system call")
            }
            Producer::Outside => format!("input at {position}, from outside the recording"),
            Producer::Gap(times) if times.is_empty() => {
                format!("the trail stops at a gap at {position}, where instructions were redacted")
            }
            Producer::Gap(times) => {
                format!(
                    "the trail stops at a gap at {position}: the recording lacks {}",
                    ranges_text(&[times])
                )
            }
            Producer::Before => {
                "the trail stops at the start: the value is older than this replay".into()
            }
            Producer::TooFar => {
                format!("the search has given up: the value was there long before {position}")
            }
        };
        Ok(copies.chain([producer]).collect())
    }

    fn parse_value(&self, text: &str) -> Option<Held> {
        if let Some(digits) = text.strip_prefix("0x") {
            return u64::from_str_radix(digits, 16).ok().map(|at| Held::Memory(VirtAddr(at)));
        }
        register_offset(text.strip_prefix('$')?).map(|offset| Held::Register(self.selected, offset))
    }
}

/// Where a register's first byte lies in the taint engine's [`layout`]. The stack pointer has no past there.
fn register_offset(name: &str) -> Option<usize> {
    if let Some(number) = name.strip_prefix("xmm").or(name.strip_prefix("ymm")) {
        return number.parse::<usize>().ok().filter(|&it| it < 16).map(|it| layout::YMM + 32 * it);
    }
    let is_named = |full: &str| {
        let lower_half = name.strip_prefix('e').map(|rest| format!("r{rest}"));
        full != "rsp"
            && [Some(name), name.strip_suffix('d'), lower_half.as_deref()].contains(&Some(full))
    };
    Registers::NAMES[..16]
        .iter()
        .position(|full| is_named(full))
        .map(|index| layout::GPR + 8 * index)
}
