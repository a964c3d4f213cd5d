//! `relog exec`.

use std::{
    ffi::OsString,
    io::{self, IsTerminal, Read, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver},
    },
    thread,
};

use relog_guest_tools::exec::{CHUNK, LONGEST_LINE, Message};
use signal_hook::{consts::SIGPIPE, iterator::Signals, low_level::emulate_default_handler};

use crate::{
    control::{self, Messages, Request},
    error::{Error, Result, signal_status},
    guest::{self, terminal},
    signals,
};

/// Run a command, or a shell, in a guest that was started with --control
#[derive(clap::Args)]
#[command(after_help = "Examples:
  relog exec web.sock -- ps
  relog exec web.sock")]
pub struct Args {
    /// The guest's control socket
    socket: PathBuf,
    /// The command to run; without one, a shell
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The socket, for the two threads that send on it.
#[derive(Clone)]
struct Sender(Arc<Mutex<UnixStream>>);

impl Sender {
    /// A server that is gone shows as the end of its messages.
    fn send(&self, message: &Message) {
        _ = control::send(&self.0.lock().unwrap_or_else(PoisonError::into_inner), message);
    }
}

pub fn run(args: Args) -> Result {
    guest::exit(exec(args))
}

fn exec(Args { socket, command }: Args) -> Result<u8> {
    let on_terminal = command.is_empty() && io::stdin().is_terminal() && terminal::may_read();
    let start = match on_terminal {
        true => Message::StartOnTerminal(terminal::window()),
        false => Message::Start(command),
    };
    // The server gives the session a number, whose four bytes may need escapes.
    if start.encode(0).len() + 4 > LONGEST_LINE {
        return Err(Error::usage(format_args!(
            "the command is longer than {} KiB; pipe it to the guest's shell instead",
            LONGEST_LINE >> 10
        )));
    }
    let stream = control::connect(&socket, &Request::Exec)?;
    let sender = Sender(Arc::new(Mutex::new(stream.try_clone()?)));
    let _raw = on_terminal.then(enter_raw_mode).transpose()?;
    sender.send(&start);

    let ((taken, credit), feeder) = (mpsc::channel(), sender.clone());
    thread::spawn(move || feed(&feeder, &credit));
    for message in Messages::new(&stream) {
        let printed = match message {
            Message::Stdout(bytes) => print(io::stdout(), &bytes),
            Message::Stderr(bytes) => print(io::stderr(), &bytes),
            Message::Exit(status, reason) if reason.is_empty() => return Ok(status),
            Message::Exit(status, reason) => return Err(Error::new(status, reason)),
            Message::Taken => {
                _ = taken.send(());
                continue;
            }
            _ => break,
        };
        match printed {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(signal_status(SIGPIPE));
            }
            printed => printed?,
        }
        sender.send(&Message::Taken);
    }
    Err(Error::failure("the guest ended before the command did"))
}

fn print(mut stream: impl Write, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes)?;
    stream.flush()
}

/// Sends standard input, each piece once the last has been taken.
fn feed(sender: &Sender, credit: &Receiver<()>) {
    let mut buffer = [0; CHUNK];
    while terminal::may_read()
        && let Ok(length @ 1..) = io::stdin().read(&mut buffer)
    {
        sender.send(&Message::Input(buffer[..length].to_vec()));
        if credit.recv().is_err() {
            return;
        }
    }
    sender.send(&Message::EndOfInput);
}

/// Gives the guest the keyboard until the result is dropped, or a signal ends relog.
fn enter_raw_mode() -> Result<Option<terminal::Raw>> {
    let mut signals = Signals::new(signals::ending())?;
    let raw = terminal::Raw::enter("a shell in the guest; Ctrl-] hangs it up");
    let copy = raw.clone();
    thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            drop(copy);
            _ = emulate_default_handler(signal);
        }
    });
    Ok(raw)
}
