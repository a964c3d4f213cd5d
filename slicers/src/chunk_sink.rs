//! Takes an excerpt's chunks to its file, perhaps by way of a thread that compresses them.

use std::fs::File;
use std::io;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use relog_recording::{Kind, Result, Summary, Writer};

/// How many chunks may wait for the thread.
const WAITING: usize = 4;

type Chunk = (Kind, u64, Vec<u8>);
type Thread = JoinHandle<Result<Writer<File>>>;

pub(crate) enum ChunkSink {
    Direct(Box<Writer<File>>),
    Threaded(Worker),
}

/// Nothing more is written once this has been dropped.
pub(crate) struct Worker(Option<(SyncSender<Chunk>, Thread)>);

impl ChunkSink {
    pub fn threaded(mut file: Writer<File>) -> Result<Self> {
        let (sender, chunks) = mpsc::sync_channel::<Chunk>(WAITING);
        let thread = thread::Builder::new().spawn(move || {
            for (kind, time, payload) in chunks {
                file.append(kind, time, &payload)?;
            }
            Ok(file)
        })?;
        Ok(Self::Threaded(Worker(Some((sender, thread)))))
    }

    /// An error may be that of an earlier chunk.
    pub fn append(&mut self, kind: Kind, time: u64, payload: Vec<u8>) -> Result<()> {
        match self {
            Self::Direct(file) => file.append(kind, time, &payload).map(drop),
            Self::Threaded(worker) => {
                let sent =
                    worker.0.as_ref().and_then(|(to, _)| to.send((kind, time, payload)).ok());
                sent.map_or_else(|| worker.stop().map(drop), Ok)
            }
        }
    }

    pub fn finish(self, summary: &Summary) -> Result<()> {
        let file = match self {
            Self::Direct(file) => *file,
            Self::Threaded(mut worker) => worker.stop()?,
        };
        file.finish(summary).map(drop)
    }
}

impl Worker {
    /// Waits for the chunks that have been sent.
    fn stop(&mut self) -> Result<Writer<File>> {
        let failed = || io::Error::other("an earlier write to the recording failed");
        let (sender, thread) = self.0.take().ok_or_else(failed)?;
        drop(sender);
        thread.join().map_err(|_| failed())?
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.stop();
    }
}
