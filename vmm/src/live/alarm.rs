//! How other threads get the attention of the vCPU's thread.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

#[derive(Default)]
pub(super) struct Alarm {
    stop: AtomicBool,
    rung: Mutex<bool>,
    bell: Condvar,
}

impl Alarm {
    /// Ends the vCPU's sleep, or its next one.
    pub(super) fn ring(&self) {
        *self.rung.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.bell.notify_one();
    }

    pub(super) fn sleep(&self, at_most: Duration) {
        let rung = self.rung.lock().unwrap_or_else(PoisonError::into_inner);
        let woken = self.bell.wait_timeout_while(rung, at_most, |rung| !*rung);
        *woken.unwrap_or_else(PoisonError::into_inner).0 = false;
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
