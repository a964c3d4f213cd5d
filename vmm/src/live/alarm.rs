//! How other threads get the attention of the vCPU's thread.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::kvm::Kicker;

#[derive(Default)]
pub(super) struct Alarm {
    stop: AtomicBool,
    state: Mutex<State>,
    condvar: Condvar,
}

#[derive(Default)]
struct State {
    rung: bool,
    /// Set while the vCPU's thread is in KVM.
    kicker: Option<Kicker>,
}

/// What ended a sleep.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Woken {
    Rung,
    TimeUp,
}

impl Alarm {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the vCPU's sleep or its stay in KVM, or else the next one.
    pub(super) fn ring(&self) {
        let mut state = self.state();
        state.rung = true;
        if let Some(kicker) = state.kicker.take() {
            kicker.kick();
        }
        drop(state);
        self.condvar.notify_one();
    }

    pub(super) fn sleep(&self, at_most: Duration) -> Woken {
        let woken = self.condvar.wait_timeout_while(self.state(), at_most, |state| !state.rung);
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        if std::mem::take(&mut state.rung) { Woken::Rung } else { Woken::TimeUp }
    }

    /// Does `work`, and kicks it if the alarm rings meanwhile. The caller looks for input afterwards.
    pub(super) fn kicking<T>(&self, kicker: Kicker, work: impl FnOnce() -> T) -> T {
        self.state().kicker = Some(kicker);
        let result = work();
        *self.state() = State::default();
        result
    }

    pub(super) fn has_rung(&self) -> bool {
        self.state().rung
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stop.load(SeqCst)
    }
}

/// Ends a [`Machine::run`](super::Machine::run) from another thread.
#[derive(Clone)]
pub struct Stopper(pub(super) Arc<Alarm>);

impl Stopper {
    /// Makes the run finish its recording and return.
    pub fn stop(&self) {
        self.0.stop.store(true, SeqCst);
        self.0.ring();
    }
}
