//! The local APIC, fixed in x2APIC mode (Intel SDM volume 3, chapter 11).
//!
//! Its timer ticks once a nanosecond, like the time-stamp counter.

use relog_recording::wire::v1;
use relog_recording::{mirror, mirror_newtypes};

use crate::layout::APIC_ADDRESS;

const MSR_BASE: u32 = 0x1b;
const MSR_TSC_DEADLINE: u32 = 0x6e0;
const MSR_ID: u32 = 0x802;
const MSR_VERSION: u32 = 0x803;
const MSR_TASK_PRIORITY: u32 = 0x808;
const MSR_PROCESSOR_PRIORITY: u32 = 0x80a;
const MSR_END_OF_INTERRUPT: u32 = 0x80b;
const MSR_LOGICAL_ID: u32 = 0x80d;
const MSR_SPURIOUS: u32 = 0x80f;
const MSR_IN_SERVICE: u32 = 0x810;
const MSR_IN_SERVICE_LAST: u32 = 0x817;
const MSR_REQUESTED: u32 = 0x820;
const MSR_REQUESTED_LAST: u32 = 0x827;
pub(crate) const MSR_COMMAND: u32 = 0x830;
const MSR_LVT_TIMER: u32 = 0x832;
const MSR_LVT_ERROR: u32 = 0x837;
const MSR_INITIAL_COUNT: u32 = 0x838;
const MSR_CURRENT_COUNT: u32 = 0x839;
const MSR_DIVIDE: u32 = 0x83e;
const MSR_SELF_IPI: u32 = 0x83f;

const BASE_BOOT_PROCESSOR: u64 = 1 << 8;
const BASE_X2APIC: u64 = 1 << 10;
const BASE_ENABLED: u64 = 1 << 11;
const LVT_ENTRIES: usize = 6;
const VERSION: u64 = 0x14 | (LVT_ENTRIES as u64 - 1) << 16;
const SPURIOUS_ENABLED: u32 = 1 << 8;
const LVT_MASKED: u32 = 1 << 16;
const LVT_WRITABLE: u32 = 0x7_a7ff;
const TIMER_PERIODIC: u32 = 1;
const TIMER_TSC_DEADLINE: u32 = 2;
const FIRST_VALID_VECTOR: u8 = 16;
const PRIORITY_CLASS: u8 = 0xf0;

/// One bit for each of the 256 interrupt vectors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Vectors([u64; 4]);

impl Vectors {
    fn insert(&mut self, vector: u8) {
        self.0[usize::from(vector / 64)] |= 1 << (vector % 64);
    }

    fn remove(&mut self, vector: u8) {
        self.0[usize::from(vector / 64)] &= !(1 << (vector % 64));
    }

    fn highest(&self) -> Option<u8> {
        let word = self.0.iter().rposition(|&bits| bits != 0)?;
        Some(word as u8 * 64 + self.0[word].ilog2() as u8)
    }

