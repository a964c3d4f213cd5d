//! A seccomp filter for the verbs that read recordings, which may come from anyone.
//!
//! It lists what replaying needs: memory, threads, signals, files and descriptors that are already
//! open. There is no way to make a socket, start a program or reach another process.

use std::collections::BTreeMap;

use libc::c_long;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

use crate::error::{Error, Result};

#[rustfmt::skip]
const ALLOWED: &[c_long] = {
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

/// Confines all threads of this process, for good.
pub fn enter() -> Result {
    let filter = filter().map_err(Error::failure)?;
    if let Err(error) = seccompiler::apply_filter_all_threads(&filter) {
        tracing::warn!("running without a sandbox: {error}");
    }
    Ok(())
}

fn filter() -> std::result::Result<BpfProgram, seccompiler::BackendError> {
    use SeccompCmpOp::{Eq, MaskedEq};
    let thread = libc::CLONE_THREAD as u64;
    let restricted = [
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
    ];
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    for (call, argument, comparison, value) in restricted {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
        rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
    }
    // With ENOSYS, libc falls back from clone3, whose flags a filter cannot see, to clone.
    let otherwise = SeccompAction::Errno(libc::ENOSYS as u32);
    SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

#[cfg(test)]
mod tests {
    use std::{net::TcpListener, process::Command, thread};

    #[test]
    fn a_confined_thread_has_threads_and_files_but_no_sockets_or_programs() {
        let attempts = || {
            [
                thread::Builder::new().spawn(|| ()).is_ok(),
                tempfile::tempfile().is_ok(),
                TcpListener::bind("127.0.0.1:0").is_ok(),
                Command::new("/bin/true").status().is_ok(),
            ]
        };
        assert_eq!(attempts(), [true; 4]);
        let confined = thread::spawn(move || {
            seccompiler::apply_filter(&super::filter().unwrap()).unwrap();
            attempts()
        });
        assert_eq!(confined.join().unwrap(), [true, true, false, false]);
    }
}
