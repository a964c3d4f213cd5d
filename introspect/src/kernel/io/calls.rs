//! The kernel's functions that every change to a file, and every packet, goes through.
//!
//! They lie below the system calls, so `write`, `sendfile` and io_uring all meet in them. Each is
//! called from another source file or through a pointer, or is too large, so the compiler keeps it.

use std::ops::Range;

use relog_cpu::{Registers, VirtAddr, gpr};

use super::{Buffer, Dentry, Endpoints, File, Inode, IoView, Mount, Packet};
use crate::abi::{IOV_MAX, IOVEC_SIZE};
use crate::kernel::field;

/// In `iattr.ia_valid`: the size changes, and the change is made through an open file.
const ATTR_SIZE: u32 = 1 << 3;
const ATTR_FILE: u32 = 1 << 13;

/// A function to stop at. [`KernelCall`] says what each does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named after its call")]
pub enum Hook {
    Open,
    Use,
    ChooseMount,
    Read,
    Write,
    Clone,
    SetAttributes,
    Allocate,
    Link,
    Unlink,
    Move,
    Exchange,
    Evict,
    EvictBatch,
    Receive,
    Transmit,
    UseSocket,
    Accept,
}

impl Hook {
    pub(super) const FUNCTIONS: [(&str, Self); 18] = [
        ("security_file_open", Self::Open),
        ("security_file_permission", Self::Use),
        ("security_mmap_file", Self::Use),
        ("mnt_want_write", Self::ChooseMount),
        ("notify_change", Self::SetAttributes),
        ("vfs_fallocate", Self::Allocate),
        ("vfs_link", Self::Link),
        ("d_delete", Self::Unlink),
        ("d_move", Self::Move),
        ("d_exchange", Self::Exchange),
        ("filemap_remove_folio", Self::Evict),
        ("__filemap_remove_folio", Self::Evict),
        ("delete_from_page_cache_batch", Self::EvictBatch),
        ("eth_type_trans", Self::Receive),
        ("dev_hard_start_xmit", Self::Transmit),
        ("security_socket_sendmsg", Self::UseSocket),
        ("security_socket_recvmsg", Self::UseSocket),
        ("inet_csk_accept", Self::Accept),
    ];

    /// Whether it tells of connections.
    pub fn is_for_network(self) -> bool {
        matches!(self, Self::Use | Self::Receive | Self::Transmit | Self::UseSocket | Self::Accept)
    }

    /// Whether it tells of files.
    pub fn is_for_files(self) -> bool {
        self == Self::Use || !self.is_for_network()
    }
}

/// A read or a write of a stored file. Its result is a number of bytes, or a negated error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The file.
    pub file: File,
    /// Its inode before the call.
    pub inode: Inode,
    /// The bytes that are asked for. An append goes to the file's end instead.
    pub bytes: Range<u64>,
    /// The process's memory that they come from or go to. Empty if it is the kernel's.
    pub buffers: Vec<Buffer>,
    /// The `struct kiocb`.
    control: u64,
}

/// What the kernel is about to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KernelCall {
    /// It opens a file.
    Opens(File),
    /// It reads, writes or maps an open file of any kind.
    Uses(File),
    /// The names that the running thread changes next are within this mount.
    ChoosesMount(Mount),
    /// It reads a file around the page cache.
    ReadsDirectly(Request),
    /// It writes to a file.
    Writes(Request),
    /// It makes a file share another's blocks, from this offset. Its result is their length.
    Clones(File, u64),
    /// It sets the size of the file with this name, which may be open.
    Resizes(Dentry, Option<File>, u64),
    /// It does `fallocate` with this mode.
    Allocates(File, i32, Range<u64>),
    /// It gives the file with the first name the second one too.
    Links(Dentry, Dentry),
    /// It forgets a name that the file system has removed.
    Unlinks(Dentry),
    /// It follows a rename that the file system has done, from the first name to the second.
    Moves(Dentry, Dentry),
    /// The same, where two names have changed places.
    Exchanges(Dentry, Dentry),
    /// It drops the pages with these indexes from the page cache.
    Evicts(Vec<(Inode, Range<u64>)>),
    /// It takes a frame from a card.
    Receives(Packet),
    /// It gives frames to a card.
    Transmits(Vec<Packet>),
    /// It sends or receives on a socket, for the running process.
    UsesSocket(Endpoints),
    /// It waits for a connection. Its result is for [`IoView::accepted`].
    Accepts,
}

impl KernelCall {
    /// Whether only its result says what it has done.
    pub fn has_result(&self) -> bool {
        use KernelCall::*;
        matches!(
            self,
            ReadsDirectly(_)
                | Writes(_)
                | Clones(..)
                | Resizes(..)
                | Allocates(..)
                | Links(..)
                | Accepts
        )
    }
}

