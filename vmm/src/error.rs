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
    /// The guest lets user code reach memory that the processor or a device uses by itself.
    #[error(
        "a trap or a device reached the page at {0} while user code on another vCPU could, so the \
         run would not replay; record this guest with `--accel soft` or `--cpus 1`"
    )]
    Trespass(relog_cpu::PhysAddr),
    /// The recording cannot be read or written.
    #[error(transparent)]
    Recording(#[from] relog_recording::Error),
}
