//! `--chaos` holds threads back, just before the accesses at which a race would show.
//!
//! A race needs one thread to stand still within a few instructions, for as long as another needs to
//! get there. Preemption at random instructions hardly ever does that. So the accesses of programs
//! with several threads are observed, and now and then a thread is *held* before one: it runs no user
//! code for some milliseconds, though its vCPU still takes interrupts. An access is the likelier to
//! be chosen the more it looks like a race, and the less often its word has been used.
//!
//! Holds only choose when logged switches and corrections of the clock happen, so a replay knows
//! nothing of them.

use fastrand::Rng;
use relog_cpu::gpr::RSP;
use relog_cpu::{
    Access, AccessKind, Accessor, Cpu, Exit, Frame, Observer, PhysAddr, Ram, Unobserved, Verdict,
};
use rustc_hash::FxHashMap;

use super::Machine;
use super::turns::TurnEnd;

/// The base-2 logarithms of the odds against a hold at an ordinary access. A seed picks one.
const ODDS_BITS: std::ops::Range<f32> = 3.0..7.0;
/// How much likelier a hold is at a suspicious access, and at a read of what nobody has written.
const SUSPICIOUS: f32 = 6.0;
const CONSTANT: f32 = 0.25;
/// The base-2 logarithms of the nanoseconds in a hold.
const LENGTH_BITS: std::ops::Range<f32> = 17.0..26.0;
/// A page goes unobserved after this many accesses, until the epoch ends after so many nanoseconds.
const ACCESSES_IN_EPOCH: u32 = 512;
const EPOCH: u64 = 20_000_000;
const MOST_WORDS: usize = 1 << 16;
/// Addresses this close to the stack pointer are taken for the thread's own.
const OWN_STACK: u64 = 16 << 10;
/// Holds may keep the whole machine waiting for this many nanoseconds, and a fifth of the time.
const FREE_WAITING: u64 = 100_000_000;
/// Others may only be spinning, so all holds that run their course get this many, and half the time.
const FREE_HOLDING: u64 = 1_000_000_000;

/// A thread, by its address space and its thread pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Thread(PhysAddr, u64);

impl Thread {
    pub(super) fn running(cpu: &Cpu) -> Option<Self> {
        let system = cpu.system();
        system.is_user().then(|| Self(system.page_tables(), cpu.registers().fs_base))
    }
}

struct Hold {
    thread: Thread,
    /// The host's time at which it ends, and its nanoseconds.
    end: u64,
    length: u64,
    /// Whether it lasts even while nothing else runs, so that sleepers can wake in it.
    is_patient: bool,
}

/// What has been seen of a word of memory.
struct Word {
    last: (Thread, AccessKind),
    uses: u32,
    is_written: bool,
    is_shared: bool,
}

/// The threads that have been seen in an address space.
#[derive(Clone, Copy, PartialEq)]
enum Threads {
    One(u64),
    Several,
}

pub(super) struct Holds {
    rng: Rng,
    chance: f32,
    held: Vec<Hold>,
    /// The host's time at the start, and the lengths of the patient holds since.
    began: u64,
    waited: u64,
    /// The lengths of the holds that have run their course.
    served: u64,
    spaces: FxHashMap<PhysAddr, Threads>,
    /// The thread whose accesses are observed, and its stack pointer.
    observed: Option<Thread>,
    stack: u64,
    /// The last thread that was, as long as the TLB hides nothing else from it.
    tlb_serves: Option<Thread>,
    /// Whether the page walker has set a bit in the present run.
    has_walked: bool,
    epoch_end: u64,
    pages: FxHashMap<Frame, u32>,
    words: FxHashMap<u64, Word>,
}

fn power_in(rng: &mut Rng, bits: std::ops::Range<f32>) -> f32 {
    (bits.start + rng.f32() * (bits.end - bits.start)).exp2()
}

