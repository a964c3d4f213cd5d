//! The few offsets and addresses that it takes to follow processes in one build of the kernel.

use rustc_hash::FxHashMap;

use super::btf::Btf;
use super::symbols::Symbols;
use crate::Text;

/// A kernel built with CONFIG_X86_FRED leaves this much free at the top of each stack, on any CPU.
const FRED_STACK_PADDING: u64 = 16;

/// Why processes cannot be followed in a recording. The messages read well after a file's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProfileError {
    /// The kernel is not an ELF file, or the recording holds no profile.
    #[error("its guest is not a Linux kernel that can be examined")]
    NotLinux,
    /// The kernel has no `.BTF` section.
    #[error(
        "its kernel has no BTF type information; give its BTF file to `record` or `repair` with --kernel-info, or build it with CONFIG_DEBUG_INFO_BTF"
    )]
    NoBtf,
    /// The `.BTF` section cannot be parsed.
    #[error("its kernel's BTF type information is damaged, or of an unknown version")]
    BadBtf,
    /// The symbol tables were not found.
    #[error(
        "its kernel has no symbol table; give its unstripped vmlinux to `record` or `repair` with --kernel-info, or build it with CONFIG_KALLSYMS_ALL"
    )]
    NoSymbols,
    /// A symbol is missing.
    #[error(
        "its kernel has no symbol {0}; give its unstripped vmlinux to `record` or `repair` with --kernel-info, or build it with CONFIG_KALLSYMS_ALL"
    )]
    NoSymbol(Text),
    /// A struct or field is missing.
    #[error("its kernel has no {0}; Linux 5.10, 6.1, 6.12 and 7.2 are known to work")]
    NoField(Text),
    /// The stored profile cannot be decoded.
    #[error("its kernel profile is damaged")]
    Damaged,
}

/// Declares a struct of byte offsets, each with the BTF path that it comes from.
///
/// Every recording must have these, and those of format version 1 have no BTF to derive more from.
/// So look up a new offset with [`KernelLayout`](super::KernelLayout), and cope with its absence.
macro_rules! offsets {
    ($($field:ident: $path:literal,)*) => {
        /// Where fields are in the kernel's structs.
        #[derive(Clone, Debug)]
        pub struct Offsets {
            $(pub $field: u32,)*
        }

        impl Offsets {
            /// Each offset with its path.
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u32)> {
                [$(($path, self.$field)),*].into_iter()
            }

            pub fn new(mut offset: impl FnMut(&str) -> Option<u32>) -> Result<Self, ProfileError> {
                Ok(Self { $($field: offset($path).ok_or(ProfileError::NoField($path.into()))?,)* })
            }
        }
    };
}

offsets! {
    task_flags: "task_struct.flags",
    task_tasks: "task_struct.tasks",
    task_stack: "task_struct.stack",
    task_mm: "task_struct.mm",
    task_exit_code: "task_struct.exit_code",
    task_pid: "task_struct.pid",
    task_tgid: "task_struct.tgid",
    task_real_parent: "task_struct.real_parent",
    task_group_leader: "task_struct.group_leader",
    task_thread_node: "task_struct.thread_node",
    task_start_time: "task_struct.start_time",
    task_comm: "task_struct.comm",
    task_fs: "task_struct.fs",
    task_signal: "task_struct.signal",
    task_runtime: "task_struct.se.sum_exec_runtime",
    task_fs_base: "task_struct.thread.fsbase",
    task_gs_base: "task_struct.thread.gsbase",
    signal_thread_head: "signal_struct.thread_head",
    signal_flags: "signal_struct.flags",
    signal_exit_code: "signal_struct.group_exit_code",
    signal_runtime: "signal_struct.sum_sched_runtime",
    ksignal_info: "ksignal.info",
    mm_tree: "mm_struct.mm_mt.ma_root",
    mm_pgd: "mm_struct.pgd",
    mm_id: "mm_struct.context.ctx_id",
    mm_map_count: "mm_struct.map_count",
    mm_total_vm: "mm_struct.total_vm",
    mm_end_code: "mm_struct.end_code",
    mm_start_brk: "mm_struct.start_brk",
    mm_brk: "mm_struct.brk",
    mm_start_stack: "mm_struct.start_stack",
    mm_arg_start: "mm_struct.arg_start",
    mm_arg_end: "mm_struct.arg_end",
    mm_auxv: "mm_struct.saved_auxv",
    mm_exe_file: "mm_struct.exe_file",
    range_pivots: "maple_range_64.pivot",
    range_slots: "maple_range_64.slot",
    arange_pivots: "maple_arange_64.pivot",
    arange_slots: "maple_arange_64.slot",
    vma_start: "vm_area_struct.vm_start",
    vma_end: "vm_area_struct.vm_end",
    vma_flags: "vm_area_struct.vm_flags",
    vma_ops: "vm_area_struct.vm_ops",
    vma_page_offset: "vm_area_struct.vm_pgoff",
    vma_file: "vm_area_struct.vm_file",
    vma_private: "vm_area_struct.vm_private_data",
    special_name: "vm_special_mapping.name",
    fs_root: "fs_struct.root",
    file_path: "file.f_path",
    file_mapping: "file.f_mapping",
    path_mount: "path.mnt",
    path_dentry: "path.dentry",
    dentry_parent: "dentry.d_parent",
    dentry_name: "dentry.d_name.name",
    dentry_name_length: "dentry.d_name.len",
    vfsmount_root: "vfsmount.mnt_root",
    mount_vfsmount: "mount.mnt",
    mount_parent: "mount.mnt_parent",
    mount_point: "mount.mnt_mountpoint",
    cache_pages: "address_space.i_pages.xa_head",
    xarray_slots: "xa_node.slots",
    clock_reading: "tk_fast.base",
    clock_last_cycle: "tk_read_base.cycle_last",
    clock_base: "tk_read_base.base",
    clock_fraction: "tk_read_base.xtime_nsec",
    clock_shift: "tk_read_base.shift",
}

