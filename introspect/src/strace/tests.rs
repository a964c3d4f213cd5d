use relog_cpu::gpr::*;
use syscalls::x86_64::Sysno;

use super::*;
use crate::SpaceId;

const WHO: RunningThread =
    RunningThread { process: ProcessId { pid: 7, birth: 0 }, thread: Tid(7), space: SpaceId(1) };
/// Where the test's memory is.
const DATA: u64 = 0x1000;
const CODE: u64 = 0x40_0000;

fn memory(bytes: &[u8]) -> impl Fn(VirtAddr, &mut [u8]) -> usize {
    move |at, into| {
        let known = bytes.get(at.0.wrapping_sub(DATA) as usize..).unwrap_or_default();
        let length = known.len().min(into.len());
        into[..length].copy_from_slice(&known[..length]);
        length
    }
}

fn registers(rip: u64, rax: u64, arguments: &[u64]) -> Registers {
    let mut registers = Registers { rip, ..Registers::default() };
    registers.gpr[RAX] = rax;
    for (register, &value) in [RDI, RSI, RDX, R10, R8, R9].into_iter().zip(arguments) {
        registers.gpr[register] = value;
    }
    registers
}

fn text(tracer: &mut Tracer<u64>) -> String {
    tracer.lines().map(|line| line.what.to_string()).collect::<Vec<_>>().join("\n")
}

fn trace(number: u64, arguments: &[u64], before: &[u8], result: i64, after: &[u8]) -> String {
    let mut tracer = Tracer::new(8);
    tracer.enter(0, WHO, &registers(CODE, number, arguments), &memory(before));
    tracer.resume(WHO, &registers(CODE + 2, result as u64, arguments), &memory(after));
    text(&mut tracer)
}

#[test]
fn decodes_paths_flags_buffers_and_errors() {
    let open = [-100i64 as u64, DATA, 0x80001, 0o644];
    assert_eq!(
        trace(Sysno::openat as u64, &open, b"", -2, b"/no\n\"such\0"),
        r#"openat(AT_FDCWD, "/no\n\"such", O_WRONLY|O_CLOEXEC) = -1 ENOENT (No such file or directory)"#
    );
    let (read, write) = (Sysno::read as u64, Sysno::write as u64);
    assert_eq!(trace(read, &[0, DATA, 99], b"old old", 3, b"new old"), r#"read(0, "new", 99) = 3"#);
    assert_eq!(
        trace(write, &[1, DATA, 9], b"\xff23456789", 9, b"\xff23456789"),
        r#"write(1, "\xff2345678"..., 9) = 9"#
    );
    assert_eq!(
        trace(write, &[1, 0x10, 9], b"", -14, b""),
        "write(1, 0x10, 9) = -1 EFAULT (Bad address)"
    );
    assert_eq!(
        trace(Sysno::connect as u64, &[3, DATA, 16], &[2, 0, 0, 80, 10, 0, 2, 2], 0, b""),
        "connect(3, {family=AF_INET, address=10.0.2.2:80}, 16) = 0"
    );
}

#[test]
fn finds_the_result_behind_a_signal_frame() {
    let mut frame = [0; 176];
    frame[144..152].copy_from_slice(&(-4i64).to_le_bytes());
    frame[168..].copy_from_slice(&(CODE + 2).to_le_bytes());
    let signal = Signal { thread: WHO.thread, number: 14, code: 0, address: None, handled: true };

    let mut tracer = Tracer::new(8);
    tracer.enter(0, WHO, &registers(CODE, Sysno::pause as u64, &[]), &memory(b""));
    tracer.event(1, &ProcessEvent { process: WHO.process, change: Change::Signal(signal) });
    tracer.resume(WHO, &registers(CODE + 0x100, 0, &[14, 0, DATA]), &memory(&frame));
    assert_eq!(text(&mut tracer), "pause() = -1 EINTR (Interrupted system call)\n--- SIGALRM ---");
}

#[test]
fn any_call_with_any_memory_makes_one_printable_line() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..10_000 {
        let mut word =
            || [0, rng.u64(..40), DATA + rng.u64(..256), rng.u64(..), u64::MAX][rng.usize(..5)];
        let bytes: Vec<u8> = (0..32).flat_map(|_| word().to_le_bytes()).collect();
        let arguments = [(); 6].map(|()| word());
        let line = trace(round % 480, &arguments, &bytes, word() as i64, &bytes);
        assert!(
            line.contains(") = ") && line.bytes().all(|byte| (b' '..=b'~').contains(&byte)),
            "{line}"
        );
    }
}
