//! A server for gdb's remote protocol.
//!
//! gdbstub parses the packets and calls the traits that [`Target`] has in the modules here. This
//! file moves packets between it and the client, and answers the few that it does not know.

mod connection;
mod files;
mod inspect;
mod monitor;
mod registers;
mod report;
mod resume;
mod signals;
mod target;
mod waiting;

use std::io;

use gdbstub::conn::Connection as _;
use gdbstub::stub::state_machine::GdbStubStateMachine as Machine;
use gdbstub::stub::{GdbStub, GdbStubError, MultiThreadStopReason};
use relog_introspect::Tid;

use crate::{Error, Files, Result, Session};
pub use connection::Connection;
use connection::{PACKET_SIZE, Packet};
use report::Report;
use target::Target;

/// Commands that prepare gdb for this server, to be run before it connects.
pub const GDB_COMMANDS: &str = include_str!("commands.gdb");

/// Reads a time that the user typed, as guest nanoseconds in a recording, or says why it cannot.
pub type ParseTime = fn(&str, &relog_recording::Reader) -> Result<u64, String>;

type Stub = Machine<'static, Target, Connection>;

/// Serves one client until it detaches.
pub fn serve(session: Session, files: Files, times: ParseTime, client: Connection) -> Result<()> {
    let mut server = Server { target: Target::new(session, files, times), acknowledges: true };
    let stub = GdbStub::builder(client).packet_buffer_size(PACKET_SIZE).build();
    let stub = stub.expect("the buffer is gdbstub's own");
    let mut stub = stub.run_state_machine(&mut server.target)?;
    loop {
        stub = match stub {
            Machine::Idle(mut idle) => {
                let packet = idle.borrow_conn().receive().map_err(Error::client)?;
                match server.answer(&packet) {
                    Some(answer) => {
                        server.send(idle.borrow_conn(), &answer).map_err(Error::client)?;
                        idle.into()
                    }
                    None => server.feed(idle.into(), &packet)?,
                }
            }
            Machine::Running(mut running) => {
                let Report { reason, exec } = server.target.run(running.borrow_conn())?;
                running.borrow_conn().muted = exec.is_some();
                let mut stub = running.report_stop(&mut server.target, reason)?;
                if let (Machine::Idle(idle), Some(exec)) = (&mut stub, exec) {
                    idle.borrow_conn().muted = false;
                    idle.borrow_conn().send(&exec).map_err(Error::client)?;
                }
                stub
            }
            // This one came too late: the replay has stopped by itself.
            Machine::CtrlCInterrupt(late) => {
                late.interrupt_handled(&mut server.target, None::<MultiThreadStopReason<u64>>)?
            }
            Machine::Disconnected(_) => return Ok(()),
        };
    }
}

struct Server {
    target: Target,
    /// Whether packets are still acknowledged.
    acknowledges: bool,
}

impl Server {
    /// Looks at a packet before gdbstub does, and returns the answer if it is to be ours.
    fn answer(&mut self, packet: &Packet) -> Option<String> {
        let body = packet.body()?;
        let number = |text: &str| u64::from_str_radix(text, 16).ok();
        let thread = |text: &str| {
            let id = number(text.rsplit('.').next()?)?.try_into().ok()?;
            Some(Tid(id)).filter(|_| id != 0)
        };
        if let Some(arguments) = body.strip_prefix("qGetTLSAddr:") {
            let address = match arguments.split(',').collect::<Vec<_>>()[..] {
                [id, offset, module] => (thread(id).zip(number(module)))
                    .and_then(|(thread, module)| self.target.tls_block(thread, module))
                    .and_then(|block| block.checked_add(number(offset)?)),
                _ => None,
            };
            return Some(address.map_or("E01".into(), |address| format!("{address:x}")));
        }
        if let Some((_, length)) = body.strip_prefix('m').and_then(|rest| rest.split_once(',')) {
            // gdbstub would go on answering for as long as it is asked to.
            return number(length).is_none_or(|it| it > PACKET_SIZE as u64).then(|| "E01".into());
        }
        if let Some(id) = body.strip_prefix("Hc") {
            self.target.choose_for_step_back(thread(id));
        }
        if let Some(features) = body.strip_prefix("qSupported:") {
            self.target.is_gdb = features.split(';').any(|it| it == "exec-events+");
        }
        self.acknowledges &= body != "QStartNoAckMode";
        None
    }

    fn send(&self, client: &mut Connection, answer: &str) -> io::Result<()> {
        if self.acknowledges {
            client.write(b'+')?;
        }
        client.send(answer)
    }

    fn feed(&mut self, stub: Stub, packet: &Packet) -> Result<Stub> {
        // gdbstub takes lldb's plain `c` to mean one thread, and it means all.
        let bytes = if packet.body() == Some("c") { b"$vCont;c#a8" } else { &packet.0[..] };
        bytes.iter().try_fold(stub, |stub, &byte| match stub {
            Machine::Idle(idle) => Ok(idle.incoming_data(&mut self.target, byte)?),
            other => Ok(other),
        })
    }
}

impl From<GdbStubError<Error, io::Error>> for Error {
    fn from(error: GdbStubError<Error, io::Error>) -> Self {
        let text = error.to_string();
        let cause = if error.is_target_error() {
            error.into_target_error()
        } else {
            error.into_connection_error().map(|(error, _)| Self::client(error))
        };
        cause.unwrap_or(Self::Protocol(text))
    }
}
