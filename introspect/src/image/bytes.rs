//! Little-endian numbers at untrusted offsets.

fn array_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    array_at(bytes, at).map(u16::from_le_bytes)
}

pub fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    array_at(bytes, at).map(u32::from_le_bytes)
}

pub fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    array_at(bytes, at).map(u64::from_le_bytes)
}

/// Overwrites a few bytes or runs of bytes, and sometimes cuts the end off.
#[cfg(test)]
pub fn damage(mut bytes: Vec<u8>, seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len());
        let end = (at + rng.usize(1..5)).min(bytes.len());
        bytes[at..end].fill([0, 0xff, rng.u8(..8), rng.u8(..)][rng.usize(..4)]);
    }
    if rng.u8(..8) == 0 {
        bytes.truncate(rng.usize(..bytes.len()));
    }
    bytes
}
