//! Gets the vCPU's thread out of KVM, at a set time or from another thread.
//!
//! The signal is blocked except inside `KVM_RUN`, so it is never delivered and cannot be lost: one
//! that comes early makes the next run return at once.

use std::io;
use std::ptr::null_mut;
use std::time::Instant;

use kvm_bindings::KVMIO;
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;
use vmm_sys_util::signal::create_sigset;

ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8b, u32);

fn signal() -> i32 {
    libc::SIGRTMIN() + 1
}

fn checked(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Kicks the vCPU's thread from any other.
#[derive(Clone, Copy)]
pub(crate) struct Kicker(libc::pid_t);

impl Kicker {
    pub(crate) fn kick(self) {
        // SAFETY: the call touches no memory, and reaches only threads of this process.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), self.0, signal()) };
    }
}

/// Kicks the thread that made it.
pub(super) struct Timer {
    id: libc::timer_t,
    pub(super) kicker: Kicker,
    signals: libc::sigset_t,
    due: Option<Instant>,
}

// SAFETY: the id is a number that holds in all threads of the process, and points at nothing.
unsafe impl Send for Timer {}

impl Timer {
    pub(super) fn new(vcpu: &VcpuFd) -> io::Result<Self> {
        let signals = create_sigset(&[signal()])?;
        // A length, then the kernel's 64 bits. No other signal has business on this thread meanwhile.
        let mask = !(1u64 << (signal() - 1));
        let mask = [8, mask as u32, (mask >> 32) as u32];
        // SAFETY: each call gets the structures that it documents, and a zeroed `sigevent` is valid.
        unsafe {
            checked(libc::pthread_sigmask(libc::SIG_BLOCK, &signals, null_mut()))?;
            checked(ioctl_with_ref(vcpu, KVM_SET_SIGNAL_MASK(), &mask))?;
            let (mut event, mut id): (libc::sigevent, _) = (std::mem::zeroed(), null_mut());
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = signal();
            event.sigev_notify_thread_id = libc::gettid();
            checked(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut id))?;
            Ok(Self { id, kicker: Kicker(event.sigev_notify_thread_id), signals, due: None })
        }
    }

    /// Makes sure of a kick by `until`.
    pub(super) fn set(&mut self, now: Instant, until: Instant) -> io::Result<()> {
        if self.due.is_some_and(|due| now < due && due <= until) {
            return Ok(());
        }
        self.clear();
        self.due = Some(until);
        let wait = until.saturating_duration_since(now);
        let it_value = libc::timespec {
            tv_sec: wait.as_secs() as i64,
            tv_nsec: wait.subsec_nanos().max(1).into(),
        };
        let setting =
            libc::itimerspec { it_interval: libc::timespec { tv_sec: 0, tv_nsec: 0 }, it_value };
        // SAFETY: the timer is ours and the setting outlives the call.
        checked(unsafe { libc::timer_settime(self.id, 0, &setting, null_mut()) })
    }

    /// Takes the kicks that have come.
    pub(super) fn clear(&mut self) {
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: both structures outlive the call.
        while unsafe { libc::sigtimedwait(&self.signals, null_mut(), &at_once) } > 0 {}
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the timer is ours.
        unsafe { libc::timer_delete(self.id) };
    }
}

/// Runs `work` with `rdtsc` trapping on this thread, so `work` must not read the host's clock.
/// A KVM that runs guests in the host's ring 3 ignores the guest's CR4.TSD, and obeys this.
pub(super) fn without_clock<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    // SAFETY: the setting concerns this thread alone, and touches no memory.
    let set =
        |mode: i32| checked(unsafe { libc::prctl(libc::PR_SET_TSC, libc::c_long::from(mode)) });
    set(libc::PR_TSC_SIGSEGV)?;
    let result = work();
    set(libc::PR_TSC_ENABLE).map(|()| result)
}
