//! How a verb fails: a message and an exit status.

use std::{fmt::Display, path::Path};

/// The status for a divergence, a damaged file or any other failure.
pub const FAILURE: u8 = 1;
/// The status for bad usage.
pub const USAGE: u8 = 2;
/// The status when `run` or `record` itself fails, as opposed to the guest's command.
pub const GUEST_VERB_FAILURE: u8 = 125;

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Any library error converts to this with `?`, and gets the status [`FAILURE`].
#[derive(Debug)]
pub struct Error {
    pub status: u8,
    pub message: Option<String>,
}

impl Error {
    pub fn new(status: u8, message: impl Display) -> Self {
        Self { status, message: Some(message.to_string()) }
    }

    pub fn failure(message: impl Display) -> Self {
        Self::new(FAILURE, message)
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(USAGE, message)
    }

    /// An exit status with nothing more to say.
    pub fn silent(status: u8) -> Self {
        Self { status, message: None }
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::failure(error)
    }
}

/// Names the file that an error is about.
pub trait About<T> {
    /// Makes the message `FILE: error`.
    fn about(self, file: &Path) -> Result<T>;
    /// The same, for an option that does not suit the file.
    fn usage_about(self, file: &Path) -> Result<T>;
}

impl<T, E: Display> About<T> for std::result::Result<T, E> {
    fn about(self, file: &Path) -> Result<T> {
        self.map_err(|error| Error::failure(format_args!("{}: {error}", file.display())))
    }

    fn usage_about(self, file: &Path) -> Result<T> {
        self.about(file).map_err(|error| Error { status: USAGE, ..error })
    }
}

/// The status that a shell reports for a process that a signal killed.
pub const fn signal_status(signal: i32) -> u8 {
    128 + signal as u8
}
