//! Why debugging fails.

use std::io;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why debugging fails. The messages read well after the name of the recording.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The recording cannot be replayed.
    #[error(transparent)]
    Replay(#[from] relog_replay::Error),
    /// The process to debug was not named well.
    #[error(transparent)]
    Select(#[from] relog_introspect::SelectError),
    /// A process was named for a machine recording.
    #[error(
        "this is a whole machine; to debug one process, cut it out with `relog slice --process`"
    )]
    NotASlice,
    /// There is nothing to debug.
    #[error("the process runs no instruction in this slice")]
    NeverRuns,
    /// No line of a script runs, perhaps for these reasons.
    #[error("no line of Python or Perl runs in this slice{}", .0.iter().map(|it| format!("; {it}")).collect::<String>())]
    NoScript(Vec<String>),
    /// The editor does not speak the protocol.
    #[error("the client does not speak the Debug Adapter Protocol ({0})")]
    AdapterProtocol(String),
    /// The connection ended before the client said so.
    #[error("the debugger went away without detaching")]
    ClientGone(#[source] io::Error),
    /// The client does not speak the protocol.
    #[error("the client does not speak gdb's remote protocol ({0})")]
    Protocol(String),
}

impl Error {
    /// An error of the connection to the client.
    pub(crate) fn client(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData => Self::Protocol(error.to_string()),
            _ => Self::ClientGone(error),
        }
    }
}
