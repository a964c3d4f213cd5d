//! Debian's kernel with a few words changed in its ELF headers, its BTF or its kallsyms.

#![no_main]

use std::ops::Range;
use std::sync::{LazyLock, Mutex};

use libfuzzer_sys::fuzz_target;
use memchr::memmem;
use relog_cpu::{DmaMemory, PhysAddr};
use relog_devices::{BoardConfig, Dma};
use relog_images::{Cache, Kernel};
use relog_introspect::{Profile, Symbols, describe};
use relog_vmm::boot::{self, BootImage};
use vm_memory::{GuestAddress, GuestMemoryBackend};

const BTF_MAGIC: &[u8] = b"\x9f\xeb\x01\x00\x18\x00\x00\x00";
const DIGIT_TOKENS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";

/// An image, and the parts of it that are parsed.
type Victim = (Vec<u8>, Vec<Range<usize>>);

static KERNEL: LazyLock<Mutex<Victim>> = LazyLock::new(|| {
    let cache = Cache::from_environment().unwrap();
    let kernel = Kernel::from_package(&cache, Kernel::DEFAULT_PACKAGE).unwrap();
    let image = std::fs::read(kernel.vmlinux).unwrap();
    let [btf, tokens] = [BTF_MAGIC, DIGIT_TOKENS].map(|mark| memmem::find(&image, mark).unwrap());
    let sections = usize::from_le_bytes(image[40..48].try_into().unwrap());
    let parts = vec![
        0..512,
        sections..sections + 2048,
        btf..btf + 24,
        btf..btf + (256 << 10),
        tokens - 512..tokens + 2048,
        tokens - (2 << 20)..tokens,
    ];
    Mutex::new((image, parts))
});

struct CheckedRam(DmaMemory);

impl Dma for CheckedRam {
    fn memory(&self) -> &DmaMemory {
        &self.0
    }

    fn will_write(&mut self, at: PhysAddr, length: u64) {
        assert!(self.0.check_range(GuestAddress(at.0), length as usize));
    }
}

fuzz_target!(|edits: Vec<(u8, u32, [u8; 4])>| {
    let (image, parts) = &mut *KERNEL.lock().unwrap();
    let mut undo = Vec::new();
    for (part, offset, mut word) in edits {
        let part = &parts[usize::from(part) % parts.len()];
        let at = part.start + offset as usize % part.len();
        image[at..at + 4].swap_with_slice(&mut word);
        undo.push((at, word));
    }

    let description = describe(image);
    _ = Profile::decode(&description.profile);
    _ = Symbols::decode(&description.symbols);
    if undo.iter().any(|&(at, _)| parts[0].contains(&at)) {
        let boot = BootImage { kernel: image, initrd: &[], cmdline: "" };
        let ram = DmaMemory::from_ranges(&[(GuestAddress(0), 128 << 20)]).unwrap();
        _ = boot::load(&boot, &BoardConfig::default(), &mut CheckedRam(ram));
    }

    undo.iter().rev().for_each(|(at, word)| image[*at..at + 4].copy_from_slice(word));
});
