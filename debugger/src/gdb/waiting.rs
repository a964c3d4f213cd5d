//! The client while the target runs: its console, and its Ctrl-C.

use std::io;

use relog_replay::Output;

use super::Connection;
use crate::User;

/// The client, while it waits for a stop.
pub(super) struct Waiting<'a> {
    client: &'a mut Connection,
    state: io::Result<()>,
}

impl<'a> Waiting<'a> {
    pub fn new(client: &'a mut Connection) -> Self {
        Self { client, state: Ok(()) }
    }

    /// Fails if the connection has meanwhile.
    pub fn finish(self) -> io::Result<()> {
        self.state
    }

    fn print(&mut self, text: &str) {
        if self.state.is_ok() {
            self.state = self.client.print(text);
        }
    }

    pub fn say(&mut self, message: impl std::fmt::Display) {
        self.print(&format!("relog: {message}\n"));
    }

    /// Prints a guest's text so that it cannot drive the terminal.
    pub fn print_untrusted(&mut self, bytes: &[u8]) {
        let escape = |character: char| match character {
            '\n' | '\t' => character.to_string(),
            '\r' => String::new(),
            _ if character.is_control() => character.escape_debug().to_string(),
            _ => character.to_string(),
        };
        self.print(&String::from_utf8_lossy(bytes).chars().map(escape).collect::<String>());
    }
}

impl User for Waiting<'_> {
    fn interrupts(&mut self) -> bool {
        loop {
            match self.client.poll() {
                Ok(None) => return self.state.is_err(),
                Ok(Some(packet)) if packet.0 == b"+" => {}
                Ok(Some(_)) => return true,
                Err(error) => {
                    self.state = Err(error);
                    return true;
                }
            }
        }
    }

    fn show(&mut self, output: &Output) {
        self.print_untrusted(&output.bytes);
    }
}
