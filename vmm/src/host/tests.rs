use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use relog_devices::{ConsoleOutput, DiskOperation, DiskRequest};

use super::*;

/// A host with a board that has no guest.
struct Rig {
    host: Host,
    board: Board,
    woken: Receiver<()>,
}

impl Rig {
    fn new(config: HostConfig) -> Self {
        let mut host = Host::open(config).unwrap();
        let (wake, woken) = channel();
        host.set_waker(Arc::new(move || _ = wake.send(())));
        Self { board: Board::new(&host.board_config()), host, woken }
    }

    /// Waits for an input that `wanted` accepts.
    fn expect<T>(&mut self, wanted: impl Fn(Input) -> Option<T>) -> T {
        loop {
            match self.host.poll(&self.board).map(&wanted) {
                Some(Some(found)) => return found,
                Some(None) => {}
                None => self.woken.recv_timeout(Duration::from_secs(60)).unwrap(),
            }
        }
    }

    fn disk(&mut self, operation: DiskOperation) -> Vec<u8> {
        self.host.submit(Output::Disk(DiskRequest { disk: 0, tag: 7, operation }));
        let done =
            self.expect(|input| if let Input::Disk(done) = input { Some(done) } else { None });
        assert!(done.ok && done.tag == 7);
        done.data
    }

    fn print(&mut self, port: ConsolePort, bytes: &[u8]) {
        let output = ConsoleOutput { port, bytes: bytes.into(), ranges: Vec::new() };
        self.host.submit(Output::Console(output));
    }
}

fn with_disk(path: &Path, mode: DiskMode) -> HostConfig {
    HostConfig { disks: vec![Disk { path: path.into(), mode }], ..HostConfig::new(0) }
}

fn image(contents: &[u8]) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(contents).unwrap();
    file
}

fn refusal(config: HostConfig) -> String {
    Host::open(config).err().expect("a refusal").to_string()
}

#[test]
fn writes_reach_the_image_unless_the_disk_is_scratch() {
    let changed = [[1; 512], [2; 512], [1; 512]].concat();
    for (mode, after) in [(DiskMode::Writable, &changed[..]), (DiskMode::Scratch, &[1; 1536])] {
        let file = image(&[1; 1536]);
        let mut rig = Rig::new(with_disk(file.path(), mode));
        rig.disk(DiskOperation::Write { offset: 512, data: vec![2; 512] });
        rig.disk(DiskOperation::Flush);
        assert_eq!(rig.disk(DiskOperation::Read { offset: 0, length: 1536 }), changed);
        assert_eq!(std::fs::read(file.path()).unwrap(), after);
    }
}

#[test]
fn only_readers_share_an_image() {
    let file = image(&[0; 512]);
    let reader = Host::open(with_disk(file.path(), DiskMode::ReadOnly)).unwrap();
    assert!(Host::open(with_disk(file.path(), DiskMode::Scratch)).is_ok());
    assert!(refusal(with_disk(file.path(), DiskMode::Writable)).contains("is in use"));
    drop(reader);
    let _writer = Host::open(with_disk(file.path(), DiskMode::Writable)).unwrap();
    assert!(refusal(with_disk(file.path(), DiskMode::ReadOnly)).contains("is in use"));
}

#[test]
fn a_folder_and_a_port_in_use_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    assert!(refusal(with_disk(folder.path(), DiskMode::ReadOnly)).contains("neither a file"));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = taken.local_addr().unwrap();
    let config =
        HostConfig { publish: vec![Publish { host, guest_port: 80 }], ..HostConfig::new(0) };
    assert!(refusal(config).contains(&format!("{host}: the port is in use")));
}

#[test]
fn credit_returns_only_once_the_output_is_read() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut rig = Rig::new(HostConfig { stdout: Box::new(writer), ..HostConfig::new(0) });
    assert_eq!(rig.host.poll(&rig.board), Some(Input::ConsoleClosed(ConsolePort::Stdin)));
    let mut bytes = vec![b'x'; 1 << 20];
    rig.print(ConsolePort::Stdout, &bytes);
    reader.read_exact(&mut bytes[..1000]).unwrap();
    assert_eq!(rig.host.poll(&rig.board), None);
    reader.read_exact(&mut bytes[1000..]).unwrap();
    assert_eq!(rig.expect(Some), Input::ConsoleCredit(1 << 20));

    drop(reader);
    rig.print(ConsolePort::Stdout, b"lost");
    assert_eq!(rig.expect(Some), Input::ConsoleClosed(ConsolePort::Stdout));
    rig.print(ConsolePort::Control, b"exit 141\n");
    assert_eq!(rig.host.finish().unwrap().ending, Some(Ending::Exited(141)));
}

#[test]
fn output_that_cannot_be_stored_is_a_failure() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let mut rig = Rig::new(HostConfig { stderr: Box::new(full), ..HostConfig::new(0) });
    rig.print(ConsolePort::Stderr, b"lost");
    assert!(matches!(rig.host.finish(), Err(Error::Output(_))));
}

#[test]
fn an_open_stdin_does_not_hold_up_the_end() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut rig = Rig::new(HostConfig { stdin: Some(reader.into()), ..HostConfig::new(0) });
    writer.write_all(b"typed").unwrap();
    assert_eq!(
        rig.expect(Some),
        Input::Console { port: ConsolePort::Stdin, bytes: b"typed".into() }
    );
    assert_eq!(rig.host.finish().unwrap().ending, None);
}

#[test]
fn text_piped_to_a_terminal_is_followed_by_its_end_key() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"ls\n").unwrap();
    drop(writer);
    let (stdin, stdin_target) = (Some(reader.into()), StdinTarget::Serial);
    let mut rig = Rig::new(HostConfig { stdin, stdin_target, ..HostConfig::new(0) });
    let inputs = [rig.expect(Some), rig.expect(Some)];
    assert_eq!(inputs, [Input::Serial(b"ls\n".into()), Input::Serial(vec![4])]);
}
