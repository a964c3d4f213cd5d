//! Runs the jobs of a suite in several ways, and reports the medians as ratios to native time.
//!
//! The ways take turns within each round, so that a change in the host's load hits them all alike.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::ValueEnum;
use relog_tests::{Mode, Run, relog_binary, scratch, workloads::Suite};

use crate::{
    measure::{Measurement, measure, measure_within, median},
    qemu::QemuGuest,
};

#[derive(clap::Args)]
pub struct Options {
    /// How many runs each median is taken from
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// Another relog to measure in the same run, in the columns that start with "other"
    #[arg(long, value_name = "RELOG")]
    pub other: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Way {
    Native,
    Run,
    Record,
    Replay,
    RecordSoft,
    RecordTwoVcpus,
    QemuRecord,
    QemuReplay,
}

impl Way {
    /// The way that makes the log which this one reads.
    pub fn recorder(self) -> Option<Self> {
        match self {
            Self::Replay => Some(Self::Record),
            Self::QemuReplay => Some(Self::QemuRecord),
            _ => None,
        }
    }

    fn uses_relog(self) -> bool {
        !matches!(self, Self::Native | Self::QemuRecord | Self::QemuReplay)
    }
}

/// A way of running jobs, and the relog that it uses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Column<'a> {
    way: Way,
    /// In place of the relog of this build.
    other: Option<&'a Path>,
}

const NATIVE: Column = Column { way: Way::Native, other: None };

impl Column<'_> {
    fn name(self) -> String {
        let way = self.way.to_possible_value().expect("none is skipped");
        format!("{}{}", self.other.map_or("", |_| "other "), way.get_name())
    }

    fn command(self, suite: Suite, job: &str, log: &Path) -> Run {
        let relog = Run::new(self.other.map_or_else(relog_binary, Path::to_owned));
        let record = |relog: Run| relog.args(["record", "--force", "-o"]).arg(log);
        let qemu = |action| QemuGuest::new(&suite.command(job)).run(action, log);
        match self.way {
            Way::Native => suite.native(job),
            Way::Run => suite.in_guest(relog.arg("run"), job),
            Way::Record => suite.in_guest(record(relog), job),
            Way::RecordSoft => suite.in_guest(Mode::Soft.apply(record(relog)), job),
            Way::RecordTwoVcpus => suite.in_guest(record(relog).arg("--cpus=2"), job),
            Way::Replay => relog.arg("replay").arg(log),
            Way::QemuRecord => qemu("record"),
            Way::QemuReplay => qemu("replay"),
        }
    }

    /// QEMU's replay sometimes hangs, so it gets three times the seconds that its recording took.
    fn measure(self, command: Run, recorded: f64) -> Option<Measurement> {
        match self.way {
            Way::QemuReplay => {
                measure_within(command, Duration::from_secs_f64(3.0 * recorded)).ok()
            }
            _ => Some(measure(command)),
        }
    }
}

struct Sample {
    measured: Measurement,
    log_megabytes: Option<f64>,
}

type Samples<'a> = BTreeMap<(&'a str, Column<'a>), Vec<Sample>>;

/// `ways` starts with [`Way::Native`], and has each replay just after its recorder.
pub fn run(suite: Suite, jobs: &[String], ways: &[Way], options: &Options) {
    let mut columns: Vec<_> = ways.iter().map(|&way| Column { way, other: None }).collect();
    if let Some(other) = &options.other {
        // Fail now, and not after the first jobs have run.
        Run::new(other).arg("--version").succeeds();
        let relog_ways = ways.iter().filter(|way| way.uses_relog());
        columns.extend(relog_ways.map(|&way| Column { way, other: Some(other) }));
    }
    let log = scratch("bench").join("log");
    let mut samples = Samples::new();
    for round in 1..=options.rounds {
        for job in jobs {
            let (mut checksum, mut last_total) = (None, 0.0);
            for &column in &columns {
                let reads_log = column.way.recorder().is_some();
                if !reads_log {
                    _ = fs::remove_file(&log);
                }
                let label = format!("round {round}: {job} {}", column.name());
                let command = column.command(suite, job, &log);
                let Some(measured) = column.measure(command, last_total) else {
                    eprintln!("{label} failed or hung");
                    continue;
                };
                last_total = measured.total;
                eprintln!("{label} {:.2} s", measured.work);
                let native_checksum = checksum.get_or_insert_with(|| measured.result.clone());
                assert_eq!(&measured.result, native_checksum, "{label} gave another checksum");
                let size = fs::metadata(&log).ok().filter(|_| !reads_log);
                let log_megabytes = size.map(|file| file.len() as f64 / 1e6);
                samples.entry((job, column)).or_default().push(Sample { measured, log_megabytes });
            }
        }
    }
    columns.sort();
    report(jobs, &columns, &samples);
}

fn report(jobs: &[String], columns: &[Column], samples: &Samples) {
    let figure = |job: &str, column: Column, pick: &dyn Fn(&Sample) -> Option<f64>| {
        let values: Option<Vec<f64>> = samples.get(&(job, column))?.iter().map(pick).collect();
        values.map(median)
    };
    let work =
        |job: &str, column: Column| figure(job, column, &|sample| Some(sample.measured.work));
    let guests = &columns[1..];
    table("Native seconds, on one core", jobs, &[NATIVE], work);
    table("Times native, without the boot", jobs, guests, |job, column| {
        Some(work(job, column)? / work(job, NATIVE)?)
    });
    table("Seconds to boot and warm up", jobs, guests, |job, column| {
        figure(job, column, &|sample| Some(sample.measured.boot))
    });
    table("File size in MB, with snapshots and disk reads", jobs, guests, |job, column| {
        figure(job, column, &|sample| sample.log_megabytes)
    });
    table("Peak memory in MB", jobs, guests, |job, column| {
        figure(job, column, &|sample| Some(sample.measured.memory))
    });
}

/// Prints a Markdown table of the columns that have the figure.
fn table(
    title: &str,
    jobs: &[String],
    columns: &[Column],
    cell: impl Fn(&str, Column) -> Option<f64>,
) {
    let fill = |&column: &Column| {
        let mut cells: Vec<_> = jobs.iter().map(|job| cell(job, column)).collect();
        let logarithms: Option<f64> = cells.iter().map(|cell| cell.map(f64::ln)).sum();
        cells.push(logarithms.map(|sum| (sum / jobs.len() as f64).exp()));
        cells.iter().any(Option::is_some).then(|| (column.name(), cells))
    };
    let columns: Vec<_> = columns.iter().filter_map(fill).collect();
    println!("\n{title}:\n");
    row("job", columns.iter().map(|(name, _)| name.clone()));
    row("---", columns.iter().map(|_| "---:".into()));
    let labels = jobs.iter().map(String::as_str).chain(["geometric mean"]);
    for (index, label) in labels.enumerate() {
        let text = |cell: Option<f64>| cell.map_or("-".into(), |cell| format!("{cell:.2}"));
        row(label, columns.iter().map(|(_, cells)| text(cells[index])));
    }
}

fn row(label: &str, cells: impl Iterator<Item = String>) {
    println!("| {label:<14} |{}", cells.map(|cell| format!(" {cell:>12} |")).collect::<String>());
}
