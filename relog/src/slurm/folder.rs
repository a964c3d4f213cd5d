//! The files by which the verb, its driver and the tasks talk.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use relog_analysis::segments::Order;
use relog_recording::{decode, encoded};

/// The folder of one question.
pub struct Folder(pub PathBuf);

/// Keeps a second relog from working on the same question, and removing the folder.
pub struct Lock(#[expect(dead_code, reason = "closing it unlocks")] File);

impl Folder {
    /// The name of a task's output, as sbatch takes it.
    pub const LOG: &str = "%a.log";

    pub fn prepare(&self, order: &Order) -> io::Result<Lock> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let lock = File::create(self.0.join("lock"))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other("another relog is at work on the same question"));
        }
        self.write("order", &encoded(order))?;
        Ok(Lock(lock))
    }

    pub fn read_order(&self) -> io::Result<Order> {
        decode(&fs::read(self.0.join("order"))?).map_err(io::Error::other)
    }

    pub fn is_done(&self, task: usize) -> bool {
        self.0.join(format!("{task}.part")).exists()
    }

    pub fn write_part(&self, task: usize, part: &[u8]) -> io::Result<()> {
        self.write(&format!("{task}.part"), part)
    }

    pub fn read_part(&self, task: usize) -> io::Result<Vec<u8>> {
        fs::read(self.0.join(format!("{task}.part")))
    }

    /// Says that a node cannot replay the recording at all.
    pub fn write_refusal(&self, task: usize, node: &str, reason: &str) -> io::Result<()> {
        self.write(&format!("{task}.refused"), format!("{node} {reason}").as_bytes())
    }

    /// The node that has refused a task, and its reason.
    pub fn take_refusal(&self, task: usize) -> Option<(String, String)> {
        let path = self.0.join(format!("{task}.refused"));
        let refusal = fs::read_to_string(&path).ok()?;
        _ = fs::remove_file(path);
        refusal.split_once(' ').map(|(node, reason)| (node.into(), reason.into()))
    }

    /// The last line that a task, or Slurm about it, has printed.
    pub fn last_words(&self, task: usize) -> Option<String> {
        let log = fs::read(self.0.join(format!("{task}.log"))).ok()?;
        String::from_utf8_lossy(&log).lines().last().map(str::to_owned)
    }

    pub fn remove(&self) {
        _ = fs::remove_dir_all(&self.0);
    }

    /// A node may die at any time, so a file is whole before it has its name.
    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
        draft.write_all(bytes)?;
        draft.as_file().sync_data()?;
        draft.persist(self.0.join(name))?;
        Ok(())
    }
}
