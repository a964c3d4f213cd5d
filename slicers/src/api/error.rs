//! The one error type.

use std::fmt;

/// The result of a replay or a stage.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a replay or a stage failed. The message reads well after a file's name and a colon.
pub struct Error(crate::error::Error);

impl Error {
    pub(super) fn new(cause: impl Into<crate::error::Error>) -> Self {
        Self(cause.into())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}
