//! The guests of `relog hunt`, one for each host core. Each boots once, runs the command round after
//! round, and has a flight recorder that keeps only the present round.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use relog_guest_tools::NEW_ROUND;
use relog_images::Boot;
use relog_recording::Header;
use relog_vmm::{
    Machine, Stopper,
    boot::BootImage,
    host::{DiskMode, Host, HostConfig, Report},
    log::{self, KeepLast, Saver},
};

use super::{GuestArgs, host_config, needs};
use crate::{
    error::{About, Result},
    output::{Draft, OutputArgs},
    sandbox::{self, Needs},
};

/// How often the hunter is asked whether to go on.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// What all guests of a hunt have in common.
pub struct Pack<'a> {
    pub guest: &'a GuestArgs,
    pub boot: &'a Boot,
    pub header: Header,
    pub output: &'a OutputArgs,
    /// An empty folder beside the output.
    pub folder: &'a Path,
    pub rounds: Arc<Rounds>,
}

/// Hands out the rounds, which are numbered from 0.
pub struct Rounds {
    pub first_seed: u64,
    pub most: u64,
    begun: AtomicU64,
}

impl Rounds {
    pub fn new(first_seed: u64, most: u64) -> Self {
        Self { first_seed, most, begun: AtomicU64::new(0) }
    }

    pub fn begun(&self) -> u64 {
        self.begun.load(Relaxed).min(self.most)
    }

    pub fn seed(&self, round: u64) -> u64 {
        self.first_seed.wrapping_add(round)
    }

    fn take(&self) -> Option<u64> {
        Some(self.begun.fetch_add(1, Relaxed)).filter(|&round| round < self.most)
    }
}

/// A guest that has ended by itself.
pub struct Catch {
    pub report: Report,
    /// The round that it was in, unless it ended before its first.
    pub round: Option<u64>,
    /// The recording of that round.
    pub draft: Draft,
}

/// What ends a guest from outside, and drops its recording.
#[derive(Clone)]
struct Leash {
    stopper: Stopper,
    saver: Option<Saver>,
    is_pulled: Arc<AtomicBool>,
}

impl Leash {
    fn pull(&self) {
        self.is_pulled.store(true, Relaxed);
        self.saver.iter().for_each(Saver::discard);
        self.stopper.stop();
    }
}

impl Pack<'_> {
    /// Confines relog, and runs `guests` until one ends, the rounds run out, or `goes_on` says no.
    pub fn run(&self, guests: usize, mut goes_on: impl FnMut() -> bool) -> Result<Option<Catch>> {
        let configs = (0..guests).map(|_| self.host_config()).collect::<Result<Vec<_>>>()?;
        let own = Needs::nothing().fills(self.folder).commits(self.output);
        let filter = sandbox::enter_in_part(
            configs.iter().take(1).fold(own, |own, config| needs::of_host(config, own)),
        )?;
        let ((booted, leashes), (ended, ends)) = (mpsc::channel(), mpsc::channel());
        let gate = &Barrier::new(guests + 1);
        thread::scope(|scope| {
            for (number, config) in configs.into_iter().enumerate() {
                let (booted, ended) = (booted.clone(), ended.clone());
                scope.spawn(move || _ = ended.send(self.run_guest(number, config, booted, gate)));
            }
            drop((booted, ended));
            let leashes: Vec<Leash> = leashes.iter().collect();
            let mut outcome = filter.apply().map(|()| None);
            if outcome.is_err() {
                leashes.iter().for_each(Leash::pull);
            }
            gate.wait();
            while matches!(outcome, Ok(None)) && goes_on() {
                match ends.recv_timeout(LOOK_INTERVAL) {
                    Ok(end) => outcome = end,
                    Err(mpsc::RecvTimeoutError::Timeout) => {}
                    Err(mpsc::RecvTimeoutError::Disconnected) => break,
                }
            }
            leashes.iter().for_each(Leash::pull);
            outcome
        })
    }

    /// Nothing that a guest prints is shown, and its writes to disks are its own.
    fn host_config(&self) -> Result<HostConfig> {
        let mut config = host_config(self.guest, self.boot)?;
        (config.stdin, config.stdout) = (None, Box::new(io::sink()));
        if !config.show_kernel_messages {
            config.stderr = Box::new(io::sink());
        }
        for disk in config.disks.iter_mut().filter(|disk| disk.mode == DiskMode::Writable) {
            disk.mode = DiskMode::Scratch;
        }
        Ok(config)
    }

    /// A machine must run on the thread that made it, and none may run before relog is confined.
    fn run_guest(
        &self,
        number: usize,
        config: HostConfig,
        booted: mpsc::Sender<Leash>,
        gate: &Barrier,
    ) -> Result<Option<Catch>> {
        let folder = self.folder.join(number.to_string());
        let loaded = self.load(config, folder);
        loaded.iter().for_each(|(_, leash, _)| _ = booted.send(leash.clone()));
        drop(booted);
        gate.wait();

        let (mut machine, leash, draft) = loaded?;
        let (rounds, own_leash, (began, begun)) =
            (self.rounds.clone(), leash.clone(), mpsc::channel());
        let seeder = move || {
            let Some(round) = rounds.take() else {
                own_leash.pull();
                return None;
            };
            _ = began.send(round);
            Some(rounds.seed(round))
        };
        machine.run_in_rounds(NEW_ROUND, Box::new(seeder));
        let report = machine.run()?;
        let is_catch = !leash.is_pulled.load(Relaxed);
        Ok(is_catch.then(|| Catch { report, round: begun.try_iter().last(), draft }))
    }

    fn load(&self, config: HostConfig, folder: PathBuf) -> Result<(Machine, Leash, Draft)> {
        let Boot { vmlinux, initrd, cmdline, .. } = self.boot;
        let image = BootImage { kernel: vmlinux, initrd, cmdline };
        let mut machine = Machine::boot(&image, Host::open(config)?, self.guest.accel.into())?;
        fs::create_dir(&folder).about(&folder)?;
        let draft = self.output.create_unguarded_in(&folder, &[])?;
        let stopper = machine.stopper();
        let options = log::Options {
            checkpoint_every: None,
            keep_last: Some(KeepLast { window: Duration::ZERO, folder }),
            // The run then fails with the reason.
            on_stop: Arc::new(move |_| stopper.stop()),
        };
        let file: File = draft.file()?;
        let saver = machine.record(file, self.header.clone(), options).about(&self.output.path)?;
        let leash = Leash { stopper: machine.stopper(), saver, is_pulled: Arc::default() };
        Ok((machine, leash, draft))
    }
}