impl IoView<'_> {
    /// The functions of a stored file's own file system that are hooks too. They may be a module's.
    pub fn methods(&self, file: File) -> impl Iterator<Item = (VirtAddr, Hook)> {
        let table =
            self.inode(file).and_then(|_| self.kernel.pointer(file.0, self.at.file_methods));
        let read = self.is_direct(file).then_some((self.at.method_read, Hook::Read));
        let hooks = [(self.at.method_write, Hook::Write), (self.at.method_clone, Hook::Clone)];
        hooks.into_iter().chain(read).filter_map(move |(offset, hook)| {
            Some((VirtAddr(self.kernel.pointer(table?, offset)?), hook))
        })
    }

    /// Decodes the arguments at the first instruction of a hook, if they concern a file or a packet.
    pub fn call(&self, hook: Hook, registers: &Registers) -> Option<KernelCall> {
        use KernelCall::*;
        let (kernel, at) = (&self.kernel, self.at);
        let [first, second, third, fourth] =
            [gpr::RDI, gpr::RSI, gpr::RDX, gpr::RCX].map(|index| registers.gpr[index]);
        Some(match hook {
            Hook::Open => Opens(File(first)),
            Hook::Use if first == 0 => return None,
            Hook::Use => Uses(File(first)),
            Hook::ChooseMount => ChoosesMount(Mount(first)),
            Hook::Read => {
                ReadsDirectly(self.request(first, second).filter(|it| self.is_direct(it.file))?)
            }
            Hook::Write => Writes(self.request(first, second)?),
            Hook::Clone => Clones(File(third), fourth),
            Hook::SetAttributes => {
                let mask = kernel.u32(third, at.attribute_mask).filter(|it| it & ATTR_SIZE != 0)?;
                let file =
                    kernel.pointer(third, at.attribute_file).filter(|_| mask & ATTR_FILE != 0);
                Resizes(Dentry(second), file.map(File), kernel.u64(third, at.attribute_size)?)
            }
            Hook::Allocate => {
                Allocates(File(first), second as i32, third..third.checked_add(fourth)?)
            }
            Hook::Link => Links(Dentry(first), Dentry(fourth)),
            Hook::Unlink => Unlinks(Dentry(first)),
            Hook::Move => Moves(Dentry(first), Dentry(second)),
            Hook::Exchange => Exchanges(Dentry(first), Dentry(second)),
            Hook::Evict => Evicts(vec![self.pages_of(first)?]),
            Hook::EvictBatch => {
                let (folios, count) =
                    (field(second, at.batch_folios), self.u8(second, at.batch_length)?);
                let folio = |number: u8| kernel.pointer(folios, 8 * u32::from(number));
                Evicts((0..count).filter_map(|number| self.pages_of(folio(number)?)).collect())
            }
            Hook::Receive => Receives(self.packet(first, second)?),
            Hook::Transmit => Transmits(
                self.packet_list(first).filter_map(|it| self.packet(it, second)).collect(),
            ),
            Hook::UseSocket => {
                UsesSocket(self.sock_endpoints(kernel.pointer(first, at.socket_state)?)?)
            }
            Hook::Accept => Accepts,
        })
    }

    /// Where the function whose first instruction has these registers will return to.
    pub fn return_address(&self, registers: &Registers) -> Option<VirtAddr> {
        self.kernel.pointer(registers.gpr[gpr::RSP], 0).map(VirtAddr)
    }

    /// The bytes of its file that a request has moved, now that it has returned `result`. One that
    /// goes on in the background counts as done.
    pub fn bytes_moved(&self, request: &Request, result: i64) -> Option<Range<u64>> {
        if result == Request::QUEUED {
            return Some(request.bytes.clone());
        }
        let length =
            u64::try_from(result).ok().filter(|length| (1..=Request::LONGEST).contains(length))?;
        let end = self.kernel.u64(request.control, self.at.request_offset)?.min(i64::MAX as u64);
        Some(end.checked_sub(length)?..end)
    }

    fn request(&self, control: u64, iterator: u64) -> Option<Request> {
        let (kernel, at) = (&self.kernel, self.at);
        let file = File(kernel.pointer(control, at.request_file)?);
        let start = kernel.u64(control, at.request_offset)?.min(i64::MAX as u64);
        let length = kernel.u64(iterator, at.iterator_length)?.min(Request::LONGEST);
        let (inode, bytes) = (self.inode(file)?, start..start + length);
        let buffers = self.buffers(iterator, length).unwrap_or_default();
        Some(Request { file, inode, bytes, buffers, control })
    }

    /// What is left of a `struct iov_iter`, if that lies in a process's memory.
    fn buffers(&self, iterator: u64, length: u64) -> Option<Vec<Buffer>> {
        let (kernel, at) = (&self.kernel, self.at);
        let kind = u32::from(self.u8(iterator, at.iterator_kind)?);
        let done = kernel.u64(iterator, at.iterator_skip)?;
        if kind == self.profile.one_buffer {
            let at = VirtAddr(kernel.u64(iterator, at.iterator_buffer)?) + done;
            return Some(vec![Buffer { at, length }]);
        }
        (kind == self.profile.many_buffers).then_some(())?;
        let vectors = kernel.pointer(iterator, at.iterator_vectors)?;
        let buffer = |index: u64| {
            let (vector, done) =
                (vectors.wrapping_add(IOVEC_SIZE * index), if index == 0 { done } else { 0 });
            let length = kernel.u64(vector, 8)?.checked_sub(done)?;
            Some(Buffer { at: VirtAddr(kernel.u64(vector, 0)?) + done, length })
        };
        (0..kernel.u64(iterator, at.iterator_vector_count)?.min(IOV_MAX)).map(buffer).collect()
    }
}

impl Request {
    /// The result of a request that goes on in the background: `-EIOCBQUEUED`.
    pub const QUEUED: i64 = -529;
    /// The kernel moves no more in one call.
    const LONGEST: u64 = 1 << 31;
}
