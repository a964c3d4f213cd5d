//! Connects a network card to an existing tap device.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use relog_devices::{Input, NetworkConfig};

use super::inbox::Post;
use super::wakeup::Wakeup;
use super::{Error, Link, Worker};

const ETHERNET_MTU: u16 = 1500;
const MAX_FRAME: usize = 64 << 10;
/// The first byte of an Ethernet address that no vendor assigned.
const LOCALLY_ADMINISTERED: u8 = 0x02;

/// The device and the thread that reads it, which stops when this is dropped.
pub(super) struct Tap {
    file: Arc<File>,
    mac: [u8; 6],
    stop: Wakeup,
    _thread: Worker,
}

impl Tap {
    pub fn attach(name: &str, network: u8, post: Post) -> Result<Self, Error> {
        // Attaching with privileges would create a missing device, which leads nowhere.
        let existing = CString::new(name).ok().filter(|name| exists(name));
        let existing = existing.ok_or_else(|| Error::NoTap(name.into()))?;
        let file =
            open(&existing).map_err(|cause| Error::AttachTap { name: name.into(), cause })?;
        let (file, stop) = (Arc::new(file), Wakeup::new()?);
        let (source, wakeup) = (file.clone(), stop.clone());
        let thread = Worker::spawn("tap", move || {
            let mut buffer = vec![0; MAX_FRAME];
            loop {
                match wakeup.read(&source, &mut buffer) {
                    Ok(0) => return,
                    Ok(length) => {
                        post.send(Input::Frame { network, bytes: buffer[..length].into() })
                    }
                    Err(cause) => return tracing::warn!("the tap device is gone: {cause}"),
                };
            }
        })?;
        Ok(Self { file, mac: mac(name), stop, _thread: thread })
    }
}

impl Link for Tap {
    fn config(&self) -> NetworkConfig {
        NetworkConfig { mac: self.mac, mtu: ETHERNET_MTU, skip_checksums: false }
    }

    fn send(&self, frame: Vec<u8>) {
        // A device that is down or congested loses frames, as a cable would.
        let _ = (&*self.file).write(&frame);
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.stop.signal();
    }
}

/// An address that is the same in every run, and differs between devices and between hosts.
fn mac(name: &str) -> [u8; 6] {
    let host = rustix::system::uname();
    let [_, _, _, a, b, c, d, e] =
        rustc_hash::FxBuildHasher.hash_one((host.nodename(), name)).to_le_bytes();
    [LOCALLY_ADMINISTERED, a, b, c, d, e]
}

fn exists(name: &CStr) -> bool {
    // SAFETY: `name` is a terminated string, which the call only reads.
    name.count_bytes() < libc::IFNAMSIZ && unsafe { libc::if_nametoindex(name.as_ptr()) } != 0
}

fn open(name: &CStr) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    // SAFETY: the request is plain data, for which all zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..name.count_bytes()].copy_from_slice(bytemuck::cast_slice(name.to_bytes()));
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}
