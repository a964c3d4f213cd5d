//! Turns arbitrary bytes into the actions of a careless driver and a careless host. The seeded
//! test and the fuzzer share it.

use relog_cpu::{PhysAddr, Target};
use relog_devices::{
    Board, BoardState, ConsolePort, DiskCompletion, DiskOperation, Input, Output, VolumeReply,
    layout,
};
use relog_recording::wire::{FromWire, ToWire, v2};
use relog_recording::{decode, encoded};

use crate::driver::{
    BUFFERS, Buffer, CONSOLE, DISK, DISK_SIZE, Driver, NET, QUEUES, RAM_SIZE, READ_ONLY_DISK, RNG,
    VOLUME, mmio, rings,
};

const PORTS: [ConsolePort; 3] = [ConsolePort::Terminal, ConsolePort::Stdin, ConsolePort::Stdout];

/// How deep a scenario got, to show that the test is not vacuous.
#[derive(Default)]
pub struct Reached {
    pub outputs: usize,
    pub broken_devices: usize,
}

#[derive(Clone)]
struct Choices<'a>(&'a [u8]);

impl Choices<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Mostly a small number, and sometimes one at a boundary.
    fn number(&mut self) -> u64 {
        let small = u64::from(self.byte());
        let large = [RAM_SIZE - small, u64::MAX - small, 1 << (small % 64), small << 8];
        if self.below(4) == 0 { self.pick(&large) } else { small % 20 }
    }

    fn buffer(&mut self, writable: bool) -> Buffer {
        match self.below(24) {
            0 => (self.number(), self.number() as u32, self.below(2) == 0),
            _ => (BUFFERS + 64 * u64::from(self.byte()), self.pick(&[1, 16, 512, 513]), writable),
        }
    }

    fn bytes(&mut self) -> Vec<u8> {
        vec![self.byte(); self.pick(&[0, 1, 100, 512, 1500, 70_000])]
    }

    fn target(&mut self) -> Target {
        let size = self.pick(&[1, 2, 4, 8]);
        let ioapic = PhysAddr(u64::from(layout::IOAPIC_ADDRESS) + self.pick(&[0, 0x10]));
        let port = self.pick(&[layout::SERIAL_PORT, layout::RTC_PORT, layout::SLEEP_PORT]);
        match self.below(6) {
            0 => Target::Msr(self.pick(&[0x6e0, 0x80f, 0x832, 0x838, 0x839, 0x83e])),
            1 => Target::Msr(0x800 + u32::from(self.byte() % 0x42)),
            2 => Target::Port { port: port + u16::from(self.byte() % 8), size },
            3 => Target::Mmio { address: ioapic, size },
            _ => mmio(self.below(QUEUES.len()), 4 * u32::from(self.byte() % 0x48)),
        }
    }

    fn input(&mut self) -> Input {
        match self.below(12) {
            0 => Input::Serial(self.bytes()),
            1 => Input::Console { port: self.pick(&PORTS), bytes: self.bytes() },
            2 => Input::ConsoleClosed(self.pick(&PORTS)),
            3 => Input::ConsoleCredit(self.number() as u32),
            4 => Input::Frame { network: self.pick(&[0, 0, 1, 255]), bytes: self.bytes() },
            5 => Input::Entropy(self.bytes()),
            6 => Input::WallClock(self.number()),
            7 => Input::PowerButton,
            8 | 9 => {
                let (volume, tag) = (self.pick(&[0, 0, 1, 255]), self.byte() % 3);
                Input::Volume(VolumeReply { volume, tag, head: self.bytes(), data: self.bytes() })
            }
            _ => {
                let (disk, tag) = (self.pick(&[0, 0, 1, 255]), self.byte() % 3);
                Input::Disk(DiskCompletion { disk, tag, ok: self.byte() > 20, data: self.bytes() })
            }
        }
    }
}

