//! Sorts what the guest prints into streams, and works out how it ended.
//!
//! Init reports on the control port with one line, `exit STATUS` or `error STATUS MESSAGE`. The
//! kernel's messages, a panic among them, come on the serial port.

use relog_recording::mirror;
use relog_recording::wire::v1;

use crate::{ConsolePort, Output};

const PANIC_MARK: &str = "Kernel panic - not syncing: ";
const MAX_LINE: usize = 4096;
const KERNEL_TAIL: usize = 8192;

/// Where a piece of the guest's output belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// The command's standard output, or the interactive console.
    Stdout,
    /// The command's standard error.
    Stderr,
    /// The kernel's messages.
    Kernel,
}

/// How a guest ended. Its texts come from the guest, with control characters replaced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The command ended with this status; 128 plus the signal if one killed it.
    Exited(u8),
    /// Init could not start the command.
    Failed {
        /// The status to exit with.
        status: u8,
        /// Why.
        message: String,
    },
    /// The kernel panicked, for this reason.
    Panicked(String),
    /// The guest turned the machine off without reporting a status.
    PoweredOff,
    /// The guest asked for a reboot without reporting a status.
    Reset,
}

/// Follows the outputs of a board, live or replayed, in bounded memory.
#[derive(Clone, Debug, Default)]
pub struct Transcript {
    control_line: Vec<u8>,
    kernel_line: Vec<u8>,
    kernel_tail: Vec<u8>,
    ending: Option<Ending>,
}

impl Transcript {
    /// Takes note of `output`, and returns the bytes to print for it, if any.
    pub fn sort<'a>(&mut self, output: &'a Output) -> Option<(Stream, &'a [u8])> {
        match output {
            Output::Console(console) => return self.sort_console(console.port, &console.bytes),
            Output::Serial(byte) => {
                self.note_kernel_byte(*byte);
                return Some((Stream::Kernel, std::slice::from_ref(byte)));
            }
            Output::SerialTerminal(byte) => {
                self.note_kernel_byte(*byte);
                return Some((Stream::Stdout, std::slice::from_ref(byte)));
            }
            Output::PowerOff => self.end(Some(Ending::PoweredOff)),
            Output::Reset => self.end(Some(Ending::Reset)),
            Output::Disk(_)
            | Output::Volume(_)
            | Output::Frame { .. }
            | Output::EntropyRequest(_) => {}
        }
        None
    }

    /// Like [`sort`](Self::sort), for bytes written to a console port.
    fn sort_console<'a>(
        &mut self,
        port: ConsolePort,
        bytes: &'a [u8],
    ) -> Option<(Stream, &'a [u8])> {
        match port {
            ConsolePort::Terminal | ConsolePort::Stdout => Some((Stream::Stdout, bytes)),
            ConsolePort::Stderr => Some((Stream::Stderr, bytes)),
            ConsolePort::Stdin => None,
            ConsolePort::Control => {
                for &byte in bytes {
                    if let Some(line) = complete_line(&mut self.control_line, byte) {
                        self.end(parse_report(&line));
                    }
                }
                None
            }
        }
    }

    /// The first sign of an end. The machine may run on for a while after it, to shut down.
    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    /// The last few kilobytes of the kernel's messages, as it sent them.
    pub fn kernel_tail(&self) -> &[u8] {
        &self.kernel_tail[self.kernel_tail.len().saturating_sub(KERNEL_TAIL)..]
    }

    fn note_kernel_byte(&mut self, byte: u8) {
        if self.kernel_tail.len() == 2 * KERNEL_TAIL {
            self.kernel_tail.drain(..KERNEL_TAIL);
        }
        self.kernel_tail.push(byte);
        if let Some(line) = complete_line(&mut self.kernel_line, byte) {
            self.end(line.split_once(PANIC_MARK).map(|(_, why)| Ending::Panicked(why.into())));
        }
    }

    fn end(&mut self, ending: Option<Ending>) {
        self.ending = self.ending.take().or(ending);
    }
}

/// Adds `byte` to `line`, and returns the line as printable text if that completed it.
fn complete_line(line: &mut Vec<u8>, byte: u8) -> Option<String> {
    if byte != b'\n' {
        if line.len() < MAX_LINE {
            line.push(byte);
        }
        return None;
    }
    let text = String::from_utf8_lossy(line).trim_end().replace(char::is_control, "\u{fffd}");
    line.clear();
    Some(text)
}

fn parse_report(line: &str) -> Option<Ending> {
    match line.split_once(' ')? {
        ("exit", status) => Some(Ending::Exited(status.parse().ok()?)),
        ("error", rest) => {
            let (status, message) = rest.split_once(' ')?;
            Some(Ending::Failed { status: status.parse().ok()?, message: message.into() })
        }
        _ => None,
    }
}

mirror! {
    enum Stream = v1::Stream { Stdout, Stderr, Kernel }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_may_arrive_in_pieces_and_outranks_the_power_off() {
        let mut transcript = Transcript::default();
        assert_eq!(transcript.sort_console(ConsolePort::Control, b"exit 1"), None);
        assert_eq!(transcript.ending(), None);
        transcript.sort_console(ConsolePort::Control, b"37\n");
        transcript.sort(&Output::PowerOff);
        assert_eq!(transcript.ending(), Some(&Ending::Exited(137)));
    }

    #[test]
    fn a_failure_cannot_carry_terminal_escapes() {
        let mut transcript = Transcript::default();
        transcript.sort_console(ConsolePort::Control, b"exit 256\nerror 127 no \x1b[2Jsuch\n");
        let message = "no \u{fffd}[2Jsuch".into();
        assert_eq!(transcript.ending(), Some(&Ending::Failed { status: 127, message }));
    }

    #[test]
    fn a_panic_is_named_after_any_amount_of_chatter() {
        let mut transcript = Transcript::default();
        let text = "x".repeat(100_000) + "\r\n[ 1.5] Kernel panic - not syncing: No init\r\n";
        for byte in text.bytes() {
            assert_eq!(transcript.sort(&Output::Serial(byte)), Some((Stream::Kernel, &[byte][..])));
        }
        transcript.sort(&Output::Reset);
        assert_eq!(transcript.ending(), Some(&Ending::Panicked("No init".into())));
        assert_eq!(transcript.kernel_tail(), &text.as_bytes()[text.len() - KERNEL_TAIL..]);
    }
}
