//! Seeded tests of the log against a stand-in for the machine, which changes RAM at random.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use relog_cpu::{Cpu, Frame, GuestRam, PAGE_SIZE, Page, Profile, State};
use relog_devices::{Board, BoardConfig, DiskCompletion, Input};
use relog_machine::log::{Checkpoint, is_zero};
use relog_recording::{Activity, Effort, Error, Header, Kind, Level, Origin, Reader};
use vm_memory::{Bytes, GuestAddress};

use super::*;
use relog_machine::event::{Action, Event, ExecutionPoint, Progress};

const RAM_SIZE: u64 = 8 << 20;
const MILLISECOND: u64 = 1_000_000;

type Pages = BTreeMap<Frame, Page>;

/// A file in memory that has only so much room.
#[derive(Clone)]
struct Disk {
    bytes: Arc<Mutex<Vec<u8>>>,
    room: usize,
}

impl Disk {
    fn with_room(room: usize) -> Self {
        Self { bytes: Arc::default(), room }
    }

    fn open(&self) -> Reader {
        Reader::from_bytes(self.bytes.lock().unwrap().clone()).unwrap()
    }
}

impl Write for Disk {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        let mut bytes = self.bytes.lock().unwrap();
        let length = more.len().min(self.room - bytes.len());
        bytes.extend(&more[..length]);
        if length == 0 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(length) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn options() -> Options {
    let checkpoint_every = Some(Duration::from_millis(300));
    Options { checkpoint_every, keep_last: None, on_stop: Arc::new(|_| {}) }
}

fn state(now: u64) -> MachineState {
    MachineState {
        profile: Profile::host(),
        ram_size: RAM_SIZE,
        cpu: State::default(),
        halted: false,
        ticks: now,
        clock: 4 * now,
        board: Board::new(&BoardConfig::default()).state(),
    }
}

fn disk_read(ticks: u64, data: Vec<u8>) -> Event {
    let input = Input::Disk(DiskCompletion { disk: 0, tag: 1, ok: true, data });
    Event {
        point: ExecutionPoint { vcpu: 0, ticks, progress: Progress::Kernel },
        action: Action::Input(input),
    }
}

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Drives a writer as the recorder does, and remembers what the file should hold.
struct Run {
    rng: Rng,
    cpu: Cpu,
    writer: Writer,
    now: u64,
    ram: Pages,
    expected: Expected,
}

#[derive(Default)]
struct Expected {
    checkpoints: BTreeMap<u64, Pages>,
    batches: Vec<Batch>,
}

impl Run {
    fn new(seed: u64, output: impl Write + Send + 'static, options: Options) -> Self {
        let mut cpu = Cpu::new(Profile::host(), RAM_SIZE).unwrap();
        let header = Header::new(Level::Machine, Origin::Original);
        let writer = Writer::start(output, &header, options, cpu.memory_mut(), state(0)).unwrap();
        let expected = Expected { checkpoints: [(0, Pages::new())].into(), batches: Vec::new() };
        Self { rng: Rng::with_seed(seed), cpu, writer, now: 0, ram: Pages::new(), expected }
    }

    /// Writes a page that is zero, or one of a few that recur, or new.
    fn write_page(&mut self, frame: Frame) {
        let page: Page = match self.rng.u8(..4) {
            0 => [0; PAGE_SIZE],
            1 => noise(self.rng.u64(..8), PAGE_SIZE).try_into().unwrap(),
            _ => noise(self.rng.u64(..), PAGE_SIZE).try_into().unwrap(),
        };
        self.cpu.memory_mut().write(frame.address(), &page).unwrap();
        self.ram.insert(frame, page);
        self.ram.retain(|_, page| !is_zero(page));
    }

    /// A tenth of a second: one batch, and a checkpoint if it is due.
    fn step(&mut self) {
        for _ in 0..8 {
            let frame = Frame(self.rng.u32(..64) * 31);
            self.write_page(frame);
        }
        let mut batch = Batch { time: self.now + 100 * MILLISECOND, ..Batch::default() };
        for ticks in (self.now..).step_by(1000).take(self.rng.usize(..5)) {
            let length = 512 * self.rng.usize(..20);
            batch.events.push(disk_read(ticks, noise(self.rng.u64(..8), length)));
            let point =
                ExecutionPoint { vcpu: 0, ticks, progress: Progress::Count(self.rng.u64(..)) };
            batch.events.push(Event { point, action: Action::Random(self.rng.u64(..)) });
            batch.entry_flags.push(self.rng.u8(..));
        }
        self.send(batch);
        if self.writer.checkpoint_is_due(self.now) {
            self.writer.checkpoint(self.cpu.memory_mut(), state(self.now));
            self.expected.checkpoints.insert(self.now, self.ram.clone());
        }
    }

