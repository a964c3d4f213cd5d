//! What the host says to the guest's init: to relog's in words, and to another by the power button.

use relog_devices::{ConsolePort, Input};

use super::inbox::Post;

/// The host's end of the console's control port. What it sends is an input like any other, and so
/// is recorded.
pub struct ControlPort(pub(super) Post);

impl ControlPort {
    /// Asks init to pass a signal on to the command. The request waits while the guest boots.
    pub fn signal(&self, signal: u8) {
        self.0.send(Input::Console { port: ConsolePort::Control, bytes: vec![signal] });
    }
}

/// The machine's power button.
pub struct PowerButton(pub(super) Post);

impl PowerButton {
    /// Presses and releases it. If nothing in the guest listens yet, the press is lost.
    pub fn press(&self) {
        self.0.send(Input::PowerButton);
    }
}
