//! Moves bytes between the command's pipes and the console's ports.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
    ops::Range,
    os::fd::OwnedFd,
};

use crate::{
    Failure,
    supervisor::Supervisor,
    sys::{self, Interest, Readiness},
};

/// The most that the console driver takes in one write.
const CHUNK: usize = 32 * 1024;

/// One direction of one stream. Dropping it closes both ends, which passes on an end of file or a
/// closed pipe.
pub struct Pump {
    from: File,
    to: File,
    buffer: Vec<u8>,
    unsent: Range<usize>,
    /// How much more to read.
    quota: usize,
}

impl Pump {
    pub fn new(from: impl Into<OwnedFd>, to: impl Into<OwnedFd>) -> io::Result<Self> {
        let (from, to) = (File::from(from.into()), File::from(to.into()));
        // One full stream must not hold up the others.
        sys::set_nonblocking(&to)?;
        Ok(Self { from, to, buffer: vec![0; CHUNK], unsent: 0..0, quota: usize::MAX })
    }

    fn interest(&self) -> Interest {
        if self.unsent.is_empty() { Interest::read(&self.from) } else { Interest::write(&self.to) }
    }

    fn is_done(&self) -> bool {
        self.quota == 0 && self.unsent.is_empty()
    }

    /// Moves what it can, given how the file of its interest is, and tells whether to go on.
    fn step(&mut self, readiness: Readiness) -> bool {
        match readiness {
            Readiness::Waiting => return true,
            Readiness::Closed if !self.unsent.is_empty() => return false,
            Readiness::Ready | Readiness::Closed => {}
        }
        if self.unsent.is_empty() {
            let Ok(length @ 1..) = self.from.read(&mut self.buffer) else { return false };
            self.unsent = 0..length;
            self.quota = self.quota.saturating_sub(length);
        }
        match self.to.write(&self.buffer[self.unsent.clone()]) {
            Ok(length) => self.unsent.start += length,
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
        !self.is_done()
    }
}

/// Pumps standard input, output and error until the job is over and the output so far is out.
pub fn relay(mut pumps: [Option<Pump>; 3], mut supervisor: Supervisor) -> Result<u8, Failure> {
    let outcome = loop {
        let states = step(&mut pumps, supervisor.interests(), supervisor.session_interests())?;
        supervisor.step(states)?;
        if let Some(outcome) = supervisor.outcome() {
            break outcome;
        }
    };
    // The host will not wait for ever, and the output may have no reader.
    if supervisor.is_stopping() {
        sys::sync();
    }
    // A daemon may hold the pipes open and write for ever, so take only what is there now.
    pumps[0] = None;
    for pump in &mut pumps {
        pump.take_if(|pump| {
            pump.quota = sys::readable_bytes(&pump.from).unwrap_or(0);
            pump.is_done()
        });
    }
    while pumps.iter().any(Option::is_some) {
        step(&mut pumps, [Interest::NONE; 2], Vec::new())?;
    }
    outcome
}

/// Waits for a pump or for one of the `others` or the `rest`, steps the pumps, and tells how the others are.
fn step(
    pumps: &mut [Option<Pump>; 3],
    others: [Interest; 2],
    rest: Vec<Interest>,
) -> io::Result<[Readiness; 2]> {
    let [a, b, c] =
        pumps.each_ref().map(|pump| pump.as_ref().map_or(Interest::NONE, Pump::interest));
    let [d, e] = others;
    let [states @ .., d, e] = sys::poll([a, b, c, d, e], rest)?;
    for (pump, readiness) in pumps.iter_mut().zip(states) {
        pump.take_if(|pump| !pump.step(readiness));
    }
    Ok([d, e])
}
