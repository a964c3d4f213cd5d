//! The socket of `--control`, through which `relog exec` and `relog save` reach a running guest.
//!
//! ```text
//! relog exec <--socket--> server <--control port, whose input is logged--> init <--> the command
//! relog save ---socket--> server --> the client's file
//! ```
//!
//! A client begins with one byte, its [`Request`]. All that follows, in both directions, is
//! [`Message`]s, and the server's last is the `Exit`. A client never names a file of the host:
//! `save` opens its own output, and passes the descriptor with its request.

mod exec;
mod server;

use std::{
    fs::File,
    io::{self, BufReader, Bytes, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
};

use relog_guest_tools::exec::{Decoded, Decoder, Message};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

pub use server::Server;

use crate::error::{About, Error, Result};

/// What a client wants.
pub enum Request {
    Exec,
    /// The window, in this empty file.
    Save(File),
}

const EXEC: u8 = b'x';
const SAVE: u8 = b's';

/// Connects to a running relog, and makes a request.
pub fn connect(socket: &Path, request: &Request) -> Result<UnixStream> {
    let stream = match UnixStream::connect(socket) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            let socket = socket.display();
            return Err(Error::failure(format_args!(
                "{socket}: no relog listens there; start one with --control {socket}"
            )));
        }
        connected => connected.about(socket)?,
    };
    let (byte, files) = match request {
        Request::Exec => (EXEC, Vec::new()),
        Request::Save(file) => (SAVE, vec![file.as_fd()]),
    };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(&stream, &[IoSlice::new(&[byte])], &mut rights, SendFlags::NOSIGNAL).about(socket)?;
    Ok(stream)
}

fn read_request(stream: &UnixStream) -> Option<Request> {
    let (mut byte, mut space) = ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    recvmsg(stream, &mut [IoSliceMut::new(&mut byte)], &mut rights, RecvFlags::CMSG_CLOEXEC)
        .ok()?;
    match (byte, rights.drain().next()) {
        ([EXEC], _) => Some(Request::Exec),
        ([SAVE], Some(RecvAncillaryMessage::ScmRights(mut files))) => {
            files.next().map(|file| Request::Save(file.into()))
        }
        _ => None,
    }
}

/// Sends a message. A socket carries one session, so that needs no number.
pub fn send(mut stream: &UnixStream, message: &Message) -> io::Result<()> {
    stream.write_all(&message.encode(0))
}

/// The messages on a socket, up to its end or to whatever is not one.
pub struct Messages<'a> {
    bytes: Bytes<BufReader<&'a UnixStream>>,
    decoder: Decoder,
}

impl<'a> Messages<'a> {
    pub fn new(stream: &'a UnixStream) -> Self {
        Self { bytes: BufReader::new(stream).bytes(), decoder: Decoder::default() }
    }
}

impl Iterator for Messages<'_> {
    type Item = Message;

    fn next(&mut self) -> Option<Message> {
        let mut bytes = self.bytes.by_ref().map_while(io::Result::ok);
        match bytes.find_map(|byte| self.decoder.push(byte))? {
            Decoded::Message(_, message) => Some(message),
            Decoded::Malformed | Decoded::Loose(_) => None,
        }
    }
}