    fn send(&mut self, batch: Batch) {
        batch.events.iter().for_each(|event| self.writer.event(event.clone()));
        batch.entry_flags.iter().for_each(|&flags| self.writer.entry_flags(flags));
        let mut costs = Costs::default();
        costs.kvm_entries = batch.time - self.now;
        costs.spend(Activity::Kvm, batch.time - self.now);
        self.now = batch.time;
        self.writer.end_batch(self.now, costs);
        self.expected.batches.push(batch);
    }
}

impl Expected {
    /// Replays from each checkpoint of `file` to its end, and compares.
    fn check(&self, file: &Reader) {
        file.check().unwrap();
        let end = file.summary().intervals[0].end;
        for entry in file.states() {
            let checkpoint = Checkpoint::before(file, entry.time + 1).unwrap();
            assert_eq!(checkpoint.state.time(), entry.time);
            let mut ram = Pages::new();
            checkpoint.load_pages(|frame, page| ram.insert(frame, *page).is_none()).unwrap();
            assert!(ram == self.checkpoints[&entry.time], "RAM differs at {}", entry.time);
            let wanted = self.batches.iter().filter(|b| entry.time < b.time && b.time <= end);
            assert!(checkpoint.batches().map(Result::unwrap).eq(wanted.cloned()));
        }
    }
}

#[test]
fn replay_starts_from_every_checkpoint() {
    for seed in 0..4 {
        let disk = Disk::with_room(usize::MAX);
        let mut run = Run::new(seed, disk.clone(), options());
        (0..20).for_each(|_| run.step());
        run.writer.finish().unwrap();
        let file = disk.open();
        assert_eq!((file.states().len(), file.summary().duration()), (7, run.now));
        run.expected.check(&file);
    }
}

#[test]
fn a_block_is_stored_once_however_often_it_is_read_or_cached() {
    let disk = Disk::with_room(usize::MAX);
    let mut run = Run::new(0, disk.clone(), options());
    let blocks = noise(0, 64 * PAGE_SIZE);
    for time in 1..10 {
        run.send(Batch { time, events: vec![disk_read(time, blocks.clone())], ..Batch::default() });
    }
    run.cpu.memory_mut().write(Frame(0).address(), &blocks).unwrap();
    run.writer.checkpoint(run.cpu.memory_mut(), state(run.now));
    run.writer.finish().unwrap();
    assert!(disk.open().file_bytes() < blocks.len() as u64 + 3000);
}

#[test]
fn a_frame_that_kvm_changes_back_after_it_was_copied_ahead_is_copied_again() {
    let disk = Disk::with_room(usize::MAX);
    let mut cpu = Cpu::new(Profile::host(), 32 << 20).unwrap();
    let (memory, header) = (cpu.memory_mut(), Header::new(Level::Machine, Origin::Original));
    let mut writer = Writer::start(disk.clone(), &header, options(), memory, state(0)).unwrap();
    let write_unseen = |memory: &mut GuestRam, byte: u8| {
        memory
            .lend_to_devices(&mut relog_cpu::Unobserved)
            .memory()
            .write_obj(byte, GuestAddress(0))
            .unwrap();
    };
    (0..5000).for_each(|frame| memory.mark_dirty(Frame(frame)));
    write_unseen(memory, 1);
    assert_eq!(writer.copy_ahead(memory, 100), 100);
    write_unseen(memory, 0);
    memory.find_unseen_writes(Frame(0));
    writer.checkpoint(memory, state(1));
    writer.finish().unwrap();
    let checkpoint = Checkpoint::before(&disk.open(), 1).unwrap();
    checkpoint.load_pages(|frame, _| panic!("{frame:?} is not zero")).unwrap();
}

#[test]
fn when_the_disk_fills_the_run_goes_on_and_what_was_written_replays() {
    let (disk, stops) = (Disk::with_room(200_000), Arc::new(AtomicUsize::new(0)));
    let counter = stops.clone();
    let on_stop = Arc::new(move |_: &Error| _ = counter.fetch_add(1, Ordering::Relaxed));
    let mut run = Run::new(0, disk.clone(), Options { on_stop, ..options() });
    (0..40).for_each(|_| run.step());
    let error = run.writer.finish().unwrap_err();
    assert!(matches!(error, Error::Io(error) if error.kind() == io::ErrorKind::StorageFull));
    assert_eq!(stops.load(Ordering::Relaxed), 1);
    let file = disk.open();
    assert!(!file.is_complete() && file.states().len() > 1);
    run.expected.check(&file);
}

/// A disk that takes the header, and then nothing until its channel closes.
struct Stuck(usize, mpsc::Receiver<()>);

impl Write for Stuck {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        if self.0 > 100 {
            let _ = self.1.recv();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_stuck_disk_holds_the_recorder_back_instead_of_filling_memory() {
    let (release, stuck) = mpsc::channel();
    let (progress, sent) = mpsc::channel();
    let recorder = thread::spawn(move || {
        let mut writer = Run::new(0, Stuck(0, stuck), options()).writer;
        for time in 0..100 {
            writer.event(disk_read(time, vec![0; 1 << 20]));
            writer.end_batch(time, Costs::default());
            progress.send(()).unwrap();
        }
        writer.finish()
    });
    sent.recv().unwrap();
    let megabytes = std::iter::from_fn(|| sent.recv_timeout(Duration::from_millis(300)).ok());
    assert!(megabytes.count() <= queue::CAPACITY >> 20);
    drop(release);
    recorder.join().unwrap().unwrap();
}

#[test]
fn a_flight_recorder_saves_its_window_in_bounded_space() {
    let (disk, window) = (Disk::with_room(usize::MAX), Duration::from_secs(1));
    let folder = tempfile::tempdir().unwrap();
    let keep_last = Some(KeepLast { window, folder: folder.path().into() });
    let mut run = Run::new(0, disk.clone(), Options { keep_last, ..options() });
    let saver = run.writer.saver().unwrap();
    (0..50).for_each(|_| run.step());
    let saved = tempfile::tempfile().unwrap();
    thread::scope(|scope| {
        let saving = scope.spawn(|| saver.save(&saved, WindowEnd::Present).unwrap());
        for _ in (0..10).take_while(|_| !saving.is_finished()) {
            run.step();
            thread::sleep(Duration::from_millis(2));
        }
    });
    (0..400).for_each(|_| run.step());
    run.writer.finish().unwrap();
    let sizes = folder.path().read_dir().unwrap().map(|it| it.unwrap().metadata().unwrap().len());
    assert!(sizes.sum::<u64>() < 3 << 20, "the run wrote over 10 MB");

    let last = disk.open();
    assert_eq!(last.summary().intervals[0].end, run.now);
    assert!((1000..=1300).contains(&(last.summary().duration() / MILLISECOND)));
    assert_eq!(last.summary().kvm_nanos, last.summary().duration());
    assert_eq!(last.summary().kvm_entries, Some(last.summary().duration()));
    run.expected.check(&last);
    let saved = Reader::from_file(saved).unwrap();
    assert!(saved.is_complete());
    run.expected.check(&saved);
}

#[test]
fn a_held_window_keeps_its_start_and_is_saved_even_if_the_run_ends_first() {
    let (folder, window) = (tempfile::tempdir().unwrap(), Duration::from_secs(1));
    let keep_last = Some(KeepLast { window, folder: folder.path().into() });
    let mut run = Run::new(0, io::sink(), Options { keep_last, ..options() });
    let (saver, saved) = (run.writer.saver().unwrap(), tempfile::tempfile().unwrap());
    let _hold = saver.hold();
    (0..30).for_each(|_| run.step());
    thread::scope(|scope| {
        let saving = scope.spawn(|| saver.save(&saved, WindowEnd::At(u64::MAX)).unwrap());
        run.writer.finish().unwrap();
        assert_eq!(saving.join().unwrap(), run.now);
    });
    assert_eq!(Reader::from_file(saved).unwrap().summary().extent(), 0..run.now);
}

#[test]
fn a_window_whose_save_fails_is_recovered_from_its_folder() {
    let (folder, window) = (tempfile::tempdir().unwrap(), Duration::from_secs(1));
    let keep_last = Some(KeepLast { window, folder: folder.path().into() });
    let mut run = Run::new(0, Disk::with_room(20_000), Options { keep_last, ..options() });
    (0..50).for_each(|_| run.step());
    let refusal = recover(folder.path(), io::sink()).unwrap_err();
    assert!(refusal.to_string().contains("still runs"), "{refusal}");
    run.writer.finish().unwrap_err();

    let disk = Disk::with_room(usize::MAX);
    recover(folder.path(), disk.clone()).unwrap();
    let file = disk.open();
    assert_eq!(file.summary().extent().end, run.now);
    assert!((1000..=1300).contains(&(file.summary().duration() / MILLISECOND)));
    run.expected.check(&file);
    assert!(matches!(
        recover(folder.path(), Disk::with_room(20_000)),
        Err(RecoveryError::Output(_))
    ));
}

#[test]
fn altered_payloads_with_valid_checksums_never_panic() {
    let disk = Disk::with_room(usize::MAX);
    let mut run = Run::new(0, disk.clone(), options());
    (0..4).for_each(|_| run.step());
    run.writer.finish().unwrap();
    let file = disk.open();
    let chunks: Vec<_> = file.chunks().map(Result::unwrap).collect();
    let coded: Vec<_> =
        chunks.iter().filter(|chunk| !matches!(chunk.kind, Kind::Memory | Kind::Data)).collect();
    let mut refused = 0;
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let victim = rng.choice(&coded).unwrap().id;
        let mut copy =
            relog_recording::Writer::new(Vec::new(), file.header(), Effort::Fast).unwrap();
        for chunk in &chunks {
            let mut payload = file.read(chunk).unwrap();
            if chunk.id == victim {
                let at = rng.usize(..payload.len());
                payload.splice(at..=at, noise(seed, rng.usize(..10)));
            }
            copy.append(chunk.kind, chunk.time, &payload).unwrap();
        }
        let copy = Reader::from_bytes(copy.finish(file.summary()).unwrap()).unwrap();
        let read = |time| {
            let checkpoint = Checkpoint::before(&copy, time)?;
            checkpoint.load_pages(|_, _| true)?;
            checkpoint.batches().try_for_each(|batch| batch.map(drop))
        };
        refused += usize::from(read(0).and(read(u64::MAX)).is_err());
    }
    assert!(refused > 100);
}
