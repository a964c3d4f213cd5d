//! Taint by control: what a branch on tainted data decided is tainted until the paths meet.
//!
//! # The idea
//!
//! A program's branch on tainted data opens a *scope* in its thread, and all that the thread writes
//! in a scope gets the branch's label. The scope closes at the first instruction that every path
//! from the branch comes to, which is found by reading the function's code. Where there is none, or
//! the code does not show it, the scope closes when the function returns.
//!
//! Under [`Linkage::Index`] only a branch on a tally does, and only if its paths meet with no call on
//! the way. A compressor builds its table of codes by such branches, and the table shows which bytes its
//! input has. A wider scope would taint more counters, whose branches would open further scopes.
//!
//! The kernel's branches open no scope, as one in the scheduler would taint the whole machine.
//! Pushes and pops keep their own labels, so a call gives its caller's registers back as they were.
//!
//! # Invariants
//!
//! - Every user instruction of a thread with an open scope is stepped.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};
use relog_cpu::{Cpu, PhysAddr, VirtAddr, gpr};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Effect, Grade, Label, Linkage, Shadow};

/// The most instructions that are read to find where paths meet. Any beyond count as a return.
const MOST_READ: usize = 4096;
const LONGEST_INSTRUCTION: usize = 15;

/// A thread, by its address space and its thread pointer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Thread(PhysAddr, u64);

impl Thread {
    fn running(cpu: &Cpu) -> Option<Self> {
        let thread = Self(cpu.system().page_tables(), cpu.registers().fs_base);
        cpu.system().is_user().then_some(thread)
    }
}

struct Scope {
    /// Where the paths meet, if they do so before the function returns.
    meeting: Option<u64>,
    /// The stack pointer at the branch. Calls, recursive ones too, run below it.
    stack: u64,
    label: Label,
}

/// Where the paths from a branch meet.
#[derive(Clone, Copy)]
struct Meeting {
    at: u64,
    is_past_a_call: bool,
}

/// The open scopes.
#[derive(Default)]
pub(crate) struct Control {
    /// No list is empty.
    scopes: FxHashMap<Thread, Vec<Scope>>,
    /// By the branch's physical address, its virtual address and its target.
    meetings: FxHashMap<(Option<PhysAddr>, u64, u64), Option<Meeting>>,
}

impl Control {
    /// Whether the next instruction runs in a scope.
    #[inline]
    pub fn is_open(&self, cpu: &Cpu) -> bool {
        !self.scopes.is_empty() && self.running(cpu).is_some()
    }

    fn running(&self, cpu: &Cpu) -> Option<&Vec<Scope>> {
        self.scopes.get(&Thread::running(cpu)?)
    }

    /// The label of the scopes that the next instruction runs in.
    pub fn label(&self, cpu: &Cpu, shadow: &Shadow) -> Label {
        let scopes = self.running(cpu).into_iter().flatten();
        scopes.fold(Label::CLEAN, |all, scope| shadow.join(all, scope.label))
    }

    pub fn labels_mut(&mut self) -> impl Iterator<Item = &mut Label> {
        self.scopes.values_mut().flatten().map(|scope| &mut scope.label)
    }

    /// Opens and closes scopes for an instruction that has just run, before its labels are moved.
    pub fn follow(&mut self, effect: &Effect, cpu: &Cpu, shadow: &Shadow, linkage: Linkage) {
        let Some(instruction) = &effect.instruction else { return };
        // The kernel's return to a program is none of the program's instructions.
        let is_programs = !VirtAddr(instruction.ip()).is_high();
        let Some(thread) = Thread::running(cpu).filter(|_| is_programs) else { return };
        let (rip, stack) = (cpu.registers().rip, cpu.registers().gpr[gpr::RSP]);
        if let Some(opened) = self.opened_by(instruction, effect, cpu, shadow, linkage) {
            let scopes = self.scopes.entry(thread).or_default();
            let place = (opened.meeting, opened.stack);
            match scopes.iter_mut().find(|scope| (scope.meeting, scope.stack) == place) {
                Some(same) => same.label = shadow.join(same.label, opened.label),
                None => scopes.push(opened),
            }
        }
        let Some(scopes) = self.scopes.get_mut(&thread) else { return };
        let returns = instruction.flow_control() == FlowControl::Return;
        scopes.retain(|scope| {
            let has_met = scope.meeting == Some(rip) && stack >= scope.stack;
            !(has_met || returns && stack > scope.stack)
        });
        if scopes.is_empty() {
            self.scopes.remove(&thread);
        }
    }

