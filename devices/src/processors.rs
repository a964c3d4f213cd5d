//! The vCPUs as the board sees them: a local APIC each, the interrupts between them, and whether
//! each has anything to do.

use relog_recording::mirror;
use relog_recording::wire::v2;

use crate::InvalidState;
use crate::apic::{Apic, MSR_COMMAND};

/// The fields of an interprocessor interrupt's command.
const MODE_FIXED: u64 = 0;
const MODE_NMI: u64 = 4;
const MODE_INIT: u64 = 5;
const MODE_STARTUP: u64 = 6;
const LOGICAL: u64 = 1 << 11;
const ASSERT: u64 = 1 << 14;

/// What a vCPU does while it is not its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standby {
    /// It has instructions to run. So has the vCPU whose turn it is, as far as the board knows.
    Ready,
    /// It waits for an interrupt.
    Halted,
    /// It has halted with interrupts off, which is how it goes offline. Only an NMI wakes it.
    Stopped,
    /// It waits for a start-up IPI.
    Reset,
    /// It has had one, for the code at this page.
    Starting(u8),
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Processor {
    apic: Apic,
    nmi_pending: bool,
    standby: Standby,
}

impl Processor {
    fn new(standby: Standby) -> Self {
        Self { apic: Apic::default(), nmi_pending: false, standby }
    }

    fn receive(&mut self, command: u64, is_sender: bool) {
        match (command >> 8 & 7, self.standby) {
            (MODE_FIXED, _) => self.apic.request(command as u8),
            (MODE_STARTUP, Standby::Reset) => self.standby = Standby::Starting(command as u8),
            (MODE_INIT, _) if command & ASSERT != 0 && !is_sender => {
                *self = Self::new(Standby::Reset);
            }
            (MODE_NMI, Standby::Ready | Standby::Halted | Standby::Stopped) => {
                self.nmi_pending = true;
            }
            _ => {}
        }
    }
}

/// All vCPUs of a board. Their numbers are their APIC IDs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Processors {
    running: u8,
    all: Vec<Processor>,
}

impl Processors {
    /// The first runs, and the others wait for it to start them.
    pub(crate) fn new(count: u8) -> Self {
        let others = (1..count).map(|_| Standby::Reset);
        let all = [Standby::Ready].into_iter().chain(others).map(Processor::new).collect();
        Self { running: 0, all }
    }

    pub(crate) fn validate(&self) -> Result<(), InvalidState> {
        InvalidState::unless(self.running < self.count(), "the running vCPU does not exist")
    }

    /// How many there are.
    #[inline]
    pub fn count(&self) -> u8 {
        self.all.len() as u8
    }

    /// The one whose turn it is.
    #[inline]
    pub fn running(&self) -> u8 {
        self.running
    }

    /// The numbers of the rest.
    pub fn others(&self) -> impl Iterator<Item = u8> + use<> {
        let running = self.running;
        (0..self.count()).filter(move |&vcpu| vcpu != running)
    }

    /// What a vCPU does, if there is one of that number.
    pub fn standby(&self, vcpu: u8) -> Option<Standby> {
        Some(self.all.get(usize::from(vcpu))?.standby)
    }

    /// Whether an interrupt waits that would end a vCPU's `hlt`.
    pub fn is_called(&self, vcpu: u8) -> bool {
        self.all.get(usize::from(vcpu)).is_some_and(|it| {
            it.nmi_pending || it.standby != Standby::Stopped && it.apic.pending().is_some()
        })
    }

    /// Gives the turn to `next`, which has been started, and returns what that was doing.
    pub fn switch(&mut self, leaving: Standby, next: u8) -> Standby {
        self.current_mut().standby = leaving;
        self.running = next % self.count();
        std::mem::replace(&mut self.current_mut().standby, Standby::Ready)
    }

    /// Notes that a vCPU has come through its start-up code.
    pub fn finish_startup(&mut self, vcpu: u8) {
        if let Some(processor) = self.all.get_mut(usize::from(vcpu)) {
            processor.standby = Standby::Ready;
        }
    }

    /// Whether an NMI waits for the running vCPU.
    #[inline]
    pub fn nmi_pending(&self) -> bool {
        self.all[usize::from(self.running)].nmi_pending
    }

    /// Hands that vCPU its NMI.
    pub fn acknowledge_nmi(&mut self) {
        self.current_mut().nmi_pending = false;
    }

