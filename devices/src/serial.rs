//! The serial port: vm-superio's 16550A around a state that can be saved.

use std::cell::Cell;
use std::collections::VecDeque;
use std::convert::Infallible;

use relog_recording::wire::{FromWire, ToWire, v1};
use vm_superio::serial::{NoEvents, SerialState};

use crate::{InvalidState, Output};

const FIFO_SIZE: usize = 64;

#[derive(Default)]
struct Edge(Cell<bool>);

impl vm_superio::Trigger for Edge {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.set(true);
        Ok(())
    }
}

type Uart = vm_superio::Serial<Edge, NoEvents, Vec<u8>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Serial {
    registers: SerialState,
    is_terminal: bool,
}

impl Serial {
    pub fn new(is_terminal: bool) -> Self {
        Self { registers: SerialState::default(), is_terminal }
    }

    pub fn validate(&self) -> Result<(), InvalidState> {
        InvalidState::unless(
            self.registers.in_buffer.len() <= FIFO_SIZE,
            "the serial FIFO is overfull",
        )
    }

    pub fn has_room_for(&self, bytes: &[u8]) -> bool {
        self.registers.in_buffer.len() + bytes.len() <= FIFO_SIZE
    }

    pub fn read(&mut self, offset: u8) -> u8 {
        let mut uart = self.uart();
        let value = uart.read(offset);
        self.registers = uart.state();
        value
    }

    /// Writes a register, and returns whether that raised the interrupt.
    pub fn write(&mut self, offset: u8, value: u8, outputs: &mut VecDeque<Output>) -> bool {
        let mut uart = self.uart();
        uart.write(offset, value).expect("neither a vector nor an edge can fail");
        let output = if self.is_terminal { Output::SerialTerminal } else { Output::Serial };
        outputs.extend(uart.writer().iter().copied().map(output));
        self.registers = uart.state();
        uart.interrupt_evt().0.get()
    }

    /// Receives bytes, and returns whether that raised the interrupt.
    pub fn receive(&mut self, bytes: &[u8]) -> bool {
        let mut uart = self.uart();
        // A full FIFO drops bytes, as on a real line.
        let _ = uart.enqueue_raw_bytes(bytes);
        self.registers = uart.state();
        uart.interrupt_evt().0.get()
    }

    fn uart(&self) -> Uart {
        let uart = Uart::from_state(&self.registers, Edge::default(), NoEvents, Vec::new())
            .expect("the FIFO's length was validated");
        // Restoring repeats an interrupt that was already signalled.
        uart.interrupt_evt().0.set(false);
        uart
    }
}

impl ToWire<v1::Serial> for Serial {
    fn to_wire(&self) -> v1::Serial {
        let Self { registers, is_terminal } = self.clone();
        let SerialState {
            baud_divisor_low,
            baud_divisor_high,
            interrupt_enable,
            interrupt_identification,
            line_control,
            line_status,
            modem_control,
            modem_status,
            scratch,
            in_buffer,
        } = registers;
        v1::Serial {
            baud_divisor_low,
            baud_divisor_high,
            interrupt_enable,
            interrupt_identification,
            line_control,
            line_status,
            modem_control,
            modem_status,
            scratch,
            in_buffer: in_buffer.into(),
            is_terminal,
        }
    }
}

impl FromWire<v1::Serial> for Serial {
    fn from_wire(wire: v1::Serial) -> Self {
        let v1::Serial {
            baud_divisor_low,
            baud_divisor_high,
            interrupt_enable,
            interrupt_identification,
            line_control,
            line_status,
            modem_control,
            modem_status,
            scratch,
            in_buffer,
            is_terminal,
        } = wire;
        let registers = SerialState {
            baud_divisor_low,
            baud_divisor_high,
            interrupt_enable,
            interrupt_identification,
            line_control,
            line_status,
            modem_control,
            modem_status,
            scratch,
            in_buffer: in_buffer.into_vec(),
        };
        Self { registers, is_terminal }
    }
}
