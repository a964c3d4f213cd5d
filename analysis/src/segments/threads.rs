//! Plays runs of segments on the threads of this process.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use relog_replay::{Result, STACK_BYTES};

use super::{Analysis, Played, Work};

/// A run, and where its parts go.
type Order<P> = (Range<usize>, mpsc::Sender<Played<P>>);

/// Gives `take` whatever parts the threads deliver, in the order of the runs. At most two runs for
/// each job are under way or wait for their turn, which bounds the memory of their parts.
pub(super) fn play<A: Analysis>(
    work: Work<A>,
    runs: &[Range<usize>],
    jobs: usize,
    mut take: impl FnMut(Played<A::Part>) -> Result<()>,
) -> Result<()> {
    let is_given_up = &AtomicBool::new(false);
    thread::scope(|scope| {
        let (orders, queue) = mpsc::channel::<Order<A::Part>>();
        // With the last thread goes the queue, so nobody waits for an order that will not be done.
        for queue in std::iter::repeat_n(Arc::new(Mutex::new(queue)), jobs) {
            let next_order = move || queue.lock().ok()?.recv().ok();
            let serve = move || {
                while let Some(order) = next_order() {
                    if let Err(error) = carry_out(work, order, is_given_up) {
                        tracing::debug!("a run is left to the merge: {error}");
                    }
                }
            };
            if let Err(error) =
                thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, serve)
            {
                tracing::warn!("a job could not be started: {error}");
            }
        }

        let mut ordered = runs.iter().map(|run| {
            let (sender, parts) = mpsc::channel();
            _ = orders.send((run.clone(), sender));
            parts
        });
        let mut under_way: VecDeque<_> = ordered.by_ref().take(2 * jobs).collect();
        while let Some(parts) = under_way.pop_front() {
            let taken = parts.into_iter().try_for_each(&mut take);
            taken.inspect_err(|_| is_given_up.store(true, Ordering::Relaxed))?;
            under_way.extend(ordered.next());
        }
        Ok(())
    })
}

fn carry_out<A: Analysis>(
    work: Work<A>,
    (run, parts): Order<A::Part>,
    is_given_up: &AtomicBool,
) -> Result<()> {
    let is_wanted = || !is_given_up.load(Ordering::Relaxed);
    if !is_wanted() {
        return Ok(());
    }
    let mut cursor = work.seek(None, run.start)?;
    while is_wanted() && cursor.segment.is_some_and(|segment| run.contains(&segment)) {
        work.play(&mut cursor)?.into_iter().for_each(|played| _ = parts.send(played));
    }
    Ok(())
}
