//! Unpacks a bzImage, as laid out in the kernel's Documentation/arch/x86/boot.rst.

use std::io;

use crate::compression::decompress;

const SECTOR_SIZE: usize = 512;
const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

/// The ELF file inside a bzImage.
pub(crate) fn unpack(image: &[u8]) -> io::Result<Vec<u8>> {
    if image.get(MAGIC..MAGIC + 4) != Some(b"HdrS") {
        return Err(io::Error::other("it has neither an ELF nor a bzImage header"));
    }
    decompress(payload(image).ok_or_else(|| io::Error::other("it is cut short"))?)
}

fn payload(image: &[u8]) -> Option<&[u8]> {
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let setup_sectors = match image[SETUP_SECTORS] {
        0 => 4,
        sectors => usize::from(sectors),
    };
    let start = (1 + setup_sectors) * SECTOR_SIZE + field(PAYLOAD_OFFSET)?;
    image.get(start..start + field(PAYLOAD_LENGTH)?)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const CONTENT: &[u8] = b"\x7fELF and so on, and so on, and so on";

    fn images() -> [Vec<u8>; 3] {
        let block = lz4_flex::block::compress(CONTENT);
        let lz4 = [b"\x02\x21\x4c\x18", &(block.len() as u32).to_le_bytes()[..], &block].concat();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(CONTENT).unwrap();
        [lz4, gzip.finish().unwrap(), zstd::encode_all(CONTENT, 1).unwrap()].map(|mut payload| {
            payload.extend((CONTENT.len() as u32).to_le_bytes());
            let mut image = vec![0; 2 * SECTOR_SIZE];
            image[SETUP_SECTORS] = 1;
            image[MAGIC..][..4].copy_from_slice(b"HdrS");
            image[PAYLOAD_LENGTH..][..4].copy_from_slice(&(payload.len() as u32).to_le_bytes());
            [image, payload].concat()
        })
    }

    #[test]
    fn each_compression_unpacks_and_a_cut_image_does_not() {
        for image in images() {
            assert_eq!(unpack(&image).unwrap(), CONTENT);
            assert!((0..image.len()).all(|length| unpack(&image[..length]).is_err()));
        }
    }

    #[test]
    fn a_damaged_image_is_unpacked_or_refused_within_bounds() {
        let mut random = fastrand::Rng::with_seed(1);
        for image in images() {
            for _ in 0..300 {
                let mut image = image.clone();
                let at = [SETUP_SECTORS, PAYLOAD_OFFSET, PAYLOAD_LENGTH, image.len() - 40];
                image[at[random.usize(..4)] + random.usize(..4)] = random.u8(..);
                assert!(unpack(&image).map_or(true, |bytes| bytes.len() < 1 << 20));
            }
        }
    }
}
