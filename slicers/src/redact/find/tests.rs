//! Tests of the matcher.

use data_encoding::{BASE64_NOPAD, HEXLOWER, HEXUPPER};

use super::matcher::*;
use crate::redact::Secrets;

const SECRET: &[u8] = b"Tr0ub4dor&3-and-more";

fn matcher(text: &[u8]) -> Matcher {
    let mut secrets = Secrets::default();
    secrets.add_text("it".into(), text).unwrap();
    Matcher::new(&secrets, true)
}

fn ranges(matcher: &mut Matcher, bytes: &[u8]) -> Vec<(usize, usize)> {
    let hits = matcher.find(bytes, 0..bytes.len());
    hits.iter().map(|hit| (hit.range.start, hit.range.end)).collect()
}

#[test]
fn every_fragment_is_found_at_every_offset_from_any_of_its_bytes() {
    let mut matcher = matcher(SECRET);
    for fragment in SECRET.windows(FRAGMENT) {
        for (before, after) in (0..12).flat_map(|before| [(before, 0), (before, 9)]) {
            let bytes = [&vec![0; before], fragment, &vec![0; after]].concat();
            for at in before..before + FRAGMENT {
                let expected = Hit { secret: 0, range: before..before + FRAGMENT };
                assert_eq!(matcher.find(&bytes, at..at + 1), [expected]);
            }
            assert_eq!(ranges(&mut matcher, &bytes[..before + FRAGMENT - 1]), []);
        }
    }
}

#[test]
fn a_typo_leaves_only_fragments() {
    let mut matcher = matcher(SECRET);
    assert_eq!(matcher.presence(0), Presence::Absent);
    assert_eq!(ranges(&mut matcher, b"Tr0ub4dor&3-and-morE"), [(0, 19)]);
    assert_eq!(matcher.presence(0), Presence::Fragments);
    ranges(&mut matcher, SECRET);
    assert_eq!(matcher.presence(0), Presence::Whole);
}

#[test]
fn short_and_repetitive_secrets_are_found_whole() {
    assert_eq!(ranges(&mut matcher(b"4711"), b"pin 4711 471"), [(4, 8)]);
    assert_eq!(ranges(&mut matcher(b"aaaaaaaaab"), b"aaaaaaaa aaaaaaaaab"), [(9, 19)]);
}

#[test]
fn encodings_are_found_inside_longer_ones() {
    for prefix in ["", "u:", "usr:"] {
        let whole = [prefix.as_bytes(), SECRET, b"\n"].concat();
        for code in [&HEXLOWER, &HEXUPPER, &BASE64_NOPAD] {
            let mut matcher = matcher(SECRET);
            ranges(&mut matcher, code.encode(&whole).as_bytes());
            assert_eq!(matcher.presence(0), Presence::Whole);
        }
    }
}

#[test]
fn what_a_pattern_matched_is_found_in_fragments_until_it_is_released() {
    let mut secrets = Secrets::default();
    secrets.add_pattern("it".into(), "key=(?<secret>[a-z]{12})").unwrap();
    let mut matcher = Matcher::new(&secrets, false);
    assert_eq!(ranges(&mut matcher, b"..cdefghij.."), []);
    assert_eq!(ranges(&mut matcher, b"key=abcdefghijkl"), [(4, 16)]);
    assert_eq!(ranges(&mut matcher, b"..cdefghij.."), [(2, 10)]);
    matcher.release(0, b"cdefghij");
    assert_eq!(ranges(&mut matcher, b"..cdefghij.."), []);
}
