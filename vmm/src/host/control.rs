//! What the host says to the guest's init: to relog's in words, and to another by the power button.

use relog_devices::{ConsolePort, Input};

use super::inbox::Post;

/// The host's end of the console's control port. What it sends is an input like any other, and so
/// is recorded.
pub struct ControlPort(pub(super) Post);

impl ControlPort {
    /// Asks init to pass a signal on to the command. The request waits while the guest boots.
    pub fn signal(&self, signal: u8) {
        self.send(vec![signal]);
    }

    /// Sends up to 64 KiB, which no other bytes come between.
    pub fn send(&self, bytes: Vec<u8>) {
        self.0.send(Input::Console { port: ConsolePort::Control, bytes });
    }
}

/// Is given whatever the guest writes to the control port, on the vCPU's thread. It must not wait.
pub type InitListener = Box<dyn FnMut(&[u8]) + Send>;

/// The machine's power button.
pub struct PowerButton(pub(super) Post);

impl PowerButton {
    /// Presses and releases it. If nothing in the guest listens yet, the press is lost.
    pub fn press(&self) {
        self.0.send(Input::PowerButton);
    }
}
