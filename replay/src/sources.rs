//! The text of scripts: what interpreters read in a replay, and what a slice stores of earlier reads.

use std::collections::BTreeMap;
use std::ops::Range;

use relog_cpu::{Trap, Unobserved, VirtAddr, gpr};
use relog_introspect::abi::{self, SYSCALL_LENGTH, Sysno};
use relog_introspect::scripts::Runtimes;
use relog_introspect::{ProcessId, RunningThread, Text, Tid};
use relog_recording::{Origin, Reader};
use rustc_hash::FxHashMap;

use crate::{Replay, Result, Stop, excerpt};

/// A longer file is no script, and neither is one with a zero byte.
const LONGEST_SCRIPT: usize = 4 << 20;
/// The most text that is collected.
const MAX_TEXT: usize = 256 << 20;
const PATH_MAX: usize = 4096;

/// Text files by the path under which they were opened.
pub type Sources = BTreeMap<Text, Vec<u8>>;

/// The sources that `recording` stores, and the text files that interpreters read at these times.
/// Bytes that were redacted are asterisks.
pub fn script_sources(recording: &Reader, times: Range<u64>) -> Result<Sources> {
    let mut reads = Reads::default();
    let mut replay = Replay::open(recording, times.start)?;
    replay.stop_at_time(Some(times.end));
    loop {
        match (replay.run(u64::MAX, &mut Unobserved)?, replay.running()) {
            (Stop::Time | Stop::End, _) => break,
            (Stop::Entering(Trap::Syscall), Some(who)) => reads.enter(&replay, who),
            (Stop::Returned, Some(who)) => _ = reads.resume(&replay, who),
            (Stop::Gap(gap), _) if !gap.is_empty() => reads.open.clear(),
            _ => {}
        }
    }
    if recording.header().origin == Origin::Excerpt {
        reads.sources.extend(excerpt::stored_sources(recording)?);
    }
    reads.sources.retain(|_, text| !text.is_empty());
    Ok(reads.sources)
}

struct Call {
    number: Sysno,
    arguments: [u64; 6],
    next_instruction: u64,
}

#[derive(Default)]
struct Reads {
    runtimes: Runtimes,
    calls: FxHashMap<Tid, Call>,
    /// The path and the offset of each descriptor.
    open: FxHashMap<(ProcessId, u32), (Text, usize)>,
    sources: Sources,
    total: usize,
}

impl Reads {
    fn enter(&mut self, replay: &Replay, who: RunningThread) {
        let registers = replay.cpu().registers();
        let runtime = replay.processes().get(who.process).and_then(|it| self.runtimes.of(it));
        if let Some(number) = runtime.and(abi::system_call(registers)) {
            let next_instruction = registers.rip.wrapping_add(SYSCALL_LENGTH);
            let arguments = abi::arguments(registers);
            self.calls.insert(who.thread, Call { number, arguments, next_instruction });
        }
    }

    fn resume(&mut self, replay: &Replay, who: RunningThread) -> Option<()> {
        let registers = replay.cpu().registers();
        let call =
            self.calls.remove(&who.thread).filter(|it| it.next_instruction == registers.rip)?;
        let result = usize::try_from(registers.gpr[gpr::RAX] as i64).ok()?;
        let read = |at, bytes: &mut [u8]| {
            replay.read(replay.cpu().system().page_tables(), VirtAddr(at), bytes)
        };
        let descriptor = (who.process, call.arguments[0] as u32);
        match (call.number, call.arguments) {
            (Sysno::open, [path, ..]) | (Sysno::openat, [_, path, ..]) => {
                let mut bytes = vec![0; PATH_MAX];
                read(path, &mut bytes);
                bytes.truncate(bytes.iter().position(|&byte| byte == 0)?);
                self.open.insert((who.process, result as u32), (Text(bytes), 0));
            }
            (Sysno::close, _) => drop(self.open.remove(&descriptor)),
            (Sysno::lseek, _) => self.open.get_mut(&descriptor)?.1 = result,
            (Sysno::read, [_, buffer, ..]) => {
                let (path, start) = self.open.remove(&descriptor)?;
                let end =
                    Some(start.saturating_add(result)).filter(|&end| end <= LONGEST_SCRIPT)?;
                let (mut bytes, mut done) = (vec![b'*'; result], 0);
                while done < result {
                    done += read(buffer.wrapping_add(done as u64), &mut bytes[done..]) + 1;
                }
                if bytes.contains(&0) || self.total > MAX_TEXT {
                    return None;
                }
                let text = self.sources.entry(path.clone()).or_default();
                if start <= text.len() {
                    self.total += end.saturating_sub(text.len());
                    text.splice(start..end.min(text.len()), bytes);
                }
                self.open.insert(descriptor, (path, end));
            }
            _ => {}
        }
        Some(())
    }
}
