//! A kernel's profile as a recording stores it: named numbers, and the BTF to derive more.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use relog_recording::wire::{FromWire, ToWire, v1, v2};
use relog_recording::{Header, decode, encoded, mirror};

use super::btf::Btf;
use super::profile::{Hooks, Offsets, Profile, ProfileError, RedBlackTree, Variables};

/// The most bytes of BTF after decompression. Debian's kernels have under a tenth of this.
pub(super) const MOST_BTF_BYTES: usize = 128 << 20;

mirror! {
    enum ProfileError = v1::ProfileError {
        NotLinux, NoBtf, BadBtf, NoSymbols, NoSymbol(name), NoField(path), Damaged,
    }
}

/// Finds fields in the structs of a recorded kernel.
pub struct KernelLayout<'a> {
    stored: v2::KernelProfile,
    compressed_btf: &'a [u8],
    /// Empty if the recording has none that can be read.
    btf: OnceCell<Vec<u8>>,
}

impl<'a> KernelLayout<'a> {
    /// The layout of a recording's kernel, or why there is none.
    pub fn of(header: &'a Header) -> Result<Self, ProfileError> {
        Self::new(&header.kernel_profile, &header.kernel_btf)
    }

    fn new(profile: &[u8], compressed_btf: &'a [u8]) -> Result<Self, ProfileError> {
        if profile.is_empty() {
            return Err(ProfileError::NotLinux);
        }
        let stored: v2::StoredProfile = decode(profile).map_err(|_| ProfileError::Damaged)?;
        let stored = stored.map_err(ProfileError::from_wire)?;
        Ok(Self { stored, compressed_btf, btf: OnceCell::new() })
    }

    /// The byte offset of a path such as `task_struct.se.sum_exec_runtime`. One that the recorder did
    /// not store takes a pass over the BTF, which version 1 and redacted files do not have.
    pub fn offset(&self, path: &str) -> Option<u32> {
        self.stored.offsets.get(path).copied().or_else(|| Btf::parse(self.btf())?.offset(path))
    }

    /// The BTF that the recording stores, which may be none.
    pub(crate) fn btf(&self) -> &[u8] {
        let decompress = || zstd::bulk::decompress(self.compressed_btf, MOST_BTF_BYTES);
        self.btf.get_or_init(|| decompress().unwrap_or_default())
    }

    /// What it takes to follow processes.
    pub fn profile(&self) -> Result<Profile, ProfileError> {
        let optional = |name: &str| self.stored.values.get(name).copied();
        let required = |name: &str| optional(name).ok_or(ProfileError::Damaged);
        let page_struct_size = required("page_struct_size")?;
        Ok(Profile {
            offsets: Offsets::new(|path| self.offset(path))?,
            variables: Variables {
                init_task: required("init_task")?,
                init_top_pgt: required("init_top_pgt")?,
                per_cpu_offset: required("per_cpu_offset")?,
                current_task: required("current_task")?,
                page_offset_base: optional("page_offset_base"),
                vmemmap_base: optional("vmemmap_base"),
                special_mapping_ops: optional("special_mapping_ops"),
                monotonic_clock: optional("monotonic_clock"),
            },
            hooks: Hooks {
                new_task: required("new_task")?,
                exit: required("exit")?,
                signal_handled: optional("signal_handled"),
                core_dump: optional("core_dump"),
            },
            image_base: required("image_base")?,
            page_struct_size: page_struct_size.try_into().map_err(|_| ProfileError::Damaged)?,
            stack_size: optional("stack_size"),
            red_black_tree: RedBlackTree::find(|path| self.stored.offsets.get(path).copied()),
        })
    }
}

impl Profile {
    /// Reads [`Description::profile`](crate::Description::profile), or says why the kernel has none.
    pub fn decode(bytes: &[u8]) -> Result<Self, ProfileError> {
        KernelLayout::new(bytes, &[])?.profile()
    }
}

