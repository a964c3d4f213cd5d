//! Runs bursts of user code on other host threads, while the main thread goes on with other vCPUs.
//!
//! Each worker has a sandbox of its own, which claims the frames that it maps. A burst *departs* from
//! the processor's present state, and later *lands*, with the registers that it has come to. Between the
//! two its claims are enforced, so the burst and everything else have had no effect on each other.
//!
//! A page that another worker holds is taken from that one if it is idle. Otherwise the burst ends there.

use std::time::Instant;

use relog_cpu::{Borrower, Borrowers, Cpu, Frame, GuestRam, Registers, State, System, VirtAddr};

use super::sandbox::{Sandbox, Stop};
use super::shadow::{Fill, Shadow};
use super::worker::{Trip, Waker, Worker};
use super::{Engine, Left, Stay, Totals, undo_trap};
use crate::Error;

/// Why a burst came back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    /// As [`Left::Syscall`].
    Syscall,
    /// The next instruction makes an access that the sandbox could not, with this page fault's error
    /// code. The burst has never had the right to make it, so it has not had these registers before.
    FirstAccess(VirtAddr, u32),
    /// Anything else.
    Other,
}

/// A burst that is back, and whose claims are still enforced.
pub(crate) struct Landing {
    pub(crate) ending: Ending,
    /// Whether it ended at a page that others use too.
    pub(crate) is_disputed: bool,
    pub(crate) stay: Stay,
    registers: Box<Registers>,
    /// The exception that the sandbox raised.
    vector: Option<u8>,
}

impl Landing {
    /// Gives the processor the registers. It must be in the state from which the burst departed.
    pub(crate) fn adopt(&self, cpu: &mut Cpu) {
        cpu.registers_mut().clone_from(&self.registers);
        self.vector.into_iter().for_each(|vector| undo_trap(cpu, vector));
    }
}

/// A burst that has departed.
struct Burst {
    system: System,
    /// The engine's, before it.
    before: Totals,
    landing: Option<Landing>,
}

struct Member {
    worker: Worker,
    /// It is missing during a trip.
    engine: Option<Box<Engine>>,
    burst: Option<Burst>,
    /// The engine's entries when it was last seen.
    entries: u64,
}

/// The workers, each of which is named by the borrower that it is.
pub(crate) struct Workers {
    members: Vec<Member>,
    wake: Waker,
}

impl Workers {
    /// The first borrower is the main thread's engine.
    pub(crate) const MOST: usize = Borrower::MOST - 1;

    /// There are none yet. Each calls `wake` when it needs [`Self::tend`].
    pub(crate) fn new(wake: Waker) -> Self {
        Self { members: Vec::new(), wake }
    }

    /// Starts another.
    ///
    /// # Panics
    ///
    /// If there are [`Self::MOST`] already.
    pub(crate) fn add(&mut self, cpu: &Cpu) -> Result<Borrower, Error> {
        let borrower = Borrower::new(self.members.len() + 1).expect("there is room for a worker");
        let engine = Engine::with(Sandbox::new(cpu.ram())?, Shadow::for_worker(borrower));
        let (worker, engine) = Worker::start(Box::new(engine), self.wake.clone())?;
        self.members.push(Member { worker, engine: Some(engine), burst: None, entries: 0 });
        Ok(borrower)
    }

    fn member(&mut self, worker: Borrower) -> &mut Member {
        &mut self.members[worker.index() - 1]
    }

    /// The engine of a worker that has no burst.
    pub(crate) fn idle_engine(&mut self, worker: Borrower) -> Option<&mut Engine> {
        let Member { engine, burst, .. } = self.member(worker);
        engine.as_deref_mut().filter(|_| burst.is_none())
    }

    /// How often their sandboxes have been entered.
    pub(crate) fn entries(&self) -> u64 {
        self.members.iter().map(|member| member.entries).sum()
    }

