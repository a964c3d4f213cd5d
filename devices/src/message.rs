//! What passes between the board and the outside world.

use relog_recording::mirror;
use relog_recording::wire::{v1, v2};

use crate::PhysRange;

/// Something that the outside world does to the board. An input that the board has no room or no
/// device for is dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    /// Bytes typed on the serial port.
    Serial(Vec<u8>),
    /// Bytes for the guest to read from a console port.
    Console {
        /// The port.
        port: ConsolePort,
        /// The bytes.
        bytes: Vec<u8>,
    },
    /// The host's end of a console port closed: end of input, or nobody reads the output any more.
    ConsoleClosed(ConsolePort),
    /// The host has written this many bytes of console output, so the guest may send as many more.
    ConsoleCredit(u32),
    /// The answer to an [`Output::Disk`].
    Disk(DiskCompletion),
    /// An Ethernet frame arrived.
    Frame {
        /// The index of the network card.
        network: u8,
        /// The frame, without its check sequence.
        bytes: Vec<u8>,
    },
    /// The answer to an [`Output::EntropyRequest`].
    Entropy(Vec<u8>),
    /// Sets the real-time clock, in nanoseconds since 1970.
    WallClock(u64),
    /// The power button is pressed.
    PowerButton,
    /// The answer to an [`Output::Volume`].
    Volume(VolumeReply),
}

impl Input {
    /// The bytes that it carries.
    pub fn data(&self) -> &[u8] {
        match self {
            Self::Serial(bytes)
            | Self::Console { bytes, .. }
            | Self::Frame { bytes, .. }
            | Self::Entropy(bytes) => bytes,
            Self::Disk(completion) => &completion.data,
            Self::Volume(reply) => &reply.data,
            Self::ConsoleClosed(_)
            | Self::ConsoleCredit(_)
            | Self::WallClock(_)
            | Self::PowerButton => &[],
        }
    }
}

/// Something that the board does to the outside world.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// A byte sent on a serial port that is only the kernel's log.
    Serial(u8),
    /// A byte sent on a serial port that is the user's terminal.
    SerialTerminal(u8),
    /// Bytes that the guest wrote to a console port.
    Console(ConsoleOutput),
    /// A request to a disk, to be answered with an [`Input::Disk`].
    Disk(DiskRequest),
    /// An Ethernet frame to send.
    Frame {
        /// The index of the network card.
        network: u8,
        /// The frame, without its check sequence.
        bytes: Vec<u8>,
    },
    /// A request for this many random bytes, to be answered with an [`Input::Entropy`].
    EntropyRequest(u32),
    /// The guest turned the machine off.
    PowerOff,
    /// The guest asked for a reboot.
    Reset,
    /// A request to a shared folder, to be answered with an [`Input::Volume`].
    Volume(VolumeRequest),
}

/// The ports of the virtio console, in the order of their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConsolePort {
    /// The interactive console, `hvc0`.
    Terminal,
    /// The command's standard input.
    Stdin,
    /// The command's standard output.
    Stdout,
    /// The command's standard error.
    Stderr,
    /// Where init reports how the command ended; see [`Transcript`](crate::Transcript).
    Control,
}

/// One write of the guest to a console port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsoleOutput {
    /// The port.
    pub port: ConsolePort,
    /// What was written.
    pub bytes: Vec<u8>,
    /// Where in RAM the bytes were when the device read them, in order.
    pub ranges: Vec<PhysRange>,
}

/// A request to a disk. It lies within the disk, and is never a write to a read-only one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskRequest {
    /// The index of the disk.
    pub disk: u8,
    /// Tells the request from the others in flight on that disk.
    pub tag: u8,
    /// What to do.
    pub operation: DiskOperation,
}

/// What a [`DiskRequest`] asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiskOperation {
    /// Read bytes.
    Read {
        /// Where they start on the disk.
        offset: u64,
        /// How many.
        length: u32,
    },
    /// Write bytes.
    Write {
        /// Where they start on the disk.
        offset: u64,
        /// The bytes.
        data: Vec<u8>,
    },
    /// Make every completed write durable.
    Flush,
}

/// The outcome of a [`DiskRequest`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskCompletion {
    /// The index of the disk.
    pub disk: u8,
    /// The request's tag.
    pub tag: u8,
    /// Whether the request succeeded.
    pub ok: bool,
    /// What a successful read returned, and otherwise empty. File systems read whole blocks, so
    /// cutting this every 4 KiB from its start finds the blocks that were read before.
    pub data: Vec<u8>,
}

/// A request to a shared folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeRequest {
    /// The index of the volume.
    pub volume: u8,
    /// Tells the request from the others in flight on that volume.
    pub tag: u8,
    /// A FUSE request, or whatever else the guest sent.
    pub message: Vec<u8>,
}

/// The answer to a [`VolumeRequest`]. It is empty where FUSE has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeReply {
    /// The index of the volume.
    pub volume: u8,
    /// The request's tag.
    pub tag: u8,
    /// The start of the FUSE answer, which has a fixed size.
    pub head: Vec<u8>,
    /// The rest: what was read from a file, a folder or a link. Like [`DiskCompletion::data`], it
    /// is stored by blocks.
    pub data: Vec<u8>,
}

mirror! {
    enum Input = v2::Input {
        Serial(bytes), Console { port, bytes }, ConsoleClosed(port), ConsoleCredit(bytes),
        Disk(completion), Frame { network, bytes }, Entropy(bytes), WallClock(time), PowerButton,
        Volume(reply),
    }
    enum Output = v2::Output {
        Serial(byte), SerialTerminal(byte), Console(output), Disk(request),
        Frame { network, bytes }, EntropyRequest(length), PowerOff, Reset, Volume(request),
    }
    enum ConsolePort = v1::ConsolePort { Terminal, Stdin, Stdout, Stderr, Control }
    struct ConsoleOutput = v1::ConsoleOutput { port, bytes, ranges }
    struct DiskRequest = v1::DiskRequest { disk, tag, operation }
    enum DiskOperation = v1::DiskOperation {
        Read { offset, length }, Write { offset, data }, Flush,
    }
    struct DiskCompletion = v1::DiskCompletion { disk, tag, ok, data }
    struct VolumeRequest = v2::VolumeRequest { volume, tag, message }
    struct VolumeReply = v2::VolumeReply { volume, tag, head, data }
}
