//! What `run` and `record` share: from the options to a running guest, and to its exit status.

pub mod ending;
mod environment;
mod needs;
mod options;
pub mod pack;
mod shutdown;
pub mod terminal;
mod volumes;

use std::{fs::File, io, os::fd::AsFd, sync::mpsc, thread, time::Duration};

use relog_devices::{Ending, VirtioBus};
use relog_images::{Boot, Cache, Start};
use relog_vmm::{
    Machine,
    boot::BootImage,
    host::{Disk, DiskMode, Host, HostConfig, StdinTarget},
    log::Saver,
};
use signal_hook::{
    consts::{SIGUSR1, SIGXFSZ},
    iterator::Signals,
};

pub use options::{Accel, GuestArgs};
use shutdown::{Listener, Presses, Shutdown};

use crate::{
    control::Server,
    error::{Error, GUEST_VERB_FAILURE, Result, signal_status},
    sandbox::{self, Filter, Needs},
    signals,
};

const CONSOLE: &str = "the guest's console; Ctrl-] ends the guest";

/// A guest that is loaded and has not run yet.
pub struct Session {
    pub machine: Machine,
    /// What `relog save` reaches.
    pub saver: Option<Saver>,
    control: Option<Server>,
    filter: Filter,
    signals: Signals,
    stdin_target: StdinTarget,
    shutdown: Shutdown,
}

