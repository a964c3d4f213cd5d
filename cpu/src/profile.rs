//! The CPU that the guest sees, whatever the host is.

use std::arch::x86_64::__cpuid;

use crate::Seat;

/// The width of physical addresses.
pub(crate) const PHYSICAL_BITS: u32 = 44;
/// The size of an `xsave` area with every component.
pub(crate) const XSAVE_SIZE: usize = 832;

/// Everything that a guest can observe of its machine: the CPUID table, the instructions, the rule
/// of the clock and the devices. A recording names its model, and an excerpt keeps that of its input.
///
/// Code that decides any of those things matches on the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MachineModel {
    /// The machine of format version 1. It never changes, and tests pin it.
    V1,
    /// The machine that new guests get.
    V2,
}

impl MachineModel {
    /// The model of new guests.
    pub const LATEST: Self = Self::V2;
}

/// The guest's CPU: x86-64-v3, with the extensions named here. It is part of the recording format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    /// The machine that it is part of.
    pub model: MachineModel,
    /// AES-NI and carry-less multiplication.
    pub aes: bool,
    /// The SHA extensions.
    pub sha: bool,
    /// `adcx` and `adox`.
    pub adx: bool,
}

macro_rules! missing {
    ($($feature:tt),*) => {
        [$(($feature, is_x86_feature_detected!($feature))),*]
            .into_iter()
            .filter_map(|(name, present)| (!present).then_some(name))
    };
}

impl Profile {
    /// The richest profile that this host can run.
    pub fn host() -> Self {
        Self {
            model: MachineModel::LATEST,
            aes: missing!("aes", "pclmulqdq").next().is_none(),
            sha: is_x86_feature_detected!("sha"),
            adx: is_x86_feature_detected!("adx"),
        }
    }

    /// The features of this profile that the host lacks.
    pub fn missing_features(self) -> Vec<&'static str> {
        missing!("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cmpxchg16b", "xsave", "avx")
            .chain(missing!("avx2", "bmi1", "bmi2", "f16c", "fma", "lzcnt", "movbe"))
            .chain(missing!("aes", "pclmulqdq").filter(|_| self.aes))
            .chain(missing!("sha").filter(|_| self.sha))
            .chain(missing!("adx").filter(|_| self.adx))
            .collect()
    }

    /// EAX, EBX, ECX and EDX after `cpuid`.
    pub(crate) fn cpuid(self, leaf: u32, subleaf: u32, osxsave: bool, seat: Seat) -> [u32; 4] {
        let alone = self.cpuid_of_model_1(leaf, subleaf, osxsave);
        match self.model {
            MachineModel::V2 if seat.count > 1 => with_topology(alone, leaf, subleaf, seat),
            MachineModel::V1 | MachineModel::V2 => alone,
        }
    }

    /// The vendor is Intel on every host, because Linux then takes the clock's rate from leaf 0x15
    /// and needs no timer to calibrate against. It uses x2APIC only under a hypervisor that it knows.
    fn cpuid_of_model_1(self, leaf: u32, subleaf: u32, osxsave: bool) -> [u32; 4] {
        let bits = |numbers: &[u32]| numbers.iter().fold(0, |all, bit| all | 1 << bit);
        let when = |on: bool, numbers: &[u32]| if on { bits(numbers) } else { 0 };
        let cache = |kind: u32, level: u32, ways: u32, sets: u32| {
            [kind | level << 5 | 1 << 8, (ways - 1) << 22 | 63, sets - 1, 0]
        };
        let size = XSAVE_SIZE as u32;
        match (leaf, subleaf) {
            (0, _) => {
                let [b, d, c, _] = text(b"GenuineIntel");
                [0x16, b, c, d]
            }
            (1, _) => [
                0x0003_06c4,
                0x0001_0800,
                // sse3 ssse3 fma cx16 sse4.1 sse4.2 x2apic movbe popcnt tsc-deadline xsave avx
                // f16c rdrand hypervisor; pclmulqdq aes
                bits(&[0, 9, 12, 13, 19, 20, 21, 22, 23, 24, 26, 28, 29, 30, 31])
                    | when(self.aes, &[1, 25])
                    | when(osxsave, &[27]),
                // fpu de pse tsc msr pae cx8 apic pge cmov pat clflush mmx fxsr sse sse2
                bits(&[0, 2, 3, 4, 5, 6, 8, 9, 13, 15, 16, 19, 23, 24, 25, 26]),
            ],
            // Descriptor 0xff: see leaf 4.
            (2, _) => [0xff01, 0, 0, 0],
            (4, 0) => cache(1, 1, 8, 64),
            (4, 1) => cache(2, 1, 8, 64),
            (4, 2) => cache(3, 2, 8, 1024),
            (4, 3) => cache(3, 3, 16, 32768),
            // arat
            (6, _) => [bits(&[2]), 0, 0, 0],
            // bmi1 avx2 smep bmi2 erms rdseed; adx; sha. rdpid. fsrm arch-capabilities.
            (7, 0) => [
                0,
                bits(&[3, 5, 7, 8, 9, 18]) | when(self.adx, &[19]) | when(self.sha, &[29]),
                bits(&[22]),
                bits(&[4, 29]),
            ],
            (0xb, 0 | 1) => [0, 1, (subleaf + 1) << 8 | subleaf, 0],
            (0xd, 0) => [crate::bits::xstate::ALL as u32, size, size, 0],
            (0xd, 2) => [256, size - 256, 0, 0],
            (0x15, _) => [1, 1, 1_000_000_000, 0],
            (0x16, _) => [1000, 1000, 1000, 0],
            (0x4000_0000, _) => {
                let [b, c, d, _] = text(b"KVMKVMKVM");
                [0x4000_0001, b, c, d]
            }
            // Port I/O needs no delays.
            (0x4000_0001, _) => [bits(&[1]), 0, 0, 0],
            (0x8000_0000, _) => [0x8000_0008, 0, 0, 0],
            // lahf lzcnt prefetchw. syscall nx rdtscp lm.
            (0x8000_0001, _) => [0, 0, bits(&[0, 5, 8]), bits(&[11, 20, 27, 29])],
            (0x8000_0002, _) => text(b"relog x86-64-v3"),
            (0x8000_0006, _) => [0, 0, 512 << 16 | 6 << 12 | 64, 0],
            // invariant tsc
            (0x8000_0007, _) => [0, 0, 0, bits(&[8])],
            (0x8000_0008, _) => [48 << 8 | PHYSICAL_BITS, 0, 0, 0],
            _ => [0; 4],
        }
    }
}

