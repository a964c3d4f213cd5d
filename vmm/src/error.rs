//! Why a machine cannot run.

use crate::{boot, host};

/// Why a machine cannot run.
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
    /// `RELOG_AUDIT` found that a replay would diverge.
    #[error("the audit of KVM failed: {0}")]
    Audit(String),
    /// The recording cannot be read or written.
    #[error(transparent)]
    Recording(#[from] relog_recording::Error),
}
