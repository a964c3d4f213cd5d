//! What a kernel image says about itself, through its BTF types and its kallsyms tables.

mod btf;
pub(crate) mod bytes;
mod kallsyms;
pub(crate) mod profile;
mod stored;
mod symbols;

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian, Object, ObjectSection};

use btf::Btf;
use kallsyms::Kallsyms;
pub use profile::{Profile, ProfileError};
pub use stored::KernelLayout;
pub use symbols::{Symbol, Symbols};

/// What a recording keeps about its kernel.
#[derive(Clone, Debug)]
pub struct Description {
    /// Two kilobytes for [`Profile::decode`]: the profile, or the reason why there is none.
    pub profile: Vec<u8>,
    /// A few megabytes for [`Symbols::decode`], which only a debugger needs.
    pub symbols: Vec<u8>,
    /// A megabyte or two for [`KernelLayout`]: the BTF, compressed. Empty if there is none.
    pub btf: Vec<u8>,
}

/// The most that symbols and BTF may take of a header, whose other fields need room too.
const MOST_BYTES: usize = relog_recording::limits::CHUNK_BYTES - (2 << 20);
/// Every recording waits for the compression of the BTF.
const FAST_LEVEL: i32 = 1;

/// Examines an uncompressed kernel, stripped or not. This cannot fail, because any kernel can be
/// recorded; what is wrong with it gets a warning, and is stored for whoever asks for processes.
pub fn describe(vmlinux: &[u8]) -> Description {
    let elf = ElfFile64::<LittleEndian>::parse(vmlinux).ok();
    let symbols = elf.as_ref().and_then(symbols);
    let btf = elf.as_ref().and_then(|elf| section(elf, ".BTF"));
    let profile = elf.ok_or(ProfileError::NotLinux).and_then(|elf| profile(&elf, symbols.as_ref()));
    if let Err(reason) = &profile {
        tracing::warn!("this recording will replay, but will show no processes: {reason}");
    }
    let symbols = symbols.unwrap_or_default().encode();
    let btf = btf.and_then(|btf| zstd::bulk::compress(btf, FAST_LEVEL).ok());
    let mut btf = btf.unwrap_or_default();
    if symbols.len() + btf.len() > MOST_BYTES {
        tracing::warn!(
            "the kernel's BTF is too large for a recording, which keeps only its profile"
        );
        btf.clear();
    }
    Description { profile: stored::encode(&profile), symbols, btf }
}

fn symbols(elf: &ElfFile64<LittleEndian>) -> Option<Symbols> {
    let build_id = elf.build_id().ok().flatten().unwrap_or_default();
    let rodata = elf.section_by_name(".rodata")?;
    Some(Symbols::new(&Kallsyms::find(rodata.data().ok()?, rodata.address())?, build_id))
}

fn profile(
    elf: &ElfFile64<LittleEndian>,
    symbols: Option<&Symbols>,
) -> Result<Profile, ProfileError> {
    let btf =
        Btf::parse(section(elf, ".BTF").ok_or(ProfileError::NoBtf)?).ok_or(ProfileError::BadBtf)?;
    // The kernel is loaded where it was linked: it is the decompressor that would move it.
    let text = elf.elf_program_headers().first().ok_or(ProfileError::NotLinux)?;
    let image_base = text.p_vaddr(LittleEndian).wrapping_sub(text.p_paddr(LittleEndian));
    Profile::new(&btf, symbols.ok_or(ProfileError::NoSymbols)?, image_base)
}

fn section<'a>(elf: &ElfFile64<'a, LittleEndian>, name: &str) -> Option<&'a [u8]> {
    elf.section_by_name(name)?.data().ok()
}
