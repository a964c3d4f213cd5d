//! The notes of a core file, laid out as Linux writes them on x86-64.

use object::elf::{
    NT_AUXV, NT_FILE, NT_FPREGSET, NT_PRPSINFO, NT_PRSTATUS, NT_SIGINFO, NT_X86_XSTATE,
};
use relog_cpu::bits::xstate;
use relog_cpu::{PAGE_SIZE, PhysAddr, Registers, System, XsaveArea, gpr};
use relog_introspect::abi::PTRACE_REGISTERS;
use relog_introspect::{Mapping, Process, Signal, Tid};
use relog_replay::Replay;

use relog_introspect::elf::add_note;

const FXSAVE_SIZE: usize = 512;
/// Where Linux says which components an xsave area has.
const XCR0_OFFSET: usize = 464;

/// The contents of the `PT_NOTE` segment. Debuggers start in the first thread, which is the one that
/// took the signal or else the one that is running.
pub fn notes(replay: &Replay, process: &Process, signal: Option<Signal>) -> Vec<u8> {
    let first =
        signal.map(|signal| signal.thread).or(replay.running().map(|running| running.thread));
    let mut threads: Vec<Tid> = process.threads.iter().copied().collect();
    threads.sort_by_key(|&thread| Some(thread) != first);

    let mut notes = Vec::new();
    add_note(&mut notes, "CORE", NT_PRPSINFO, &process_info(process));
    let auxv =
        process.program.auxv.iter().chain(&[(0, 0)]).flat_map(|&(kind, value)| [kind, value]);
    add_note(&mut notes, "CORE", NT_AUXV, &words(auxv));
    add_note(&mut notes, "CORE", NT_FILE, &mapped_files(process));
    for thread in threads {
        let Some(registers) = replay.registers(thread) else { continue };
        add_note(
            &mut notes,
            "CORE",
            NT_PRSTATUS,
            &thread_status(process, thread, registers, signal),
        );
        if let Some(signal) = signal.filter(|signal| signal.thread == thread) {
            add_note(&mut notes, "CORE", NT_SIGINFO, &signal_info(signal));
        }
        let mut area = bytemuck::bytes_of(&XsaveArea::new(registers)).to_vec();
        add_note(&mut notes, "CORE", NT_FPREGSET, &area[..FXSAVE_SIZE]);
        area[XCR0_OFFSET..][..8].copy_from_slice(&xstate::ALL.to_le_bytes());
        add_note(&mut notes, "LINUX", NT_X86_XSTATE, &area);
    }
    notes
}

/// A struct of zeros, but for these bytes at these offsets.
fn c_struct<const N: usize>(fields: &[(usize, &[u8])]) -> [u8; N] {
    let mut all = [0; N];
    for (offset, bytes) in fields {
        all[*offset..][..bytes.len()].copy_from_slice(bytes);
    }
    all
}

fn words(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn parent_pid(process: &Process) -> [u8; 4] {
    process.parent.map_or(0, |parent| parent.pid).to_le_bytes()
}

/// `struct elf_prpsinfo`. Debuggers print its text, so that is escaped.
fn process_info(process: &Process) -> [u8; 136] {
    let cut = |text: String, limit| text.bytes().take(limit).collect::<Vec<_>>();
    let command =
        process.program.argv.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
    let (name, command) = (cut(process.name.to_string(), 15), cut(command, 79));
    let pid = process.id.pid.to_le_bytes();
    c_struct(&[(1, b"R"), (24, &pid), (28, &parent_pid(process)), (40, &name), (56, &command)])
}

/// `struct elf_prstatus`, with a `struct user_regs_struct` inside.
fn thread_status(
    process: &Process,
    thread: Tid,
    registers: &Registers,
    signal: Option<Signal>,
) -> [u8; 336] {
    const NO_SYSTEM_CALL: u64 = u64::MAX;
    let System { cs, ss, .. } = System::user(PhysAddr(0));
    let Registers { rip, rflags, fs_base, gs_base, .. } = *registers;
    let general = PTRACE_REGISTERS.map(|i| registers.gpr[i]);
    let rest = [
        NO_SYSTEM_CALL,
        rip,
        cs.into(),
        rflags,
        registers.gpr[gpr::RSP],
        ss.into(),
        fs_base,
        gs_base,
    ];
    let (number, has_fpu) = ([signal.map_or(0, |signal| signal.number)], [1]);
    c_struct(&[
        (0, &number),
        (12, &number),
        (32, &thread.0.to_le_bytes()),
        (36, &parent_pid(process)),
        (112, &words(general.into_iter().chain(rest))),
        (328, &has_fpu),
    ])
}

/// `siginfo_t`.
fn signal_info(signal: Signal) -> [u8; 128] {
    let address = signal.address.unwrap_or(0).to_le_bytes();
    c_struct(&[(0, &[signal.number]), (8, &signal.code.to_le_bytes()), (16, &address)])
}

/// A count and the page size, each mapping's start, end and offset in pages, then their paths.
fn mapped_files(process: &Process) -> Vec<u8> {
    const PAGE: u64 = PAGE_SIZE as u64;
    let files: Vec<&Mapping> =
        process.mappings.values().filter(|mapping| mapping.is_file()).collect();
    let ranges =
        files.iter().flat_map(|file| [file.range.start, file.range.end, file.offset / PAGE]);
    let mut note = words([files.len() as u64, PAGE].into_iter().chain(ranges));
    note.extend(
        files.iter().flat_map(|file| file.path.0.iter().filter(|&&byte| byte != 0).chain(&[0])),
    );
    note
}
