//! The compression formats of kernels, their modules and container images.

use std::io::{self, BufRead, Read};

/// More than any kernel or module unpacks to.
const LIMIT: usize = 512 << 20;

const GZIP: &[u8] = b"\x1f\x8b";
const XZ: &[u8] = b"\xfd7zXZ\0";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const LZ4_LEGACY: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_LEGACY_BLOCK_SIZE: usize = 8 << 20;

/// Unpacks the first stream in `packed`, whatever follows it.
pub(crate) fn decompress(packed: &[u8]) -> io::Result<Vec<u8>> {
    if let Some(blocks) = packed.strip_prefix(LZ4_LEGACY) {
        lz4_legacy(blocks)
    } else if packed.starts_with(ZSTD) {
        let mut decoder = zstd::Decoder::with_buffer(packed)?.single_frame();
        decoder.window_log_max(LIMIT.ilog2())?;
        read_bounded(decoder)
    } else if packed.starts_with(XZ) {
        read_bounded(lzma_rust2::XzReader::new(packed, false))
    } else if packed.starts_with(GZIP) {
        read_bounded(flate2::bufread::GzDecoder::new(packed))
    } else {
        Err(io::Error::other("its compression is not gzip, LZ4, xz or zstd"))
    }
}

/// Whether a file that starts like this is one that [`stream`] unpacks.
pub(crate) fn is_stream(start: &[u8]) -> bool {
    [GZIP, XZ, ZSTD].iter().any(|magic| start.starts_with(magic))
}

/// Unpacks a whole file of any size as it is read. One that is not packed passes through.
pub(crate) fn stream<'a>(mut file: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let start = file.fill_buf()?;
    Ok(if start.starts_with(GZIP) {
        Box::new(flate2::bufread::MultiGzDecoder::new(file))
    } else if start.starts_with(ZSTD) {
        Box::new(zstd::Decoder::with_buffer(file)?)
    } else if start.starts_with(XZ) {
        Box::new(lzma_rust2::XzReader::new(file, true))
    } else {
        Box::new(file)
    })
}

fn read_bounded(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(LIMIT as u64 + 1).read_to_end(&mut bytes)?;
    check_size(&bytes)?;
    Ok(bytes)
}

fn check_size(bytes: &[u8]) -> io::Result<()> {
    if bytes.len() > LIMIT {
        return Err(io::Error::other(format!("it unpacks to more than {} MiB", LIMIT >> 20)));
    }
    Ok(())
}

/// The legacy frame has no end mark; in a kernel, the unpacked size follows the last block.
fn lz4_legacy(mut blocks: &[u8]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut buffer = vec![0; LZ4_LEGACY_BLOCK_SIZE];
    while let Some((size, rest @ [_, ..])) = blocks.split_first_chunk() {
        let split = rest.split_at_checked(u32::from_le_bytes(*size) as usize);
        let (block, rest) = split.ok_or(io::ErrorKind::UnexpectedEof)?;
        let size =
            lz4_flex::block::decompress_into(block, &mut buffer).map_err(io::Error::other)?;
        bytes.extend_from_slice(&buffer[..size]);
        check_size(&bytes)?;
        blocks = rest;
    }
    Ok(bytes)
}