/// Makes the vCPUs the cores of one package, with one thread each and the last cache in common.
fn with_topology([a, b, c, d]: [u32; 4], leaf: u32, subleaf: u32, seat: Seat) -> [u32; 4] {
    const SEVERAL_IN_PACKAGE: u32 = 1 << 28;
    let (number, count) = (u32::from(seat.number), u32::from(seat.count));
    let ids = count.next_power_of_two();
    match (leaf, subleaf) {
        (1, _) => [a, b & 0xffff | ids << 16 | number << 24, c, d | SEVERAL_IN_PACKAGE],
        (4, 0..=2) => [a | (ids - 1) << 26, b, c, d],
        (4, 3) => [a | (ids - 1) << 26 | (ids - 1) << 14, b, c, d],
        (0xb, 1) => [ids.ilog2(), count, c, number],
        (0xb, _) => [a, b, c, number],
        _ => [a, b, c, d],
    }
}

fn text(bytes: &[u8]) -> [u32; 4] {
    let mut padded = [0; 16];
    padded[..bytes.len()].copy_from_slice(bytes);
    bytemuck::cast(padded)
}

fn string(words: &[u32]) -> String {
    String::from_utf8_lossy(bytemuck::cast_slice(words)).trim_matches(['\0', ' ']).to_owned()
}

/// The maker of the host's CPU, such as `AuthenticAMD`.
pub fn host_vendor() -> String {
    let leaf = __cpuid(0);
    string(&[leaf.ebx, leaf.edx, leaf.ecx])
}

/// The name of the host's CPU model.
pub fn host_model() -> String {
    let leaves = (0x8000_0002..=0x8000_0004).map(__cpuid);
    string(&leaves.flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use super::*;

    #[test]
    fn the_cpuid_tables_never_change() {
        let (alone, among_three) = (Seat { number: 0, count: 1 }, Seat { number: 2, count: 3 });
        for model in [MachineModel::V1, MachineModel::V2] {
            assert_eq!(table(model, alone), include_str!("../../tests/recordings/v1/cpuid.txt"));
        }
        let pinned = include_str!("../../tests/recordings/v2/cpuid.txt");
        assert_eq!(table(MachineModel::V2, among_three), pinned);
    }

    fn table(model: MachineModel, seat: Seat) -> String {
        let mut table = String::new();
        let ranges = [0..0x30, 0x4000_0000..0x4000_0110, 0x8000_0000..0x8000_0030];
        for on in [false, true] {
            let profile = Profile { model, aes: on, sha: on, adx: on };
            writeln!(table, "extensions and OSXSAVE: {on}").unwrap();
            for leaf in ranges.clone().into_iter().flatten() {
                // A subleaf is listed where it differs from the one before.
                let mut last = [0; 4];
                for subleaf in 0..64 {
                    let words = profile.cpuid(leaf, subleaf, on, seat);
                    if words != last {
                        writeln!(table, "{leaf:08x}.{subleaf} {words:08x?}").unwrap();
                    }
                    last = words;
                }
            }
        }
        table
    }
}
