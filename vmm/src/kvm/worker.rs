//! A host thread that enters one sandbox, and does nothing else.
//!
//! The engine travels: it belongs to the thread for one trip, and to the main thread in between. So all
//! changes to its page tables are made while it stands still, by the thread that owns the processor.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use relog_cpu::{PhysAddr, Registers};

use super::sandbox::{Stop, failed};
use super::{Engine, Kicker};
use crate::Error;

/// Gets the main thread's attention.
pub(super) type Waker = Arc<dyn Fn() + Send + Sync>;

/// One entry into the sandbox.
pub(super) struct Trip {
    pub(super) engine: Box<Engine>,
    pub(super) registers: Box<Registers>,
    /// What [`Engine::aim`] gave.
    pub(super) tables: (PhysAddr, Vec<PhysAddr>),
    pub(super) until: Instant,
}

pub(super) struct Worker {
    /// Closing it ends the thread.
    trips: Option<mpsc::Sender<Trip>>,
    returns: mpsc::Receiver<(Trip, Result<Stop, Error>)>,
    is_recalled: Arc<AtomicBool>,
    kicker: Kicker,
    thread: Option<JoinHandle<()>>,
}

fn lost<E>(_: E) -> Error {
    failed("waiting for a worker")(io::Error::other("its thread has ended"))
}

impl Worker {
    /// Starts the thread for an engine, which it hands back. `wake` is called after each trip.
    pub(super) fn start(
        mut engine: Box<Engine>,
        wake: Waker,
    ) -> Result<(Self, Box<Engine>), Error> {
        let ((trips, orders), (report, returns)) = (mpsc::channel::<Trip>(), mpsc::channel());
        let (is_recalled, (hand_back, handed_back)) =
            (Arc::<AtomicBool>::default(), mpsc::channel());
        let recall = is_recalled.clone();
        let work = move || {
            _ = hand_back.send(engine.sandbox.move_here().map(|()| engine));
            for mut trip in orders {
                let stop = trip.make(&|| recall.load(SeqCst));
                _ = report.send((trip, stop));
                wake();
            }
        };
        let thread = thread::Builder::new().name("worker".into()).spawn(work);
        let thread = Some(thread.map_err(failed("starting a thread"))?);
        let engine = handed_back.recv().map_err(lost)??;
        let kicker = engine.kicker();
        Ok((Self { trips: Some(trips), returns, is_recalled, kicker, thread }, engine))
    }

    /// Begins a trip.
    ///
    /// # Safety
    ///
    /// The engine's claims must be enforced until the trip is back.
    pub(super) unsafe fn send(&self, trip: Trip) -> Result<(), Error> {
        self.is_recalled.store(false, SeqCst);
        self.trips.as_ref().ok_or(()).map_err(lost)?.send(trip).map_err(lost)
    }

    /// The trip, if it has ended.
    pub(super) fn poll(&self) -> Result<Option<(Trip, Stop)>, Error> {
        match self.returns.try_recv() {
            Ok((trip, stop)) => Ok(Some((trip, stop?))),
            Err(mpsc::TryRecvError::Empty) => Ok(None),
            Err(error) => Err(lost(error)),
        }
    }

    /// Ends the trip soon.
    pub(super) fn kick(&self) {
        self.is_recalled.store(true, SeqCst);
        self.kicker.kick();
    }

    /// Waits for its end.
    pub(super) fn wait(&self) -> Result<(Trip, Stop), Error> {
        let (trip, stop) = self.returns.recv().map_err(lost)?;
        Ok((trip, stop?))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kick();
        self.trips = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Trip {
    fn make(&mut self, is_recalled: &dyn Fn() -> bool) -> Result<Stop, Error> {
        let Self { engine, registers, tables: (root, stale), until } = self;
        engine.rewrite(stale, *root)?;
        engine.sandbox.load_vectors(registers)?;
        let mut stop = Stop::Kicked;
        // A kick may have been meant for an earlier trip.
        while matches!(stop, Stop::Kicked) && engine.sandbox.arm(*until, is_recalled)? {
            // SAFETY: the tables map only what the engine has claimed, and the caller of `send` keeps
            // everything else from conflicting with that.
            stop = engine.make_trip(|sandbox| unsafe { sandbox.run_beside(registers, *root) })?;
        }
        engine.sandbox.store_vectors(registers)?;
        Ok(stop)
    }
}
