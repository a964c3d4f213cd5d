//! Carries inputs from the I/O threads to the vCPU's thread.
//!
//! Each source has a bounded lane of its own, so an input that the board has no room for holds up
//! only its source, and holds it up all the way back to the pipe or socket.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};

use relog_devices::{Board, Input};

const LANE_CAPACITY: usize = 256;

#[derive(Default)]
struct Signal {
    /// Whether anything was posted since the lanes were last found empty.
    posted: AtomicBool,
    waker: Mutex<Option<Arc<dyn Fn() + Send + Sync>>>,
}

/// The sending end of a lane.
#[derive(Clone)]
pub(super) struct Post {
    sender: SyncSender<Input>,
    signal: Arc<Signal>,
}

impl Post {
    /// Posts `input`, waiting while the lane is full. Returns false once the guest is gone.
    pub fn send(&self, input: Input) -> bool {
        if self.sender.send(input).is_err() {
            return false;
        }
        if !self.signal.posted.swap(true, Ordering::AcqRel)
            && let Some(wake) = &*self.signal.waker.lock().unwrap_or_else(PoisonError::into_inner)
        {
            wake();
        }
        true
    }
}

struct Lane {
    receiver: Receiver<Input>,
    /// An input that the board had no room for.
    held: Option<Input>,
}

#[derive(Default)]
pub(super) struct Inbox {
    signal: Arc<Signal>,
    /// Inputs made on the vCPU's thread, for which there is always room.
    local: VecDeque<Input>,
    lanes: Vec<Lane>,
    /// Whether there may be inputs apart from those that `signal` announces.
    unfinished: bool,
}

impl Inbox {
    pub fn lane(&mut self) -> Post {
        self.lane_of(LANE_CAPACITY)
    }

    /// A lane for a source that should run as little ahead of the guest as possible.
    pub fn narrow_lane(&mut self) -> Post {
        self.lane_of(1)
    }

    fn lane_of(&mut self, capacity: usize) -> Post {
        let (sender, receiver) = sync_channel(capacity);
        self.lanes.push(Lane { receiver, held: None });
        Post { sender, signal: self.signal.clone() }
    }

    pub fn set_waker(&mut self, waker: Arc<dyn Fn() + Send + Sync>) {
        *self.signal.waker.lock().unwrap_or_else(PoisonError::into_inner) = Some(waker);
    }

    pub fn push(&mut self, input: Input) {
        self.local.push_back(input);
        self.unfinished = true;
    }

    #[inline]
    pub fn poll(&mut self, board: &Board) -> Option<Input> {
        if self.unfinished || self.signal.posted.load(Ordering::Relaxed) {
            self.search(board)
        } else {
            None
        }
    }

    fn search(&mut self, board: &Board) -> Option<Input> {
        self.signal.posted.swap(false, Ordering::AcqRel);
        let input = self.local.pop_front().or_else(|| {
            self.lanes.iter_mut().find_map(|lane| {
                lane.held = lane.held.take().or_else(|| lane.receiver.try_recv().ok());
                lane.held.take_if(|input| board.has_room_for(input))
            })
        });
        self.unfinished = input.is_some() || self.lanes.iter().any(|lane| lane.held.is_some());
        input
    }
}
