//! Feeds standard input to the guest.

use std::os::fd::OwnedFd;

use relog_devices::{ConsolePort, Input};
use rustix::event::Timespec;

use super::inbox::Post;
use super::wakeup::Wakeup;
use super::{Error, StdinTarget, Worker};

const CONSOLE_CHUNK: usize = 32 << 10;
const SERIAL_CHUNK: usize = 16;
const CONTROL_D: u8 = 4;
const CONTROL_D_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// The thread that reads. It stops when this is dropped.
pub(super) struct StdinReader {
    stop: Wakeup,
    _thread: Worker,
}

impl StdinReader {
    pub fn start(stdin: OwnedFd, target: StdinTarget, post: Post) -> Result<Self, Error> {
        let stop = Wakeup::new()?;
        let wakeup = stop.clone();
        let thread = Worker::spawn("stdin", move || feed(&stdin, target, &post, &wakeup))?;
        Ok(Self { stop, _thread: thread })
    }
}

impl Drop for StdinReader {
    fn drop(&mut self) {
        self.stop.signal();
    }
}

fn feed(stdin: &OwnedFd, target: StdinTarget, post: &Post, stop: &Wakeup) {
    let size = if target == StdinTarget::Serial { SERIAL_CHUNK } else { CONSOLE_CHUNK };
    let mut buffer = vec![0; size];
    let mut was_empty = true;
    // A terminal that was hung up gives an error, which is an end too.
    while let Ok(length @ 1..) = stop.read(stdin, &mut buffer) {
        was_empty = false;
        if !post.send(typed(target, buffer[..length].to_vec())) {
            return;
        }
    }
    if target == StdinTarget::Command {
        post.send(Input::ConsoleClosed(ConsolePort::Stdin));
    } else if !was_empty {
        // A terminal's input has no end but a key, and a shell misses that key if it comes before
        // the prompt. A guest that was given no input at all is left alone.
        while !stop.is_signalled_within(CONTROL_D_INTERVAL)
            && post.send(typed(target, vec![CONTROL_D]))
        {}
    }
}

fn typed(target: StdinTarget, bytes: Vec<u8>) -> Input {
    match target {
        StdinTarget::Command => Input::Console { port: ConsolePort::Stdin, bytes },
        StdinTarget::Console => Input::Console { port: ConsolePort::Terminal, bytes },
        StdinTarget::Serial => Input::Serial(bytes),
    }
}
