//! The x86-64 Linux system calls that the standard library lacks. All of init's raw calls are here.

use std::{
    ffi::{CString, c_int, c_long},
    fs::File,
    io::{self, ErrorKind},
    net::Ipv4Addr,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd},
        unix::{ffi::OsStrExt, process::ExitStatusExt},
    },
    path::Path,
    process::ExitStatus,
    time::Duration,
};

use crate::account::Account;

const POLL: c_long = 7;
const RT_SIGPROCMASK: c_long = 14;
const IOCTL: c_long = 16;
const SOCKET: c_long = 41;
const WAIT4: c_long = 61;
const KILL: c_long = 62;
const FCHDIR: c_long = 81;
const SETUID: c_long = 105;
const SETGID: c_long = 106;
const SETSID: c_long = 112;
const SETGROUPS: c_long = 116;
const SCHED_SETSCHEDULER: c_long = 144;
const SYNC: c_long = 162;
const MOUNT: c_long = 165;
const REBOOT: c_long = 169;
const SETHOSTNAME: c_long = 170;
const CLOCK_SETTIME: c_long = 227;
const TIMERFD_CREATE: c_long = 283;
const TIMERFD_SETTIME: c_long = 286;
const SIGNALFD4: c_long = 289;
const FINIT_MODULE: c_long = 313;

const AF_INET: u8 = 2;
const CLOEXEC: usize = 0o2_000_000;

/// The size of what one read of [`child_signals`] returns.
pub const SIGNAL_RECORD_SIZE: usize = 128;

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

/// Makes a system call whose pointer arguments all come from [`at`] or [`at_mut`] on live values
/// of the layout that the call expects. It is private so that this file alone has to keep to that.
fn call<const N: usize>(number: c_long, arguments: [usize; N]) -> io::Result<usize> {
    let [a, b, c, d, e] = std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    // SAFETY: see above; none of the calls in this file unmaps memory or closes a descriptor.
    let result = unsafe { syscall(number, a, b, c, d, e) };
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn at<T: ?Sized>(value: &T) -> usize {
    std::ptr::from_ref(value).expose_provenance()
}

fn at_mut<T: ?Sized>(value: &mut T) -> usize {
    std::ptr::from_mut(value).expose_provenance()
}

fn raw(file: impl AsFd) -> usize {
    file.as_fd().as_raw_fd() as usize
}

/// Makes a system call that returns a new descriptor.
fn open<const N: usize>(number: c_long, arguments: [usize; N]) -> io::Result<File> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    call(number, arguments).map(|descriptor| unsafe { File::from_raw_fd(descriptor as c_int) })
}

pub fn mount(source: &str, target: &Path, file_system: &str, options: &str) -> io::Result<()> {
    mount_with_flags(source, target, file_system, 0, options)
}

pub fn move_mount(source: &str, target: &str) -> io::Result<()> {
    const MS_MOVE: usize = 0x2000;
    mount_with_flags(source, target.as_ref(), "", MS_MOVE, "")
}

pub fn make_read_only(target: &Path) -> io::Result<()> {
    const MS_RDONLY: usize = 1;
    const MS_REMOUNT: usize = 0x20;
    mount_with_flags("", target, "", MS_REMOUNT | MS_RDONLY, "")
}

fn mount_with_flags(from: &str, to: &Path, kind: &str, flags: usize, data: &str) -> io::Result<()> {
    let (from, to) = (CString::new(from)?, CString::new(to.as_os_str().as_bytes())?);
    let (kind, data) = (CString::new(kind)?, CString::new(data)?);
    call(MOUNT, [at(&*from), at(&*to), at(&*kind), flags, at(&*data)]).map(drop)
}

pub fn change_directory(directory: &File) -> io::Result<()> {
    call(FCHDIR, [raw(directory)]).map(drop)
}

