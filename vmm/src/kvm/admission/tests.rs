use relog_cpu::{Exit, PhysAddr, Profile, System, Unobserved, bits::pte};

use super::*;

/// The guest maps this many pages, each to the frame with its number. Page 0 is not used.
const PAGES: usize = 4;
const BOUNDARY: usize = 2 * PAGE_SIZE;
/// Where the guest is known to have been: in the page before the boundary, and in a far one.
const NEAR: usize = PAGE_SIZE + 1000;
const FAR: usize = 3 * PAGE_SIZE + 1000;
/// `mov rax, imm64`, which is quick to scan. A misreading of it soon falls into step.
const FILLER: &[u8; 10] = b"\x48\xb8\x90\x90\x90\x90\x90\x90\x90\x90";
/// An invalid byte and the start of a long instruction, which together defeat the guess.
const DATA: &[u8] = b"\x06\x48\xb8";
const POPF: &[u8] = b"\x9d";

const OFFENDERS: &[(&str, &[u8])] = &[
    ("cpuid", b"\x0f\xa2"),
    ("rdrand", b"\x48\x0f\xc7\xf0"),
    ("rdseed", b"\x0f\xc7\xf8"),
    ("rdpid", b"\xf3\x0f\xc7\xf8"),
    ("xgetbv", b"\x0f\x01\xd0"),
    ("rdpkru", b"\x0f\x01\xee"),
    ("rdfsbase", b"\xf3\x48\x0f\xae\xc0"),
    ("popf", POPF),
    ("fxsave", b"\x0f\xae\x07"),
    ("fxrstor", b"\x0f\xae\x0f"),
    ("xsave", b"\x48\x0f\xae\x27"),
    ("xrstor", b"\x0f\xae\x6c\x24\x40"),
    ("xsavec", b"\x0f\xc7\x64\x24\x40"),
    ("xsaveopt", b"\x0f\xae\x37"),
    ("fnstenv", b"\xd9\x37"),
    ("fnstenv, at its longest", b"\x2e\x2e\x2e\x2e\x2e\x64\x67\x41\xd9\xb4\x24\x00\x01\x00\x00"),
    ("fldenv", b"\xd9\x27"),
    ("fnsave", b"\xdd\x37"),
    ("frstor", b"\xdd\x27"),
    ("xbegin", b"\xc7\xf8\x00\x00\x00\x00"),
    ("vpgatherdd", b"\xc4\xe2\x6d\x90\x04\x8f"),
    ("lar", b"\x0f\x02\xc1"),
    ("lsl", b"\x0f\x03\x07"),
    ("verr", b"\x0f\x00\xe0"),
    ("verw", b"\x0f\x00\xe8"),
    ("lfs", b"\x0f\xb4\x07"),
    ("lgs", b"\x0f\xb5\x07"),
    ("lss", b"\x0f\xb2\x07"),
    ("sgdt", b"\x0f\x01\x07"),
    ("sidt", b"\x0f\x01\x0f"),
    ("sldt", b"\x0f\x00\xc0"),
    ("str", b"\x0f\x00\xc8"),
    ("smsw", b"\x0f\x01\xe0"),
    ("mov from ds", b"\x8c\xd8"),
    ("mov to ds", b"\x8e\xd8"),
    ("push fs", b"\x0f\xa0"),
    ("jmp far", b"\xff\x2f"),
    ("call far", b"\xff\x1f"),
    ("retf", b"\xcb"),
    ("iretq", b"\x48\xcf"),
    ("syscall with a prefix", b"\x48\x0f\x05"),
    ("pause with REX.B", b"\xf3\x41\x90"),
];

/// What comes just before the instruction under test. Each leads to it.
const NEIGHBOURS: &[(&str, &[u8])] = &[
    ("nothing", b""),
    ("a nop", b"\x90"),
    ("fld1, whose end looks like a call", b"\xd9\xe8"),
    ("a constant that looks like a long mov", b"\x48\xb8\x06\x06\x06\x06\x06\x06\x48\xb8"),
    ("a jump over data", b"\xeb\x03\x06\x48\xb8"),
    ("a long jump over data", b"\xe9\x03\x00\x00\x00\x06\x48\xb8"),
    ("a branch over a return", b"\x0f\x84\x04\x00\x00\x00\xc3\x06\x48\xb8"),
    ("a branch not taken", b"\x0f\x84\x06\x06\x48\xb8"),
    ("a call over data", b"\xe8\x03\x00\x00\x00\x06\x48\xb8"),
    ("a call that returns", b"\xe8\x06\x06\x48\xb8"),
    ("an indirect call that returns", b"\xff\x15\x06\x06\x48\xb8"),
];

