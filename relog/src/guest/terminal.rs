//! The user's terminal as the guest's console.

use std::io;

use rustix::{
    process::getpgrp,
    termios::{self, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios},
};

const CONTROL_BRACKET: u8 = 0x1d;
const DISABLED: u8 = 0;

/// Whether reading standard input is safe: a background job that reads its terminal is stopped.
pub fn may_read() -> bool {
    !termios::tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// The terminal's rows and columns, or zeros.
pub fn window() -> [u16; 2] {
    termios::tcgetwinsize(io::stdin()).map_or([0; 2], |size| [size.ws_row, size.ws_col])
}

/// Keeps the terminal in raw mode until it is dropped.
#[derive(Clone)]
pub struct Raw(Termios);

impl Raw {
    /// Gives the guest every key but Ctrl-], which interrupts relog. `None` without a terminal.
    pub fn enter(role: &str) -> Option<Self> {
        let saved = termios::tcgetattr(io::stdin()).ok().filter(|_| may_read())?;
        eprintln!("relog: this terminal is now {role}");
        let mut raw = saved.clone();
        raw.make_raw();
        // relog's own messages still need their carriage returns.
        raw.output_modes |= OutputModes::OPOST;
        raw.local_modes |= LocalModes::ISIG;
        raw.special_codes[SpecialCodeIndex::VINTR] = CONTROL_BRACKET;
        raw.special_codes[SpecialCodeIndex::VQUIT] = DISABLED;
        raw.special_codes[SpecialCodeIndex::VSUSP] = DISABLED;
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(saved))
    }

    pub fn restore(&self) {
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        self.restore();
    }
}