impl Holds {
    pub(super) fn new(seed: u64, now: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            chance: power_in(&mut rng, ODDS_BITS).recip(),
            rng,
            held: Vec::new(),
            began: now,
            waited: 0,
            served: 0,
            spaces: FxHashMap::default(),
            observed: None,
            stack: 0,
            tlb_serves: None,
            has_walked: false,
            epoch_end: 0,
            pages: FxHashMap::default(),
            words: FxHashMap::default(),
        }
    }

    /// A number up to `2.pow(bits)`, as likely to have any length.
    pub(super) fn up_to(&mut self, bits: u32) -> u64 {
        power_in(&mut self.rng, 0.0..bits as f32) as u64
    }

    pub(super) fn has(&self, thread: Thread) -> bool {
        self.held.iter().any(|hold| hold.thread == thread)
    }

    /// Whether the running thread must stay in the translator.
    pub(super) fn is_observing(&self) -> bool {
        self.observed.is_some()
    }

    /// The host's time at which the next hold ends.
    pub(super) fn next_end(&self) -> u64 {
        self.held.iter().map(|hold| hold.end).min().unwrap_or(u64::MAX)
    }

    pub(super) fn expire(&mut self, now: u64) {
        let over = self.held.extract_if(.., |hold| hold.end <= now);
        self.served += over.map(|hold| hold.length).sum::<u64>();
    }

    /// Ends a hold because nothing else can run, and says whether there was one to end. It is mostly
    /// the latest, so that a thread that was held early stays so while the others get far.
    pub(super) fn release_one(&mut self) -> bool {
        let mut impatient = (0..self.held.len()).filter(|&index| !self.held[index].is_patient);
        let chosen = if self.rng.u8(..4) == 0 { impatient.next() } else { impatient.next_back() };
        chosen.map(|index| self.held.remove(index)).is_some()
    }

    /// Gets ready to observe the next run, if its thread has anyone to race with.
    pub(super) fn prepare(&mut self, cpu: &mut Cpu, now: u64, others_have_work: bool) {
        let running = Thread::running(cpu);
        self.observed = running.filter(|&thread| self.has_siblings(thread) || others_have_work);
        (self.stack, self.has_walked) = (cpu.registers().gpr[RSP], false);
        if now >= self.epoch_end {
            (self.epoch_end, self.tlb_serves) = (now + EPOCH, None);
            self.pages.clear();
            if self.words.len() > MOST_WORDS {
                self.words.clear();
            }
        }
        if running.is_some() && self.tlb_serves != self.observed {
            self.tlb_serves = self.observed;
            self.observed.iter().for_each(|_| cpu.memory_mut().flush_user_entries());
        }
    }

    /// A program has no thread pointer until its loader has set one.
    fn has_siblings(&mut self, Thread(space, pointer): Thread) -> bool {
        let seen = self.spaces.entry(space).or_insert(Threads::One(pointer));
        *seen = match *seen {
            Threads::One(known) if known == 0 || known == pointer => Threads::One(pointer),
            _ if pointer == 0 => Threads::One(0),
            _ => Threads::Several,
        };
        *seen == Threads::Several
    }

    fn begin(&mut self, thread: Thread, now: u64) {
        if self.has(thread) || self.served > FREE_HOLDING + (now - self.began) / 2 {
            return;
        }
        let length = power_in(&mut self.rng, LENGTH_BITS) as u64;
        let may_wait = self.waited + length < FREE_WAITING + (now - self.began) / 5;
        let is_patient = may_wait && self.has_siblings(thread) && self.rng.u8(..3) == 0;
        self.waited += if is_patient { length } else { 0 };
        // Any other ends as soon as it is of no use, so it can be long.
        let length = if is_patient || self.rng.bool() { length } else { 8 * length };
        self.held.push(Hold { thread, end: now + length, length, is_patient });
    }

    /// How much likelier than usual a hold is before this access.
    fn weigh(&mut self, thread: Thread, access: &Access) -> f32 {
        let (this, writes) = ((thread, access.kind), access.kind == AccessKind::Write);
        let fresh = Word { last: this, uses: 0, is_written: false, is_shared: false };
        let word = self.words.entry(access.phys.0 / 4).or_insert(fresh);
        let acts_on_check = writes && word.last == (thread, AccessKind::Read);
        word.is_shared |= word.last.0 != thread;
        word.is_written |= writes;
        (word.last, word.uses) = (this, word.uses.saturating_add(1));
        let weight = match (word.is_written, acts_on_check || word.is_shared) {
            (false, _) => CONSTANT,
            (true, false) => 1.0,
            (true, true) => SUSPICIOUS,
        };
        weight / (1 + word.uses / 4) as f32
    }
}

impl Observer for Holds {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        self.has_walked |= (access.accessor, access.kind) == (Accessor::Walker, AccessKind::Write);
        let is_data = access.accessor == Accessor::User && access.kind != AccessKind::Fetch;
        let Some(thread) = self.observed.filter(|_| is_data) else { return Verdict::Cache };
        let seen = self.pages.entry(access.phys.frame()).or_default();
        if *seen == ACCESSES_IN_EPOCH || access.virt.0.abs_diff(self.stack) < OWN_STACK {
            return Verdict::Cache;
        }
        *seen += 1;
        let chance = (self.chance * self.weigh(thread, access)).min(0.5);
        if self.rng.f32() < chance { Verdict::Stop } else { Verdict::Once }
    }
}

impl Machine {
    /// Holds the thread that the observer has stopped.
    #[cold]
    pub(super) fn hold_at_access(&mut self) {
        let now = self.now();
        let Some((holds, thread)) = self.holds.as_mut().zip(Thread::running(&self.vm.cpu)) else {
            return;
        };
        holds.begin(thread, now);
        // An attempt that has set a bit in a page table must be completed, since replay makes none.
        if holds.has_walked {
            let exit = self.vm.step(&mut Unobserved);
            debug_assert_ne!(exit, Exit::Stopped);
            self.handle(exit);
        }
    }

    /// Perhaps holds a thread that comes back from the kernel, where processes race with each other.
    pub(super) fn hold_at_return(&mut self) {
        let others_have_work = self.turns.end != TurnEnd::Open;
        let Some(holds) = self.holds.as_mut().filter(|_| others_have_work) else { return };
        if let Some(thread) =
            Thread::running(&self.vm.cpu).filter(|_| holds.rng.f32() < holds.chance)
        {
            holds.begin(thread, self.epoch.elapsed().as_nanos() as u64);
        }
    }
}
