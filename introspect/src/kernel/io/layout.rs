//! Where one build of the kernel keeps its files and sockets.

use relog_cpu::{Ram, VirtAddr};
use relog_recording::{Header, Level};
use rustc_hash::FxHashMap;

use super::{Hook, KnownMemory};
use crate::image::btf::Btf;
use crate::kernel::Kernel;
use crate::{KernelLayout, Profile, ProfileError, Symbols};

/// The most BTF that is read from a guest's memory. Debian's kernels have under a tenth of this.
const MOST_BTF_BYTES: u64 = 128 << 20;

/// Why the files and connections of a recording cannot be seen.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoProfileError {
    /// It is a process slice.
    #[error("it is a process slice, which holds no kernel; use the machine's recording")]
    NoKernel,
    /// Neither the header nor the snapshot has the BTF.
    #[error(
        "it does not hold its kernel's types, as after redaction, or pruning in format version 1; \
         use the recording that it was made from"
    )]
    NoTypes,
    /// A function that must be watched is missing.
    #[error("its kernel has no function {0}; record with one like Debian's, with CONFIG_SECURITY")]
    NoFunction(&'static str),
    /// The kernel cannot be examined.
    #[error(transparent)]
    Profile(#[from] ProfileError),
}

/// Declares a struct of byte offsets, each with the BTF paths that it has had.
macro_rules! offsets {
    ($($field:ident: $path:literal $(or $older:literal)?,)*) => {
        #[derive(Clone, Debug)]
        pub(super) struct Offsets {
            $(pub $field: u32,)*
        }

        impl Offsets {
            fn new(btf: &Btf) -> Result<Self, ProfileError> {
                let find = |paths: &[&str]| {
                    let offset = paths.iter().find_map(|path| btf.offset(path));
                    offset.ok_or_else(|| ProfileError::NoField(paths[0].into()))
                };
                Ok(Self { $($field: find(&[$path $(, $older)?])?,)* })
            }
        }
    };
}

offsets! {
    task_files: "task_struct.files",
    mm_environment_end: "mm_struct.env_end",
    files_table: "files_struct.fdt",
    table_length: "fdtable.max_fds",
    table_files: "fdtable.fd",
    file_inode: "file.f_inode",
    file_mode: "file.f_mode",
    file_flags: "file.f_flags",
    file_methods: "file.f_op",
    file_private: "file.private_data",
    method_read: "file_operations.read_iter",
    method_write: "file_operations.write_iter",
    method_clone: "file_operations.remap_file_range",
    dentry_inode: "dentry.d_inode",
    inode_mode: "inode.i_mode",
    inode_flags: "inode.i_flags",
    inode_number: "inode.i_ino",
    inode_generation: "inode.i_generation",
    inode_links: "inode.i_nlink",
    inode_size: "inode.i_size",
    inode_volume: "inode.i_sb",
    inode_cache: "inode.i_mapping",
    volume_device: "super_block.s_dev",
    volume_magic: "super_block.s_magic",
    cache_inode: "address_space.host",
    cache_methods: "address_space.a_ops",
    method_fill: "address_space_operations.read_folio",
    method_dirty: "address_space_operations.dirty_folio",
    node_shift: "xa_node.shift",
    page_head: "page.compound_info" or "page.compound_head",
    folio_flags: "folio.flags",
    folio_cache: "folio.mapping",
    folio_index: "folio.index",
    batch_length: "folio_batch.nr",
    batch_folios: "folio_batch.folios",
    request_file: "kiocb.ki_filp",
    request_offset: "kiocb.ki_pos",
    iterator_kind: "iov_iter.iter_type",
    iterator_skip: "iov_iter.iov_offset",
    iterator_length: "iov_iter.count",
    iterator_buffer: "iov_iter.ubuf",
    iterator_vectors: "iov_iter.__iov" or "iov_iter.iov",
    iterator_vector_count: "iov_iter.nr_segs",
    attribute_mask: "iattr.ia_valid",
    attribute_size: "iattr.ia_size",
    attribute_file: "iattr.ia_file",
    socket_state: "socket.sk",
    sock_protocol: "sock.sk_protocol",
    sock_family: "sock_common.skc_family",
    sock_local: "sock_common.skc_rcv_saddr",
    sock_remote: "sock_common.skc_daddr",
    sock_local_port: "sock_common.skc_num",
    sock_remote_port: "sock_common.skc_dport",
    sock_local_6: "sock_common.skc_v6_rcv_saddr",
    sock_remote_6: "sock_common.skc_v6_daddr",
    tcp_next_read: "tcp_sock.copied_seq",
    card_kind: "net_device.type",
    packet_next: "sk_buff.next",
    packet_length: "sk_buff.len",
    packet_paged_length: "sk_buff.data_len",
    packet_head: "sk_buff.head",
    packet_data: "sk_buff.data",
    packet_end: "sk_buff.end",
    tail_fragment_count: "skb_shared_info.nr_frags",
    tail_fragments: "skb_shared_info.frags",
    tail_packets: "skb_shared_info.frag_list",
}

/// What it takes to follow files and connections in one build of the kernel.
#[derive(Clone, Debug)]
pub struct IoProfile {
    pub(super) processes: Profile,
    pub(super) offsets: Offsets,
    /// The number of the flag that says that a page has its file's contents.
    pub(super) up_to_date: u32,
    /// The kinds of `iov_iter` that lie in a process's memory.
    pub(super) one_buffer: u32,
    pub(super) many_buffers: u32,
    functions: FxHashMap<&'static str, u64>,
}

impl IoProfile {
    /// Examines a recording's kernel. A file of format version 1 stores no BTF, but the kernel keeps
    /// its own in memory, so this also takes the RAM of a replay.
    pub fn new(
        header: &Header,
        ram: &Ram,
        known: &dyn KnownMemory,
    ) -> Result<Self, IoProfileError> {
        if header.level == Level::Process {
            return Err(IoProfileError::NoKernel);
        }
        let layout = KernelLayout::of(header)?;
        let processes = layout.profile()?;
        let hooks = Hook::FUNCTIONS.iter().map(|&(name, _)| name);
        let mut wanted: FxHashMap<_, _> =
            hooks.chain(["__start_BTF", "__stop_BTF"]).map(|name| (name, None)).collect();
        for symbol in Symbols::decode(&header.kernel_symbols).iter() {
            if let Some(address) = wanted.get_mut(symbol.name) {
                *address = Some(symbol.address);
            }
        }
        let functions: FxHashMap<_, _> =
            wanted.into_iter().filter_map(|(name, address)| Some((name, address?))).collect();

        let in_memory;
        let section = match layout.btf() {
            [] => {
                let kernel = Kernel { known: Some(known), ..Kernel::new(&processes, ram) };
                in_memory = btf_in_memory(&kernel, &functions).ok_or(IoProfileError::NoTypes)?;
                &in_memory
            }
            stored => stored,
        };
        let btf = Btf::parse(section).ok_or(ProfileError::BadBtf)?;
        let constant = |name: &str| btf.constant(name).ok_or(ProfileError::NoField(name.into()));
        Ok(Self {
            offsets: Offsets::new(&btf)?,
            up_to_date: constant("PG_uptodate")?,
            one_buffer: constant("ITER_UBUF")?,
            many_buffers: constant("ITER_IOVEC")?,
            processes,
            functions,
        })
    }

    /// Where to stop for the hooks that are `wanted`. The others are [methods](super::IoView::methods).
    pub fn hooks(
        &self,
        wanted: impl Fn(Hook) -> bool,
    ) -> Result<Vec<(VirtAddr, Hook)>, IoProfileError> {
        let find = |&(name, hook)| match self.functions.get(name) {
            Some(&address) => Ok((VirtAddr(address), hook)),
            None => Err(IoProfileError::NoFunction(name)),
        };
        Hook::FUNCTIONS.iter().filter(|(_, hook)| wanted(*hook)).map(find).collect()
    }
}

fn btf_in_memory(kernel: &Kernel, symbols: &FxHashMap<&str, u64>) -> Option<Vec<u8>> {
    let start = *symbols.get("__start_BTF")?;
    let length = symbols.get("__stop_BTF")?.checked_sub(start)?;
    let mut section = vec![0; length.min(MOST_BTF_BYTES) as usize];
    kernel.read(start, &mut section).map(|()| section)
}
