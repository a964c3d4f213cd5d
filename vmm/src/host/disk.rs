//! Serves a disk's requests on worker threads, so that slow I/O never stalls the vCPU.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use relog_devices::{DiskCompletion, DiskConfig, DiskOperation, DiskRequest, Input};

use super::image::Image;
use super::inbox::Post;
use super::{Disk, Error, Worker, next_job};

/// Enough that reads go on during a long flush.
const THREADS: usize = 4;

/// The threads of one disk. Dropping this waits for the requests that were submitted.
pub(super) struct DiskWorkers {
    image: Arc<Image>,
    /// The board bounds what is in flight. Dropped before the threads, which ends them.
    requests: Sender<DiskRequest>,
    threads: Vec<Worker>,
}

impl DiskWorkers {
    pub fn start(disk: &Disk, post: Post) -> Result<Self, Error> {
        let (requests, receiver) = channel();
        let receiver = Arc::new(Mutex::new(receiver));
        let mut workers =
            Self { image: Arc::new(Image::open(disk)?), requests, threads: Vec::new() };
        for _ in 0..THREADS {
            let (image, receiver, post) = (workers.image.clone(), receiver.clone(), post.clone());
            workers.threads.push(Worker::spawn("disk", move || {
                while let Some(request) = next_job(&receiver) {
                    post.send(Input::Disk(perform(&image, request)));
                }
            })?);
        }
        Ok(workers)
    }

    pub fn config(&self) -> DiskConfig {
        self.image.config
    }

    /// Starts a request. A read from the host's cache is answered at once, which costs less than
    /// waking a thread.
    pub fn submit(&self, request: DiskRequest) -> Option<DiskCompletion> {
        if let DiskOperation::Read { offset, length } = request.operation
            && let Some(data) = self.image.read_cached(offset, length)
        {
            return Some(completion(&request, Some(data)));
        }
        self.requests.send(request).err().map(|unsent| completion(&unsent.0, None))
    }
}

fn perform(image: &Image, request: DiskRequest) -> DiskCompletion {
    let result = match &request.operation {
        DiskOperation::Read { offset, length } => image.read(*offset, *length),
        DiskOperation::Write { offset, data } => image.write(*offset, data).map(|()| Vec::new()),
        DiskOperation::Flush => image.flush().map(|()| Vec::new()),
    };
    if let Err(cause) = &result {
        tracing::warn!("the guest gets an I/O error from {}: {cause}", image.path.display());
    }
    completion(&request, result.ok())
}

fn completion(request: &DiskRequest, data: Option<Vec<u8>>) -> DiskCompletion {
    let DiskRequest { disk, tag, .. } = *request;
    DiskCompletion { disk, tag, ok: data.is_some(), data: data.unwrap_or_default() }
}
