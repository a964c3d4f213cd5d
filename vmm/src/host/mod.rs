//! The live outside world: what answers a board's outputs and produces its inputs.
//!
//! ```text
//!                  +--> console: a thread that writes, one that reads stdin --+
//!  Host::submit ---+--> disk: worker threads for each image                 --+--> inbox --> Host::poll
//!                  +--> volume: a FUSE server for each folder               --+
//!                  +--> network: a thread with a TCP stack; tap: a reader   --+
//! ```
//!
//! [`Host::submit`] and [`Host::poll`] run on the vCPU's thread. They never wait for I/O and never
//! read a clock. Replay uses nothing in this module.

mod config;
mod console;
mod control;
mod disk;
mod error;
mod image;
mod inbox;
mod network;
mod stdin;
mod tap;
#[cfg(test)]
mod tests;
mod volume;
mod wakeup;

use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::SystemTime;

use relog_devices::{Board, BoardConfig, ConsolePort, Ending, Input, NetworkConfig, Output};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use config::{Disk, DiskMode, HostConfig, Publish, StdinTarget, Volume};
pub use control::{ControlPort, InitListener, PowerButton};
pub use error::Error;
pub use image::scratch_folder;
pub use network::Allow;

use console::Console;
use disk::DiskWorkers;
use inbox::Inbox;
use network::PrivateNetwork;
use stdin::StdinReader;
use tap::Tap;
use volume::VolumeWorker;

/// What is known once the guest has stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// How the guest ended, unless it was stopped from outside.
    pub ending: Option<Ending>,
    /// The kernel's last messages. They come from the guest, and may hold any character.
    pub kernel_tail: String,
}

/// What a network card is plugged into.
trait Link: Send {
    fn config(&self) -> NetworkConfig;
    /// Sends a frame without waiting, or drops it as a congested network would.
    fn send(&self, frame: Vec<u8>);
}

/// The host's side of all devices. Dropping it completes the writes that were submitted.
pub struct Host {
    // Dropped first, so that no thread still waits to post an input when it is joined.
    inbox: Inbox,
    board: BoardConfig,
    disks: Vec<DiskWorkers>,
    volumes: Vec<VolumeWorker>,
    links: Vec<Box<dyn Link>>,
    console: Console,
    init_listener: Option<InitListener>,
    stdin: Option<StdinReader>,
}

impl Host {
    /// Opens and locks the images, binds the ports, and starts the threads that serve them.
    pub fn open(config: HostConfig) -> Result<Self, Error> {
        if config.disks.len() > BoardConfig::MAX_DISKS {
            return Err(Error::TooManyDisks);
        }
        if config.disks.len() + config.volumes.len() > BoardConfig::MAX_DISKS {
            return Err(Error::TooManyVolumes);
        }
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut inbox = Inbox::default();
        let console = Console::start(
            config.stdout,
            config.stderr,
            config.show_kernel_messages,
            inbox.lane(),
        )?;
        let mut host = Self {
            inbox,
            board: BoardConfig {
                memory: config.memory,
                other_cpus: config.cpus - 1,
                wall_clock: since_1970.as_nanos() as u64,
                serial_is_terminal: config.stdin_target == StdinTarget::Serial,
                virtio_bus: config.virtio_bus,
                volumes: config.volumes.len() as u8,
                ..BoardConfig::default()
            },
            disks: Vec::new(),
            volumes: Vec::new(),
            links: Vec::new(),
            console,
            init_listener: None,
            stdin: None,
        };
        for disk in &config.disks {
            host.disks.push(DiskWorkers::start(disk, host.inbox.lane())?);
        }
        for volume in &config.volumes {
            let max_open = descriptor_limit() / 3 / config.volumes.len();
            host.volumes.push(VolumeWorker::start(volume, max_open, host.inbox.lane())?);
        }
        if config.private_network || !config.publish.is_empty() || !config.allow.is_empty() {
            let (sockets, post) = (descriptor_limit() / 2, host.inbox.lane());
            let network = PrivateNetwork::start(&config.publish, &config.allow, sockets, post)?;
            host.links.push(Box::new(network));
        }
        if let Some(name) = &config.tap {
            let network = host.links.len() as u8;
            host.links.push(Box::new(Tap::attach(name, network, host.inbox.lane())?));
        }
        host.board.disks = host.disks.iter().map(DiskWorkers::config).collect();
        host.board.networks = host.links.iter().map(|link| link.config()).collect();
        // Last, so that a refusal consumes no input.
        match config.stdin {
            Some(stdin) => {
                let reader =
                    StdinReader::start(stdin, config.stdin_target, host.inbox.narrow_lane());
                host.stdin = Some(reader?);
            }
            None => host.inbox.push(Input::ConsoleClosed(ConsolePort::Stdin)),
        }
        Ok(host)
    }

