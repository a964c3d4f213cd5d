//! What following a script costs.

use std::path::Path;

use relog_tests::{Mode, Recording, debian_root, relog, source};

use crate::measure::{median, seconds};

const PYTHON_LOOP: &str =
    "def f(n):\n  return n * n % 7\nt = 0\nfor i in range(1000000):\n  t += f(i)";
const PERL_LOOP: &str =
    "sub f {\nreturn $_[0] * $_[0] % 7;\n}\nfor my $i (1..1000000) {\n$t += f($i);\n}";
const REQUESTS: &str = r#"mkdir /var/notes
    for n in $(seq 200); do QUERY_STRING="name=note$n&text=hello" "$@"; done"#;
const STEPS: usize = 200;

/// The time of `lines` as a multiple of a replay's, and of a step back in `debug --script`
#[derive(clap::Args)]
pub struct Args {
    /// How often to measure each
    #[arg(long, default_value_t = 3)]
    rounds: usize,
}

fn record(command: &[&str]) -> Recording {
    Recording::with(Mode::Auto, |record| {
        let scripts = format!("--copy={}:/srv", source("guests/scripts").display());
        record.arg("--rootfs").arg(debian_root()).arg(scripts).arg("--").args(command)
    })
}

impl Args {
    fn compare_lines(&self, what: &str, file: &Path) {
        let round = |_| [seconds(relog!["replay", file]), seconds(relog!["lines", file])];
        let rounds: Vec<_> = (0..self.rounds).map(round).collect();
        let [replay, lines] = [0, 1].map(|index| median(rounds.iter().map(|it| it[index])));
        println!("{what}: replay {replay:.2} s, lines {:.1}x that", lines / replay);
    }

    /// In milliseconds, from the middle of a slice.
    fn step_back(&self, slice: &Path) -> f64 {
        let report = relog!["verify", slice, "--json"].json();
        let middle = report["instructions"].as_u64().expect("a count") / 2;
        let debug = |steps| {
            let commands = format!("goto @{middle}\n{}", "reverse-step\n".repeat(steps));
            seconds(relog!["debug", slice, "--script"].input(commands))
        };
        median((0..self.rounds).map(|_| 1e3 * (debug(STEPS) - debug(0)) / STEPS as f64))
    }
}

pub fn run(args: Args) {
    for (program, cgi, tight_loop) in [
        ("python3", "/srv/note.py", ["-c", PYTHON_LOOP]),
        ("perl", "/srv/note.pl", ["-e", PERL_LOOP]),
    ] {
        let server = record(&["sh", "-c", REQUESTS, "sh", program, cgi]);
        args.compare_lines(&format!("{program}, 200 requests to a CGI script"), &server.path);
        let requests = server.stage(&["slice", "--process", program]);
        args.compare_lines(&format!("{program}, the slice of those"), &requests);

        let looping = record(&[&[program][..], &tight_loop].concat());
        let slice = looping.stage(&["slice", "--process", program]);
        args.compare_lines(&format!("{program}, the slice of a tight loop"), &slice);
        println!("{program}, a step back in that: {:.1} ms", args.step_back(&slice));
    }
}