impl Session {
    /// Prepares the guest, and confines relog to its files. Before that, `prepare` says what else the
    /// verb needs. While the guest is loaded, another thread can `examine` what it boots from.
    pub fn open<T: Send>(
        args: &GuestArgs,
        prepare: impl FnOnce() -> Result<Needs>,
        examine: impl FnOnce(&Boot) -> Result<T> + Send,
    ) -> Result<(Self, T)> {
        // A file that grows past its limit must fail the write, and not end the guest.
        let signals = Signals::new([SIGUSR1, SIGXFSZ])?;
        let boot = args.describe()?.prepare(&Cache::from_environment()?)?;
        boot.check_memory(args.memory)?;
        let needs = prepare()?;
        if !boot.start.mounts_volumes() {
            volumes::explain_mounting(&args.volume);
        }

        let config = host_config(args, &boot)?;
        let stdin_target = config.stdin_target;
        let image =
            BootImage { kernel: &boot.vmlinux, initrd: &boot.initrd, cmdline: &boot.cmdline };
        let mut control = args.control.as_deref().map(Server::bind).transpose()?;
        let filter = sandbox::enter_in_part(needs::of_host(&config, needs))?;
        let mut host = Host::open(config)?;
        let listener = match boot.start {
            Start::Command(_) | Start::Shell => Listener::Init(host.control_port()),
            Start::System | Start::InitrdSystem => Listener::System(host.power_button()),
            Start::Initrd => Listener::Nobody,
        };
        if let (Some(control), Listener::Init(_)) = (&mut control, &listener) {
            control.attach(&mut host);
        }
        let (machine, examined) = thread::scope(|scope| {
            let examining = scope.spawn(|| examine(&boot));
            let machine = Machine::boot(&image, host, args.accel.into());
            (machine, examining.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let (mut machine, examined) = (machine?, examined?);
        match args.chaos() {
            Some(seed) => machine.provoke_races(seed),
            None => machine.run_in_parallel(),
        }
        let timeout = Duration::from_nanos(args.stop_timeout);
        let shutdown = Shutdown { listener, stopper: machine.stopper(), timeout };
        signals::ending().into_iter().try_for_each(|signal| signals.add_signal(signal))?;
        let saver = None;
        Ok((Self { machine, saver, control, filter, signals, stdin_target, shutdown }, examined))
    }

    /// Runs the guest to its end or to a signal, and returns its status or why it has none.
    /// Meanwhile another thread calls `on_request` for each SIGUSR1.
    pub fn run(self, mut on_request: impl FnMut() + Send) -> Result<u8> {
        let Self { machine, saver, control, filter, mut signals, stdin_target, shutdown } = self;
        filter.apply()?;
        control.as_ref().map(|control| control.serve(saver)).transpose()?;
        let has_command = stdin_target == StdinTarget::Command;
        let terminal = if has_command { None } else { terminal::Raw::enter(CONSOLE) };
        let (closer, (requests, requested)) = (signals.handle(), mpsc::channel());
        let watch = || {
            // Owned here, so that the shutdown's thread ends with this one.
            let requests = requests;
            let mut presses = Presses::default();
            for signal in signals.forever() {
                match signal {
                    SIGXFSZ => {}
                    SIGUSR1 => on_request(),
                    _ => match presses.count() {
                        None => {}
                        Some(..=2) => _ = requests.send(signal),
                        // The end may be stuck behind output that nobody reads.
                        Some(_) => {
                            terminal.iter().for_each(terminal::Raw::restore);
                            _ = signal_hook::low_level::emulate_default_handler(signal);
                        }
                    },
                }
            }
        };
        let can_shut_down = !matches!(shutdown.listener, Listener::Nobody);
        let (report, received) = thread::scope(|scope| {
            scope.spawn(watch);
            let stopping = scope.spawn(move || shutdown.run(&requested));
            let closer = Closer(closer);
            let report = machine.run();
            drop(closer);
            (report, stopping.join().unwrap_or_default())
        });
        let report = report?;
        match (&report.ending, received) {
            (None, Some(signal)) => {
                if can_shut_down {
                    tracing::warn!(
                        "the guest was stopped before it had shut down and synced its disks"
                    );
                }
                Ok(signal_status(signal))
            }
            (Some(Ending::PoweredOff | Ending::Reset), Some(signal)) if !has_command => {
                Ok(signal_status(signal))
            }
            _ => ending::status(report, has_command),
        }
    }
}

/// Ends the thread that watches signals, also when the machine panics.
struct Closer(signal_hook::iterator::Handle);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// A seed for `--chaos` that is short enough to type again.
pub fn random_seed() -> u64 {
    fastrand::u32(..).into()
}

/// Turns the result of `run` or `record` into relog's exit. The low statuses are the command's.
pub fn exit(result: Result<u8>) -> Result {
    match result {
        Ok(0) => Ok(()),
        Ok(status) => Err(Error::silent(status)),
        Err(error) => Err(Error { status: error.status.max(GUEST_VERB_FAILURE), ..error }),
    }
}

fn host_config(args: &GuestArgs, boot: &Boot) -> Result<HostConfig> {
    let root =
        boot.root_image.iter().map(|path| Disk { path: path.clone(), mode: DiskMode::Scratch });
    let stdin = terminal::may_read().then(|| io::stdin().as_fd().try_clone_to_owned());
    Ok(HostConfig {
        memory: args.memory,
        cpus: args.cpus.unwrap_or(1),
        virtio_bus: if boot.needs_pci { VirtioBus::Pci } else { VirtioBus::Mmio },
        disks: args.disks().cloned().chain(root).collect(),
        volumes: args.volume.iter().map(|shared| shared.host.clone()).collect(),
        publish: args.publish.clone(),
        allow: args.allow.clone(),
        private_network: args.boot.is_some() && args.tap.is_none(),
        tap: args.tap.clone(),
        stdin: stdin.transpose()?,
        stdin_target: match boot.start {
            Start::Command(_) => StdinTarget::Command,
            Start::Shell | Start::System => StdinTarget::Console,
            Start::Initrd | Start::InitrdSystem => StdinTarget::Serial,
        },
        stdout: Box::new(File::from(io::stdout().as_fd().try_clone_to_owned()?)),
        stderr: Box::new(File::from(io::stderr().as_fd().try_clone_to_owned()?)),
        show_kernel_messages: args.console,
    })
}