struct Guest {
    cpu: Cpu,
    admission: Admission,
}

fn at(address: usize) -> CodeAddress {
    CodeAddress { space: 0, address: VirtAddr(address as u64) }
}

impl Guest {
    fn new() -> Self {
        let mut cpu = Cpu::new(Profile::host(), 1 << 20).unwrap();
        let table = |level: u64| (16 + level) * PAGE;
        let rights = pte::PRESENT | pte::USER | pte::WRITABLE;
        let upper = (0..3).map(|level| (table(level), table(level + 1)));
        let leaves = (1..PAGES as u64).map(|page| (table(3) + 8 * page, page * PAGE));
        for (entry, target) in upper.chain(leaves) {
            cpu.memory_mut().write(PhysAddr(entry), &(target | rights).to_le_bytes());
        }
        cpu.set_system(System::user(PhysAddr(table(0))));
        let mut guest = Self { cpu, admission: Admission::default() };
        guest.reset();
        guest
    }

    fn reset(&mut self) {
        self.admission = Admission::default();
        self.write(0, &FILLER.repeat(PAGES * PAGE_SIZE / FILLER.len()));
    }

    fn write(&mut self, address: usize, code: &[u8]) {
        for (address, range) in PhysAddr(address as u64).pieces(code.len()) {
            self.cpu.memory_mut().write(address, &code[range]);
        }
    }

    /// Writes a function in which `middle` lies at `address`, and returns its start.
    fn write_function(&mut self, address: usize, before: &[u8], middle: &[u8]) -> usize {
        const NOPS: &[u8] = &[0x90; 40];
        self.write(
            address - before.len() - NOPS.len(),
            &[NOPS, before, middle, b"\xc3", NOPS].concat(),
        );
        address - before.len() - 2
    }

    fn write_jump(&mut self, from: usize, to: usize) {
        self.write(from, b"\xe9");
        self.write(from + 1, &(to as i32 - from as i32 - 5).to_le_bytes());
    }

    fn admit(&mut self, page: usize) {
        let frame = Frame(page as u32);
        if !self.admission.has_scanned(frame) {
            self.admission.scan(&self.cpu, frame, None);
        }
        self.admission.admit(&self.cpu, at(page * PAGE_SIZE), frame);
    }

    fn visit(&mut self, address: usize) {
        self.admission.follow(&self.cpu, at(address));
    }

    fn may_run(&self, address: usize, length: usize) -> bool {
        [address, address + length - 1].into_iter().all(|byte| self.admission.is_admitted(at(byte)))
    }
}

/// Whether KVM may run `instruction` at `address` after `neighbour`, where a jump at `entry` leads
/// to them. Pages are admitted in `order`, and 0 there stands for the guest's visit to `entry`.
fn is_admitted(
    guest: &mut Guest,
    (address, neighbour, instruction): (usize, &[u8], &[u8]),
    (entry, order): (usize, &[usize]),
) -> bool {
    guest.reset();
    let start = guest.write_function(address, neighbour, instruction);
    guest.write(entry - 16, &[0x90; 32]);
    guest.write_jump(entry, start);
    for &page in order {
        if page == 0 { guest.visit(entry) } else { guest.admit(page) }
    }
    guest.may_run(address, instruction.len())
}

const ORDERS: [(usize, &[usize]); 4] =
    [(NEAR, &[1, 0, 2]), (NEAR, &[2, 1, 0]), (FAR, &[3, 0, 2, 1]), (FAR, &[1, 3, 0, 2])];

#[test]
fn no_offender_is_admitted_at_any_offset_round_a_boundary_after_any_neighbour() {
    let (guest, mut orders) = (&mut Guest::new(), fastrand::Rng::with_seed(1));
    for (name, offender) in OFFENDERS {
        for (neighbour_name, neighbour) in NEIGHBOURS {
            for address in BOUNDARY - offender.len() - 1..=BOUNDARY + neighbour.len() + 3 {
                let order = orders.choice(ORDERS).unwrap();
                assert!(
                    !is_admitted(guest, (address, neighbour, offender), order),
                    "{name} at {address:#x} after {neighbour_name}, in the order {order:?}"
                );
            }
        }
    }
}

