//! Relays between the clients of `relog exec` and the guest's init.
//!
//! The two ends keep each other to a few messages at a time. The guest is not trusted to: one that
//! sends more loses the session, and never holds up the vCPU's thread.

use std::{
    collections::HashMap,
    net::Shutdown,
    os::unix::net::UnixStream,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
};

use relog_guest_tools::exec::{Decoded, Decoder, LONGEST_LINE, Message};
use relog_vmm::host::{ControlPort, Host};

use super::{Messages, send};

/// Keeps init within its 1,024 descriptors.
const MOST_SESSIONS: usize = 64;
const MOST_WAITING_MESSAGES: usize = 16;

pub struct Sessions {
    port: ControlPort,
    last_number: AtomicU32,
    /// Where the messages of each session go.
    open: Mutex<HashMap<u32, SyncSender<Message>>>,
}

impl Sessions {
    pub fn attach(host: &mut Host) -> Arc<Self> {
        let port = host.control_port();
        let sessions = Arc::new(Self { port, last_number: 0.into(), open: Mutex::default() });
        let (listener, mut decoder) = (sessions.clone(), Decoder::default());
        host.listen_to_init(Box::new(move |bytes| {
            for decoded in bytes.iter().filter_map(|&byte| decoder.push(byte)) {
                if let Decoded::Message(number, message) = decoded {
                    listener.deliver(number, message);
                }
            }
        }));
        sessions
    }

    fn open(&self) -> MutexGuard<'_, HashMap<u32, SyncSender<Message>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn deliver(&self, number: u32, message: Message) {
        let mut open = self.open();
        if open.get(&number).is_some_and(|session| session.try_send(message).is_err()) {
            open.remove(&number);
        }
    }

    /// Relays one client's session, until the client is gone.
    pub fn relay(&self, stream: &UnixStream) -> Result<(), String> {
        let (number, replies) = self.begin()?;
        thread::scope(|scope| {
            scope.spawn(move || {
                _ = replies.iter().try_for_each(|message| send(stream, &message));
                _ = stream.shutdown(Shutdown::Both);
            });
            let lines = Messages::new(stream).map(|message| message.encode(number));
            for line in lines.take_while(|line| line.len() <= LONGEST_LINE) {
                self.port.send(line);
            }
            self.open().remove(&number);
        });
        self.port.send(Message::HangUp.encode(number));
        Ok(())
    }

    fn begin(&self) -> Result<(u32, Receiver<Message>), String> {
        let mut open = self.open();
        if open.len() == MOST_SESSIONS {
            return Err(format!(
                "{MOST_SESSIONS} commands are running already; wait for one to end"
            ));
        }
        let number = self.last_number.fetch_add(1, Ordering::Relaxed);
        let (sender, replies) = mpsc::sync_channel(MOST_WAITING_MESSAGES);
        open.insert(number, sender);
        Ok((number, replies))
    }
}