/// Loads a module, unless the kernel already has it.
pub fn load_module(module: File) -> io::Result<()> {
    match call(FINIT_MODULE, [raw(&module), at(c""), 0]) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

pub fn sync() {
    _ = call(SYNC, []);
}

pub fn power_off() {
    const MAGIC: [usize; 2] = [0xfee1_dead, 0x2812_1969];
    const POWER_OFF: usize = 0x4321_fedc;
    _ = call(REBOOT, [MAGIC[0], MAGIC[1], POWER_OFF]);
}

/// Waits until a terminal has sent its output.
pub fn drain_terminal(terminal: impl AsFd) {
    const TCSBRK: usize = 0x5409;
    _ = call(IOCTL, [raw(&terminal), TCSBRK, 1]);
}

pub fn set_window_size(terminal: &File, [rows, columns]: [u16; 2]) -> io::Result<()> {
    const TIOCSWINSZ: usize = 0x5414;
    call(IOCTL, [raw(terminal), TIOCSWINSZ, at(&[rows, columns, 0, 0])]).map(drop)
}

/// The master of a new pseudo-terminal, and the terminal.
pub fn open_pseudo_terminal() -> io::Result<(File, File)> {
    const TIOCSPTLCK: usize = 0x4004_5431;
    const TIOCGPTPEER: usize = 0x5441;
    const RDWR_NOCTTY: usize = 0o402;
    let master = File::options().read(true).write(true).open("/dev/ptmx")?;
    let unlocked: c_int = 0;
    call(IOCTL, [raw(&master), TIOCSPTLCK, at(&unlocked)])?;
    let terminal = open(IOCTL, [raw(&master), TIOCGPTPEER, RDWR_NOCTTY | CLOEXEC])?;
    Ok((master, terminal))
}

/// Starts a session with no signal blocked, perhaps with standard input as its terminal.
pub fn start_session(on_terminal: bool) -> io::Result<()> {
    const TIOCSCTTY: usize = 0x540e;
    set_blocked_signals(0)?;
    call(SETSID, [])?;
    if on_terminal { call(IOCTL, [0, TIOCSCTTY, 1]).map(drop) } else { Ok(()) }
}

/// Gives up root, for good.
pub fn become_user(account: &Account) -> io::Result<()> {
    call(SETGROUPS, [account.groups.len(), at(&account.groups[..])])?;
    call(SETGID, [account.gid as usize])?;
    call(SETUID, [account.uid as usize]).map(drop)
}

/// Signals whatever is left of a process group.
pub fn signal_group(leader: u32, signal: u8) {
    _ = call(KILL, [(leader as usize).wrapping_neg(), signal.into()]);
}

pub fn group_exists(leader: u32) -> bool {
    call(KILL, [(leader as usize).wrapping_neg(), 0]).is_ok()
}

/// Lets init, but not its children, preempt everything else. It then forwards each write as soon as
/// it is made, which keeps standard output and error in order and loses nothing in a panic.
pub fn run_first() {
    const SCHED_FIFO: usize = 1;
    const SCHED_RESET_ON_FORK: usize = 0x4000_0000;
    let priority: c_int = 1;
    _ = call(SCHED_SETSCHEDULER, [0, SCHED_FIFO | SCHED_RESET_ON_FORK, at(&priority)]);
}

fn set_blocked_signals(set: u64) -> io::Result<()> {
    const SIG_SETMASK: usize = 2;
    call(RT_SIGPROCMASK, [SIG_SETMASK, at(&set), 0, size_of_val(&set)]).map(drop)
}

/// A file that is readable when a child has changed state.
pub fn child_signals() -> io::Result<File> {
    const SIGCHLD: u32 = 17;
    let set: u64 = 1 << (SIGCHLD - 1);
    set_blocked_signals(set)?;
    open(SIGNALFD4, [usize::MAX, at(&set), size_of_val(&set), CLOEXEC])
}

/// A file that is readable each time that `interval` has passed. A read never waits.
pub fn timer(interval: Duration) -> io::Result<File> {
    const CLOCK_MONOTONIC: usize = 1;
    const NONBLOCK: usize = 0o4000;
    let timer = open(TIMERFD_CREATE, [CLOCK_MONOTONIC, CLOEXEC | NONBLOCK])?;
    let times = [[interval.as_secs(), interval.subsec_nanos().into()]; 2];
    call(TIMERFD_SETTIME, [raw(&timer), 0, at(&times), 0]).map(|_| timer)
}

/// The pid and status of a child that has ended.
pub fn reap() -> Option<(u32, ExitStatus)> {
    const ANY_CHILD: usize = usize::MAX;
    const WNOHANG: usize = 1;
    let mut status: c_int = 0;
    let pid = call(WAIT4, [ANY_CHILD, at_mut(&mut status), WNOHANG]).ok()?;
    (pid != 0).then(|| (pid as u32, ExitStatus::from_raw(status)))
}

pub fn set_nonblocking(file: impl AsFd) -> io::Result<()> {
    const FIONBIO: usize = 0x5421;
    let on: c_int = 1;
    call(IOCTL, [raw(&file), FIONBIO, at(&on)]).map(drop)
}

pub fn readable_bytes(file: impl AsFd) -> io::Result<usize> {
    const FIONREAD: usize = 0x541b;
    let mut count: c_int = 0;
    call(IOCTL, [raw(&file), FIONREAD, at_mut(&mut count)])?;
    Ok(count as usize)
}

/// A `struct pollfd`.
#[repr(C)]
pub struct Interest {
    descriptor: c_int,
    wanted: i16,
    happened: i16,
}

impl Interest {
    pub const NONE: Self = Self { descriptor: -1, wanted: 0, happened: 0 };

    pub fn read(file: &impl AsRawFd) -> Self {
        const POLLIN: i16 = 1;
        Self { descriptor: file.as_raw_fd(), wanted: POLLIN, happened: 0 }
    }

    pub fn write(file: &impl AsRawFd) -> Self {
        const POLLOUT: i16 = 4;
        Self { descriptor: file.as_raw_fd(), wanted: POLLOUT, happened: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    Waiting,
    Ready,
    /// The other end is gone, and the file is not ready.
    Closed,
}

/// Waits until one of these files or of the `rest` is ready or closed, and tells how these are.
pub fn poll<const N: usize>(
    interests: [Interest; N],
    rest: Vec<Interest>,
) -> io::Result<[Readiness; N]> {
    const FOREVER: usize = usize::MAX;
    let mut all: Vec<_> = interests.into_iter().chain(rest).collect();
    match call(POLL, [at_mut(&mut all[..]), all.len(), FOREVER]) {
        Err(error) if error.kind() != ErrorKind::Interrupted => Err(error),
        _ => Ok(std::array::from_fn(|index| match all[index].happened {
            0 => Readiness::Waiting,
            happened if happened & all[index].wanted != 0 => Readiness::Ready,
            _ => Readiness::Closed,
        })),
    }
}

pub fn set_host_name(name: &str) -> io::Result<()> {
    call(SETHOSTNAME, [at(name), name.len()]).map(drop)
}

pub fn inet_socket() -> io::Result<File> {
    const SOCK_DGRAM: usize = 2;
    open(SOCKET, [AF_INET.into(), SOCK_DGRAM | CLOEXEC, 0])
}

/// A `struct sockaddr_in` with no port.
fn socket_address(address: Ipv4Addr) -> [u8; 16] {
    let [a, b, c, d] = address.octets();
    [AF_INET, 0, 0, 0, a, b, c, d, 0, 0, 0, 0, 0, 0, 0, 0]
}

pub enum InterfaceSetting {
    Up,
    Address(Ipv4Addr),
    Netmask(Ipv4Addr),
}

pub fn set_interface(socket: &File, name: &str, setting: InterfaceSetting) -> io::Result<()> {
    const SIOCSIFFLAGS: usize = 0x8914;
    const SIOCSIFADDR: usize = 0x8916;
    const SIOCSIFNETMASK: usize = 0x891c;
    const IFF_UP: u128 = 1;
    let (request, value) = match setting {
        InterfaceSetting::Up => (SIOCSIFFLAGS, IFF_UP.to_le_bytes()),
        InterfaceSetting::Address(address) => (SIOCSIFADDR, socket_address(address)),
        InterfaceSetting::Netmask(mask) => (SIOCSIFNETMASK, socket_address(mask)),
    };
    // A `struct ifreq`: the name, then a union.
    let mut ifreq = [0; 40];
    ifreq[..name.len()].copy_from_slice(name.as_bytes());
    ifreq[16..32].copy_from_slice(&value);
    call(IOCTL, [raw(socket), request, at_mut(&mut ifreq)]).map(drop)
}

pub fn add_default_route(socket: &File, gateway: Ipv4Addr) -> io::Result<()> {
    const SIOCADDRT: usize = 0x890b;
    const RTF_UP: u8 = 1;
    const RTF_GATEWAY: u8 = 2;
    // A `struct rtentry`: padding, the destination, the gateway, the mask, the flags, and more.
    let mut route = [0; 120];
    let addresses = [Ipv4Addr::UNSPECIFIED, gateway, Ipv4Addr::UNSPECIFIED].map(socket_address);
    route[8..56].copy_from_slice(addresses.as_flattened());
    route[56] = RTF_UP | RTF_GATEWAY;
    call(IOCTL, [raw(socket), SIOCADDRT, at(&route)]).map(drop)
}

/// The time stamp counter, which counts nanoseconds since the machine started.
pub fn time_since_start() -> Duration {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    Duration::from_nanos(unsafe { std::arch::x86_64::_rdtsc() })
}

pub fn set_clock(since_1970: Duration) -> io::Result<()> {
    const REALTIME: usize = 0;
    let time = [since_1970.as_secs(), since_1970.subsec_nanos().into()];
    call(CLOCK_SETTIME, [REALTIME, at(&time)]).map(drop)
}