    fn opened_by(
        &mut self,
        branch: &Instruction,
        effect: &Effect,
        cpu: &Cpu,
        shadow: &Shadow,
        linkage: Linkage,
    ) -> Option<Scope> {
        use FlowControl::{ConditionalBranch, IndirectBranch, IndirectCall};
        if !matches!(branch.flow_control(), ConditionalBranch | IndirectBranch | IndirectCall) {
            return None;
        }
        let read = effect.sources().iter().map(|source| shadow.join_all(source.from));
        let follows_all = linkage == Linkage::Control;
        let decides = |label: &Label| if follows_all { label.spreads() } else { label.is_tally() };
        let label = read.filter(decides).reduce(|all, it| shadow.join(all, it))?;
        let meeting = match branch.flow_control() {
            IndirectCall => Some(Meeting { at: branch.next_ip(), is_past_a_call: true }),
            IndirectBranch => None,
            _ => {
                let phys = cpu.translate(VirtAddr(branch.ip())).map(|page| page.phys);
                let key = (phys, branch.ip(), branch.near_branch_target());
                *self.meetings.entry(key).or_insert_with(|| Paths::read(cpu, branch.ip()).meeting())
            }
        };
        let pushed = i64::from(branch.stack_pointer_increment());
        let stack = cpu.registers().gpr[gpr::RSP].wrapping_add_signed(-pushed);
        let label = label.with_grade(Grade::Derived);
        let is_narrow = meeting.is_some_and(|meeting| !meeting.is_past_a_call);
        (follows_all || is_narrow).then_some(Scope {
            meeting: meeting.map(|it| it.at),
            stack,
            label,
        })
    }
}

/// An instruction, or all that lies outside the function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Node {
    At(u64),
    Exit,
}

/// The instructions that a function can run after a branch.
struct Paths {
    branch: Node,
    successors: FxHashMap<Node, Vec<Node>>,
    calls: FxHashSet<Node>,
}

impl Paths {
    fn read(cpu: &Cpu, branch: u64) -> Self {
        let mut successors = FxHashMap::from_iter([(Node::Exit, Vec::new())]);
        let mut queue = std::collections::VecDeque::from([Node::At(branch)]);
        let mut calls = FxHashSet::default();
        while let Some(node) = queue.pop_front() {
            let (Node::At(at), false) = (node, successors.contains_key(&node)) else { continue };
            let instruction = instruction_at(cpu, at);
            if matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
                calls.insert(node);
            }
            let next = if successors.len() < MOST_READ {
                successors_of(&instruction)
            } else {
                vec![Node::Exit]
            };
            queue.extend(&next);
            successors.insert(node, next);
        }
        Self { branch: Node::At(branch), successors, calls }
    }

    /// Some path from the branch out of the function or, in an endless loop, back to the branch.
    fn any_path(&self) -> Vec<Node> {
        let mut came_from = FxHashMap::default();
        let mut pending = vec![self.branch];
        while let Some(node) = pending.pop() {
            for &next in &self.successors[&node] {
                came_from.entry(next).or_insert_with(|| {
                    pending.push(next);
                    node
                });
            }
        }
        let mut path =
            vec![if came_from.contains_key(&Node::Exit) { Node::Exit } else { self.branch }];
        while let Some(&before) = path.last().and_then(|last| came_from.get(last)) {
            path.push(before);
            if before == self.branch {
                break;
            }
        }
        path.reverse();
        path
    }

    /// The first instruction of one path that no other path goes around.
    fn meeting(&self) -> Option<Meeting> {
        let path = self.any_path();
        let places: FxHashMap<Node, usize> = path.iter().copied().zip(0..).collect();
        let (mut furthest, mut seen) = (0, FxHashSet::default());
        for (place, &node) in path.iter().enumerate() {
            if let (Node::At(at), true) = (node, place > 0 && furthest == place) {
                let is_past_a_call =
                    path[..place].iter().chain(&seen).any(|it| self.calls.contains(it));
                return Some(Meeting { at, is_past_a_call });
            }
            let mut pending = self.successors[&node].clone();
            while let Some(next) = pending.pop() {
                match places.get(&next) {
                    Some(&rejoined) => furthest = furthest.max(rejoined),
                    None if seen.insert(next) => pending.extend(&self.successors[&next]),
                    None => {}
                }
            }
        }
        None
    }
}

fn instruction_at(cpu: &Cpu, at: u64) -> Instruction {
    let mut bytes = [0; LONGEST_INSTRUCTION];
    let pieces = VirtAddr(at).pieces(LONGEST_INSTRUCTION);
    let mapped = pieces
        .map_while(|(at, part)| cpu.read_virtual(at, &mut bytes[part.clone()]).map(|()| part.end));
    let length = mapped.last().unwrap_or(0);
    Decoder::with_ip(64, &bytes[..length], at, DecoderOptions::NONE).decode()
}

fn successors_of(instruction: &Instruction) -> Vec<Node> {
    let (next, target) =
        (Node::At(instruction.next_ip()), Node::At(instruction.near_branch_target()));
    match instruction.flow_control() {
        FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => vec![next],
        FlowControl::ConditionalBranch => vec![next, target],
        FlowControl::UnconditionalBranch => vec![target],
        _ => vec![Node::Exit],
    }
}
