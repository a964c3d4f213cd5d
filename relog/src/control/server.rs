//! Listens on the control socket, and serves each client on a thread of its own.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::{
        fs::FileTypeExt,
        net::{UnixListener, UnixStream},
        process::CommandExt,
    },
    path::Path,
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
    time::Duration,
};

use relog_guest_tools::exec::Message;
use relog_vmm::{
    host::Host,
    log::{Saver, WindowEnd},
};
use rustix::{
    fs::{Mode, fchmod},
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt::socket_peercred},
    process::geteuid,
};

use super::{Request, exec::Sessions, read_request, send};
use crate::error::{About, Error, FAILURE, GUEST_VERB_FAILURE, Result};

const BACKLOG: i32 = 64;
/// How long to wait when a connection cannot be taken, as for lack of descriptors.
const RETRY: Duration = Duration::from_millis(100);

/// The control socket. Dropping this removes its file.
pub struct Server {
    remover: Child,
    listener: Arc<UnixListener>,
    /// Absent if the guest runs an init of its own.
    sessions: Option<Arc<Sessions>>,
}

impl Server {
    /// Makes the socket. Clients wait until it is [served](Self::serve).
    pub fn bind(path: &Path) -> Result<Self> {
        remove_if_stale(path)?;
        let listener = Arc::new(listen_privately(path).about(path)?);
        Ok(Self { remover: start_remover(path).about(path)?, listener, sessions: None })
    }

    /// Lets clients run commands through the init of this host's guest.
    pub fn attach(&mut self, host: &mut Host) {
        self.sessions = Some(Sessions::attach(host));
    }

    /// Serves clients until relog ends.
    pub fn serve(&self, saver: Option<Saver>) -> Result {
        let (listener, sessions) = (self.listener.clone(), self.sessions.clone());
        let accept = move || {
            for stream in listener.incoming() {
                let (sessions, saver) = (sessions.clone(), saver.clone());
                let spawned = stream.and_then(|stream| {
                    let serve = move || serve_client(&stream, sessions.as_deref(), saver.as_ref());
                    thread::Builder::new().name("client".into()).spawn(serve)
                });
                if let Err(error) = spawned {
                    tracing::warn!("cannot serve a client of --control: {error}");
                    thread::sleep(RETRY);
                }
            }
        };
        thread::Builder::new().name("control".into()).spawn(accept)?;
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This closes its input first.
        _ = self.remover.wait();
    }
}

/// Starts a process that removes the socket when its input ends, as it does however relog ends. The
/// sandbox could allow that only along with the removal of every file beside the socket.
fn start_remover(path: &Path) -> std::io::Result<Child> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", r#"read -r line; command -p rm -f -- "$0""#]).arg(path);
    // Ctrl-C must not reach it.
    shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

/// Removes a socket that a host's crash has left, and refuses to replace anything else.
fn remove_if_stale(path: &Path) -> Result {
    let Ok(file) = path.symlink_metadata() else { return Ok(()) };
    let refusal = |why| Error::usage(format_args!("{} {why}; choose another", path.display()));
    if !file.file_type().is_socket() {
        return Err(refusal("exists and is not a socket"));
    }
    match UnixStream::connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            fs::remove_file(path).about(path)
        }
        _ => Err(refusal("is a socket that is in use")),
    }
}

/// The file gets the mode of the socket, so there is no moment at which others could connect.
fn listen_privately(path: &Path) -> std::io::Result<UnixListener> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

fn serve_client(stream: &UnixStream, sessions: Option<&Sessions>, saver: Option<&Saver>) {
    let Some(request) = read_request(stream) else { return };
    // The file's mode keeps others out, unless someone has changed it.
    let is_owner = socket_peercred(stream).is_ok_and(|it| it.uid == geteuid() || it.uid.is_root());
    let (status, served) = match (request, sessions) {
        _ if !is_owner => (GUEST_VERB_FAILURE, Err("only its owner may use this socket".into())),
        (Request::Save(file), _) => (FAILURE, save(stream, saver, &file)),
        (Request::Exec, Some(sessions)) => (GUEST_VERB_FAILURE, sessions.relay(stream)),
        (Request::Exec, None) => {
            let problem = "the guest runs an init of its own, and only relog's can start commands";
            (GUEST_VERB_FAILURE, Err(problem.into()))
        }
    };
    if let Err(problem) = served {
        _ = send(stream, &Message::Exit(status, problem));
    }
}

fn save(
    stream: &UnixStream,
    saver: Option<&Saver>,
    file: &File,
) -> std::result::Result<(), String> {
    let saver = saver.ok_or("there is no window to save; record with --keep-last")?;
    saver.save(file, WindowEnd::Present).map_err(|error| error.to_string())?;
    _ = send(stream, &Message::Exit(0, String::new()));
    Ok(())
}
