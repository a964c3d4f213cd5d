//! The conditions of breakpoints, which gdb compiles to *agent expressions* for a stack machine.

/// What an expression can look at.
pub(super) trait Inputs {
    /// The low eight bytes of the register with this number in the protocol.
    fn register(&self, number: usize) -> Option<u64>;
    fn read(&self, at: u64, bytes: &mut [u8]) -> Option<()>;
}

/// An expression that has taken this many steps is given up, since it can loop.
const MOST_STEPS: usize = 10_000;

/// The opcodes, as gdb's manual names them.
mod op {
    pub const ADD: u8 = 0x02;
    pub const SUB: u8 = 0x03;
    pub const MUL: u8 = 0x04;
    pub const DIV_SIGNED: u8 = 0x05;
    pub const DIV_UNSIGNED: u8 = 0x06;
    pub const REM_SIGNED: u8 = 0x07;
    pub const REM_UNSIGNED: u8 = 0x08;
    pub const LSH: u8 = 0x09;
    pub const RSH_SIGNED: u8 = 0x0a;
    pub const RSH_UNSIGNED: u8 = 0x0b;
    pub const LOG_NOT: u8 = 0x0e;
    pub const BIT_AND: u8 = 0x0f;
    pub const BIT_OR: u8 = 0x10;
    pub const BIT_XOR: u8 = 0x11;
    pub const BIT_NOT: u8 = 0x12;
    pub const EQUAL: u8 = 0x13;
    pub const LESS_SIGNED: u8 = 0x14;
    pub const LESS_UNSIGNED: u8 = 0x15;
    pub const EXT: u8 = 0x16;
    pub const REF8: u8 = 0x17;
    pub const REF64: u8 = 0x1a;
    pub const IF_GOTO: u8 = 0x20;
    pub const GOTO: u8 = 0x21;
    pub const CONST8: u8 = 0x22;
    pub const CONST64: u8 = 0x25;
    pub const REG: u8 = 0x26;
    pub const END: u8 = 0x27;
    pub const DUP: u8 = 0x28;
    pub const POP: u8 = 0x29;
    pub const ZERO_EXT: u8 = 0x2a;
    pub const SWAP: u8 = 0x2b;
    pub const PICK: u8 = 0x32;
    pub const ROT: u8 = 0x33;
}

/// The conditions of all the breakpoints at one address.
pub(super) struct Conditions(Vec<Vec<u8>>);

impl Conditions {
    /// Parses the `X LENGTH , HEX` items of a `Z` packet.
    pub fn parse(text: &str) -> Option<Self> {
        let item = |item: &str| {
            let (_, digits) = item.trim_end_matches(';').split_once(',')?;
            data_encoding::HEXLOWER_PERMISSIVE.decode(digits.as_bytes()).ok()
        };
        text.strip_prefix('X')?.split('X').map(item).collect::<Option<_>>().map(Self)
    }

    /// Whether any holds, or cannot be decided here. gdb tests each stop again.
    pub fn may_hold(&self, inputs: &dyn Inputs) -> bool {
        self.0.iter().any(|code| evaluate(code, inputs) != Some(0))
    }
}

fn evaluate(code: &[u8], inputs: &dyn Inputs) -> Option<u64> {
    let (mut stack, mut rest) = (Vec::<u64>::new(), code);
    for _ in 0..MOST_STEPS {
        let opcode = *rest.split_off_first()?;
        let mut operand = |size: usize| {
            Some(
                rest.split_off(..size)?.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)),
            )
        };
        let result = match opcode {
            op::END => return stack.pop(),
            op::CONST8..=op::CONST64 => operand(1 << (opcode - op::CONST8))?,
            op::REG => inputs.register(operand(2)? as usize)?,
            op::REF8..=op::REF64 => {
                let mut bytes = [0; 8];
                inputs.read(stack.pop()?, &mut bytes[..1 << (opcode - op::REF8)])?;
                u64::from_le_bytes(bytes)
            }
            op::LOG_NOT => (stack.pop()? == 0).into(),
            op::BIT_NOT => !stack.pop()?,
            op::EXT | op::ZERO_EXT => {
                let spare = 64 - operand(1)?.clamp(1, 64);
                let top = stack.pop()? << spare;
                if opcode == op::EXT { (top as i64 >> spare) as u64 } else { top >> spare }
            }
            op::DUP => *stack.last()?,
            op::PICK => *stack.iter().nth_back(operand(1)? as usize)?,
            op::POP => {
                stack.pop()?;
                continue;
            }
            op::SWAP | op::ROT => {
                let first = stack.len().checked_sub(if opcode == op::SWAP { 2 } else { 3 })?;
                stack[first..].rotate_right(1);
                continue;
            }
            op::GOTO | op::IF_GOTO => {
                let target = operand(2)? as usize;
                if opcode == op::GOTO || stack.pop()? != 0 {
                    rest = code.get(target..)?;
                }
                continue;
            }
            _ => {
                let (right, left) = (stack.pop()?, stack.pop()?);
                combine(opcode, left, right)?
            }
        };
        stack.push(result);
    }
    None
}

fn combine(opcode: u8, left: u64, right: u64) -> Option<u64> {
    let (signed_left, signed_right) = (left as i64, right as i64);
    Some(match opcode {
        op::ADD => left.wrapping_add(right),
        op::SUB => left.wrapping_sub(right),
        op::MUL => left.wrapping_mul(right),
        op::DIV_SIGNED => signed_left.checked_div(signed_right)? as u64,
        op::DIV_UNSIGNED => left.checked_div(right)?,
        op::REM_SIGNED => signed_left.checked_rem(signed_right)? as u64,
        op::REM_UNSIGNED => left.checked_rem(right)?,
        op::LSH => left.checked_shl(right.try_into().ok()?)?,
        op::RSH_SIGNED => signed_left.checked_shr(right.try_into().ok()?)? as u64,
        op::RSH_UNSIGNED => left.checked_shr(right.try_into().ok()?)?,
        op::BIT_AND => left & right,
        op::BIT_OR => left | right,
        op::BIT_XOR => left ^ right,
        op::EQUAL => (left == right).into(),
        op::LESS_SIGNED => (signed_left < signed_right).into(),
        op::LESS_UNSIGNED => (left < right).into(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Nothing;

    impl Inputs for Nothing {
        fn register(&self, _: usize) -> Option<u64> {
            None
        }

        fn read(&self, _: u64, _: &mut [u8]) -> Option<()> {
            None
        }
    }

    #[test]
    fn only_a_condition_that_is_known_to_be_false_lets_the_replay_go_on() {
        let may_hold = |text| Conditions::parse(text).unwrap().may_hold(&Nothing);
        // -1 < 0 as unsigned, and then as signed numbers.
        assert!(!may_hold("X8,22ff160822001527"));
        assert!(may_hold("X8,22ff160822001527X8,22ff160822001427"));
        // A loop, an empty stack, a division by zero, unknown memory and a missing end.
        for faulty in ["X3,210000", "X2,0227", "X6,220122000627", "X4,22001727", "X2,2200"] {
            assert!(may_hold(faulty), "{faulty}");
        }
    }
}