    /// The `index`th of the eight 32-bit registers that show the set.
    fn register(&self, index: u32) -> u64 {
        u64::from((self.0[index as usize / 2] >> (index % 2 * 32)) as u32)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Apic {
    requested: Vectors,
    in_service: Vectors,
    task_priority: u8,
    spurious: u32,
    command: u64,
    /// The local vector table, starting with the timer's entry.
    lvt: [u32; LVT_ENTRIES],
    initial_count: u32,
    divide: u8,
    /// When the timer next expires.
    expiry: Option<u64>,
}

impl Default for Apic {
    fn default() -> Self {
        Self {
            requested: Vectors::default(),
            in_service: Vectors::default(),
            task_priority: 0,
            spurious: 0xff,
            command: 0,
            lvt: [LVT_MASKED; LVT_ENTRIES],
            initial_count: 0,
            divide: 0,
            expiry: None,
        }
    }
}

impl Apic {
    /// Reads an MSR of the APIC with this `id`. Those that are not an APIC's read as zero.
    pub fn read(&self, id: u8, msr: u32, now: u64) -> u64 {
        let role = if id == 0 { BASE_BOOT_PROCESSOR } else { 0 };
        match msr {
            MSR_BASE => u64::from(APIC_ADDRESS) | role | BASE_X2APIC | BASE_ENABLED,
            MSR_ID => id.into(),
            MSR_TSC_DEADLINE if self.in_deadline_mode() => self.expiry.unwrap_or(0),
            MSR_VERSION => VERSION,
            MSR_TASK_PRIORITY => self.task_priority.into(),
            MSR_PROCESSOR_PRIORITY => self.processor_priority().into(),
            MSR_LOGICAL_ID => 1 << id,
            MSR_SPURIOUS => self.spurious.into(),
            MSR_IN_SERVICE..=MSR_IN_SERVICE_LAST => self.in_service.register(msr - MSR_IN_SERVICE),
            MSR_REQUESTED..=MSR_REQUESTED_LAST => self.requested.register(msr - MSR_REQUESTED),
            MSR_COMMAND => self.command,
            MSR_LVT_TIMER..=MSR_LVT_ERROR => self.lvt[(msr - MSR_LVT_TIMER) as usize].into(),
            MSR_INITIAL_COUNT => self.initial_count.into(),
            MSR_CURRENT_COUNT if !self.in_deadline_mode() => self.current_count(now),
            MSR_DIVIDE => self.divide.into(),
            _ => 0,
        }
    }

    /// Writes an MSR. Those that are not the APIC's are ignored, and a command is only stored.
    pub fn write(&mut self, msr: u32, value: u64, now: u64) {
        match msr {
            MSR_END_OF_INTERRUPT => {
                if let Some(vector) = self.in_service.highest() {
                    self.in_service.remove(vector);
                }
            }
            MSR_TSC_DEADLINE if self.in_deadline_mode() => {
                self.expiry = (value != 0).then_some(value);
            }
            MSR_TASK_PRIORITY => self.task_priority = value as u8,
            MSR_SPURIOUS => {
                self.spurious = value as u32 & (SPURIOUS_ENABLED | 0xff);
                if !self.enabled() {
                    self.lvt = self.lvt.map(|entry| entry | LVT_MASKED);
                }
            }
            MSR_COMMAND => self.command = value,
            MSR_SELF_IPI => self.request(value as u8),
            MSR_LVT_TIMER..=MSR_LVT_ERROR => self.write_lvt(msr - MSR_LVT_TIMER, value as u32),
            MSR_INITIAL_COUNT if !self.in_deadline_mode() => {
                self.initial_count = value as u32;
                self.expiry = (self.initial_count != 0).then(|| now.saturating_add(self.period()));
            }
            MSR_DIVIDE => self.divide = value as u8 & 0b1011,
            _ => {}
        }
    }

    /// When the timer next expires.
    #[inline]
    pub fn deadline(&self) -> Option<u64> {
        self.expiry
    }

    /// Lets the timer expire if it is due. Periods that were missed merge into one interrupt.
    pub fn advance(&mut self, now: u64) {
        let Some(expiry) = self.expiry.filter(|&expiry| expiry <= now) else { return };
        self.expiry = match (self.timer_mode(), self.period()) {
            (TIMER_PERIODIC, period @ 1..) => now.checked_add(period - (now - expiry) % period),
            _ => None,
        };
        if self.lvt[0] & LVT_MASKED == 0 {
            self.request(self.lvt[0] as u8);
        }
    }

    /// Accepts an interrupt.
    pub fn request(&mut self, vector: u8) {
        if self.enabled() && vector >= FIRST_VALID_VECTOR {
            self.requested.insert(vector);
        }
    }

    /// The interrupt that the CPU would get now.
    pub fn pending(&self) -> Option<u8> {
        self.requested
            .highest()
            .filter(|vector| vector & PRIORITY_CLASS > self.processor_priority())
    }

    /// Hands the pending interrupt to the CPU.
    pub fn acknowledge(&mut self) -> Option<u8> {
        let vector = self.pending()?;
        self.requested.remove(vector);
        self.in_service.insert(vector);
        Some(vector)
    }

    fn enabled(&self) -> bool {
        self.spurious & SPURIOUS_ENABLED != 0
    }

    fn processor_priority(&self) -> u8 {
        self.task_priority.max(self.in_service.highest().unwrap_or(0) & PRIORITY_CLASS)
    }

    fn write_lvt(&mut self, index: u32, value: u32) {
        let was_in_deadline_mode = self.in_deadline_mode();
        let forced = if self.enabled() { 0 } else { LVT_MASKED };
        self.lvt[index as usize] = value & LVT_WRITABLE | forced;
        if self.in_deadline_mode() != was_in_deadline_mode {
            self.initial_count = 0;
            self.expiry = None;
        }
    }

    fn timer_mode(&self) -> u32 {
        self.lvt[0] >> 17 & 3
    }

    fn in_deadline_mode(&self) -> bool {
        self.timer_mode() == TIMER_TSC_DEADLINE
    }

    /// The base-2 logarithm of the nanoseconds in one count.
    fn divide_shift(&self) -> u8 {
        ((self.divide & 3 | self.divide >> 1 & 4) + 1) % 8
    }

    fn period(&self) -> u64 {
        u64::from(self.initial_count) << self.divide_shift()
    }

    fn current_count(&self, now: u64) -> u64 {
        let left = self.expiry.map_or(0, |expiry| expiry.saturating_sub(now));
        (left >> self.divide_shift()).min(self.initial_count.into())
    }
}

mirror_newtypes!(Vectors = [u64; 4]);

mirror! {
    struct Apic = v1::Apic {
        requested, in_service, task_priority, spurious, command, lvt, initial_count, divide, expiry,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enabled() -> Apic {
        let mut apic = Apic::default();
        apic.write(MSR_SPURIOUS, 0x1ff, 0);
        apic
    }

    #[test]
    fn interrupts_nest_by_priority_class() {
        let mut apic = enabled();
        apic.write(MSR_SELF_IPI, 0x31, 0);
        apic.write(MSR_SELF_IPI, 0x35, 0);
        assert_eq!(apic.acknowledge(), Some(0x35));
        assert_eq!(apic.pending(), None);
        apic.request(0xec);
        assert_eq!(apic.acknowledge(), Some(0xec));
        assert_eq!(apic.read(0, MSR_IN_SERVICE + 7, 0), 1 << 12);
        apic.write(MSR_END_OF_INTERRUPT, 0, 0);
        assert_eq!(apic.pending(), None);
        apic.write(MSR_END_OF_INTERRUPT, 0, 0);
        assert_eq!(apic.pending(), Some(0x31));
        apic.write(MSR_TASK_PRIORITY, 0x30, 0);
        assert_eq!(apic.pending(), None);
    }

    #[test]
    fn a_deadline_fires_once() {
        let mut apic = enabled();
        apic.write(MSR_LVT_TIMER, u64::from(TIMER_TSC_DEADLINE) << 17 | 0xec, 0);
        apic.write(MSR_TSC_DEADLINE, 1000, 0);
        apic.advance(999);
        assert_eq!((apic.pending(), apic.deadline()), (None, Some(1000)));
        apic.advance(1000);
        assert_eq!((apic.pending(), apic.deadline()), (Some(0xec), None));
    }

    #[test]
    fn a_periodic_timer_keeps_its_phase() {
        let mut apic = enabled();
        apic.write(MSR_LVT_TIMER, u64::from(TIMER_PERIODIC) << 17 | 0xec, 0);
        apic.write(MSR_DIVIDE, 0b0011, 0);
        apic.write(MSR_INITIAL_COUNT, 100, 7);
        assert_eq!(apic.read(0, MSR_CURRENT_COUNT, 7 + 160), 90);
        apic.advance(7 + 16_100);
        assert_eq!((apic.pending(), apic.deadline()), (Some(0xec), Some(7 + 17_600)));
    }
}
