//! A server for gdb's remote protocol.
//!
//! gdbstub parses the packets and calls the traits that [`Target`] has in the modules here. This
//! file moves packets between it and the client, and `packets` answers the few that it does not know.

mod condition;
mod connection;
mod files;
mod inspect;
mod monitor;
mod origin;
mod packets;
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
                match idle.borrow_conn().receive() {
                    Ok(packet) => server.handle(idle.into(), &packet)?,
                    // That is how gdb ends a session in which it has run the program.
                    Err(_) if server.target.is_killed => return Ok(()),
                    Err(error) => return Err(Error::client(error)),
                }
            }
            Machine::Running(mut running) => {
                let Report { reason, packet } = server.target.run(running.borrow_conn())?;
                packet.iter().for_each(|_| running.borrow_conn().hold());
                let mut stub = running.report_stop(&mut server.target, reason)?;
                if let Some((client, packet)) = connection(&mut stub).zip(packet) {
                    client.take_held();
                    client.send(&packet).map_err(Error::client)?;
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

/// The client of a stub that waits for a packet.
fn connection(stub: &mut Stub) -> Option<&mut Connection> {
    match stub {
        Machine::Idle(idle) => Some(idle.borrow_conn()),
        _ => None,
    }
}

struct Server {
    target: Target,
    /// Whether packets are still acknowledged.
    acknowledges: bool,
}

impl Server {
    /// Answers a packet, or has gdbstub do so.
    fn handle(&mut self, mut stub: Stub, packet: &Packet) -> Result<Stub> {
        let body = packet.body().unwrap_or_default();
        self.acknowledges &= body != "QStartNoAckMode";
        let mut answer = self.target.answer(body)?;
        if body.starts_with("qSupported") {
            connection(&mut stub).into_iter().for_each(Connection::hold);
            stub = self.feed(stub, packet)?;
            answer = connection(&mut stub).map(|client| client.take_held() + packets::FEATURES);
        }
        match answer.zip(connection(&mut stub)) {
            Some((answer, client)) => self.send(client, &answer).map_err(Error::client)?,
            None => return self.feed(stub, packet),
        }
        Ok(stub)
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
