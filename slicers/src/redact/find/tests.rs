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
                let expected = Hit::new(0, before..before + FRAGMENT);
                assert_eq!(matcher.find(&bytes, at..at + 1), [expected]);
            }
            assert_eq!(ranges(&mut matcher, &bytes[..before + FRAGMENT - 1]), []);
        }
    }
}

#[test]
fn a_disguise_is_found_from_any_of_its_bytes_however_wide_its_gaps() {
    let mut matcher = matcher("Zq7v-é-Xk2PbLw".as_bytes());
    let spread = "Z\0\0\0\0\0\0\0\0q7v-é-é-é-é-é-é-é-é-X&#107;\0\0\0\0\0\0\0\x002PbL".as_bytes();
    for before in 40..56 {
        let bytes = [&vec![0; before], spread, &[0; 40]].concat();
        for at in before..before + spread.len() {
            let hits = matcher.find(&bytes, at..at + 1);
            let ranges: Vec<_> = hits.into_iter().map(|hit| hit.range).collect();
            assert_eq!(ranges.first(), Some(&(before..before + spread.len())), "from byte {at}");
        }
    }
}

#[test]
fn a_typo_leaves_only_fragments() {
    let mut matcher = matcher(SECRET);
    assert_eq!(matcher.presence(0), Presence::Absent);
    assert_eq!(ranges(&mut matcher, b"Tr0ub4dor&3-and-morx"), [(0, 19)]);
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

/// The text with the bytes of each hit as stars.
fn starred(matcher: &mut Matcher, text: &str) -> String {
    let mut bytes = text.as_bytes().to_vec();
    for hit in matcher.find(text.as_bytes(), 0..text.len()) {
        hit.bytes().for_each(|at| bytes[at] = b'*');
    }
    String::from_utf8(bytes).unwrap()
}

#[test]
fn escapes_are_found_and_count_as_the_whole_secret() {
    let secret = "<Zq7 vXk@t2&Pb\"Lw/9ö!";
    let each = |spell: fn(u32) -> String| secret.chars().map(|it| spell(it.into())).collect();
    for form in [
        "%3CZq7+vXk%40t2%26Pb%22Lw%2f9%C3%B6%21".to_owned(),
        "%253CZq7%2520vXk%2540t2%2526Pb%2522Lw%252F9%25C3%25B6%2521".to_owned(),
        "&lt;Zq7 vXk@t2&amp;Pb&quot;Lw&#x2F;9&ouml;!".to_owned(),
        each(|code| format!("\\u{code:04x}")),
        each(|code| format!("\\x{code:02X}")),
        each(|code| format!("\\{code:03o}")),
        each(|code| format!("&#{code};")),
    ] {
        let mut matcher = matcher(secret.as_bytes());
        let expected = format!("p={};q", "*".repeat(form.len()));
        assert_eq!(starred(&mut matcher, &format!("p={form};q")), expected, "{form}");
        assert_eq!(matcher.presence(0), Presence::Whole, "{form}");
    }
}

#[test]
fn a_secret_is_found_reversed_recased_and_spread_out_but_not_its_separators() {
    let secret = std::str::from_utf8(SECRET).unwrap();
    let spread = |text: &str, with| text.chars().map(String::from).collect::<Vec<_>>().join(with);
    for text in [secret.into(), secret.to_uppercase(), secret.chars().rev().collect()] {
        for separator in ["", " ", "\0", "\0\0\0", "', '", "\r\n"] {
            let found = starred(&mut matcher(SECRET), &format!("a {} z", spread(&text, separator)));
            assert_eq!(found, format!("a {} z", spread(&"*".repeat(text.len()), separator)));
        }
    }
    let mut card = matcher(b"4916338506082832");
    assert_eq!(starred(&mut card, "4916 3385 0608 2832"), "**** **** **** ****");
}

#[test]
fn a_disguise_is_found_from_any_of_its_bytes() {
    let (matcher, text) = (matcher(SECRET), b"T.R.0.U.B.4.D.O.R.%26.3.-.A.N.D.-.M.O.R.E");
    assert!((0..text.len()).all(|at| !matcher.peek_at(text, at..at + 1).is_empty()));
}

#[test]
fn what_any_memory_holds_is_no_disguise() {
    assert_eq!(ranges(&mut matcher(b"key-abcdefghijklm"), b"A B C D E F G H I J K L M"), []);
    assert_eq!(ranges(&mut matcher(b"471108"), b"4.7.1.1.0.8"), []);
    assert!(!matcher(b"471108").knows_disguises(0));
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

#[test]
fn a_disguise_is_found_at_any_depth_of_a_long_text() {
    let matcher = matcher(SECRET);
    for filler in [&b"q"[..], b"q-", b"%41", b"\0"] {
        for before in 0..1100 {
            let text = [&filler.repeat(before)[..], b" T.R.%30.U.B.4.D.O.R.3 "].concat();
            assert_eq!(matcher.peek(&text).len(), 1, "after {before} of {filler:?}");
        }
    }
}
