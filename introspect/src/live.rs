//! Looks at a guest that is being recorded, whose processes nobody follows.

use relog_cpu::Ram;

use crate::kernel::Kernel;
use crate::{Profile, Text};

/// The name of the process that is on the CPU.
pub fn running_process_name(profile: &Profile, ram: &Ram) -> Option<Text> {
    let kernel = Kernel::new(profile, ram);
    let name = kernel.comm(kernel.leader(kernel.current()?)?)?;
    Some(Text::until_nul(&name))
}
