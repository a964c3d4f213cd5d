//! Turns the host's faults in translated code into exits: a division by zero, a misaligned vector
//! or an unmasked floating-point exception is the guest's, and a page fault is a miss in an aperture.

use super::{JitContext, Reason};

use libc::{REG_RCX, REG_RIP, REG_RSP, REG_TRAPNO, c_int, c_void, siginfo_t};
use std::cell::Cell;
use std::sync::{Once, OnceLock};

const SIGNALS: [c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL];

static PREVIOUS: OnceLock<[libc::sigaction; 4]> = OnceLock::new();

thread_local! {
    /// The bounds of the code buffer that this thread is running in.
    pub(super) static RUNNING: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

pub(crate) fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: a zeroed `sigaction` is valid, and `handle` does only what a handler may.
        let previous = SIGNALS.map(|signal| unsafe {
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, &mut previous);
            previous
        });
        PREVIOUS.get_or_init(|| previous);
    });
}

extern "C" fn handle(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both structures to a handler with `SA_SIGINFO`.
    let (registers, from_processor) = unsafe {
        (&mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs, (*info).si_code > 0)
    };
    let (start, end) = RUNNING.get();
    let (at, trap) = (registers[REG_RIP as usize] as usize, registers[REG_TRAPNO as usize] as u8);
    if from_processor && (start..end).contains(&at) {
        // SAFETY: translated code always has the stack pointer at its context.
        let context = unsafe { &mut *(registers[REG_RSP as usize] as *mut JitContext) };
        context.code = at as u64;
        registers[REG_RCX as usize] = Reason::Fault.with(trap.into(), 0).into();
        registers[REG_RIP as usize] = context.leave as i64;
        return;
    }
    // The fault is not the guest's, so it happens again under the handler that was there before.
    let previous = PREVIOUS.get().zip(SIGNALS.iter().position(|&known| known == signal));
    // SAFETY: this restores an action that the kernel gave us, or the default.
    unsafe {
        let action = previous.map_or(std::mem::zeroed(), |(actions, index)| actions[index]);
        libc::sigaction(signal, &action, std::ptr::null_mut());
        if !from_processor {
            libc::raise(signal);
        }
    }
}
