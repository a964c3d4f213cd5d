//! The ports of the virtio console. Port 0 is the terminal, /dev/hvc0.

use std::{fs::File, io};

use crate::sys::{self, Interest, Readiness};

#[derive(Clone, Copy)]
pub enum Port {
    Stdin = 1,
    Stdout = 2,
    Stderr = 3,
    Control = 4,
}

impl Port {
    pub fn open(self) -> io::Result<File> {
        // The console is the machine's first virtio device.
        File::options().read(true).write(true).open(format!("/dev/vport0p{}", self as u8))
    }
}

/// Opens the control port once the host has connected it, and so all the ports before it. Until
/// then, standard input would seem to have ended.
pub fn connect() -> io::Result<File> {
    let connected = |port: &File| {
        matches!(sys::poll([Interest::write(port)], Vec::new()), Ok([Readiness::Ready]))
    };
    crate::wait_for(|| Port::Control.open().ok().filter(connected)).ok_or_else(|| {
        io::Error::other("the kernel found no virtio console; pass its modules with --modules")
    })
}
