//! Why a machine cannot run or a replay cannot go on.

use crate::{Divergence, boot, host};

/// Why a machine cannot run or a replay cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The processor cannot be made.
    #[error(transparent)]
    Cpu(#[from] relog_cpu::Error),
    /// The kernel cannot be loaded.
    #[error(transparent)]
    Boot(#[from] boot::Error),
    /// A disk, port or console failed.
    #[error(transparent)]
    Host(#[from] host::Error),
    /// KVM cannot be used.
    #[error(
        "cannot use KVM: {action}: {source}; `relog doctor` says more, and `--accel soft` does without"
    )]
    Kvm {
        /// What was being done.
        action: &'static str,
        /// The host's answer.
        source: std::io::Error,
    },
    /// The recording cannot be read or written.
    #[error(transparent)]
    Recording(#[from] relog_recording::Error),
    /// The devices' saved state is impossible.
    #[error("the recording is damaged: {0}")]
    Devices(#[from] relog_devices::InvalidState),
    /// The replay left the recorded path.
    #[error(transparent)]
    Diverged(#[from] Box<Divergence>),
}
