//! What the host asks of init. Both sides compile this file.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::Duration,
};

/// Where init lies in the initramfs.
pub const INIT_PATH: &str = "/.relog/init";
/// Where the encoded [`Job`] lies in the initramfs.
pub const JOB_PATH: &str = "/.relog/job";
/// A tree in the initramfs that init copies over a root disk.
pub const COPIES_DIR: &str = "/.relog/copies";
/// Like [`COPIES_DIR`], but the root disk's own files win.
pub const LIBRARIES_DIR: &str = "/.relog/libraries";

/// What init writes to the control port before each run of a job that [repeats](Job::repeat).
pub const NEW_ROUND: &[u8] = b"round\n";
/// The status of the error that it reports for a run that takes too long.
pub const TIMED_OUT: u8 = 124;

/// Where the guest has a volume.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    /// The folder, which is made if it is missing.
    pub path: PathBuf,
    /// Whether the guest's kernel refuses writes, before the host would.
    pub read_only: bool,
}

impl Mount {
    /// The name that the machine gives the volume with this index.
    pub fn tag(index: usize) -> String {
        format!("volume{index}")
    }
}

/// The work of one boot.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Job {
    /// Kernel modules to load, in order.
    pub modules: Vec<PathBuf>,
    /// An ext4 block device that becomes the root.
    pub root: Option<PathBuf>,
    /// The volumes, in the order of their devices.
    pub volumes: Vec<Mount>,
    /// Whether the private network leads out, and so is the default route.
    pub gateway: bool,
    /// The command and its arguments; if empty, a shell runs on the console.
    pub command: Vec<OsString>,
    /// Changes to the command's environment, in order: `NAME=VALUE` sets, and `NAME` unsets.
    pub environment: Vec<OsString>,
    /// The command's working directory, which is made if it is missing.
    pub directory: Option<PathBuf>,
    /// `USER[:GROUP]`, whom the command runs as.
    pub user: Option<String>,
    /// The signal that the command gets in place of SIGTERM.
    pub stop_signal: Option<u8>,
    /// Runs the command until it fails, or takes longer than this.
    pub repeat: Option<Duration>,
    /// The rows and columns of the console, or zeros if they are unknown.
    pub window: [u16; 2],
}

impl Job {
    /// Encodes the job as the window and the stop signal, then records of a tag byte, a value and
    /// a NUL.
    pub fn encode(&self) -> Vec<u8> {
        let modules = self.modules.iter().map(|path| (b'm', path.as_os_str()));
        let root = self.root.iter().map(|path| (b'r', path.as_os_str()));
        let volumes = self
            .volumes
            .iter()
            .map(|volume| (if volume.read_only { b'v' } else { b'w' }, volume.path.as_os_str()));
        let gateway = self.gateway.then_some((b'g', OsStr::new("")));
        let command = self.command.iter().map(|word| (b'c', word.as_os_str()));
        let environment = self.environment.iter().map(|variable| (b'e', variable.as_os_str()));
        let directory = self.directory.iter().map(|path| (b'd', path.as_os_str()));
        let user = self.user.iter().map(|user| (b'u', OsStr::new(user)));
        let limit = self.repeat.map(|limit| limit.as_nanos().to_string());
        let repeat = limit.iter().map(|limit| (b'l', OsStr::new(limit)));
        let process = command.chain(environment).chain(directory).chain(user).chain(repeat);
        let mut bytes = self.window.map(u16::to_le_bytes).concat();
        bytes.push(self.stop_signal.unwrap_or(0));
        for (tag, value) in modules.chain(root).chain(volumes).chain(gateway).chain(process) {
            bytes.push(tag);
            bytes.extend(value.as_bytes());
            bytes.push(0);
        }
        bytes.push(b'.');
        bytes
    }

    /// The reverse of [`Job::encode`]; `None` if the bytes are cut short or are no job.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[a, b, c, d, signal], bytes) = bytes.split_first_chunk()?;
        let mut job = Self { window: [[a, b], [c, d]].map(u16::from_le_bytes), ..Self::default() };
        job.stop_signal = (signal != 0).then_some(signal);
        for record in bytes.strip_suffix(b".")?.split_inclusive(|&byte| byte == 0) {
            let (tag, value) = record.strip_suffix(b"\0")?.split_first()?;
            let value = OsStr::from_bytes(value);
            match tag {
                b'm' => job.modules.push(value.into()),
                b'r' => job.root = Some(value.into()),
                b'v' | b'w' => {
                    job.volumes.push(Mount { path: value.into(), read_only: *tag == b'v' })
                }
                b'g' => job.gateway = true,
                b'c' => job.command.push(value.into()),
                b'e' => job.environment.push(value.into()),
                b'd' => job.directory = Some(value.into()),
                b'u' => job.user = Some(value.to_str()?.into()),
                b'l' => job.repeat = Some(Duration::from_nanos(value.to_str()?.parse().ok()?)),
                _ => return None,
            }
        }
        Some(job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_argument_survives_and_a_cut_is_noticed() {
        let command = [&b"sh"[..], b"", b"a b\n.", b"\xff"].map(|w| OsStr::from_bytes(w).into());
        let job = Job {
            modules: vec!["/a.ko".into()],
            root: Some("/dev/vdb".into()),
            volumes: [true, false].map(|read_only| Mount { path: "/v".into(), read_only }).into(),
            gateway: true,
            command: command.into(),
            environment: vec!["A=b=c".into(), "HOME".into()],
            directory: Some("/srv".into()),
            user: Some("web:4".into()),
            stop_signal: Some(3),
            repeat: Some(Duration::from_millis(1500)),
            window: [50, 300],
        };
        let bytes = job.encode();
        assert_eq!(Job::decode(&bytes), Some(job));
        for length in 0..bytes.len() {
            assert_eq!(Job::decode(&bytes[..length]), None);
        }
    }
}