    /// Brings the fingerprint up to date with what the bursts that have landed wrote.
    pub(crate) fn find_writes(&mut self, memory: &mut GuestRam) {
        for member in self.members.iter_mut().filter(|member| member.burst.is_none()) {
            member.engine.iter_mut().for_each(|engine| engine.find_writes(memory));
        }
    }

    /// Makes an idle worker forget all pages, and all disputes over them.
    pub(crate) fn clear(&mut self, worker: Borrower, memory: &mut GuestRam) {
        let Some(Engine { shadow, .. }) = self.idle_engine(worker) else { return };
        (0..GuestRam::SPACES).for_each(|space| shadow.drop_space(memory, space));
        shadow.holdings.iter_mut().for_each(|holdings| holdings.forget_disputes());
        shadow.settle_claims(memory);
    }

    /// Makes an idle worker give up a frame.
    pub(crate) fn take_from(&mut self, worker: Borrower, frame: Frame, memory: &mut GuestRam) {
        let Some(Engine { shadow, sandbox, .. }) = self.idle_engine(worker) else { return };
        shadow.revoke(&sandbox.monitor, memory);
        shadow.give_up(&sandbox.monitor, memory, frame);
        shadow.settle_claims(memory);
    }

    /// Fills once more if idle workers were all that stood in the way, after taking their frame.
    fn insist(
        &mut self,
        cpu: &mut Cpu,
        mut fill: impl FnMut(&mut Cpu) -> Result<Fill, Error>,
    ) -> Result<Fill, Error> {
        let first = fill(cpu)?;
        let Fill::Disputed(frame, rivals) = first else { return Ok(first) };
        if rivals.is_empty() || !(rivals & cpu.memory().enforced_claims()).is_empty() {
            return Ok(first);
        }
        rivals.iter().for_each(|rival| self.take_from(rival, frame, cpu.memory_mut()));
        fill(cpu)
    }

    /// Sends the processor's burst out to an idle worker until `until` at the latest, and says whether
    /// KVM may run its code. The worker must hold no other address space.
    pub(crate) fn depart(
        &mut self,
        worker: Borrower,
        cpu: &mut Cpu,
        until: Instant,
    ) -> Result<bool, Error> {
        let mut engine = self.member(worker).engine.take().expect("the worker is idle");
        if self.insist(cpu, |cpu| engine.prepare(cpu))? != Fill::Granted {
            self.member(worker).engine = Some(engine);
            return Ok(false);
        }
        let before = engine.totals;
        let tables = engine.aim(cpu)?;
        engine.shadow.settle_claims(cpu.memory_mut());
        cpu.memory_mut().enforce_claims(worker);
        let (member, registers) = (self.member(worker), Box::new(cpu.registers().clone()));
        member.burst = Some(Burst { system: cpu.system().clone(), before, landing: None });
        // SAFETY: the claims are relaxed only in `land`, once the trip is back.
        unsafe { member.worker.send(Trip { engine, registers, tables, until }) }?;
        Ok(true)
    }

    /// Serves the page faults of the bursts, and returns the workers whose bursts have ended.
    pub(crate) fn tend(&mut self, cpu: &mut Cpu) -> Result<Borrowers, Error> {
        let mut ended = Borrowers::NONE;
        for worker in cpu.memory().enforced_claims().iter() {
            let member = self.member(worker);
            if member.engine.is_none()
                && let Some((trip, stop)) = member.worker.poll()?
            {
                self.receive(worker, cpu, trip, stop)?;
            }
            ended.set(worker, self.member(worker).engine.is_some());
        }
        Ok(ended)
    }

    /// Makes a worker's burst end soon, without waiting for that.
    pub(crate) fn kick(&mut self, worker: Borrower) {
        let member = self.member(worker);
        if member.engine.is_none() {
            member.worker.kick();
        }
    }

