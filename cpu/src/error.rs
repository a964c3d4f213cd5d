//! Why a processor cannot be made.

/// Why a processor cannot be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The size of RAM is out of range.
    #[error(
        "{0} bytes of RAM are not possible: the size must be a multiple of 4 KiB, up to 64 GiB"
    )]
    RamSize(u64),
    /// The host refused a mapping.
    #[error("cannot reserve {} MiB of host memory: {source}", bytes.div_ceil(1 << 20))]
    HostMemory {
        /// How much was asked for.
        bytes: usize,
        /// The host's answer.
        source: std::io::Error,
    },
    /// The host cannot run the CPU profile.
    #[error("this host's CPU lacks {}, which the guest's CPU has", .0.join(", "))]
    MissingFeatures(Vec<&'static str>),
}
