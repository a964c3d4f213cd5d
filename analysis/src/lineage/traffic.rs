//! A replay that tells of all the bytes that cross the edge of a process, a file or a connection.
//!
//! Files and packets are seen in the kernel. Pipes and their like are seen at the system calls that
//! use them, which is also all that can be seen of a recording that does not show its kernel.

use relog_cpu::{Trap, Unobserved, gpr};
use relog_introspect::abi::SYSCALL_LENGTH;
use relog_introspect::io::{
    Actor, Buffer, Descriptor, Direction, Endpoints, File, IoProfile, IoView, KernelCall, Piece,
    Transfer,
};
use relog_introspect::{Text, Tid};
use relog_recording::Level;
use relog_replay::{Output, Replay, Stop, Stream};
use rustc_hash::FxHashMap;

use super::place::Site;
use crate::files::{FileWatcher, Note};
use crate::io::{Driver, IoError, Seen, Watch};
use crate::network::{Flows, Payload};

/// The pid of the guest's init. relog's own copies between the console and the command's pipes.
pub(super) const INIT: u32 = 1;

/// What a descriptor leads to, in one direction.
#[derive(Clone, Debug)]
pub(super) enum Channel {
    /// A file that stores its bytes.
    Stored(Option<Site>),
    /// A TCP or UDP socket. For TCP, the sequence number of the next byte to be read.
    Internet(Endpoints, Option<u32>),
    /// Something whose bytes are counted as they pass.
    Stream(Site),
}

/// A thread, and its stack pointer at a system call. A signal's handler may come before the return.
pub(super) type CallKey = (Tid, u64);

/// A system call that reads or writes.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub key: CallKey,
    pub channel: Channel,
    pub direction: Direction,
    pub buffers: Vec<Buffer>,
    returns_to: u64,
}

/// All that happened at one stop.
pub(super) struct News {
    pub seen: Seen,
    pub notes: Vec<Note>,
    pub payloads: Vec<Payload>,
    /// The open files that the running thread is about to read, write or map.
    pub uses: Vec<File>,
    pub entered: Option<Call>,
    /// A call, and how many bytes it has moved.
    pub returned: Option<(Call, u64)>,
}

/// What only a recording with its kernel shows.
pub(super) struct KernelTraffic {
    pub watch: Watch,
    pub files: FileWatcher,
    pub flows: Flows,
}

enum Sight {
    Kernel(Box<KernelTraffic>),
    CallsOnly(Driver),
}

pub(super) struct Traffic {
    sight: Sight,
    calls: FxHashMap<CallKey, Call>,
}

impl Traffic {
    /// Fails with the reason if the replay does not show its kernel.
    pub fn require_kernel(replay: &Replay) -> Result<(), IoError> {
        let profile =
            IoProfile::new(replay.recording().header(), replay.cpu().ram(), replay.known())?;
        Ok(profile.hooks(|_| true).map(drop)?)
    }

    pub fn new(replay: Driver, shows_kernel: bool) -> Result<Self, IoError> {
        let sight = if shows_kernel {
            let watch = Watch::new(replay, |_| true)?;
            let (files, flows) = (FileWatcher::new(&watch), Flows::default());
            Sight::Kernel(Box::new(KernelTraffic { watch, files, flows }))
        } else {
            Sight::CallsOnly(replay)
        };
        Ok(Self { sight, calls: FxHashMap::default() })
    }

    pub fn replay(&self) -> &Replay {
        match &self.sight {
            Sight::Kernel(kernel) => &kernel.watch.replay,
            Sight::CallsOnly(replay) => replay,
        }
    }

    pub fn driver(&mut self) -> &mut Driver {
        match &mut self.sight {
            Sight::Kernel(kernel) => &mut kernel.watch.replay,
            Sight::CallsOnly(replay) => replay,
        }
    }

    pub fn kernel(&self) -> Option<&KernelTraffic> {
        match &self.sight {
            Sight::Kernel(kernel) => Some(kernel),
            Sight::CallsOnly(_) => None,
        }
    }