    /// Ends a worker's burst if that has not ended by itself, and relaxes its claims. The caller must
    /// complete the burst before the processor does anything else that could conflict with it.
    pub(crate) fn land(&mut self, worker: Borrower, cpu: &mut Cpu) -> Result<Landing, Error> {
        self.kick(worker);
        let member = self.member(worker);
        if member.engine.is_none() {
            let (trip, stop) = member.worker.wait()?;
            // Nothing has looked at what a page fault asked for, so it says no more than a kick.
            let stop = if let Stop::PageFault(..) = stop { Stop::Kicked } else { stop };
            self.receive(worker, cpu, trip, stop)?;
        }
        cpu.memory_mut().relax_claims(worker);
        let landing = self.member(worker).burst.take().and_then(|burst| burst.landing);
        Ok(landing.expect("a burst whose engine is back has a landing"))
    }

    /// Sends the burst on if a page can be mapped for it, and otherwise notes its end.
    fn receive(
        &mut self,
        worker: Borrower,
        cpu: &mut Cpu,
        mut trip: Trip,
        stop: Stop,
    ) -> Result<(), Error> {
        let mut burst = self.member(worker).burst.take().expect("a trip belongs to a burst");
        let (mut ending, mut is_disputed, mut vector) = (Ending::Other, false, None);
        let left = match stop {
            Stop::Kicked => Left::Kicked,
            Stop::Syscall => {
                ending = Ending::Syscall;
                Left::Syscall
            }
            Stop::Exception(raised) => {
                vector = Some(raised);
                Left::Stuck
            }
            Stop::PageFault(address, error) => {
                let (registers, system) = ((*trip.registers).clone(), burst.system.clone());
                let fill = in_state(cpu, State { registers, system }, |cpu| {
                    let engine = &mut *trip.engine;
                    // The address space may have had to give up its number.
                    engine.make_room(cpu.memory_mut())?;
                    if engine.is_first_access(cpu, address, error) {
                        ending = Ending::FirstAccess(address, error);
                    }
                    let fill = self.insist(cpu, |cpu| Ok(engine.serve(cpu, address, error)))?;
                    if fill == Fill::Granted {
                        trip.tables = engine.aim(cpu)?;
                    }
                    Ok::<_, Error>(fill)
                })?;
                if fill == Fill::Granted {
                    let member = self.member(worker);
                    member.burst = Some(burst);
                    // SAFETY: the claims are still enforced.
                    return unsafe { member.worker.send(trip) };
                }
                is_disputed = matches!(fill, Fill::Disputed(..));
                Left::Stuck
            }
        };
        let Trip { engine, registers, .. } = trip;
        let stay = engine.totals.stay_since(burst.before, left);
        tracing::trace!(
            ?worker,
            ?stay,
            ?ending,
            is_disputed,
            rip = format_args!("{:#x}", registers.rip)
        );
        burst.landing = Some(Landing { ending, is_disputed, stay, registers, vector });
        let member = self.member(worker);
        (member.entries, member.engine, member.burst) =
            (engine.entries(), Some(engine), Some(burst));
        Ok(())
    }
}

impl Engine {
    /// Whether a worker's burst can have made the access of a page fault at no earlier instant.
    fn is_first_access(&self, cpu: &Cpu, address: VirtAddr, error: u32) -> bool {
        // A string instruction may stop within a page, where a replay never does.
        let is_whole = cpu.next_instruction().is_some_and(|it| !it.is_string_instruction());
        is_whole
            && self.shadow.lacks(&self.sandbox.monitor, cpu.memory().space(), address, error)
            && !self.shadow.holdings.as_ref().is_some_and(|holdings| holdings.has_narrowed())
    }
}

/// Does `work` with the processor in another state. The guest cannot tell.
fn in_state<T>(cpu: &mut Cpu, state: State, work: impl FnOnce(&mut Cpu) -> T) -> T {
    let own = cpu.state().clone();
    cpu.set_state(state);
    let result = work(cpu);
    cpu.set_state(own);
    result
}
