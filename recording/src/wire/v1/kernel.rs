//! What a header says of the guest's kernel.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The profile, or the reason why there is none.
pub type StoredProfile = Result<KernelProfile, ProfileError>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelProfile {
    /// The offset of each of [`OFFSET_PATHS`], in rows, as serde has no longer arrays.
    pub offsets: [[u32; 22]; 3],
    pub init_task: u64,
    pub init_top_pgt: u64,
    pub per_cpu_offset: u64,
    pub current_task: u64,
    pub page_offset_base: Option<u64>,
    pub vmemmap_base: Option<u64>,
    pub special_mapping_ops: Option<u64>,
    pub monotonic_clock: Option<u64>,
    pub new_task: u64,
    pub exit: u64,
    pub signal_handled: Option<u64>,
    pub core_dump: Option<u64>,
    pub image_base: u64,
    pub page_struct_size: u32,
    pub stack_size: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ProfileError {
    NotLinux,
    NoBtf,
    BadBtf,
    NoSymbols,
    NoSymbol(ByteBuf),
    NoField(ByteBuf),
    Damaged,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Symbols {
    pub distances: Vec<u64>,
    pub lines: String,
    pub build_id: ByteBuf,
}

pub const OFFSET_PATHS: [&str; 66] = [
    "task_struct.flags",
    "task_struct.tasks",
    "task_struct.stack",
    "task_struct.mm",
    "task_struct.exit_code",
    "task_struct.pid",
    "task_struct.tgid",
    "task_struct.real_parent",
    "task_struct.group_leader",
    "task_struct.thread_node",
    "task_struct.start_time",
    "task_struct.comm",
    "task_struct.fs",
    "task_struct.signal",
    "task_struct.se.sum_exec_runtime",
    "task_struct.thread.fsbase",
    "task_struct.thread.gsbase",
    "signal_struct.thread_head",
    "signal_struct.flags",
    "signal_struct.group_exit_code",
    "signal_struct.sum_sched_runtime",
    "ksignal.info",
    "mm_struct.mm_mt.ma_root",
    "mm_struct.pgd",
    "mm_struct.context.ctx_id",
    "mm_struct.map_count",
    "mm_struct.total_vm",
    "mm_struct.end_code",
    "mm_struct.start_brk",
    "mm_struct.brk",
    "mm_struct.start_stack",
    "mm_struct.arg_start",
    "mm_struct.arg_end",
    "mm_struct.saved_auxv",
    "mm_struct.exe_file",
    "maple_range_64.pivot",
    "maple_range_64.slot",
    "maple_arange_64.pivot",
    "maple_arange_64.slot",
    "vm_area_struct.vm_start",
    "vm_area_struct.vm_end",
    "vm_area_struct.vm_flags",
    "vm_area_struct.vm_ops",
    "vm_area_struct.vm_pgoff",
    "vm_area_struct.vm_file",
    "vm_area_struct.vm_private_data",
    "vm_special_mapping.name",
    "fs_struct.root",
    "file.f_path",
    "file.f_mapping",
    "path.mnt",
    "path.dentry",
    "dentry.d_parent",
    "dentry.d_name.name",
    "dentry.d_name.len",
    "vfsmount.mnt_root",
    "mount.mnt",
    "mount.mnt_parent",
    "mount.mnt_mountpoint",
    "address_space.i_pages.xa_head",
    "xa_node.slots",
    "tk_fast.base",
    "tk_read_base.cycle_last",
    "tk_read_base.base",
    "tk_read_base.xtime_nsec",
    "tk_read_base.shift",
];
