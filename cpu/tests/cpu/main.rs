//! Tests of the processor through its public interface.

mod caches;
mod differential;
mod generate;
mod guest;
mod host;
mod hostile;
mod opcodes;
mod regions;
