//! Names an instant in a burst that KVM has run part of, where there is no count to name it by.

use relog_cpu::{
    Cpu, Exit, Frame, LandmarkFilter, Page, PhysAddr, Ram, Right, Unobserved, VirtAddr,
};

use relog_machine::Vm;
use relog_machine::event::{Landmark, Scope};

/// KVM may have stopped inside a `rep`, where replay never does, so the translator runs on a little.
const RUN_ON: u64 = 400;
const MOST_PAGES: usize = 8;
/// Few processors run more instructions than this in a nanosecond, and [`Landmark::reach`] allows for those.
const MOST_INSTRUCTIONS_A_NANOSECOND: u64 = 32;

/// The first pages that user code wrote, as they were before.
#[derive(Default)]
struct Written(Vec<(Frame, Page)>);

impl Written {
    /// Keeps the pages that the next instruction writes.
    fn look_ahead(&mut self, cpu: &mut Cpu) {
        for access in cpu.next_accesses().into_iter().filter(|access| access.writes) {
            let Some(frame) = cpu.translate(access.address).map(|it| it.phys.frame()) else {
                continue;
            };
            // The instruction will be stopped, and the page must not be read.
            if cpu.memory().is_barred(frame, Right::Write) {
                continue;
            }
            if self.0.len() < MOST_PAGES && self.0.iter().all(|(known, _)| *known != frame) {
                self.0.extend(cpu.ram().page(frame).map(|page| (frame, *page)));
            }
        }
    }
    /// Words that have changed, taking from each page in turn.
    fn changed_words(&self, ram: &Ram) -> Vec<PhysAddr> {
        let mut ranked = Vec::new();
        for (frame, before) in &self.0 {
            let words =
                (0..).step_by(8).map(|offset| frame.address() + offset).zip(before.as_chunks().0);
            let changed = words.filter(|&(at, old)| ram.word(at) != Some(u64::from_le_bytes(*old)));
            ranked.extend(changed.map(|(at, _)| at).enumerate().take(LandmarkFilter::MAX_HINTS));
        }
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.into_iter().map(|(_, at)| at).take(LandmarkFilter::MAX_HINTS).collect()
    }
}

/// Describes the present instant by its registers, which is enough if they have not been seen before.
pub(super) fn here(cpu: &Cpu) -> LandmarkFilter {
    aimed(LandmarkFilter { rip: VirtAddr(0), lanes: Vec::new(), words: Vec::new(), digest: 0 }, cpu)
}

/// The filter with the same hints that the present instant passes.
pub(super) fn aimed(mut filter: LandmarkFilter, cpu: &Cpu) -> LandmarkFilter {
    filter.rip = VirtAddr(cpu.registers().rip);
    filter.digest = filter.digest_of(cpu.registers(), cpu.ram());
    filter
}

/// Runs on to an instant that replay passes too, and describes it by what changed on the way. If
/// something happens first, that makes a tick and no landmark is needed.
pub(super) fn approach(vm: &mut Vm) -> Result<LandmarkFilter, Exit> {
    let lanes = |vm: &Vm| bytemuck::cast::<_, [u64; 64]>(vm.cpu.registers().ymm);
    let (before, mut written) = (lanes(vm), Written::default());
    for _ in 0..RUN_ON {
        written.look_ahead(&mut vm.cpu);
        match vm.run(vm.cpu.count() + 1, &mut Unobserved) {
            Exit::Limit | Exit::Pause => {}
            exit => return Err(exit),
        }
    }
    let (after, cpu) = (lanes(vm), &vm.cpu);
    let mut lanes: Vec<u8> =
        (0..64).filter(|&lane| before[usize::from(lane)] != after[usize::from(lane)]).collect();
    lanes.sort_by_key(|lane| lane % 4);
    lanes.truncate(LandmarkFilter::MAX_HINTS);
    Ok(aimed(LandmarkFilter { lanes, words: written.changed_words(cpu.ram()), ..here(cpu) }, cpu))
}

/// The landmark for the present instant, in a burst that has had `nanos` nanoseconds in KVM.
pub(super) fn landmark(vm: &mut Vm, filter: LandmarkFilter, scope: Scope, nanos: u64) -> Landmark {
    let most = vm.burst() + nanos * MOST_INSTRUCTIONS_A_NANOSECOND;
    let LandmarkFilter { rip, lanes, words, digest } = filter;
    let ceiling = (most + 1).next_power_of_two().ilog2() as u8;
    Landmark {
        rip: rip.0,
        flags: vm.cpu.arithmetic_flags(),
        words,
        lanes,
        digest,
        fingerprint: vm.fingerprint(&scope),
        scope,
        ceiling,
    }
}
