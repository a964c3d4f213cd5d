//! What a kernel image says about itself, through its BTF types and its kallsyms tables.
//! For a kernel that lacks them, the user can supply other files.

pub(crate) mod btf;
pub(crate) mod bytes;
mod kallsyms;
pub(crate) mod profile;
mod stored;
mod symbols;

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolKind};
use relog_recording::Header;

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

/// Where x86-64 Linux maps physical address 0 for its image.
const USUAL_IMAGE_BASE: u64 = 0xffff_ffff_8000_0000;

impl Description {
    /// Puts it in a recording's header.
    pub fn store(self, header: &mut Header) {
        (header.kernel_profile, header.kernel_symbols) = (self.profile, self.symbols);
        header.kernel_btf = self.btf;
    }
}

/// Why a file that the user supplied says nothing about a kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SupplementError {
    #[error("it is neither a vmlinux with symbols or BTF, nor a sound BTF file")]
    Unknown,
    #[error("it is of another build than the guest's kernel")]
    OtherBuild,
}

/// The types and the symbols of one kernel, from its image and from files beside it.
pub struct KernelInfo {
    btf: Option<Vec<u8>>,
    /// With the build id, even if it has no symbol.
    symbols: Symbols,
    /// Absent if the kernel is no ELF file.
    image_base: Option<u64>,
}

impl KernelInfo {
    /// Examines an uncompressed kernel, stripped or not.
    pub fn of_image(vmlinux: &[u8]) -> Self {
        let Ok(elf) = ElfFile64::<LittleEndian>::parse(vmlinux) else {
            return Self { btf: None, symbols: Symbols::default(), image_base: None };
        };
        // The kernel is loaded where it was linked: it is the decompressor that would move it.
        let text = elf.elf_program_headers().first();
        Self {
            btf: elf.section_by_name(".BTF").and_then(|btf| Some(btf.data().ok()?.into())),
            symbols: symbols(&elf),
            image_base: text
                .map(|text| text.p_vaddr(LittleEndian).wrapping_sub(text.p_paddr(LittleEndian))),
        }
    }

    /// What an original recording has kept of its kernel.
    pub fn of_recording(header: &Header) -> Self {
        Self {
            btf: zstd::bulk::decompress(&header.kernel_btf, stored::MOST_BTF_BYTES)
                .ok()
                .filter(|btf| !btf.is_empty()),
            symbols: Symbols::decode(&header.kernel_symbols),
            image_base: Some(USUAL_IMAGE_BASE),
        }
    }

    /// Takes the types of a BTF file, or the types and the symbols of a vmlinux.
    pub fn supplement(&mut self, file: &[u8]) -> Result<(), SupplementError> {
        if Btf::parse(file).is_some() {
            self.btf = Some(file.into());
            return Ok(());
        }
        let Self { btf, symbols, .. } = Self::of_image(file);
        if btf.is_none() && !symbols.has_variables() {
            return Err(SupplementError::Unknown);
        }
        let ids = [symbols.build_id(), self.symbols.build_id()];
        if ids[0] != ids[1] && ids.iter().all(|id| !id.is_empty()) {
            return Err(SupplementError::OtherBuild);
        }
        self.btf = btf.or(self.btf.take());
        if symbols.has_variables() {
            self.symbols = symbols;
        }
        Ok(())
    }

    /// What it takes to follow processes, or what is lacking.
    pub fn profile(&self) -> Result<Profile, ProfileError> {
        let image_base = self.image_base.ok_or(ProfileError::NotLinux)?;
        let btf = Btf::parse(self.btf.as_ref().ok_or(ProfileError::NoBtf)?)
            .ok_or(ProfileError::BadBtf)?;
        self.symbols.iter().next().ok_or(ProfileError::NoSymbols)?;
        Profile::new(&btf, &self.symbols, image_base)
    }

    /// This cannot fail, because any kernel can be recorded. What is wrong with it gets a warning,
    /// and is stored for whoever asks for processes.
    pub fn describe(&self) -> Description {
        let profile = self.profile();
        if let Err(reason) = &profile {
            tracing::warn!("this recording will replay, but will show no processes: {reason}");
        }
        let symbols = self.symbols.encode();
        let btf = self.btf.as_ref().and_then(|btf| zstd::bulk::compress(btf, FAST_LEVEL).ok());
        let mut btf = btf.unwrap_or_default();
        if symbols.len() + btf.len() > MOST_BYTES {
            tracing::warn!(
                "the kernel's BTF is too large for a recording, which keeps only its profile"
            );
            btf.clear();
        }
        Description { profile: stored::encode(&profile), symbols, btf }
    }
}

/// What a recording keeps about an uncompressed kernel, stripped or not.
pub fn describe(vmlinux: &[u8]) -> Description {
    KernelInfo::of_image(vmlinux).describe()
}

/// The kernel's own table, unless only the ELF file's has the variables.
fn symbols(elf: &ElfFile64<LittleEndian>) -> Symbols {
    let build_id = elf.build_id().ok().flatten().unwrap_or_default();
    let rodata = elf.section_by_name(".rodata");
    let kallsyms = rodata.and_then(|rodata| Kallsyms::find(rodata.data().ok()?, rodata.address()));
    let own =
        Symbols::new(build_id, |add| kallsyms.iter().for_each(|table| table.for_each(&mut *add)));
    if own.has_variables() {
        return own;
    }
    let mut listed: Vec<_> = elf.symbols().filter(|symbol| !symbol.is_undefined()).collect();
    listed.retain(|symbol| !matches!(symbol.kind(), SymbolKind::File | SymbolKind::Section));
    listed.sort_by_key(ObjectSymbol::address);
    let listed = Symbols::new(build_id, |add| {
        for symbol in listed {
            let letter = if symbol.kind() == SymbolKind::Text { b'T' } else { b'D' };
            add(symbol.address(), letter, symbol.name_bytes().unwrap_or_default());
        }
    });
    if listed.has_variables() { listed } else { own }
}