    pub fn view(&self) -> Option<IoView<'_>> {
        self.kernel().map(|kernel| kernel.watch.view())
    }

    /// Runs to the next stop.
    pub fn next(&mut self) -> relog_replay::Result<News> {
        let (seen, notes, payloads) = match &mut self.sight {
            Sight::Kernel(kernel) => {
                let seen = kernel.files.next(&mut kernel.watch)?;
                let payloads = kernel.flows.see(&kernel.watch, &seen);
                (seen, kernel.files.take_notes(), payloads)
            }
            Sight::CallsOnly(replay) => {
                (Seen::Stop(replay.next(&mut Unobserved)?), Vec::new(), Vec::new())
            }
        };
        let mut news =
            News { seen, notes, payloads, uses: Vec::new(), entered: None, returned: None };
        match &news.seen {
            &Seen::Call(KernelCall::Uses(file)) => news.uses.push(file),
            Seen::Stop(Stop::Entering(Trap::Syscall)) => {
                // The kernel does not ask for permission to use the pipe of a splice.
                let spliced = Transfer::spliced(self.replay().cpu().registers());
                news.uses.extend(spliced.into_iter().filter_map(|it| self.view()?.file(it)));
                news.entered = self.next_call();
                self.calls.extend(news.entered.clone().map(|call| (call.key, call)));
            }
            Seen::Stop(Stop::Returned) => news.returned = self.finish_call(),
            Seen::Stop(Stop::Gap(gap)) if !gap.is_empty() => self.calls.clear(),
            _ => {}
        }
        Ok(news)
    }

    /// The process on the CPU, and its thread.
    pub fn actor(&self) -> Option<(Actor, Tid)> {
        let in_kernel = self.view().and_then(|view| view.actor().zip(view.thread()));
        in_kernel.or_else(|| {
            let table = self.replay().processes();
            let (process, running) = (table.last_running()?, table.running()?);
            Some((Actor { pid: process.id.pid, name: process.name.clone() }, running.thread))
        })
    }

    /// Where the first `length` bytes of the running process's `buffers` are, up to the first that
    /// is not in RAM.
    pub fn pieces(&self, buffers: &[Buffer], mut length: u64) -> Vec<Piece> {
        let cpu = self.replay().cpu();
        let pages = buffers.iter().flat_map(|buffer| {
            let used = buffer.length.min(length);
            length -= used;
            buffer.at.pieces(used as usize)
        });
        pages
            .map_while(|(at, part)| Some(Piece { at: cpu.translate(at)?.phys, length: part.len() }))
            .collect()
    }

    fn call_key(&self) -> Option<CallKey> {
        let replay = self.replay();
        Some((replay.running()?.thread, replay.cpu().registers().gpr[gpr::RSP]))
    }

    fn next_call(&self) -> Option<Call> {
        let (replay, key) = (self.replay(), self.call_key()?);
        let (process, registers) = (replay.running()?.process, replay.cpu().registers());
        let Transfer { direction, descriptor, buffers } =
            replay.with_memory(process, |memory| Transfer::of(registers, memory))?;
        let channel = match (self.kernel(), replay.level(), descriptor, direction) {
            (Some(kernel), ..) => {
                kernel.channel(kernel.watch.view().file(descriptor)?, direction)?
            }
            (None, Level::Process, 0, Direction::In) => Channel::Stream(Site::Stdin),
            (None, Level::Process, 1, Direction::Out) => Channel::Stream(Site::Stdout),
            (None, Level::Process, 2, Direction::Out) => Channel::Stream(Site::Stderr),
            (None, ..) => Channel::Stream(Site::Descriptor(process.pid, descriptor)),
        };
        let returns_to = registers.rip.wrapping_add(SYSCALL_LENGTH);
        Some(Call { key, channel, direction, buffers, returns_to })
    }

    fn finish_call(&mut self) -> Option<(Call, u64)> {
        let call = self.calls.remove(&self.call_key()?)?;
        let registers = self.replay().cpu().registers();
        // A call that is to start again returns to its own instruction.
        let result =
            if registers.rip == call.returns_to { registers.gpr[gpr::RAX] as i64 } else { 0 };
        Some((call, result.max(0) as u64))
    }
}

impl KernelTraffic {
    /// What an open file leads to.
    pub fn channel(&self, file: File, direction: Direction) -> Option<Channel> {
        let view = self.watch.view();
        if let Some(inode) = view.inode(file) {
            return Some(Channel::Stored(self.files.table.find(&inode).map(Site::File)));
        }
        Some(Channel::Stream(match view.describe(file)? {
            Descriptor::Internet(endpoints) => {
                let is_tcp = endpoints.protocol == relog_introspect::io::Protocol::Tcp;
                let next = is_tcp.then(|| view.next_to_read(file)).flatten();
                return Some(Channel::Internet(endpoints, next));
            }
            Descriptor::Pipe(number) => Site::Pipe(number),
            Descriptor::Socket(number) => Site::Socket(number),
            Descriptor::Named { path, kind: libc::S_IFIFO, .. } => Site::NamedPipe(path),
            Descriptor::Named { path, .. } => device(path, direction),
            other @ Descriptor::Anonymous(_) => Site::Device(other.text()),
        }))
    }
}

/// The site of a device, which may be one of the console's.
fn device(path: Text, direction: Direction) -> Site {
    let is_terminal = matches!(&path.0[..], b"/dev/hvc0" | b"/dev/console" | b"/dev/ttyS0");
    match (&path.0[..], direction) {
        (b"/dev/vport0p1", Direction::In) => Site::Stdin,
        (b"/dev/vport0p2", Direction::Out) => Site::Stdout,
        (b"/dev/vport0p3", Direction::Out) => Site::Stderr,
        (_, Direction::In) if is_terminal => Site::Stdin,
        (_, Direction::Out) if is_terminal => Site::Stdout,
        _ => Site::Device(path),
    }
}

/// The stream that something was printed to, and where its bytes are.
pub(super) fn printed(output: &Output) -> Option<(Site, Vec<Piece>)> {
    let site = match output.stream {
        Stream::Stdout => Site::Stdout,
        Stream::Stderr => Site::Stderr,
        Stream::Kernel => return None,
    };
    Some((site, output.ranges.iter().flat_map(|&(at, length)| Piece::split(at, length)).collect()))
}

/// The site of a packet's payload.
pub(super) fn site_of(payload: &Payload) -> Site {
    match payload.direction {
        Direction::In => Site::Received(payload.connection),
        Direction::Out => Site::Sent(payload.connection),
    }
}

pub(super) fn length_of(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.length as u64).sum()
}
