//! The functions of a C library that are checked as whole calls, and not by their instructions.
//!
//! An allocator works in the very bytes that a program must not touch. String functions read whole
//! vectors, past the end of their data. C++'s `new` and Rust's allocator call these functions.

use std::ops::Range;

use relog_cpu::PAGE_SIZE;

use super::faults::Here;
use super::strings::{Scan, Until};

/// A function that is known by its name.
#[derive(Debug)]
pub struct Function {
    pub name: &'static str,
    pub role: Role,
}

/// What a function does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Allocate(Request),
    Reallocate,
    Free,
    /// It says how much of a block may be used, which can be more than was asked for.
    UsableSize,
    /// It looks through the allocator's own data.
    Housekeeping,
    /// It copies as `memmove` does.
    Copy,
    /// It needs these bytes and may read others. It writes only what it must.
    String(Scan),
    /// It ends the process, and runs the program's handlers first.
    Exit,
    /// It works on a readers-writer lock. Readers write to that too, and yet are not ordered.
    Lock(Locking),
}

/// What is done to a readers-writer lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Locking {
    Read,
    Write,
    Release,
}

/// How a block is asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// This argument is the size.
    Size(usize),
    /// As by `calloc`.
    Zeroed,
    /// As by `pvalloc`.
    WholePages,
    /// As by `posix_memalign`.
    Stored,
}

impl Role {
    pub fn is_allocator(self) -> bool {
        !matches!(self, Self::Copy | Self::String(_) | Self::Exit | Self::Lock(_))
    }
}

const fn function(name: &'static str, role: Role) -> Function {
    Function { name, role }
}

const fn bytes(name: &'static str, until: Until, limit: Option<usize>) -> Function {
    function(name, Role::String(Scan { unit: 1, until, limit }))
}

const fn wide(name: &'static str, until: Until, limit: Option<usize>) -> Function {
    function(name, Role::String(Scan { unit: 4, until, limit }))
}

