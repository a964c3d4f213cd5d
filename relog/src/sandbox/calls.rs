//! The seccomp filter, which says what system calls may be made.
//!
//! Every verb gets what replaying needs: memory, threads, signals, files and descriptors that are
//! already open. None can start a program, listen on a new port or reach another process.

use std::collections::BTreeMap;

use libc::c_long;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp,
    SeccompCmpOp::{Eq, MaskedEq},
    SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};

use crate::error::{Error, Result};

#[rustfmt::skip]
const FOR_ALL: &[c_long] = {
    use libc::*;
    &[
        // Memory.
        SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_memfd_create,
        // Threads, signals and time.
        SYS_futex, SYS_rseq, SYS_set_robust_list, SYS_sched_yield, SYS_sched_getaffinity,
        SYS_getpid, SYS_gettid, SYS_geteuid, SYS_getuid, SYS_exit, SYS_exit_group, SYS_getrandom,
        SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack,
        SYS_restart_syscall, SYS_clock_gettime, SYS_gettimeofday, SYS_clock_nanosleep,
        SYS_nanosleep, SYS_arch_prctl,
        // Helpers that were started before.
        SYS_wait4,
        // Open descriptors, such as gdb's connection.
        SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek,
        SYS_close, SYS_dup, SYS_fcntl, SYS_poll, SYS_ppoll, SYS_pipe2, SYS_recvfrom, SYS_shutdown,
        SYS_accept4, SYS_fstat, SYS_fsync, SYS_fdatasync, SYS_ftruncate, SYS_flock,
        // Files.
        SYS_open, SYS_openat, SYS_stat, SYS_lstat, SYS_newfstatat, SYS_statx, SYS_access,
        SYS_getdents64, SYS_readlink, SYS_getcwd, SYS_rename, SYS_renameat, SYS_renameat2,
        SYS_link, SYS_linkat, SYS_unlink, SYS_unlinkat, SYS_mkdir, SYS_rmdir, SYS_utimensat,
    ]
};

/// A group of calls that only some verbs need.
#[derive(Clone, Copy)]
pub enum Calls {
    /// Running a guest whose devices and ports are open.
    Guest,
    /// Running user code in KVM.
    Kvm,
    /// Making IP sockets, and looking names up.
    Outbound,
    /// Serving a folder to a guest.
    Volume,
}

/// A call that is allowed if the argument with this number compares so to a value.
type Restricted = (c_long, u8, SeccompCmpOp, u64);

/// The bits of a request of `ioctl` that name its driver, and those of KVM.
const IOCTL_TYPE: u64 = 0xff00;
const KVM_IOCTLS: u64 = 0xae00;

impl Calls {
    #[rustfmt::skip]
    fn allowed(self) -> &'static [c_long] {
        use libc::*;
        match self {
            Self::Guest => &[
                // The terminal.
                SYS_getpgrp, SYS_getpgid,
                // Disks, and the room on the output's.
                SYS_preadv, SYS_preadv2, SYS_pwritev, SYS_pwritev2, SYS_fallocate, SYS_statfs,
                SYS_fstatfs,
                // The clients of open ports.
                SYS_eventfd2, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait,
                SYS_epoll_pwait2, SYS_recvmsg, SYS_getsockopt, SYS_setsockopt, SYS_getsockname,
                SYS_getpeername,
            ],
            Self::Kvm => &[SYS_timer_create, SYS_timer_settime, SYS_timer_delete, SYS_rt_sigtimedwait],
            Self::Outbound => &[
                SYS_connect, SYS_bind, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_uname,
            ],
            Self::Volume => &[
                SYS_openat2, SYS_readlinkat, SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_fchmod,
                SYS_fchmodat,
            ],
        }
    }

    fn restricted(self) -> Vec<Restricted> {
        use libc::*;
        match self {
            Self::Kvm => vec![
                (SYS_ioctl, 1, MaskedEq(IOCTL_TYPE), KVM_IOCTLS),
                (SYS_prctl, 0, Eq, PR_SET_TSC as u64),
            ],
            Self::Guest => vec![
                (SYS_ioctl, 1, Eq, TCSETS),
                (SYS_ioctl, 1, Eq, TCSETS2),
                (SYS_ioctl, 1, Eq, TIOCGPGRP),
            ],
            Self::Outbound => vec![
                (SYS_socket, 0, Eq, AF_INET as u64),
                (SYS_socket, 0, Eq, AF_INET6 as u64),
                // This lists the host's own addresses, which the guest is kept from.
                (SYS_socket, 0, Eq, AF_NETLINK as u64),
                (SYS_ioctl, 1, Eq, FIONREAD),
            ],
            Self::Volume => Vec::new(),
        }
    }
}

