//! Tests of the processor through its public interface.

mod apertures;
mod caches;
mod claims;
mod clock;
mod differential;
mod gate;
mod generate;
mod guest;
mod host;
mod hostile;
mod opcodes;
mod regions;
