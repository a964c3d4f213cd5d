//! The kernel's profile, by name, so that a file may have more or less than a reader knows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::wire::v1;

/// The profile, or the reason why there is none.
pub type StoredProfile = Result<KernelProfile, v1::ProfileError>;

/// What was found in one build of the kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelProfile {
    /// Byte offsets, by paths such as `task_struct.se.sum_exec_runtime`.
    pub offsets: BTreeMap<String, u32>,
    /// Addresses and sizes, by their role. What the kernel lacks is left out.
    pub values: BTreeMap<String, u64>,
}

impl From<v1::KernelProfile> for KernelProfile {
    fn from(old: v1::KernelProfile) -> Self {
        let offsets = v1::OFFSET_PATHS.into_iter().zip(old.offsets.into_iter().flatten());
        let values = [
            ("init_task", Some(old.init_task)),
            ("init_top_pgt", Some(old.init_top_pgt)),
            ("per_cpu_offset", Some(old.per_cpu_offset)),
            ("current_task", Some(old.current_task)),
            ("page_offset_base", old.page_offset_base),
            ("vmemmap_base", old.vmemmap_base),
            ("special_mapping_ops", old.special_mapping_ops),
            ("monotonic_clock", old.monotonic_clock),
            ("new_task", Some(old.new_task)),
            ("exit", Some(old.exit)),
            ("signal_handled", old.signal_handled),
            ("core_dump", old.core_dump),
            ("image_base", Some(old.image_base)),
            ("page_struct_size", Some(old.page_struct_size.into())),
            ("stack_size", old.stack_size),
        ];
        let present = values.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        Self {
            offsets: offsets.map(|(path, offset)| (path.into(), offset)).collect(),
            values: present.collect(),
        }
    }
}

/// Encodes the kernel profile of a version 1 header as version 2 does.
pub fn upgrade_kernel_profile(old: &[u8]) -> Vec<u8> {
    if old.is_empty() {
        return Vec::new();
    }
    let old: v1::StoredProfile =
        postcard::from_bytes(old).unwrap_or(Err(v1::ProfileError::Damaged));
    let new: StoredProfile = old.map(KernelProfile::from);
    crate::encoded(&new)
}