/// Confines all threads of this process, for good.
pub(super) fn confine(groups: &[Calls]) -> Result {
    let filter = filter(groups).map_err(Error::failure)?;
    if let Err(error) = seccompiler::apply_filter_all_threads(&filter) {
        tracing::warn!("running without a filter on system calls: {error}");
    }
    Ok(())
}

fn restricted_for_all() -> Vec<Restricted> {
    let thread = libc::CLONE_THREAD as u64;
    vec![
        (libc::SYS_clone, 0, MaskedEq(thread), thread),
        (libc::SYS_tgkill, 0, Eq, std::process::id().into()),
        (libc::SYS_prctl, 0, Eq, libc::PR_SET_NAME as u64),
        // Signals reach their thread through a pair of sockets; sending names no address.
        (libc::SYS_socketpair, 1, MaskedEq(0xf), libc::SOCK_STREAM as u64),
        (libc::SYS_sendto, 5, Eq, 0),
        (libc::SYS_ioctl, 1, Eq, libc::TCGETS),
        (libc::SYS_ioctl, 1, Eq, libc::TCGETS2),
        (libc::SYS_ioctl, 1, Eq, libc::TIOCGWINSZ),
        (libc::SYS_ioctl, 1, Eq, libc::FIONBIO),
    ]
}

fn filter(groups: &[Calls]) -> std::result::Result<BpfProgram, seccompiler::BackendError> {
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    let restricted = groups.iter().flat_map(|group| group.restricted());
    for (call, argument, comparison, value) in restricted.chain(restricted_for_all()) {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
        rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
    }
    let allowed = groups.iter().flat_map(|group| group.allowed()).chain(FOR_ALL);
    rules.extend(allowed.map(|&call| (call, Vec::new())));
    // With ENOSYS, libc falls back from clone3, whose flags a filter cannot see, to clone.
    let otherwise = SeccompAction::Errno(libc::ENOSYS as u32);
    SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

#[cfg(test)]
mod tests {
    use std::{
        net::{TcpListener, UdpSocket},
        os::unix::net::UnixDatagram,
        process::Command,
        thread,
    };

    use super::*;

    #[test]
    fn a_confined_thread_has_threads_and_files_and_only_the_sockets_that_it_asked_for() {
        let attempts = || {
            [
                thread::Builder::new().spawn(|| ()).is_ok(),
                tempfile::tempfile().is_ok(),
                UdpSocket::bind("127.0.0.1:0").is_ok(),
                TcpListener::bind("127.0.0.1:0").is_ok(),
                UnixDatagram::unbound().is_ok(),
                Command::new("/bin/true").status().is_ok(),
            ]
        };
        assert_eq!(attempts(), [true; 6]);
        let confined = |groups: &'static [Calls]| {
            let confined = thread::spawn(move || {
                seccompiler::apply_filter(&filter(groups).unwrap()).unwrap();
                attempts()
            });
            confined.join().unwrap()
        };
        assert_eq!(confined(&[]), [true, true, false, false, false, false]);
        assert_eq!(confined(&[Calls::Guest]), [true, true, false, false, false, false]);
        assert_eq!(confined(&[Calls::Outbound]), [true, true, true, false, false, false]);
    }
}
