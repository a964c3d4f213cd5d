//! The byte stream to a client, and the framing of the few packets that gdbstub does not know.

use std::io::{self, BufReader, Read, Write};
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};

/// The longest packet that a client may send.
pub(super) const PACKET_SIZE: usize = 1 << 16;
/// How many packets are read ahead.
const BACKLOG: usize = 16;

/// A whole packet with its framing, or a single byte outside of one.
pub(super) struct Packet(pub Vec<u8>);

impl Packet {
    /// What lies between `$` and the checksum.
    pub fn body(&self) -> Option<&str> {
        let [b'$', body @ .., b'#', _, _] = &self.0[..] else { return None };
        str::from_utf8(body).ok()
    }
}

/// The connection to one client.
pub struct Connection {
    packets: Receiver<io::Result<Packet>>,
    output: io::BufWriter<Box<dyn Write>>,
    /// What gdbstub writes, while another packet is to take its place.
    held: Option<Vec<u8>>,
}

impl Connection {
    /// Talks through a pair of streams. A thread reads ahead, so that Ctrl-C is seen while the
    /// replay runs; it ends with `input`.
    pub fn new(input: impl Read + Send + 'static, output: impl Write + 'static) -> Self {
        let (sender, packets) = sync_channel(BACKLOG);
        std::thread::spawn(move || read_packets(input, &sender));
        let output: Box<dyn Write> = Box::new(output);
        Self { packets, output: io::BufWriter::with_capacity(PACKET_SIZE, output), held: None }
    }

    /// Waits for the next packet.
    pub(super) fn receive(&mut self) -> io::Result<Packet> {
        self.output.flush()?;
        self.packets.recv().unwrap_or_else(|_| Err(io::ErrorKind::UnexpectedEof.into()))
    }

    /// The next packet, if it has arrived.
    pub(super) fn poll(&mut self) -> io::Result<Option<Packet>> {
        self.output.flush()?;
        match self.packets.try_recv() {
            Ok(packet) => packet.map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    /// Keeps back what gdbstub writes, until [`Self::take_held`].
    pub(super) fn hold(&mut self) {
        self.held = Some(Vec::new());
    }

    /// The body of the packet that was kept back.
    pub(super) fn take_held(&mut self) -> String {
        let held = self.held.take().unwrap_or_default();
        let packet = Packet(held.strip_prefix(b"+").unwrap_or(&held).into());
        packet.body().unwrap_or_default().into()
    }

    /// Sends a packet whose body needs no escapes.
    pub(super) fn send(&mut self, body: &str) -> io::Result<()> {
        write!(self.output, "${body}#{:02x}", body.bytes().fold(0, u8::wrapping_add))
    }

    /// Prints on the client's console. The protocol allows it only while the target runs.
    pub(super) fn print(&mut self, text: &str) -> io::Result<()> {
        text.as_bytes()
            .chunks(1024)
            .try_for_each(|part| self.send(&format!("O{}", crate::hex(part))))
    }
}

fn read_packets(input: impl Read, sender: &SyncSender<io::Result<Packet>>) {
    let mut packet = Vec::new();
    for byte in BufReader::new(input).bytes() {
        match byte {
            Ok(byte) => packet.push(byte),
            Err(error) => return drop(sender.send(Err(error))),
        }
        if packet.len() > PACKET_SIZE {
            let error = io::Error::new(io::ErrorKind::InvalidData, "a packet is too long");
            return drop(sender.send(Err(error)));
        }
        let whole = packet[0] != b'$' || matches!(packet[..], [.., b'#', _, _]);
        if whole {
            let sent = sender.send(Ok(Packet(std::mem::take(&mut packet))));
            if sent.is_err() {
                return;
            }
        }
    }
}

impl gdbstub::conn::Connection for Connection {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        match &mut self.held {
            Some(held) => held.write_all(&[byte]),
            None => self.output.write_all(&[byte]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