    fn current_mut(&mut self) -> &mut Processor {
        &mut self.all[usize::from(self.running)]
    }

    /// The running vCPU's APIC.
    #[inline]
    pub(crate) fn apic(&self) -> &Apic {
        &self.all[usize::from(self.running)].apic
    }

    pub(crate) fn apic_mut(&mut self) -> &mut Apic {
        &mut self.current_mut().apic
    }

    /// When the next of their timers expires.
    #[inline]
    pub(crate) fn deadline(&self) -> Option<u64> {
        match &self.all[..] {
            [only] => only.apic.deadline(),
            all => all.iter().filter_map(|it| it.apic.deadline()).min(),
        }
    }

    pub(crate) fn advance(&mut self, now: u64) {
        self.all.iter_mut().for_each(|it| it.apic.advance(now));
    }

    /// Writes an MSR of the running vCPU.
    pub(crate) fn write(&mut self, msr: u32, value: u64, now: u64) {
        self.apic_mut().write(msr, value, now);
        if msr == MSR_COMMAND {
            self.send(value);
        }
    }

    /// Delivers a device's interrupt. One for a vCPU that does not exist goes to the first.
    pub(crate) fn request(&mut self, destination: u32, vector: u8) {
        let index = Some(destination as usize).filter(|&index| index < self.all.len());
        self.all[index.unwrap_or(0)].apic.request(vector);
    }

    /// Sends an interprocessor interrupt. A vCPU that is alone gets only fixed ones.
    fn send(&mut self, command: u64) {
        if self.count() == 1 && command >> 8 & 7 != MODE_FIXED {
            return;
        }
        let (destination, sender) = ((command >> 32) as u32, u32::from(self.running));
        for (number, processor) in (0..).zip(&mut self.all) {
            let is_named = match command >> 18 & 3 {
                0 if destination == u32::MAX => true,
                // All are in the first cluster.
                0 if command & LOGICAL != 0 => {
                    destination >> 16 == 0 && destination >> number & 1 != 0
                }
                0 => destination == number,
                1 => number == sender,
                2 => true,
                _ => number != sender,
            };
            if is_named {
                processor.receive(command, number == sender);
            }
        }
    }
}

mirror! {
    struct Processors = v2::Processors { running, all }
    struct Processor = v2::Processor { apic, nmi_pending, standby }
    enum Standby = v2::Standby { Ready, Halted, Stopped, Reset, Starting(page) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MSR_SPURIOUS: u32 = 0x80f;

    fn running(count: u8) -> Processors {
        let mut processors = Processors::new(count);
        for processor in &mut processors.all {
            processor.standby = Standby::Ready;
            processor.apic.write(MSR_SPURIOUS, 0x1ff, 0);
        }
        processors
    }

    #[test]
    fn an_interrupt_reaches_the_vcpus_that_it_names() {
        let cases = [
            (2 << 32, [false, false, true]),
            (7 << 32, [false; 3]),
            (0b101 << 32 | LOGICAL, [true, false, true]),
            (0x1_0001 << 32 | LOGICAL, [false; 3]),
            (1 << 18, [true, false, false]),
            (2 << 18, [true; 3]),
            (3 << 18, [false, true, true]),
        ];
        for (destination, called) in cases {
            let mut processors = running(3);
            processors.write(MSR_COMMAND, destination | 0x40, 0);
            assert_eq!([0, 1, 2].map(|vcpu| processors.is_called(vcpu)), called);
        }
    }

    #[test]
    fn a_vcpu_starts_only_after_a_reset_and_wakes_from_a_stop_only_for_an_nmi() {
        let mut processors = running(2);
        let mut send = |command: u64| {
            processors.write(MSR_COMMAND, 1 << 32 | command, 0);
            processors.standby(1).unwrap()
        };
        assert_eq!(send(MODE_STARTUP << 8 | 0x99), Standby::Ready);
        assert_eq!(send(MODE_INIT << 8 | ASSERT), Standby::Reset);
        assert_eq!(send(MODE_STARTUP << 8 | 0x99), Standby::Starting(0x99));
        assert_eq!(send(MODE_INIT << 8), Standby::Starting(0x99));

        let mut processors = running(2);
        processors.switch(Standby::Stopped, 1);
        processors.write(MSR_COMMAND, 0x40, 0);
        assert!(!processors.is_called(0));
        processors.write(MSR_COMMAND, MODE_NMI << 8, 0);
        assert!(processors.is_called(0));
    }
}