/// Plays `bytes` on two boards, one of which is saved and restored after every step. Panics if
/// they come to differ, or if either breaks a promise.
pub fn exercise(bytes: &[u8]) -> Reached {
    let mut choices = Choices(bytes);
    let (mut plain, mut restored) = (Driver::new(), Driver::new());
    let mut reached = Reached::default();
    while !choices.0.is_empty() {
        let seen = step(&mut restored, &mut choices.clone());
        assert_eq!(seen, step(&mut plain, &mut choices));
        let saved = save(&restored.board);
        restored.board = restore(&saved).unwrap();
        let outputs = plain.outputs();
        assert_eq!(outputs, restored.outputs());
        outputs.iter().for_each(check_output);
        reached.outputs += outputs.len();
    }
    assert!(plain.ram() == restored.ram());
    reached.broken_devices = (0..QUEUES.len()).filter(|&slot| plain.is_broken(slot)).count();
    run_from_damaged_state(&mut plain, bytes);
    reached
}

/// Overwrites a few bytes of the saved state and, if it is still accepted, plays on from it.
fn run_from_damaged_state(driver: &mut Driver, bytes: &[u8]) {
    let mut choices = Choices(bytes);
    let mut saved = save(&driver.board);
    for _ in 0..=choices.below(3) {
        let position = (choices.below(256) << 8 | choices.below(256)) % saved.len();
        saved[position] = choices.byte();
    }
    if let Some(board) = restore(&saved) {
        driver.board = board;
        while !choices.0.is_empty() {
            step(driver, &mut choices);
        }
    }
}

/// Performs one action, and returns what the CPU saw of it.
fn step(driver: &mut Driver, choices: &mut Choices) -> Option<u64> {
    let slot = choices.pick(&[CONSOLE, CONSOLE, RNG, NET, DISK, READ_ONLY_DISK, VOLUME]);
    let queue = choices.below(QUEUES[slot]);
    match choices.below(16) {
        0 => driver.set_up(slot, choices.pick(&[0, u32::MAX])),
        1 => {
            let address = choices.pick(&rings(slot, queue)) + 2 * choices.below(12) as u64;
            driver.poke(address, &(choices.number() as u16).to_le_bytes());
        }
        2 | 3 => driver.write(choices.target(), choices.number(), choices.number()),
        4 => return Some(driver.board.read(choices.target(), choices.number())),
        5 => {
            driver.board.advance(choices.number());
            return driver.board.acknowledge().map(u64::from);
        }
        6..10 => driver.input(&choices.input()),
        _ => {
            // Read as a disk request this is a kind and a sector, and on the console's control
            // queue a port, an event and a value.
            let words = [choices.pick(&[0, 1, 4, 8]), 1 << 16 | choices.pick(&[0, 3, 6])];
            let header = [words[0] | words[1] << 32, choices.number()].map(u64::to_le_bytes);
            driver.poke(BUFFERS, header.as_flattened());
            let writable = choices.below(2) == 0;
            let chain = [(BUFFERS, 16, false), choices.buffer(writable), (BUFFERS + 16, 1, true)];
            let part = choices.pick(&[(0, 3), (0, 3), (1, 2), (0, 1)]);
            driver.offer(slot, queue, &chain[part.0..part.1]);
        }
    }
    None
}

/// What the host relies on.
fn check_output(output: &Output) {
    match output {
        Output::Disk(request) => {
            let (offset, length) = match &request.operation {
                DiskOperation::Read { offset, length } => (*offset, u64::from(*length)),
                DiskOperation::Write { offset, data } => {
                    assert_eq!(request.disk, 0, "a write to the read-only disk");
                    (*offset, data.len() as u64)
                }
                DiskOperation::Flush => (0, 0),
            };
            assert!(offset + length <= DISK_SIZE && (offset | length) % 512 == 0);
        }
        Output::Console(console) => {
            let covered: usize = console.ranges.iter().map(|range| range.length as usize).sum();
            assert_eq!(covered, console.bytes.len());
        }
        _ => {}
    }
}

/// A board's state as a recording stores it.
pub fn save(board: &Board) -> Vec<u8> {
    encoded::<v2::Board>(&board.state().to_wire())
}

/// The board that `saved` describes, if it is valid.
pub fn restore(saved: &[u8]) -> Option<Board> {
    Board::restore(BoardState::from_wire(decode::<v2::Board>(saved).ok()?)).ok()
}
