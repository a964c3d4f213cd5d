//! The host's end of a published port.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

/// A loopback address whose port was free a moment ago.
pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").and_then(|socket| socket.local_addr()).expect("a free port")
}

/// A connection that fails rather than hangs.
#[track_caller]
pub fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).expect("relog listens");
    let limit = Some(Duration::from_secs(300));
    stream.set_read_timeout(limit).and(stream.set_write_timeout(limit)).expect("a valid limit");
    stream.set_nodelay(true).expect("a TCP socket");
    stream
}

/// Fetches `path` on a connection of its own, asserts success and returns the body.
#[track_caller]
pub fn http_get(address: SocketAddr, path: &str) -> String {
    let mut stream = connect(address);
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).expect("a request");
    let mut response = String::new();
    stream.read_to_string(&mut response).expect("a response");
    let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
    assert_eq!(head.split(' ').nth(1), Some("200"), "{path}: {response}");
    body.into()
}
