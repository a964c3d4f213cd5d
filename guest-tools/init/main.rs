//! The guest's first process: prepares the system, runs the job, reports and powers off.
//!
//! Every kernel instruction runs in a translator, so init does all of this itself and starts no
//! program but the commands that it is given.

#[path = "../src/account.rs"]
mod account;
mod clock;
mod command;
#[path = "../src/exec.rs"]
mod exec;
#[allow(dead_code, reason = "the host's half is unused here")]
#[path = "../src/job.rs"]
mod job;
mod network;
mod ports;
mod relay;
mod root;
mod rounds;
mod sessions;
mod supervisor;
mod sys;
mod volumes;

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    thread,
    time::Duration,
};

use job::{JOB_PATH, Job};

/// The status for a failure of relog itself.
const FAILED: u8 = 125;

/// Why the command did not run, and the status that relog exits with.
struct Failure {
    status: u8,
    message: String,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self { status: FAILED, message: error.to_string() }
    }
}

fn main() {
    let mut control = None;
    let report = match boot(&mut control) {
        Ok(status) => format!("exit {status}\n"),
        Err(Failure { status, message }) => {
            format!("error {status} {}\n", message.replace('\n', " "))
        }
    };
    sys::sync();
    if control.is_none_or(|mut port| port.write_all(report.as_bytes()).is_err()) {
        // When init exits the kernel panics, and the host shows its last messages.
        eprint!("relog-init: {report}");
        sys::drain_terminal(io::stderr());
        return;
    }
    sys::power_off();
}

/// Does the job and returns its status. Sets `control` as soon as the port is open.
fn boot(control: &mut Option<File>) -> Result<u8, Failure> {
    let job = fs::read(JOB_PATH).ok().and_then(|bytes| Job::decode(&bytes)).ok_or_else(|| {
        io::Error::other("the initramfs did not fit in memory; raise --memory or copy less")
    })?;
    root::mount_devices()?;
    for module in &job.modules {
        let loaded = File::open(module).and_then(sys::load_module);
        loaded.context(format_args!("loading the module {}", module.display()))?;
    }
    let control = control.insert(ports::connect()?);

    root::mount_kernel_views()?;
    clock::set().context("setting the clock")?;
    network::configure(job.gateway).context("configuring the network")?;
    if let Some(device) = &job.root {
        root::enter_image(device)?;
    } else if let Some(system) = root::System::from_command_line()? {
        system.enter()?;
        if job.command.is_empty() {
            volumes::mount(&job)?;
            return Err(system.exec_init().into());
        }
    }
    root::mount_conveniences()?;
    volumes::mount(&job)?;
    if job.command.is_empty() {
        command::run_shell(&job, control)
    } else if let Some(limit) = job.repeat {
        rounds::run(&job, limit, control)
    } else {
        command::run(&job, control)
    }
}

/// Waits about three seconds for something that a driver makes in the background. It counts its
/// pauses and not the time, which also passes while the host does not run the guest.
fn wait_for<T>(mut find: impl FnMut() -> Option<T>) -> Option<T> {
    let mut pauses = (0..14).map(|doublings| Duration::from_micros(200 << doublings));
    loop {
        match find() {
            None => thread::sleep(pauses.next()?),
            found => return found,
        }
    }
}

/// Waits for a device node.
fn wait_for_device(path: &Path) -> io::Result<()> {
    wait_for(|| path.exists().then_some(()))
        .ok_or_else(|| io::Error::other(format!("the guest has no {}", path.display())))
}

/// Says in an error what was being done.
trait Context<T> {
    fn context(self, doing: impl Display) -> io::Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, doing: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::new(error.kind(), format!("{doing}: {error}")))
    }
}
