//! Gives out segments to jobs, each of which is a thread of this process.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use relog_replay::{Result, STACK_BYTES};

use super::helper::Helper;
use super::{Analysis, Played, Work, plan};

/// A segment, and where its part goes. The merge waits for that until the sender is gone.
type Order<P> = (usize, mpsc::Sender<Played<P>>);

/// The orders that the jobs choose from.
struct Orders<P> {
    incoming: mpsc::Receiver<Order<P>>,
    free: BTreeMap<usize, mpsc::Sender<Played<P>>>,
    under_way: BTreeSet<usize>,
}

impl<P> Orders<P> {
    /// Notes that a job has left one segment for `next`, and so that the chain lacks those between.
    fn finish(&mut self, segment: usize, next: usize) {
        self.under_way.remove(&segment);
        self.free.extend(self.incoming.try_iter());
        self.free.retain(|free, _| !(segment..next).contains(free));
    }

    /// Waits for work for a job that stands at the segment `own`, unless there will be no more.
    fn take(&mut self, own: Option<usize>) -> Option<Order<P>> {
        if self.free.is_empty() {
            self.free.extend(self.incoming.recv());
        }
        self.free.extend(self.incoming.try_iter());
        let free: Vec<_> = self.free.keys().copied().collect();
        let segment = plan::choose(&free, &self.under_way, own)?;
        self.under_way.insert(segment);
        self.free.remove_entry(&segment)
    }
}

/// Gives `take` whatever parts the threads deliver, in order.
pub(super) fn play<A: Analysis>(
    work: Work<A>,
    segments: Range<usize>,
    jobs: usize,
    helpers: &[UnixStream],
    mut take: impl FnMut(Played<A::Part>) -> Result<()>,
) -> Result<()> {
    let is_given_up = &AtomicBool::new(false);
    thread::scope(|scope| {
        let (outgoing, incoming) = mpsc::channel();
        let mut ordered = segments.map(|segment| {
            let (sender, part) = mpsc::channel();
            _ = outgoing.send((segment, sender));
            part
        });
        let mut awaited: VecDeque<_> = ordered.by_ref().take(jobs * A::AHEAD).collect();

        // With the last thread go the orders, so nobody waits for one that will not be done.
        let orders = Orders { incoming, free: BTreeMap::new(), under_way: BTreeSet::new() };
        let mut lines = helpers.iter();
        for orders in std::iter::repeat_n(Arc::new(Mutex::new(orders)), jobs) {
            let helper = lines.next().and_then(|line| Helper::greet(line, work));
            let job = move || serve(work, helper, &orders, is_given_up);
            if let Err(error) =
                thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, job)
            {
                tracing::warn!("a job could not be started: {error}");
            }
        }

        while let Some(part) = awaited.pop_front() {
            let taken = part.into_iter().try_for_each(&mut take);
            taken.inspect_err(|_| is_given_up.store(true, Ordering::Relaxed))?;
            awaited.extend(ordered.next());
        }
        Ok(())
    })
}

/// One job.
fn serve<A: Analysis>(
    work: Work<A>,
    mut helper: Option<Helper>,
    orders: &Mutex<Orders<A::Part>>,
    is_given_up: &AtomicBool,
) -> Option<()> {
    let (mut cursor, mut order) = (None, orders.lock().ok()?.take(None)?);
    while !is_given_up.load(Ordering::Relaxed) {
        let (segment, part) = order;
        let helped = helper.as_ref().and_then(|helper| helper.play(work, segment).ok());
        helper = helper.filter(|_| helped.is_some());
        let next = match helped.map_or_else(|| work.carry_out(&mut cursor, segment), Ok) {
            Ok(outcome) => {
                outcome.played.into_iter().for_each(|played| _ = part.send(played));
                outcome.next.unwrap_or(usize::MAX)
            }
            Err(error) => {
                tracing::debug!("a segment is left to the merge: {error}");
                segment
            }
        };
        drop(part);
        let mut orders = orders.lock().ok()?;
        orders.finish(segment, next);
        order = orders.take(Some(next))?;
    }
    None
}
