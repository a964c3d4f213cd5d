//! Which instructions exist, and which the translator passes through, is part of the format.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Decoder, DecoderOptions};
use relog_cpu::{MachineModel, Profile, Treatment};

/// Everything that can come before an opcode byte: prefixes, and the escapes to each opcode map.
fn openings() -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    for prefix in [&[][..], &[0x66], &[0x67], &[0xf2], &[0xf3], &[0x66, 0xf2]] {
        for rex in [&[][..], &[0x48]] {
            for escape in [&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]] {
                all.push([prefix, rex, escape].concat());
            }
        }
    }
    for map in 1..=3 {
        for (wide, length_and_prefix) in (0..16).map(|bits| (bits >> 3, bits & 7)) {
            all.push(vec![0xc4, 0xe0 | map, wide << 7 | 0x78 | length_and_prefix]);
        }
    }
    all
}

/// One line for each opcode that `profile` runs, with its treatments over all operands.
fn listing(profile: Profile) -> BTreeSet<String> {
    let mut treatments = BTreeMap::<_, Vec<Treatment>>::new();
    for opening in openings() {
        for [opcode, modrm] in (0..=u16::MAX).map(u16::to_be_bytes) {
            let mut bytes = [0x10; 16];
            bytes[..opening.len()].copy_from_slice(&opening);
            bytes[opening.len()..][..2].copy_from_slice(&[opcode, modrm]);
            // Displacements add nothing.
            if !matches!(modrm >> 6, 0 | 3) {
                continue;
            }
            let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
            let treatment = profile.treatment(&instruction);
            if treatment != Treatment::Undefined {
                let seen = treatments.entry(instruction.code()).or_default();
                if !seen.contains(&treatment) {
                    seen.push(treatment);
                }
            }
        }
    }
    treatments.iter().map(|(code, seen)| format!("{code:?} {seen:?}")).collect()
}

#[test]
fn the_opcodes_never_change() {
    [MachineModel::V1, MachineModel::V2].into_iter().for_each(assert_pinned);
}

fn assert_pinned(model: MachineModel) {
    let [plain, rich] =
        [false, true].map(|on| listing(Profile { model, aes: on, sha: on, adx: on }));
    assert!(plain.is_subset(&rich));
    let mark = |line: &String| {
        if plain.contains(line) { line.clone() } else { format!("{line} with an extension") }
    };
    let found: BTreeSet<_> = rich.iter().map(mark).collect();
    let pinned = include_str!("../../../tests/recordings/v1/opcodes.txt");
    let pinned: BTreeSet<_> = pinned.lines().map(String::from).collect();
    let changed: Vec<_> = found.symmetric_difference(&pinned).collect();
    assert!(changed.is_empty(), "{changed:#?}");
}
