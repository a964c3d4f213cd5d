//! Feeds standard input to the guest.

use std::os::fd::OwnedFd;

use relog_devices::{ConsolePort, Input};

use super::bell::Bell;
use super::inbox::Post;
use super::{Error, StdinTarget, Worker};

const CONSOLE_CHUNK: usize = 32 << 10;
const SERIAL_CHUNK: usize = 16;
const CONTROL_D: u8 = 4;

/// The thread that reads. It stops when this is dropped.
pub(super) struct StdinReader {
    stop: Bell,
    _thread: Worker,
}

impl StdinReader {
    pub fn start(stdin: OwnedFd, target: StdinTarget, post: Post) -> Result<Self, Error> {
        let stop = Bell::new()?;
        let bell = stop.clone();
        let thread = Worker::spawn("stdin", move || {
            let size = if target == StdinTarget::Serial { SERIAL_CHUNK } else { CONSOLE_CHUNK };
            let mut buffer = vec![0; size];
            // A terminal that was hung up gives an error, which is an end too.
            while let Ok(length @ 1..) = bell.read(&stdin, &mut buffer) {
                if !post.send(typed(target, buffer[..length].to_vec())) {
                    return;
                }
            }
            post.send(end_of_input(target));
        })?;
        Ok(Self { stop, _thread: thread })
    }
}

impl Drop for StdinReader {
    fn drop(&mut self) {
        self.stop.ring();
    }
}

fn typed(target: StdinTarget, bytes: Vec<u8>) -> Input {
    match target {
        StdinTarget::Command => Input::Console { port: ConsolePort::Stdin, bytes },
        StdinTarget::Console => Input::Console { port: ConsolePort::Terminal, bytes },
        StdinTarget::Serial => Input::Serial(bytes),
    }
}

/// A terminal's input has no end but the key for it.
pub(super) fn end_of_input(target: StdinTarget) -> Input {
    match target {
        StdinTarget::Command => Input::ConsoleClosed(ConsolePort::Stdin),
        StdinTarget::Console | StdinTarget::Serial => typed(target, vec![CONTROL_D]),
    }
}
