//! What a query is about: `SYMBOL` or `0xADDRESS`, then `+OFFSET` and `:LENGTH` if wanted.

use std::ops::Range;
use std::str::FromStr;

/// The longest range that can be asked about.
const MAX_LENGTH: u64 = 1 << 30;

/// Some bytes of a process, or one of its functions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub(super) base: Base,
    offset: Option<u64>,
    length: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Base {
    Symbol(String),
    Address(u64),
}

/// A target cannot be parsed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a target looks like counter, table+16:8 or 0x7ffc1000:4, and is 1 byte to 1 GiB long")]
pub struct BadTarget;

impl Target {
    /// The addresses, where `find` gives those of a symbol.
    pub(crate) fn resolve(
        &self,
        find: impl FnOnce(&str) -> Option<Range<u64>>,
    ) -> Option<Range<u64>> {
        Some(self.within(match self.base {
            Base::Symbol(ref name) => find(name)?,
            Base::Address(at) => at..at.saturating_add(1),
        }))
    }

    /// The addresses, given those of the base. Only a bare symbol is longer than a byte by default.
    pub(super) fn within(&self, base: Range<u64>) -> Range<u64> {
        let start = base.start.saturating_add(self.offset.unwrap_or(0));
        let whole = if self.offset.is_some() { 1 } else { base.end - base.start };
        start..start.saturating_add(self.length.unwrap_or(whole).min(MAX_LENGTH))
    }
}

impl FromStr for Target {
    type Err = BadTarget;

    fn from_str(text: &str) -> Result<Self, BadTarget> {
        let (text, length) = split_number(text, ':')?;
        let (text, offset) = split_number(text, '+')?;
        let base = match text.as_bytes() {
            [] => return Err(BadTarget),
            [b'0'..=b'9', ..] => Base::Address(
                u64::from_str_radix(text.trim_start_matches("0x"), 16).or(Err(BadTarget))?,
            ),
            _ => Base::Symbol(text.into()),
        };
        match length {
            None | Some(1..=MAX_LENGTH) => Ok(Self { base, offset, length }),
            Some(_) => Err(BadTarget),
        }
    }
}

/// Splits off a last part that is a number. Names such as `app::main` have the separators too.
fn split_number(text: &str, separator: char) -> Result<(&str, Option<u64>), BadTarget> {
    match text.rsplit_once(separator) {
        Some((rest, last)) if last.chars().next().is_none_or(|first| first.is_ascii_digit()) => {
            let number = last
                .strip_prefix("0x")
                .map_or_else(|| last.parse(), |hex| u64::from_str_radix(hex, 16));
            Ok((rest, Some(number.or(Err(BadTarget))?)))
        }
        _ => Ok((text, None)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_symbols_addresses_offsets_and_lengths() {
        let parse = |text: &str| {
            text.parse::<Target>().map(|target| (target.within(100..140), target.base))
        };
        let symbol = |name: &str| Base::Symbol(name.into());
        assert_eq!(parse("table"), Ok((100..140, symbol("table"))));
        assert_eq!(parse("table+0x10"), Ok((116..117, symbol("table"))));
        assert_eq!(parse("app::TABLE+16:8"), Ok((116..124, symbol("app::TABLE"))));
        assert_eq!(parse("0x7ffc:4"), Ok((100..104, Base::Address(0x7ffc))));
        for bad in ["", ":4", "a:", "a:0", "a+", "a+1z", "0xg", "a:99999999999"] {
            assert_eq!(parse(bad), Err(BadTarget), "{bad}");
        }
    }
}
