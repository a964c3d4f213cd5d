//! Finds a kernel, its ELF image and its modules.

use std::{
    borrow::Cow,
    ffi::OsString,
    fmt::Display,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use object::{Architecture, Object, ObjectKind, ObjectSegment};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Cache, apt, bzimage,
    cache::stamp,
    error::{At, Error, Result},
    modules::Modules,
};

const UBUNTU_PACKAGE: &str = "linux-image-virtual";
/// No kernel file is larger, even with debugging information.
const MAX_FILE_SIZE: u64 = 2 << 30;

/// A Linux kernel for x86-64.
#[derive(Debug, Clone)]
pub struct Kernel {
    /// The file that it came from, a bzImage or an ELF file.
    pub image: PathBuf,
    /// Its ELF file: the image itself, or an unpacked copy in the cache.
    pub vmlinux: PathBuf,
    /// Its modules, if they lie at `../lib/modules/VERSION` from the image's folder.
    pub modules: Option<PathBuf>,
}

impl Kernel {
    /// The package that stands for the stock cloud kernel of the host's Debian release.
    pub const DEFAULT_PACKAGE: &str = "linux-image-cloud-amd64";

    /// Debian's stock cloud kernel, or Ubuntu's for virtual machines, or else the host's own.
    pub fn find_default(cache: &Cache) -> Result<Self> {
        // To learn that apt lacks a package takes an update of its lists.
        let is_ubuntu =
            apt::is_cached(cache, UBUNTU_PACKAGE) && !apt::is_cached(cache, Self::DEFAULT_PACKAGE);
        let first = if is_ubuntu { UBUNTU_PACKAGE } else { Self::DEFAULT_PACKAGE };
        let packaged = match Self::from_package(cache, first) {
            Err(error @ Error::NoPackage(_)) => match Self::from_package(cache, UBUNTU_PACKAGE) {
                Err(Error::NoPackage(_)) => Err(error),
                ubuntu => ubuntu,
            },
            found => found,
        };
        packaged.or_else(|error| {
            let Some(image) = host_image() else { return Err(Error::NoKernel(error.into())) };
            tracing::warn!("using {}, for want of Debian's kernel: {error}", image.display());
            Self::open(cache, &image)
        })
    }

    /// The kernel that a Debian package such as `linux-image-6.12-cloud-amd64` stands for.
    pub fn from_package(cache: &Cache, package: &str) -> Result<Self> {
        Self::from_package_with(cache, package, &[])
    }

    /// The same, with options for apt, such as a configuration that names another suite.
    pub fn from_package_with(cache: &Cache, package: &str, options: &[OsString]) -> Result<Self> {
        Self::open(cache, &apt::fetch(cache, package, options, "kernel", packaged_image)?)
    }

    /// The kernel in a bzImage or an ELF file.
    pub fn open(cache: &Cache, image: &Path) -> Result<Self> {
        let metadata = fs::metadata(image).at("open the kernel", image)?;
        if !metadata.is_file() || metadata.len() > MAX_FILE_SIZE {
            return Err(not_a_kernel(image, "it is not a file of a kernel's size"));
        }
        let real = image.canonicalize().at("open the kernel", image)?;
        let key = xxh3_64(&[real.as_os_str().as_encoded_bytes(), &stamp(&metadata)].concat());
        let entry = cache.entry("kernels", &format!("{key:016x}"), |draft| {
            let bytes = fs::read(image).at("read the kernel", image)?;
            unpack(&bytes, draft, |reason| not_a_kernel(image, reason))
        })?;

        let version = fs::read_to_string(entry.join("version")).ok();
        let modules = version.zip(real.parent()).and_then(|(version, folder)| {
            let places = ["../lib/modules", "../usr/lib/modules", ".."];
            places.iter().map(|place| folder.join(place).join(&version)).find(|path| path.is_dir())
        });
        let vmlinux = Some(entry.join("vmlinux")).filter(|path| path.exists()).unwrap_or(real);
        Ok(Self { image: image.into(), vmlinux, modules })
    }

