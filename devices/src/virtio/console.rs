//! The console, with one port for each [`ConsolePort`] (virtio 1.2, section 5.3).
//!
//! Output is paid for with credit, which the host returns once it has written the bytes. Without
//! credit the guest's buffers stay in their queue, so a slow reader slows the writer, as on a pipe.

use std::collections::VecDeque;

use relog_recording::mirror;
use relog_recording::wire::v1;

use super::{Broken, Device, Queues};
use crate::{ConsoleOutput, ConsolePort, Input, InvalidState, Output};

const FEATURE_MULTIPORT: u32 = 1;
const CONTROL_RECEIVE: usize = 2;
const CONTROL_TRANSMIT: usize = 3;

const EVENT_DEVICE_READY: u16 = 0;
const EVENT_PORT_ADD: u16 = 1;
const EVENT_PORT_READY: u16 = 3;
const EVENT_CONSOLE_PORT: u16 = 4;
const EVENT_PORT_OPEN: u16 = 6;
const EVENT_PORT_NAME: u16 = 7;

const PORTS: [(ConsolePort, &str); 5] = [
    (ConsolePort::Terminal, "relog.terminal"),
    (ConsolePort::Stdin, "relog.stdin"),
    (ConsolePort::Stdout, "relog.stdout"),
    (ConsolePort::Stderr, "relog.stderr"),
    (ConsolePort::Control, "relog.control"),
];

const INITIAL_CREDIT: i64 = 1 << 20;
/// How far credit may be overdrawn so that the guest's last output is not lost.
const OVERDRAFT: i64 = 16 << 20;
/// The most bytes that wait in one port for the guest to read them.
const MAX_UNREAD: usize = 64 << 10;
const MAX_MESSAGES: usize = 64;

/// A message on a control queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Message {
    port: u32,
    event: u16,
    value: u16,
}

impl Message {
    fn decode(bytes: [u8; 8]) -> Self {
        let bits = u64::from_le_bytes(bytes);
        Self { port: bits as u32, event: (bits >> 32) as u16, value: (bits >> 48) as u16 }
    }

