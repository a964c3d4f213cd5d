//! Reads the escapes of URLs, JSON, C and HTML.

/// What stands for any character outside ASCII.
pub(super) const FOREIGN: u8 = 0x7f;
/// The longest name of an HTML entity that is looked for.
const LONGEST_NAME: usize = 8;

/// The code of the character that an escape at the start of `bytes` spells, and its length.
pub(super) fn escape(bytes: &[u8]) -> Option<(u32, usize)> {
    let after = |start: usize, found: Option<(u32, usize)>| {
        found.map(|(code, length)| (code, start + length))
    };
    let exactly = |digits: &[u8], count| number(digits, 16, count).filter(|it| it.1 == count);
    let entity =
        |(code, end): (u32, usize)| (bytes.get(end) == Some(&b';')).then_some((code, end + 1));
    match bytes {
        // A URL within a URL has its escapes escaped.
        [b'%', b'2', b'5', rest @ ..] if exactly(rest, 2).is_some() => after(3, exactly(rest, 2)),
        [b'%' | b'\\', b'u', rest @ ..] => after(2, exactly(rest, 4)),
        [b'%', rest @ ..] => after(1, exactly(rest, 2)),
        [b'\\', b'U', rest @ ..] => after(2, exactly(rest, 8)),
        [b'\\', b'x', rest @ ..] => after(2, exactly(rest, 2)),
        [b'\\', b'0'..=b'7', ..] => after(1, number(&bytes[1..], 8, 3)),
        [b'\\', letter, ..] => {
            let index = b"abtnvfr".iter().position(|known| known == letter)?;
            Some((0x07 + index as u32, 2))
        }
        [b'&', b'#', b'x' | b'X', rest @ ..] => entity(after(3, number(rest, 16, 6))?),
        [b'&', b'#', rest @ ..] => entity(after(2, number(rest, 10, 7))?),
        [b'&', rest @ ..] => {
            let name = rest.iter().take(LONGEST_NAME).take_while(|it| it.is_ascii_alphabetic());
            let name = &rest[..name.count()];
            let character = match name {
                [] | [_] => return None,
                b"amp" => b'&',
                b"lt" => b'<',
                b"gt" => b'>',
                b"quot" => b'"',
                b"apos" => b'\'',
                _ => FOREIGN,
            };
            entity((character.into(), 1 + name.len()))
        }
        _ => None,
    }
}

/// The number of up to `most` digits at the start of `bytes`, and how many it has.
fn number(bytes: &[u8], radix: u32, most: usize) -> Option<(u32, usize)> {
    let digits = bytes.iter().take(most).map_while(|&byte| char::from(byte).to_digit(radix));
    let (value, count) = digits.fold((0, 0), |(value, count), it| (value * radix + it, count + 1));
    (count > 0).then_some((value, count))
}