/// Where the tree of mappings is in a kernel before Linux 6.1, which has no maple trees.
#[derive(Clone, Copy, Debug)]
pub struct RedBlackTree {
    pub root: u32,
    /// The node within a `vm_area_struct`.
    pub link: u32,
    pub left: u32,
    pub right: u32,
}

impl RedBlackTree {
    const PATHS: [&str; 4] =
        ["mm_struct.mm_rb.rb_node", "vm_area_struct.vm_rb", "rb_node.rb_left", "rb_node.rb_right"];

    /// Each offset with its path.
    pub fn named(self) -> impl Iterator<Item = (&'static str, u32)> {
        Self::PATHS.into_iter().zip([self.root, self.link, self.left, self.right])
    }

    pub fn find(offset: impl FnMut(&str) -> Option<u32>) -> Option<Self> {
        let [root, link, left, right] = Self::PATHS.map(offset);
        Some(Self { root: root?, link: link?, left: left?, right: right? })
    }
}

/// The kernel's variables, as virtual addresses.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    pub init_task: u64,
    pub init_top_pgt: u64,
    pub per_cpu_offset: u64,
    /// An offset in the per-CPU area.
    pub current_task: u64,
    /// Kernels that cannot move the direct map have no variable for it.
    pub page_offset_base: Option<u64>,
    pub vmemmap_base: Option<u64>,
    pub special_mapping_ops: Option<u64>,
    pub monotonic_clock: Option<u64>,
}

/// The functions at whose first instruction the tracker stops.
#[derive(Clone, Debug, Default)]
pub struct Hooks {
    /// `wake_up_new_task(task)`: the task is complete and has not run yet.
    pub new_task: u64,
    /// `exit_files(task)`: the exit code is final, and nobody has been told yet.
    pub exit: u64,
    /// `signal_setup_done(failed, ksignal, stepping)`: a handler's frame is on the stack.
    pub signal_handled: Option<u64>,
    /// `vfs_coredump(siginfo)`, which is called whatever the limit on core files. Older kernels call
    /// it `do_coredump`, a name that newer ones give to a helper with other arguments.
    pub core_dump: Option<u64>,
}

/// What the [`Tracker`](crate::Tracker) needs to know about one build of the kernel.
#[derive(Clone, Debug)]
pub struct Profile {
    pub(crate) offsets: Offsets,
    pub(crate) variables: Variables,
    pub(crate) hooks: Hooks,
    /// The virtual address that physical address 0 would have in the kernel image's mapping.
    pub(crate) image_base: u64,
    /// `sizeof(struct page)`.
    pub(crate) page_struct_size: u32,
    /// The size of a thread's kernel stack, up to the end of its saved user registers.
    pub(crate) stack_size: Option<u64>,
    /// If there is one, the offsets of maple trees are zero.
    pub(crate) red_black_tree: Option<RedBlackTree>,
}

impl Profile {
    pub(super) fn new(btf: &Btf, symbols: &Symbols, image_base: u64) -> Result<Self, ProfileError> {
        let all: FxHashMap<&str, u64> =
            symbols.iter().map(|symbol| (symbol.name, symbol.address)).collect();
        let optional = |name: &str| all.get(name).copied();
        let required = |name: &str| optional(name).ok_or(ProfileError::NoSymbol(name.into()));
        // From Linux 6.2 to 6.14 the current task is a field of `pcpu_hot`.
        let hot = || optional("pcpu_hot")?.checked_add(btf.offset("pcpu_hot.current_task")?.into());
        let stack_end = optional("__end_init_stack").or(optional("__end_init_task"));
        let padding = optional("asm_fred_entrypoint_user").map_or(0, |_| FRED_STACK_PADDING);
        let red_black_tree = RedBlackTree::find(|path| btf.offset(path));
        let is_unused = |path: &str| {
            red_black_tree.is_some() && (path.starts_with("maple_") || path.contains(".mm_mt."))
        };
        Ok(Self {
            offsets: Offsets::new(|path| if is_unused(path) { Some(0) } else { btf.offset(path) })?,
            red_black_tree,
            variables: Variables {
                init_task: required("init_task")?,
                init_top_pgt: required("init_top_pgt")?,
                per_cpu_offset: required("__per_cpu_offset")?,
                current_task: hot().map_or_else(|| required("current_task"), Ok)?,
                page_offset_base: optional("page_offset_base"),
                vmemmap_base: optional("vmemmap_base"),
                special_mapping_ops: optional("special_mapping_vmops"),
                monotonic_clock: optional("tk_fast_mono"),
            },
            hooks: Hooks {
                new_task: required("wake_up_new_task")?,
                exit: required("exit_files")?,
                signal_handled: optional("signal_setup_done"),
                core_dump: optional("vfs_coredump").or(optional("do_coredump")),
            },
            image_base,
            stack_size: stack_end
                .zip(optional("init_stack"))
                .map(|(end, start)| end.wrapping_sub(start).wrapping_sub(padding)),
            page_struct_size: btf
                .size("page")
                .ok_or(ProfileError::NoField("struct page".into()))?,
        })
    }
}
