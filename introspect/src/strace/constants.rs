//! Names for the constants and flags that system calls take.

use super::Value;

/// A set of constants. A value is one of `choices`, in the bits of `mask`, plus any of `flags`.
#[derive(Debug)]
pub struct Names {
    mask: u32,
    choices: &'static [(u32, &'static str)],
    flags: &'static [(u32, &'static str)],
}

impl Names {
    pub fn decode(&self, value: u32) -> Value {
        let choice = self.choices.iter().find(|choice| choice.0 == value & self.mask);
        let mut parts: Vec<String> = choice.iter().map(|choice| choice.1.into()).collect();
        let mut rest = if choice.is_some() { value & !self.mask } else { value };
        for &(bits, name) in self.flags {
            if rest & bits == bits {
                parts.push(name.into());
                rest &= !bits;
            }
        }
        if rest != 0 {
            parts.push(format!("{rest:#x}"));
        }
        Value::Symbol(if parts.is_empty() { "0".into() } else { parts.join("|") })
    }
}

/// The host is x86-64 Linux too, so its C library has the guest's values.
macro_rules! names {
    ($($set:ident = $mask:literal [$($choice:ident)*] [$($flag:ident)*];)*) => {$(
        pub static $set: Names = Names {
            mask: $mask,
            choices: &[$((libc::$choice as u32, stringify!($choice))),*],
            flags: &[$((libc::$flag as u32, stringify!($flag))),*],
        };
    )*};
}

// A flag that includes another comes before it.
names! {
    OPEN = 3 [O_RDONLY O_WRONLY O_RDWR]
        [O_CREAT O_EXCL O_NOCTTY O_TRUNC O_APPEND O_NONBLOCK O_SYNC O_DSYNC O_DIRECT O_TMPFILE
         O_DIRECTORY O_NOFOLLOW O_NOATIME O_CLOEXEC O_PATH];
    DESCRIPTOR = 0 [] [O_NONBLOCK O_DIRECT O_CLOEXEC];
    ACCESS = 7 [F_OK] [R_OK W_OK X_OK];
    AT = 0 [] [AT_SYMLINK_NOFOLLOW AT_REMOVEDIR AT_SYMLINK_FOLLOW AT_NO_AUTOMOUNT AT_EMPTY_PATH];
    WHENCE = 0xffff_ffff [SEEK_SET SEEK_CUR SEEK_END SEEK_DATA SEEK_HOLE] [];
    FCNTL = 0xffff_ffff
        [F_DUPFD F_GETFD F_SETFD F_GETFL F_SETFL F_GETLK F_SETLK F_SETLKW F_SETOWN F_GETOWN
         F_DUPFD_CLOEXEC F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS F_GET_SEALS] [];
    IOCTL = 0xffff_ffff
        [TCGETS TCSETS TCSETSW TCSETSF TIOCSCTTY TIOCGPGRP TIOCSPGRP TIOCGWINSZ TIOCSWINSZ FIONREAD
         FIONBIO FIOCLEX FIOASYNC] [];
    FILE_TYPE = 0o170_000 [S_IFREG S_IFDIR S_IFLNK S_IFCHR S_IFBLK S_IFIFO S_IFSOCK] [];
    PROTECTION = 7 [PROT_NONE] [PROT_READ PROT_WRITE PROT_EXEC];
    MAP = 3 [MAP_SHARED MAP_PRIVATE MAP_SHARED_VALIDATE]
        [MAP_FIXED MAP_ANONYMOUS MAP_32BIT MAP_GROWSDOWN MAP_DENYWRITE MAP_LOCKED MAP_NORESERVE
         MAP_POPULATE MAP_STACK MAP_HUGETLB MAP_FIXED_NOREPLACE];
    REMAP = 0 [] [MREMAP_MAYMOVE MREMAP_FIXED MREMAP_DONTUNMAP];
    ADVICE = 0xffff_ffff
        [MADV_NORMAL MADV_RANDOM MADV_SEQUENTIAL MADV_WILLNEED MADV_DONTNEED MADV_FREE MADV_REMOVE
         MADV_DONTFORK MADV_HUGEPAGE MADV_NOHUGEPAGE MADV_DONTDUMP MADV_PAGEOUT] [];
    CLONE = 0xff [SIGCHLD]
        [CLONE_VM CLONE_FS CLONE_FILES CLONE_SIGHAND CLONE_PIDFD CLONE_VFORK CLONE_PARENT CLONE_THREAD
         CLONE_NEWNS CLONE_SYSVSEM CLONE_SETTLS CLONE_PARENT_SETTID CLONE_CHILD_CLEARTID
         CLONE_CHILD_SETTID CLONE_NEWCGROUP CLONE_NEWUTS CLONE_NEWIPC CLONE_NEWUSER CLONE_NEWPID
         CLONE_NEWNET];
    WAIT = 0 [] [WNOHANG WUNTRACED WEXITED WCONTINUED WNOWAIT __WALL];
    PRCTL = 0xffff_ffff
        [PR_SET_PDEATHSIG PR_GET_DUMPABLE PR_SET_DUMPABLE PR_SET_NAME PR_GET_NAME PR_SET_SECCOMP
         PR_CAPBSET_READ PR_SET_CHILD_SUBREAPER PR_SET_NO_NEW_PRIVS] [];
    LIMIT = 0xffff_ffff
        [RLIMIT_CPU RLIMIT_FSIZE RLIMIT_DATA RLIMIT_STACK RLIMIT_CORE RLIMIT_NPROC RLIMIT_NOFILE
         RLIMIT_MEMLOCK RLIMIT_AS] [];
    MASK_CHANGE = 0xffff_ffff [SIG_BLOCK SIG_UNBLOCK SIG_SETMASK] [];
    FUTEX = 0x7f
        [FUTEX_WAIT FUTEX_WAKE FUTEX_REQUEUE FUTEX_CMP_REQUEUE FUTEX_WAKE_OP FUTEX_LOCK_PI
         FUTEX_UNLOCK_PI FUTEX_WAIT_BITSET FUTEX_WAKE_BITSET]
        [FUTEX_PRIVATE_FLAG FUTEX_CLOCK_REALTIME];
    CLOCK = 0xffff_ffff
        [CLOCK_REALTIME CLOCK_MONOTONIC CLOCK_PROCESS_CPUTIME_ID CLOCK_THREAD_CPUTIME_ID
         CLOCK_MONOTONIC_RAW CLOCK_REALTIME_COARSE CLOCK_MONOTONIC_COARSE CLOCK_BOOTTIME] [];
    FAMILY = 0xffff_ffff [AF_UNSPEC AF_UNIX AF_INET AF_INET6 AF_NETLINK AF_PACKET AF_VSOCK] [];
    SOCKET = 0xf [SOCK_STREAM SOCK_DGRAM SOCK_RAW SOCK_SEQPACKET] [SOCK_NONBLOCK SOCK_CLOEXEC];
    MESSAGE = 0 []
        [MSG_OOB MSG_PEEK MSG_TRUNC MSG_DONTWAIT MSG_WAITALL MSG_NOSIGNAL MSG_MORE MSG_CMSG_CLOEXEC];
    POLL = 0 [] [POLLIN POLLPRI POLLOUT POLLERR POLLHUP POLLNVAL];
    EPOLL_CHANGE = 0xffff_ffff [EPOLL_CTL_ADD EPOLL_CTL_DEL EPOLL_CTL_MOD] [];
}
