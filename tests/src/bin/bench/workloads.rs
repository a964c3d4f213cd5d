//! The workloads under relog and under QEMU, as ratios to native time.

use std::{collections::BTreeMap, fs, path::Path, time::Duration};

use clap::ValueEnum;
use relog_tests::{
    Mode, Run, relog, scratch,
    workloads::{self, START, WORKLOADS},
};

use crate::{
    measure::{Measurement, measure, measure_within, median},
    qemu::QemuGuest,
};

/// Each workload natively, under relog and under QEMU
#[derive(clap::Args)]
pub struct Args {
    /// The workloads to run
    #[arg(long, value_delimiter = ',', default_values = WORKLOADS, value_parser = WORKLOADS)]
    workloads: Vec<String>,
    /// How to run them besides natively; a replay brings its recording along [default: all]
    #[arg(long, value_delimiter = ',')]
    ways: Vec<Way>,
    /// How many runs each median is taken from
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Way {
    Native,
    Run,
    Record,
    Replay,
    RecordSoft,
    QemuRecord,
    QemuReplay,
}

impl Way {
    fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().into()
    }

    /// The way that makes the log which this one reads.
    fn recorder(self) -> Option<Self> {
        match self {
            Self::Replay => Some(Self::Record),
            Self::QemuReplay => Some(Self::QemuRecord),
            _ => None,
        }
    }

    /// QEMU's replay sometimes hangs, so it gets three times the seconds that its recording took.
    fn measure(self, workload: &str, log: &Path, recorded: f64) -> Option<Measurement> {
        let command = self.command(workload, log);
        match self {
            Self::QemuReplay => {
                measure_within(command, Duration::from_secs_f64(3.0 * recorded)).ok()
            }
            _ => Some(measure(command)),
        }
    }

    fn command(self, workload: &str, log: &Path) -> Run {
        let record = |mode: Mode| mode.apply(relog!["record", "--force", "-o", log]);
        let qemu = |action| QemuGuest::new(&workloads::command(workload)).run(action, log);
        match self {
            Self::Native => workloads::native(workload),
            Self::Run => workloads::in_guest(relog!["run"], workload),
            Self::Record => workloads::in_guest(record(Mode::Auto), workload),
            Self::RecordSoft => workloads::in_guest(record(Mode::Soft), workload),
            Self::Replay => relog!["replay", log],
            Self::QemuRecord => qemu("record"),
            Self::QemuReplay => qemu("replay"),
        }
    }
}

struct Sample {
    measured: Measurement,
    log_megabytes: Option<f64>,
}

type Samples<'a> = BTreeMap<(&'a str, Way), Vec<Sample>>;

pub fn run(args: Args) {
    let wanted = |way: &Way| {
        let named = args.ways.iter().any(|named| named == way || named.recorder() == Some(*way));
        named || args.ways.is_empty() || *way == Way::Native
    };
    let ways: Vec<Way> = Way::value_variants().iter().copied().filter(wanted).collect();
    let log = scratch("bench").join("log");
    let mut samples = Samples::new();
    for round in 1..=args.rounds {
        for workload in &args.workloads {
            let (mut checksum, mut last_total) = (None, 0.0);
            for &way in &ways {
                if way.recorder().is_none() {
                    _ = fs::remove_file(&log);
                }
                let Some(measured) = way.measure(workload, &log, last_total) else {
                    eprintln!("round {round}: {workload} {} failed or hung", way.name());
                    continue;
                };
                last_total = measured.total;
                eprintln!("round {round}: {workload} {} {:.2} s", way.name(), measured.work);
                assert_eq!(&measured.result, checksum.get_or_insert(measured.result.clone()));
                let size = fs::metadata(&log).ok().filter(|_| way.recorder().is_none());
                let log_megabytes = size.map(|file| file.len() as f64 / 1e6);
                samples
                    .entry((workload, way))
                    .or_default()
                    .push(Sample { measured, log_megabytes });
            }
        }
    }
    report(&args.workloads, &ways, &samples);
    compare_boots(args.rounds, ways.contains(&Way::QemuRecord), &log);
}

fn report(workloads: &[String], ways: &[Way], samples: &Samples) {
    let figure = |workload: &str, way, pick: &dyn Fn(&Sample) -> Option<f64>| {
        let values: Option<Vec<f64>> = samples.get(&(workload, way))?.iter().map(pick).collect();
        values.map(median)
    };
    let work = |workload: &str, way| figure(workload, way, &|sample| Some(sample.measured.work));
    let guests = &ways[1..];
    table("Native seconds", workloads, &ways[..1], work);
    table("Times native, without the boot", workloads, guests, |workload, way| {
        Some(work(workload, way)? / work(workload, Way::Native)?)
    });
    table("Boot seconds", workloads, guests, |workload, way| {
        figure(workload, way, &|sample| Some(sample.measured.boot))
    });
    table("File size in MB, with snapshots and disk reads", workloads, guests, |workload, way| {
        figure(workload, way, &|sample| sample.log_megabytes)
    });
    table("Peak memory in MB", workloads, guests, |workload, way| {
        figure(workload, way, &|sample| Some(sample.measured.memory))
    });
}

/// Prints a Markdown table with a column for each way that has the figure.
fn table(title: &str, workloads: &[String], ways: &[Way], cell: impl Fn(&str, Way) -> Option<f64>) {
    let column = |&way: &Way| {
        let mut cells: Vec<_> = workloads.iter().map(|name| cell(name, way)).collect();
        let logarithms: Option<f64> = cells.iter().map(|cell| cell.map(f64::ln)).sum();
        cells.push(logarithms.map(|sum| (sum / workloads.len() as f64).exp()));
        cells.iter().any(Option::is_some).then(|| (way.name(), cells))
    };
    let columns: Vec<_> = ways.iter().filter_map(column).collect();
    println!("\n{title}:\n");
    row("workload", columns.iter().map(|(name, _)| name.clone()));
    row("---", columns.iter().map(|_| "---:".into()));
    let labels = workloads.iter().map(String::as_str).chain(["geometric mean"]);
    for (index, label) in labels.enumerate() {
        let text = |cell: Option<f64>| cell.map_or("-".into(), |cell| format!("{cell:.2}"));
        row(label, columns.iter().map(|(_, cells)| text(cells[index])));
    }
}

fn row(label: &str, cells: impl Iterator<Item = String>) {
    println!("| {label:<14} |{}", cells.map(|cell| format!(" {cell:>11} |")).collect::<String>());
}

fn compare_boots(rounds: u32, with_qemu: bool, log: &Path) {
    let job = format!("echo {START}; echo done");
    let total = |run: &dyn Fn() -> Run| median((0..rounds).map(|_| measure(run()).total));
    let relog = total(&|| relog!["record", "--force", "-o", log, "--", "sh", "-c", job]);
    println!("\nRecording a guest that does nothing, from launch to exit: {relog:.2} s");
    if with_qemu {
        let guest = QemuGuest::new(&job);
        let qemu = total(&|| guest.run("record", log));
        println!("With QEMU: {qemu:.2} s, or {:.1} times as long", qemu / relog);
    }
}
