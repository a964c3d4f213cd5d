//! A plain search for secrets that shares no code with `relog audit`.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::Path,
};

use data_encoding::{BASE64_NOPAD, HEXLOWER, HEXUPPER};
use relog_cpu::Unobserved;
use relog_recording::Reader;
use relog_replay::{Replay, Stop};
use relog_tests::relog;

/// The most instructions between two looks at a replay.
const INTERVAL: u64 = 30_000;

/// Runs of at least 8 bytes to look for.
pub struct Fragments {
    /// By their first 8 bytes.
    all: HashMap<[u8; 8], Vec<Vec<u8>>>,
    /// Which first two bytes occur.
    starts: Vec<bool>,
}

impl Fragments {
    /// Every 8 bytes of some secrets, of their hex and of their base64.
    pub fn of(secrets: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let mut all = HashSet::<[u8; 8]>::new();
        for secret in secrets {
            let secret = secret.as_ref();
            let base64 = (0..3).map(|skip| {
                let rest = &secret[skip..];
                BASE64_NOPAD.encode(&rest[..rest.len() / 3 * 3])
            });
            let texts = base64.chain([HEXLOWER.encode(secret), HEXUPPER.encode(secret)]);
            for form in texts.map(String::into_bytes).chain([secret.to_vec()]) {
                all.extend(form.array_windows::<8>());
            }
        }
        Self::exactly(all)
    }

    pub fn exactly(runs: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let (mut all, mut starts) = (HashMap::<_, Vec<_>>::new(), vec![false; 1 << 16]);
        for run in runs {
            let start: [u8; 8] = *run.as_ref().first_chunk().unwrap();
            starts[usize::from(u16::from_le_bytes([start[0], start[1]]))] = true;
            all.entry(start).or_default().push(run.as_ref().to_vec());
        }
        Self { all, starts }
    }

    pub fn first_in(&self, bytes: &[u8]) -> Option<String> {
        let windows = bytes.array_windows::<8>().enumerate();
        let mut likely =
            windows.filter(|(_, it)| self.starts[usize::from(u16::from_le_bytes([it[0], it[1]]))]);
        let found = likely.find_map(|(at, start)| {
            self.all.get(start)?.iter().find(|run| bytes[at..].starts_with(run))
        });
        found.map(|run| run.escape_ascii().to_string())
    }

    /// Where the file, its dump or its replay has a fragment, if anywhere.
    pub fn find(&self, file: &Path) -> Option<String> {
        let stored = [fs::read(file).unwrap(), relog!["dump", file].succeeds().stdout];
        let stored = stored.iter().find_map(|bytes| self.first_in(bytes));
        stored.map(|found| format!("{found} is stored")).or_else(|| self.find_in_replay(file))
    }

    fn find_in_replay(&self, file: &Path) -> Option<String> {
        let mut replay = Replay::plain(&Reader::open(file).unwrap()).unwrap();
        let dirty = replay.cpu_mut().memory_mut().new_dirty_set();
        let mut frames = replay.cpu_mut().memory_mut().take_dirty(&dirty);
        loop {
            let (cpu, count) = (replay.cpu(), replay.count());
            let (registers, general) = (cpu.registers(), cpu.registers().gpr.map(u64::to_le_bytes));
            let pages = frames.iter().map(|&frame| &cpu.ram().page(frame).unwrap()[..]);
            let held = [
                general.as_flattened(),
                registers.ymm.as_flattened(),
                registers.x87.stack.as_flattened(),
            ];
            if let Some(found) = pages.chain(held).find_map(|bytes| self.first_in(bytes)) {
                return Some(format!("{found} is in the replay after {count} instructions"));
            }
            loop {
                match replay.run(count + INTERVAL, &mut Unobserved).unwrap() {
                    Stop::End if replay.count() == count => return None,
                    Stop::End | Stop::Limit | Stop::Entering(_) | Stop::Gap(_) => break,
                    _ => {}
                }
            }
            frames = replay.cpu_mut().memory_mut().take_dirty(&dirty);
        }
    }

    /// Asserts that `before` has a fragment and `after` none.
    #[track_caller]
    pub fn assert_removed(&self, before: &Path, after: &Path) {
        assert!(self.find(before).is_some(), "{} never had the secret", before.display());
        assert_eq!(self.find(after), None, "in {}", after.display());
    }
}
