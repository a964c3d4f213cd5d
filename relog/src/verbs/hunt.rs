//! `relog hunt`.

use std::{
    num::{NonZeroU64, NonZeroUsize},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use relog_devices::Ending;
use relog_guest_tools::TIMED_OUT;
use relog_images::{Cache, Start};
use relog_introspect::signal_name;
use serde_json::json;
use signal_hook::{consts::SIGXFSZ, iterator::Signals};

use super::record;
use crate::{
    error::{Error, Result, signal_status},
    guest::{
        self, GuestArgs,
        pack::{Catch, Pack, Rounds},
    },
    kernel_info::KernelInfoArgs,
    output::OutputArgs,
    signals, text, units,
    window_folder::WindowFolder,
};

/// Enough for the threads of a small program to have one each.
const DEFAULT_CPUS: u8 = 4;
const NOTHING_FOUND: u8 = 1;

/// Repeat a command under --chaos, by default on 4 vCPUs, and keep the run that fails
#[derive(clap::Args)]
#[command(after_help = "Examples:
  relog hunt -o race.rec --copy ./test:/bin/ -- test
  relog hunt -o hang.rec --runs 5000 --timeout 5s --rootfs debian -- make check")]
pub struct Args {
    #[command(flatten)]
    output: OutputArgs,
    /// Give up after this many runs
    #[arg(long, value_name = "N", default_value = "1000")]
    runs: NonZeroU64,
    /// A run that takes longer counts as hung, and so as failed
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = units::duration)]
    timeout: u64,
    /// Run this many guests at once [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    kernel_info: KernelInfoArgs,
    #[command(flatten)]
    guest: GuestArgs,
}

/// The run that failed.
struct Failure {
    round: u64,
    /// What `relog record` would have exited with, unless the guest itself failed.
    status: Option<u8>,
    how: String,
}

pub fn run(mut args: Args) -> Result {
    args.guest.cpus.get_or_insert(DEFAULT_CPUS);
    guest::exit(hunt(&args))
}

fn hunt(args: &Args) -> Result<u8> {
    let Args { output, guest, .. } = args;
    if let Some(option) = guest.option_for_one_guest() {
        return Err(Error::usage(format_args!(
            "hunt runs many guests, so it cannot take {option}"
        )));
    }
    output.check(&guest.inputs())?;
    let mut description = guest.describe()?;
    description.repeat = Some(Duration::from_nanos(args.timeout));
    let boot = description.prepare(&Cache::from_environment()?)?;
    boot.check_memory(guest.memory)?;
    if !matches!(boot.start, Start::Command(_)) {
        return Err(Error::usage("hunt needs a command to repeat; put it after --"));
    }
    let header = record::header(&boot, &args.kernel_info.read()?)?;

    let mut signals = Signals::new(signals::ending().into_iter().chain([SIGXFSZ]))?;
    let folder = WindowFolder::create(&output.path)?;
    let rounds =
        Arc::new(Rounds::new(guest.chaos_seed.unwrap_or_else(guest::random_seed), args.runs.get()));
    let pack =
        Pack { guest, boot: &boot, header, output, folder: folder.path(), rounds: rounds.clone() };
    let (bar, began, mut received) = (progress_bar(rounds.most), Instant::now(), None);
    let catch = pack.run(guests(args), || {
        bar.set_position(rounds.begun());
        received = signals.pending().find(|&signal| signal != SIGXFSZ);
        received.is_none()
    })?;
    drop(bar);
    let failure = catch.map(keep).transpose()?;
    report(args, &rounds, failure.as_ref(), began.elapsed())?;
    Ok(if failure.is_some() { 0 } else { received.map_or(NOTHING_FOUND, signal_status) })
}

fn guests(args: &Args) -> usize {
    let cores = || thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    args.jobs.unwrap_or_else(cores).get().min(args.runs.get() as usize)
}

fn progress_bar(runs: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("hunting {wide_bar} {pos}/{len} runs, {per_sec:1}");
    ProgressBar::new(runs)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

/// Commits the recording, unless the command did not even run.
fn keep(Catch { report, round, draft }: Catch) -> Result<Failure> {
    let (round, status, how) = match (round, &report.ending) {
        (Some(round), &Some(Ending::Exited(status @ 129..=192))) => {
            (round, Some(status), format!("was killed by {}", signal_name((status - 128).into())))
        }
        (Some(round), &Some(Ending::Exited(status))) => {
            (round, Some(status), format!("exited with status {status}"))
        }
        (Some(round), Some(Ending::Failed { status: TIMED_OUT, .. })) => {
            (round, Some(TIMED_OUT), "did not end within --timeout".into())
        }
        (Some(round), Some(Ending::Panicked(why))) => {
            (round, None, format!("made the kernel panic: {why}"))
        }
        _ => {
            let status = guest::ending::status(report, true)?;
            return Err(Error::failure(format_args!("the guest ended with status {status}")));
        }
    };
    draft.commit()?;
    Ok(Failure { round, status, how })
}

fn report(args: &Args, rounds: &Rounds, failure: Option<&Failure>, took: Duration) -> Result {
    let (runs, seconds, path) = (rounds.begun(), took.as_secs_f64(), args.output.path.display());
    if args.json {
        let describe = |Failure { round, status, how }: &Failure| json!({ "run": round + 1, "seed": rounds.seed(*round), "status": status, "reason": how });
        return text::print_json(
            &json!({ "runs": runs, "seconds": seconds, "failure": failure.map(describe) }),
        );
    }
    match failure {
        Some(Failure { round, how, .. }) => {
            println!("run {} {how} (seed {})", round + 1, rounds.seed(*round));
            println!("wrote {path}; `relog replay` shows its output");
        }
        None => println!("no run failed"),
    }
    println!("{runs} runs in {seconds:.1} s, {:.1} a second", runs as f64 / seconds);
    Ok(())
}
