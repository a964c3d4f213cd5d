//! Ends a guest after a signal, as gently as it allows.
//!
//! ```text
//! the signal goes to the command --timeout--> SIGKILL, and a sync --SYNC_TIME--> the power is cut
//! or the power button is pressed --timeout---------------------------------------^
//! ```
//!
//! The guest usually powers off by itself on the way. A second signal skips to the last step.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use relog_vmm::{
    Stopper,
    host::{ControlPort, PowerButton},
};
use signal_hook::consts::SIGKILL;

/// How long the guest may take to write its disks, once the command has been killed.
const SYNC_TIME: Duration = Duration::from_secs(30);
/// A system that is still booting misses a press of the power button, so it is pressed again.
const PRESS_INTERVAL: Duration = Duration::from_secs(1);
/// Signals this close together are one request: timeout(1) signals its child and then its group.
const ECHO_TIME: Duration = Duration::from_millis(100);

/// Who in the guest can be asked to shut it down.
pub enum Listener {
    /// relog's own init.
    Init(ControlPort),
    /// An installed system.
    System(PowerButton),
    /// The init of an initramfs is not expected to listen.
    Nobody,
}

pub struct Shutdown {
    pub listener: Listener,
    pub stopper: Stopper,
    pub timeout: Duration,
}

impl Shutdown {
    /// Waits for a signal, ends the guest, and returns that signal. `signals` closes when the guest
    /// has ended.
    pub fn run(self, signals: &Receiver<i32>) -> Option<i32> {
        let first = signals.recv().ok()?;
        let stays_quiet = |time| signals.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        match self.listener {
            Listener::Init(init) => {
                for (signal, patience) in [(first, self.timeout), (SIGKILL, SYNC_TIME)] {
                    init.signal(signal as u8);
                    if !stays_quiet(patience) {
                        break;
                    }
                }
            }
            Listener::System(button) => {
                let start = Instant::now();
                while let Some(left) = self.timeout.checked_sub(start.elapsed()) {
                    button.press();
                    if !stays_quiet(left.min(PRESS_INTERVAL)) {
                        break;
                    }
                }
            }
            Listener::Nobody => {}
        }
        self.stopper.stop();
        Some(first)
    }
}

/// Counts how often the user has asked relog to end.
#[derive(Default)]
pub struct Presses {
    count: u32,
    last: Option<Instant>,
}

impl Presses {
    /// Counts a signal and returns its number, from 1, unless it only echoes the one before.
    pub fn count(&mut self) -> Option<u32> {
        if self.last.is_some_and(|last| last.elapsed() < ECHO_TIME) {
            return None;
        }
        self.last = Some(Instant::now());
        self.count += 1;
        Some(self.count)
    }
}