/// Where several names have one address, the first here is shown.
pub static FUNCTIONS: &[Function] = &[
    function("malloc", Role::Allocate(Request::Size(0))),
    function("valloc", Role::Allocate(Request::Size(0))),
    function("aligned_alloc", Role::Allocate(Request::Size(1))),
    function("memalign", Role::Allocate(Request::Size(1))),
    function("calloc", Role::Allocate(Request::Zeroed)),
    function("pvalloc", Role::Allocate(Request::WholePages)),
    function("posix_memalign", Role::Allocate(Request::Stored)),
    function("realloc", Role::Reallocate),
    function("free", Role::Free),
    function("malloc_usable_size", Role::UsableSize),
    function("malloc_trim", Role::Housekeeping),
    function("malloc_stats", Role::Housekeeping),
    function("malloc_info", Role::Housekeeping),
    function("mallinfo", Role::Housekeeping),
    function("mallinfo2", Role::Housekeeping),
    function("mallopt", Role::Housekeeping),
    function("exit", Role::Exit),
    function("pthread_rwlock_rdlock", Role::Lock(Locking::Read)),
    function("pthread_rwlock_tryrdlock", Role::Lock(Locking::Read)),
    function("pthread_rwlock_timedrdlock", Role::Lock(Locking::Read)),
    function("pthread_rwlock_clockrdlock", Role::Lock(Locking::Read)),
    function("pthread_rwlock_wrlock", Role::Lock(Locking::Write)),
    function("pthread_rwlock_trywrlock", Role::Lock(Locking::Write)),
    function("pthread_rwlock_timedwrlock", Role::Lock(Locking::Write)),
    function("pthread_rwlock_clockwrlock", Role::Lock(Locking::Write)),
    function("pthread_rwlock_unlock", Role::Lock(Locking::Release)),
    function("memcpy", Role::Copy),
    function("memmove", Role::Copy),
    function("mempcpy", Role::Copy),
    bytes("memset", Until::Unknown, None),
    bytes("memrchr", Until::Unknown, None),
    bytes("memmem", Until::Unknown, None),
    bytes("memccpy", Until::Unknown, None),
    bytes("memchr", Until::Wanted, Some(2)),
    bytes("rawmemchr", Until::Wanted, None),
    bytes("memcmp", Until::Difference, Some(2)),
    bytes("__memcmpeq", Until::Difference, Some(2)),
    bytes("strlen", Until::End, None),
    bytes("strnlen", Until::End, Some(1)),
    bytes("strrchr", Until::End, None),
    bytes("strchr", Until::WantedOrEnd, None),
    bytes("strchrnul", Until::WantedOrEnd, None),
    bytes("strcmp", Until::DifferenceOrEnd, None),
    bytes("strncmp", Until::DifferenceOrEnd, Some(2)),
    bytes("strcasecmp", Until::OtherLetterOrEnd, None),
    bytes("strcasecmp_l", Until::OtherLetterOrEnd, None),
    bytes("strncasecmp", Until::OtherLetterOrEnd, Some(2)),
    bytes("strncasecmp_l", Until::OtherLetterOrEnd, Some(2)),
    bytes("strcpy", Until::EndOfSource, None),
    bytes("stpcpy", Until::EndOfSource, None),
    bytes("strcat", Until::EndOfSource, None),
    bytes("strlcpy", Until::EndOfSource, None),
    bytes("strncpy", Until::EndOfSource, Some(2)),
    bytes("stpncpy", Until::EndOfSource, Some(2)),
    bytes("strncat", Until::EndOfSource, Some(2)),
    bytes("strspn", Until::EndOfPattern, None),
    bytes("strcspn", Until::EndOfPattern, None),
    bytes("strpbrk", Until::EndOfPattern, None),
    bytes("strstr", Until::EndOfPattern, None),
    wide("wcslen", Until::End, None),
    wide("wcsnlen", Until::End, Some(1)),
    wide("wcsrchr", Until::End, None),
    wide("wcschr", Until::WantedOrEnd, None),
    wide("wcschrnul", Until::WantedOrEnd, None),
    wide("wmemchr", Until::Wanted, Some(2)),
    wide("wmemcmp", Until::Difference, Some(2)),
    wide("wcscmp", Until::DifferenceOrEnd, None),
    wide("wcsncmp", Until::DifferenceOrEnd, Some(2)),
    wide("wcscpy", Until::EndOfSource, None),
    wide("wcpcpy", Until::EndOfSource, None),
    wide("wcscat", Until::EndOfSource, None),
    wide("wcsncpy", Until::EndOfSource, Some(2)),
    wide("wcpncpy", Until::EndOfSource, Some(2)),
    wide("wcsncat", Until::EndOfSource, Some(2)),
];

/// A call of one of those functions, which no other of them has made.
#[derive(Clone, Copy)]
pub struct Call {
    pub function: &'static Function,
    pub arguments: [u64; 3],
    /// Its first instruction.
    pub entry: Here,
    pub return_address: u64,
}

impl Call {
    /// The size of the block that it asks for, if it asks for one.
    pub fn requested_size(&self) -> Option<u64> {
        let [first, second, third] = self.arguments;
        match self.function.role {
            Role::Allocate(Request::Size(index)) => Some(self.arguments[index]),
            Role::Allocate(Request::Zeroed) => first.checked_mul(second),
            Role::Allocate(Request::WholePages) => first.checked_next_multiple_of(PAGE_SIZE as u64),
            Role::Allocate(Request::Stored) => Some(third),
            Role::Reallocate => Some(second),
            _ => None,
        }
    }

    /// The block that it has allocated, now that it returns `result`.
    pub fn block(&self, result: u64, word: impl Fn(u64) -> Option<u64>) -> Option<Range<u64>> {
        let size = self.requested_size()?;
        let address = match self.function.role {
            Role::Allocate(Request::Stored) if result as u32 != 0 => return None,
            Role::Allocate(Request::Stored) => word(self.arguments[0])?,
            _ => result,
        };
        Some(span(address, size)).filter(|block| address != 0 && block.end < USER_END)
    }
}

/// No address of user mode is as high.
const USER_END: u64 = 1 << 47;

/// The addresses of `length` bytes, as far as user mode can have them.
pub fn span(start: u64, length: u64) -> Range<u64> {
    start.min(USER_END)..start.saturating_add(length).min(USER_END)
}