    /// The board that this host serves.
    pub fn board_config(&self) -> BoardConfig {
        self.board.clone()
    }

    /// A way for another thread to reach the guest's init.
    pub fn control_port(&mut self) -> ControlPort {
        ControlPort(self.inbox.lane())
    }

    /// Sets who hears the answers.
    pub fn listen_to_init(&mut self, listener: InitListener) {
        self.init_listener = Some(listener);
    }

    /// A way for another thread to ask an installed system to shut down.
    pub fn power_button(&mut self) -> PowerButton {
        PowerButton(self.inbox.lane())
    }

    /// Sets what other threads call when [`poll`](Self::poll) has something new, having returned
    /// nothing before. Poll once after setting it.
    pub fn set_waker(&mut self, waker: Arc<dyn Fn() + Send + Sync>) {
        self.inbox.set_waker(waker);
    }

    /// Acts on an output of the board. The answer may be ready for [`poll`](Self::poll) at once,
    /// without a call of the waker.
    pub fn submit(&mut self, output: Output) {
        if let (Output::Console(console), Some(listen)) = (&output, &mut self.init_listener)
            && console.port == ConsolePort::Control
        {
            listen(&console.bytes);
        }
        match output {
            Output::Disk(request) => {
                if let Some(done) = self.disks[usize::from(request.disk)].submit(request) {
                    self.inbox.push(Input::Disk(done));
                }
            }
            Output::Volume(request) => self.volumes[usize::from(request.volume)].submit(request),
            Output::Frame { network, bytes } => self.links[usize::from(network)].send(bytes),
            Output::EntropyRequest(length) => self.inbox.push(Input::Entropy(entropy(length))),
            Output::Serial(_)
            | Output::SerialTerminal(_)
            | Output::Console(_)
            | Output::PowerOff
            | Output::Reset => {
                self.console.submit(&output);
            }
        }
    }

    /// The next input that `board` has room for. One that has to wait for room does not call the
    /// waker again, so poll after the guest has used a device and before sleeping.
    #[inline]
    pub fn poll(&mut self, board: &Board) -> Option<Input> {
        self.inbox.poll(board)
    }

    /// How the guest ended, as soon as there is a sign of it. After a panic, the kernel may neither
    /// reset the machine nor turn it off.
    pub fn ending(&self) -> Option<&Ending> {
        self.console.transcript().ending()
    }

    /// Completes disk writes, hands clients what the guest sent them, and writes the remaining
    /// output. That waits for whoever reads the output, so finish the recording first.
    pub fn finish(self) -> Result<Report, Error> {
        let Self { inbox, disks, volumes, links, console, stdin, .. } = self;
        drop((inbox, stdin, disks, volumes, links));
        let report = Report {
            ending: console.transcript().ending().cloned(),
            kernel_tail: String::from_utf8_lossy(console.transcript().kernel_tail()).into_owned(),
        };
        console.finish().map(|()| report)
    }
}

/// A result for `rdrand`.
pub(crate) fn random_word() -> u64 {
    entropy(8).into_iter().fold(0, |word, byte| word << 8 | u64::from(byte))
}

fn entropy(length: u32) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    let flags = rustix::rand::GetRandomFlags::empty();
    // The device may return fewer bytes than were asked for.
    let filled = rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], flags));
    bytes.truncate(filled.unwrap_or(0));
    bytes
}

/// Raises this process's limit on open descriptors as far as it may, and returns it. The guest's
/// sockets and files get a share of it, so that they cannot leave the recorder without any.
fn descriptor_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the lower limit is the one that is returned.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// The next job of a queue that several threads serve, unless its sender is gone.
fn next_job<T>(jobs: &Mutex<Receiver<T>>) -> Option<T> {
    jobs.lock().ok()?.recv().ok()
}

/// A thread that is joined when dropped. Its owner must have told it to stop by then.
struct Worker(Option<JoinHandle<()>>);

impl Worker {
    fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Self, Error> {
        let thread = std::thread::Builder::new().name(name.into()).spawn(work);
        Ok(Self(Some(thread.map_err(Error::Resources)?)))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A panic has been reported by the thread itself.
        let _ = self.0.take().map(JoinHandle::join);
    }
}