    fn encode(self) -> Vec<u8> {
        let name = match PORTS.get(self.port as usize) {
            Some((_, name)) if self.event == EVENT_PORT_NAME => name.as_bytes(),
            _ => &[],
        };
        [&self.port.to_le_bytes()[..], &self.event.to_le_bytes(), &self.value.to_le_bytes(), name]
            .concat()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Port {
    /// Linux discards what arrives while nobody has the port open, so input waits for this.
    open_in_guest: bool,
    unread: Vec<u8>,
    closed_by_host: bool,
    /// Whether the driver has been told that the host's end is closed.
    hung_up: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Console {
    ports: [Port; PORTS.len()],
    /// Control messages that wait for the driver's buffers.
    messages: VecDeque<Message>,
    credit: i64,
}

impl Default for Console {
    fn default() -> Self {
        Self { ports: Default::default(), messages: VecDeque::new(), credit: INITIAL_CREDIT }
    }
}

/// The queue on which a port receives. It transmits on the next one.
fn receive_queue(port: usize) -> usize {
    if port == 0 { 0 } else { 2 * port + 2 }
}

impl Console {
    pub fn has_room_for(&self, port: ConsolePort, bytes: &[u8]) -> bool {
        self.ports[port as usize].unread.len() + bytes.len() <= MAX_UNREAD
    }

    fn post(&mut self, port: usize, event: u16, value: u16) {
        if self.messages.len() < MAX_MESSAGES {
            self.messages.push_back(Message { port: port as u32, event, value });
        }
    }

    fn handle(&mut self, message: Message) {
        let port = message.port as usize;
        match (message.event, message.value) {
            (EVENT_DEVICE_READY, 1) => {
                (0..PORTS.len()).for_each(|port| self.post(port, EVENT_PORT_ADD, 0));
            }
            (EVENT_PORT_READY, 1) if port < PORTS.len() => {
                if port == ConsolePort::Terminal as usize {
                    self.post(port, EVENT_CONSOLE_PORT, 1);
                }
                // The name comes last: a port that has its name is ready for use.
                self.post(port, EVENT_PORT_OPEN, 1);
                self.post(port, EVENT_PORT_NAME, 1);
            }
            (EVENT_PORT_OPEN, open) if port < PORTS.len() => {
                self.ports[port].open_in_guest = open == 1;
            }
            _ => {}
        }
    }

    /// Gives the driver the input and the control messages that it has buffers for.
    fn deliver(&mut self, queues: &mut Queues) -> Result<(), Broken> {
        for number in 0..PORTS.len() {
            let port = &mut self.ports[number];
            if !port.open_in_guest {
                continue;
            }
            let queue = receive_queue(number);
            while !port.unread.is_empty()
                && let Some(chain) = queues.take(queue)?
            {
                let written = queues.fill(queue, &chain, &port.unread)?;
                port.unread.drain(..written);
            }
            if port.closed_by_host && port.unread.is_empty() && !port.hung_up {
                port.hung_up = true;
                self.post(number, EVENT_PORT_OPEN, 0);
            }
        }
        while let Some(message) = self.messages.front()
            && let Some(chain) = queues.take(CONTROL_RECEIVE)?
        {
            queues.fill(CONTROL_RECEIVE, &chain, &message.encode())?;
            self.messages.pop_front();
        }
        Ok(())
    }

    /// Sends what the guest wrote to `port`, while credit stays above `floor`.
    fn transmit(&mut self, port: usize, floor: i64, queues: &mut Queues) -> Result<(), Broken> {
        let queue = receive_queue(port) + 1;
        while self.credit > floor
            && let Some(chain) = queues.take(queue)?
        {
            let bytes = chain.readable.read_from(0, queues.dma())?;
            queues.give_back(queue, &chain, 0)?;
            if !bytes.is_empty() {
                self.credit -= bytes.len() as i64;
                let (port, ranges) = (PORTS[port].0, chain.readable.0);
                queues.emit(Output::Console(ConsoleOutput { port, bytes, ranges }));
            }
        }
        Ok(())
    }

    fn transmit_all(&mut self, floor: i64, queues: &mut Queues) -> Result<(), Broken> {
        (0..PORTS.len()).try_for_each(|port| self.transmit(port, floor, queues))
    }
}

impl Device for Console {
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;
    /// Linux allocates a page for every entry of a receive queue, so unused ones are tiny.
    const QUEUE_SIZES: &[u16] = &[16, 16, 32, 16, 32, 2, 2, 32, 2, 32, 2, 8];

    fn features(&self) -> u64 {
        1 << FEATURE_MULTIPORT
    }

    fn config(&self) -> Vec<u8> {
        // The terminal's columns and rows come first, and are not offered.
        [[0; 4], (PORTS.len() as u32).to_le_bytes()].concat()
    }

    fn notify(&mut self, queue: usize, queues: &mut Queues) -> Result<(), Broken> {
        if queue == CONTROL_TRANSMIT {
            while let Some(chain) = queues.take(CONTROL_TRANSMIT)? {
                let mut bytes = [0; 8];
                chain.readable.read(0, &mut bytes, queues.dma())?;
                queues.give_back(CONTROL_TRANSMIT, &chain, 0)?;
                self.handle(Message::decode(bytes));
            }
        }
        match (0..PORTS.len()).find(|&port| receive_queue(port) + 1 == queue) {
            // The exit status must not overtake the output.
            Some(port) if port == ConsolePort::Control as usize => self.drain(queues),
            Some(port) => self.transmit(port, 0, queues),
            None => self.deliver(queues),
        }
    }

    fn input(&mut self, input: &Input, queues: &mut Queues) -> Result<(), Broken> {
        match *input {
            Input::Console { port, ref bytes } if self.has_room_for(port, bytes) => {
                self.ports[port as usize].unread.extend(bytes);
            }
            Input::ConsoleClosed(port) => self.ports[port as usize].closed_by_host = true,
            Input::ConsoleCredit(bytes) => {
                self.credit = INITIAL_CREDIT.min(self.credit + i64::from(bytes));
                return self.transmit_all(0, queues);
            }
            _ => {}
        }
        self.deliver(queues)
    }

    fn drain(&mut self, queues: &mut Queues) -> Result<(), Broken> {
        self.transmit_all(-OVERDRAFT, queues)
    }

    fn reset(&mut self) {
        self.messages.clear();
        for port in &mut self.ports {
            port.open_in_guest = false;
            port.hung_up = false;
        }
    }

    fn validate(&self) -> Result<(), InvalidState> {
        let within_limits = self.messages.len() <= MAX_MESSAGES
            && self.credit <= INITIAL_CREDIT
            && self.ports.iter().all(|port| port.unread.len() <= MAX_UNREAD);
        InvalidState::unless(within_limits, "the console holds too much")
    }
}

mirror! {
    struct Message = v1::ConsoleMessage { port, event, value }
    struct Port = v1::Port { open_in_guest, unread, closed_by_host, hung_up }
    struct Console = v1::Console { ports, messages, credit }
}