impl ToWire<v2::KernelProfile> for Profile {
    fn to_wire(&self) -> v2::KernelProfile {
        let Self {
            offsets,
            variables,
            hooks,
            image_base,
            page_struct_size,
            stack_size,
            red_black_tree,
        } = self.clone();
        let Variables {
            init_task,
            init_top_pgt,
            per_cpu_offset,
            current_task,
            page_offset_base,
            vmemmap_base,
            special_mapping_ops,
            monotonic_clock,
        } = variables;
        let Hooks { new_task, exit, signal_handled, core_dump } = hooks;
        let values = [
            ("init_task", Some(init_task)),
            ("init_top_pgt", Some(init_top_pgt)),
            ("per_cpu_offset", Some(per_cpu_offset)),
            ("current_task", Some(current_task)),
            ("page_offset_base", page_offset_base),
            ("vmemmap_base", vmemmap_base),
            ("special_mapping_ops", special_mapping_ops),
            ("monotonic_clock", monotonic_clock),
            ("new_task", Some(new_task)),
            ("exit", Some(exit)),
            ("signal_handled", signal_handled),
            ("core_dump", core_dump),
            ("image_base", Some(image_base)),
            ("page_struct_size", Some(page_struct_size.into())),
            ("stack_size", stack_size),
        ];
        let present = values.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        let offsets =
            offsets.named().chain(red_black_tree.into_iter().flat_map(RedBlackTree::named));
        v2::KernelProfile {
            offsets: offsets.map(|(path, offset)| (path.into(), offset)).collect(),
            values: BTreeMap::from_iter(present),
        }
    }
}

/// Encodes a profile, or the reason why there is none.
pub(super) fn encode(profile: &Result<Profile, ProfileError>) -> Vec<u8> {
    encoded::<v2::StoredProfile>(&profile.as_ref().map(ToWire::to_wire).map_err(ToWire::to_wire))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Debian's 6.1.0-59-cloud-amd64, as the first release stored it and as it understood it.
    const STORED: &[u8] = include_bytes!("../../../tests/recordings/v1/kernel.profile");
    const UNDERSTOOD: &str = include_str!("../../../tests/recordings/v1/kernel.txt");

    #[test]
    fn a_real_profile_of_version_1_means_what_it_did() {
        let upgraded = v2::upgrade_kernel_profile(STORED);
        let profile = Profile::decode(&upgraded).unwrap();
        assert_eq!(
            format!("{profile:#x?}\n").replace("    red_black_tree: None,\n", ""),
            UNDERSTOOD
        );
        assert_eq!(encode(&Ok(profile)), upgraded);
    }

    #[test]
    fn version_1_keeps_its_reasons_and_symbols() {
        let reason = |stored| Profile::decode(&v2::upgrade_kernel_profile(stored)).unwrap_err();
        assert_eq!(reason(b""), ProfileError::NotLinux);
        assert_eq!(reason(b"\x01\x05\x03a.b"), ProfileError::NoField("a.b".into()));
        assert_eq!(reason(&STORED[..100]), ProfileError::Damaged);

        let symbols = crate::Symbols::decode(b"\x02\x10\x08\x06Tf\nDv\n\x01\xab");
        let found: Vec<_> = symbols.iter().map(|s| (s.address, s.name, s.is_function)).collect();
        assert_eq!(found, [(16, "f", true), (24, "v", false)]);
        assert_eq!(symbols.build_id(), [0xab]);
    }

    #[test]
    fn an_offset_that_was_not_stored_comes_from_the_btf() {
        let profile = v2::upgrade_kernel_profile(STORED);
        let btf = zstd::bulk::compress(&crate::image::btf::tests::sample(), 1).unwrap();
        assert_eq!(KernelLayout::new(&profile, &btf).unwrap().offset("outer.b.c"), Some(12));
        assert_eq!(KernelLayout::new(&profile, &[]).unwrap().offset("outer.b.c"), None);
    }
}
