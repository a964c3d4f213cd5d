//! Which of a system call's numbers are descriptors.

use relog_cpu::Registers;

use super::{Call, Outcome, Value};
use crate::abi::{self, Sysno};

/// The descriptors that the system call with these registers is given.
pub fn given_descriptors(registers: &Registers) -> impl Iterator<Item = u32> + use<> {
    let arguments = abi::arguments(registers);
    let places = abi::system_call(registers).map_or(&[][..], descriptor_places);
    // AT_FDCWD and the -1 of an anonymous mapping are negative.
    places.iter().filter_map(move |&place| (arguments[place] as i32).try_into().ok())
}

#[rustfmt::skip]
fn descriptor_places(call: Sysno) -> &'static [usize] {
    use Sysno::*;
    match call {
        read | write | pread64 | pwrite64 | readv | writev | preadv | pwritev | preadv2 | pwritev2
        | close | dup | dup2 | dup3 | fsync | fdatasync | syncfs | fchdir | flock | lseek | fcntl
        | ioctl | ftruncate | fallocate | fadvise64 | readahead | sync_file_range | vmsplice
        | getdents | getdents64 | fstat | fstatfs | fchmod | fchown | fgetxattr | fsetxattr
        | openat | openat2 | newfstatat | statx | faccessat | faccessat2 | unlinkat | mkdirat
        | mknodat | fchmodat | fchownat | readlinkat | utimensat | execveat | setns | finit_module
        | bind | connect | listen | shutdown | accept | accept4 | getsockname | getpeername
        | sendto | recvfrom | sendmsg | recvmsg | sendmmsg | recvmmsg | setsockopt | getsockopt
        | epoll_wait | epoll_pwait | epoll_pwait2 | timerfd_settime | inotify_add_watch
        | io_uring_enter | io_uring_register => &[0],
        symlinkat => &[1],
        mmap => &[4],
        sendfile | tee => &[0, 1],
        splice | copy_file_range | renameat | renameat2 | linkat | epoll_ctl => &[0, 2],
        _ => &[],
    }
}

impl Call {
    /// The descriptors that the call has made or connected, if it has succeeded.
    pub fn made_descriptors(&self) -> Vec<u32> {
        use Sysno::*;
        let Outcome::Returned(result) = &self.outcome else { return Vec::new() };
        let values = match (self.name.parse(), &self.arguments[..]) {
            (Ok(pipe | pipe2), [Value::List(pair), ..])
            | (Ok(socketpair), [.., Value::List(pair)]) => &pair[..],
            (Ok(bind | connect), [given, ..]) => std::slice::from_ref(given),
            (
                Ok(
                    open | openat | openat2 | creat | dup | dup2 | dup3 | memfd_create | socket
                    | accept | accept4 | epoll_create | epoll_create1 | eventfd2 | signalfd4
                    | timerfd_create | inotify_init1 | io_uring_setup | pidfd_open,
                ),
                _,
            ) => std::slice::from_ref(result),
            _ => &[],
        };
        let number = |value: &Value| match *value {
            Value::Number(number) => number.try_into().ok(),
            _ => None,
        };
        values.iter().filter_map(number).collect()
    }
}
