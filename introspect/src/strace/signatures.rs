//! What the arguments of each system call are.

use syscalls::x86_64::Sysno;

use super::constants::*;

/// How to show one argument.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// A C `int`.
    Int,
    /// A C `long` or `size_t`.
    Long,
    Hex,
    Octal,
    Pointer,
    /// A descriptor that may be `AT_FDCWD`.
    Folder,
    Signal,
    Named(&'static Names),
    /// A NUL-terminated string.
    Path,
    /// A NULL-terminated array of strings.
    Paths,
    /// Bytes, as many as the next argument says.
    Buffer,
    /// An array of `iovec`, as long as the next argument says.
    Vectors,
    /// An array of `pollfd`, as long as the next argument says.
    Polls,
    Timespec,
    SocketAddress,
    /// `int[2]`.
    Pair,
    WaitStatus,
    Stat,
    /// Filled by the call, if it succeeds. A buffer then holds as many bytes as the call returns.
    Out(&'static Kind),
}

/// How many registers a call may take arguments from.
pub fn argument_count(call: Sysno) -> usize {
    signature(Some(call)).len()
}

/// The arguments of a call. For a rare call, all six registers are shown in hexadecimal.
#[rustfmt::skip]
pub fn signature(call: Option<Sysno>) -> Vec<Kind> {
    use Kind::*;
    use Sysno::*;
    let Some(call) = call else { return vec![Hex; 6] };
    match call {
        // Files
        read | getdents64 => vec![Int, Out(&Buffer), Long],
        write => vec![Int, Buffer, Long],
        pread64 => vec![Int, Out(&Buffer), Long, Long],
        pwrite64 => vec![Int, Buffer, Long, Long],
        readv => vec![Int, Out(&Vectors), Int],
        writev => vec![Int, Vectors, Int],
        preadv | preadv2 => vec![Int, Out(&Vectors), Int, Long],
        pwritev | pwritev2 => vec![Int, Vectors, Int, Long],
        open => vec![Path, Named(&OPEN), Octal],
        openat => vec![Folder, Path, Named(&OPEN), Octal],
        openat2 => vec![Folder, Path, Pointer, Long],
        close | dup | fsync | fdatasync | fchdir | syncfs => vec![Int],
        dup2 | flock => vec![Int, Int],
        dup3 => vec![Int, Int, Named(&DESCRIPTOR)],
        close_range => vec![Int, Int, Hex],
        pipe => vec![Out(&Pair)],
        pipe2 => vec![Out(&Pair), Named(&DESCRIPTOR)],
        lseek => vec![Int, Long, Named(&WHENCE)],
        fcntl => vec![Int, Named(&FCNTL), Hex],
        ioctl => vec![Int, Named(&IOCTL), Hex],
        ftruncate => vec![Int, Long],
        fallocate => vec![Int, Hex, Long, Long],
        fadvise64 => vec![Int, Long, Long, Int],
        sendfile => vec![Int, Int, Pointer, Long],
        splice | copy_file_range => vec![Int, Pointer, Int, Pointer, Long, Hex],
        fstat => vec![Int, Out(&Stat)],
        fstatfs => vec![Int, Pointer],
        fchmod => vec![Int, Octal],
        fchown => vec![Int, Int, Int],
        memfd_create | umount2 | swapon => vec![Path, Hex],

        // Paths
        stat | lstat => vec![Path, Out(&Stat)],
        newfstatat => vec![Folder, Path, Out(&Stat), Named(&AT)],
        statx => vec![Folder, Path, Named(&AT), Hex, Pointer],
        statfs | utime | utimes => vec![Path, Pointer],
        access => vec![Path, Named(&ACCESS)],
        faccessat => vec![Folder, Path, Named(&ACCESS)],
        faccessat2 => vec![Folder, Path, Named(&ACCESS), Hex],
        chdir | chroot | rmdir | unlink | swapoff | acct => vec![Path],
        unlinkat => vec![Folder, Path, Named(&AT)],
        creat | mkdir | chmod => vec![Path, Octal],
        mkdirat | fchmodat => vec![Folder, Path, Octal],
        mknod => vec![Path, Octal, Hex],
        mknodat => vec![Folder, Path, Octal, Hex],
        rename | link | symlink | pivot_root => vec![Path, Path],
        renameat => vec![Folder, Path, Folder, Path],
        renameat2 | linkat => vec![Folder, Path, Folder, Path, Hex],
        symlinkat => vec![Path, Folder, Path],
        readlink => vec![Path, Out(&Buffer), Long],
        readlinkat => vec![Folder, Path, Out(&Buffer), Long],
        chown | lchown => vec![Path, Int, Int],
        fchownat => vec![Folder, Path, Int, Int, Named(&AT)],
        utimensat => vec![Folder, Path, Pointer, Named(&AT)],
        truncate => vec![Path, Long],
        getxattr | lgetxattr => vec![Path, Path, Out(&Buffer), Long],
        setxattr | lsetxattr => vec![Path, Path, Buffer, Long, Hex],
        inotify_add_watch => vec![Int, Path, Hex],
        getcwd => vec![Out(&Path), Long],
        umask => vec![Octal],
        mount => vec![Path, Path, Path, Hex, Pointer],

        // Memory
        brk => vec![Pointer],
        mmap => vec![Pointer, Long, Named(&PROTECTION), Named(&MAP), Int, Hex],
        mprotect => vec![Pointer, Long, Named(&PROTECTION)],
        munmap | mlock | munlock => vec![Pointer, Long],
        mremap => vec![Pointer, Long, Long, Named(&REMAP), Pointer],
        madvise => vec![Pointer, Long, Named(&ADVICE)],
        msync => vec![Pointer, Long, Hex],
        shmget => vec![Hex, Long, Octal],
        shmat => vec![Int, Pointer, Hex],
        shmdt => vec![Pointer],

        // Processes
        fork | vfork | getpid | getppid | gettid | getuid | geteuid | getgid | getegid | getpgrp
        | setsid | sched_yield | pause | sync | rt_sigreturn | restart_syscall => vec![],
        clone => vec![Named(&CLONE), Pointer, Pointer, Pointer, Pointer],
        clone3 | set_robust_list => vec![Pointer, Long],
        unshare => vec![Named(&CLONE)],
        setns => vec![Int, Named(&CLONE)],
        execve => vec![Path, Paths, Pointer],
        execveat => vec![Folder, Path, Paths, Pointer, Named(&AT)],
        exit | exit_group | setuid | setgid | getpgid | getsid => vec![Int],
        setpgid | setreuid | setregid | getpriority => vec![Int, Int],
        setresuid | setresgid | setpriority => vec![Int, Int, Int],
        wait4 => vec![Int, Out(&WaitStatus), Named(&WAIT), Pointer],
        waitid => vec![Int, Int, Pointer, Named(&WAIT), Pointer],
        prctl => vec![Named(&PRCTL), Hex, Hex, Hex, Hex],
        arch_prctl => vec![Hex, Pointer],
        ptrace => vec![Int, Int, Pointer, Hex],
        getrlimit | setrlimit => vec![Named(&LIMIT), Pointer],
        prlimit64 => vec![Int, Named(&LIMIT), Pointer, Pointer],
        getrusage | getgroups | setgroups => vec![Int, Pointer],
        sched_getaffinity | sched_setaffinity => vec![Int, Long, Pointer],
        set_tid_address | uname | sysinfo | times | time => vec![Pointer],
        rseq => vec![Pointer, Int, Hex, Hex],
        futex => vec![Pointer, Named(&FUTEX), Int, Pointer],
        getrandom => vec![Out(&Buffer), Long, Hex],
        sethostname => vec![Buffer, Long],
        init_module => vec![Pointer, Long, Path],
        finit_module => vec![Int, Path, Hex],

        // Signals and time
        kill | tkill => vec![Int, Signal],
        tgkill => vec![Int, Int, Signal],
        rt_sigaction => vec![Signal, Pointer, Pointer, Long],
        rt_sigprocmask => vec![Named(&MASK_CHANGE), Pointer, Pointer, Long],
        rt_sigsuspend | rt_sigpending => vec![Pointer, Long],
        rt_sigtimedwait => vec![Pointer, Pointer, Timespec, Long],
        sigaltstack | gettimeofday => vec![Pointer, Pointer],
        alarm => vec![Int],
        setitimer => vec![Int, Pointer, Pointer],
        nanosleep => vec![Timespec, Pointer],
        clock_nanosleep => vec![Named(&CLOCK), Hex, Timespec, Pointer],
        clock_gettime | clock_getres => vec![Named(&CLOCK), Out(&Timespec)],
        timer_create => vec![Named(&CLOCK), Pointer, Pointer],
        timer_settime | timerfd_settime => vec![Int, Hex, Pointer, Pointer],
        timerfd_create => vec![Named(&CLOCK), Named(&DESCRIPTOR)],

        // Sockets and waiting
        socket => vec![Named(&FAMILY), Named(&SOCKET), Int],
        socketpair => vec![Named(&FAMILY), Named(&SOCKET), Int, Out(&Pair)],
        bind | connect => vec![Int, SocketAddress, Int],
        listen | shutdown => vec![Int, Int],
        accept | getsockname | getpeername => vec![Int, Out(&SocketAddress), Pointer],
        accept4 => vec![Int, Out(&SocketAddress), Pointer, Named(&DESCRIPTOR)],
        sendto => vec![Int, Buffer, Long, Named(&MESSAGE), SocketAddress, Int],
        recvfrom => vec![Int, Out(&Buffer), Long, Named(&MESSAGE), Pointer, Pointer],
        sendmsg | recvmsg => vec![Int, Pointer, Named(&MESSAGE)],
        setsockopt => vec![Int, Int, Int, Buffer, Int],
        getsockopt => vec![Int, Int, Int, Pointer, Pointer],
        poll => vec![Polls, Long, Int],
        ppoll => vec![Polls, Long, Timespec, Pointer, Long],
        select | pselect6 => vec![Int, Pointer, Pointer, Pointer, Pointer],
        epoll_create => vec![Int],
        epoll_create1 | inotify_init1 => vec![Named(&DESCRIPTOR)],
        epoll_ctl => vec![Int, Named(&EPOLL_CHANGE), Int, Pointer],
        epoll_wait | epoll_pwait => vec![Int, Pointer, Int, Int],
        eventfd2 => vec![Int, Named(&DESCRIPTOR)],
        signalfd4 => vec![Int, Pointer, Long, Named(&DESCRIPTOR)],
        io_uring_setup => vec![Int, Pointer],
        io_uring_enter => vec![Int, Int, Int, Hex, Pointer, Long],

        _ => vec![Hex; 6],
    }
}

/// Whether the call returns an address.
pub fn returns_address(call: Option<Sysno>) -> bool {
    matches!(call, Some(Sysno::brk | Sysno::mmap | Sysno::mremap | Sysno::shmat))
}

/// The open flags' position, for calls whose last argument counts only if they create a file.
pub fn optional_mode(call: Option<Sysno>) -> Option<usize> {
    match call? {
        Sysno::open => Some(1),
        Sysno::openat => Some(2),
        _ => None,
    }
}