#[test]
fn in_any_order_of_admission_only_the_offender_is_barred() {
    let guest = &mut Guest::new();
    for (name, neighbour) in NEIGHBOURS {
        for address in BOUNDARY - 6..=BOUNDARY + neighbour.len() + 3 {
            for order in ORDERS {
                let case = format!("at {address:#x} after {name}, in the order {order:?}");
                assert!(!is_admitted(guest, (address, neighbour, b"\xd9\x37"), order), "{case}");
                // `add rax, 0x37`, which is harmless from its first byte and from any other.
                assert!(
                    is_admitted(guest, (address, neighbour, b"\x48\x83\xc0\x37"), order),
                    "{case}"
                );
            }
        }
    }
    assert!(is_admitted(guest, (BOUNDARY - 99, b"", b"\xb8\x0f\xa2\x9d\x00"), ORDERS[0]));
}

#[test]
fn plain_code_that_nothing_leads_to_is_searched_across_the_boundary() {
    let guest = &mut Guest::new();
    for (name, offender) in OFFENDERS {
        for address in BOUNDARY - offender.len() - 1..=BOUNDARY + 3 {
            for order in [[1, 2], [2, 1]] {
                let code = (address, &b"\xd9\xe8"[..], *offender);
                assert!(!is_admitted(guest, code, (FAR, &order)), "{name} at {address:#x}");
            }
        }
    }
}

#[test]
fn a_table_among_code_is_not_code_until_the_translator_enters_it() {
    let mut guest = Guest::new();
    guest.write_function(NEAR, DATA, POPF);
    guest.admit(1);
    guest.admission.follow_translator(&guest.cpu);
    assert!(guest.may_run(NEAR, 1));

    guest.cpu.registers_mut().rip = NEAR as u64;
    assert!(matches!(guest.cpu.run(1000, &mut Unobserved), Exit::Trap(_)), "it has no stack");
    guest.admission.follow_translator(&guest.cpu);
    assert!(!guest.may_run(NEAR, 1));
    assert_eq!(guest.admission.take_withdrawn(), [at(PAGE_SIZE)]);
}

#[test]
fn a_rewritten_page_is_judged_by_the_branches_that_lead_to_it_now() {
    let mut guest = Guest::new();
    guest.write_function(NEAR, DATA, b"\x90");
    guest.write_function(FAR, b"", &[0x90; 5]);
    guest.write_jump(FAR, NEAR);
    [1, 3].into_iter().for_each(|page| guest.admit(page));
    guest.visit(FAR);
    assert!(guest.may_run(NEAR, 1));

    let rewrite = |guest: &mut Guest, address, code| {
        guest.admission.forget(PhysAddr(address as u64).frame());
        guest.write(address, code);
        guest.admit(address / PAGE_SIZE);
    };
    rewrite(&mut guest, NEAR, POPF);
    assert!(!guest.may_run(NEAR, 1));
    rewrite(&mut guest, FAR, b"\xc3\x90\x90\x90\x90");
    guest.visit(FAR);
    rewrite(&mut guest, NEAR, POPF);
    assert!(guest.may_run(NEAR, 1));
}

#[test]
fn a_start_seen_in_one_address_space_is_followed_in_the_others() {
    let mut guest = Guest::new();
    guest.write_function(NEAR, DATA, POPF);
    guest.write_function(FAR, b"", &[0x90; 5]);
    guest.write_jump(FAR, NEAR);
    [1, 3].into_iter().for_each(|page| guest.admit(page));
    let elsewhere = CodeAddress { space: 1, address: VirtAddr(0x7000_0000) };
    guest.admission.admit(&guest.cpu, elsewhere, Frame(3));
    assert!(guest.may_run(NEAR, 1));

    guest.admission.follow(&guest.cpu, elsewhere.plus((FAR % PAGE_SIZE) as u64));
    assert!(!guest.may_run(NEAR, 1));
}

#[test]
fn the_quick_answer_is_the_profiles() {
    let profile = Profile::host();
    for prefix in [&b""[..], b"\x48", b"\x41", b"\x66", b"\x67", b"\xf0", b"\xf2", b"\xf3"] {
        for escape in [&b""[..], b"\x0f"] {
            for opcode_and_operands in 0..=u16::MAX {
                let bytes = [prefix, escape, &opcode_and_operands.to_be_bytes(), &[0; 12]].concat();
                let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
                let expected = profile.differs_natively(&instruction);
                assert_eq!(is_offender(profile, &instruction), expected, "{bytes:x?}");
            }
        }
    }
}