    /// The ELF file of a bzImage or an ELF file that is in memory. `refuse` words a bad one's error.
    pub(crate) fn unpack_cached(
        cache: &Cache,
        image: &[u8],
        refuse: impl Fn(&dyn Display) -> Error,
    ) -> Result<Vec<u8>> {
        // The image is a stranger's, who must not be able to choose the entry of another.
        let name = data_encoding::HEXLOWER.encode(&Sha256::digest(image));
        let vmlinux =
            cache.entry("kernels", &name, |draft| unpack(image, draft, refuse))?.join("vmlinux");
        if vmlinux.exists() { fs::read(&vmlinux).at("read", &vmlinux) } else { Ok(image.into()) }
    }
}

/// Whether a kernel is known to find virtio devices on PCI and nowhere else, as Red Hat's does.
pub(crate) fn has_only_virtio_pci(vmlinux: &[u8], modules: Option<&Modules>) -> bool {
    // Without its modules, a driver that is built in shows by a text that only it has.
    let has = |driver, text: &[u8]| match modules {
        Some(modules) => modules.has(driver),
        None => memchr::memmem::find(vmlinux, text).is_some(),
    };
    !has("virtio_mmio", b"LNRO0005\0") && has("virtio_pci", b"virtio-pci\0")
}

/// Checks an image, and puts its `version` and, if it is packed, its `vmlinux` into `folder`.
fn unpack(image: &[u8], folder: &Path, refuse: impl Fn(&dyn Display) -> Error) -> Result<()> {
    let mut bytes = Cow::from(image);
    if !bytes.starts_with(&object::elf::ELFMAG) {
        bytes = bzimage::unpack(image).map_err(|error| refuse(&error))?.into();
        fs::write(folder.join("vmlinux"), &bytes).at("write to", folder)?;
    }
    let elf = object::File::parse(&*bytes).map_err(|error| refuse(&error))?;
    if elf.architecture() != Architecture::X86_64 {
        return Err(refuse(&"it is for another processor"));
    }
    let dynamic = elf.section_by_name(".interp").is_some();
    if elf.kind() != ObjectKind::Executable || dynamic || elf.segments().all(|s| s.size() == 0) {
        return Err(refuse(&"it is an ordinary program or library"));
    }
    match version(&bytes) {
        Some(version) => fs::write(folder.join("version"), version).at("write to", folder),
        None => Ok(()),
    }
}

/// The version in the kernel's banner, as `uname -r` prints it.
fn version(vmlinux: &[u8]) -> Option<&[u8]> {
    const BANNER: &[u8] = b"Linux version ";
    memchr::memmem::find_iter(vmlinux, BANNER).find_map(|start| {
        let word = vmlinux[start + BANNER.len()..].split(|byte| !byte.is_ascii_graphic()).next()?;
        (word.first()?.is_ascii_digit() && !word.contains(&b'/')).then_some(word)
    })
}

/// The image in an unpacked package: `boot/vmlinuz-VERSION`, or else the one among its modules.
fn packaged_image(tree: &Path) -> Option<PathBuf> {
    let list = |folder| fs::read_dir(tree.join(folder)).into_iter().flatten().flatten();
    let in_boot =
        list("boot").filter(|file| file.file_name().as_encoded_bytes().starts_with(b"vmlinuz"));
    let among_modules = list("usr/lib/modules").map(|version| version.path().join("vmlinuz"));
    in_boot.map(|file| file.path()).chain(among_modules).find(|image| image.is_file())
}

/// The running kernel's image, if this user may read it.
fn host_image() -> Option<PathBuf> {
    let version = fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let version = version.trim();
    [format!("/boot/vmlinuz-{version}"), format!("/lib/modules/{version}/vmlinuz")]
        .into_iter()
        .map(PathBuf::from)
        .find(|path| File::open(path).and_then(|mut file| file.read_exact(&mut [0])).is_ok())
}

fn not_a_kernel(path: &Path, reason: impl ToString) -> Error {
    Error::NotAKernel { path: path.into(), reason: reason.to_string() }
}
