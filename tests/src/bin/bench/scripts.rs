//! What following a script costs.

use std::time::Instant;

use relog_tests::{Mode, Recording, Run, debian_root, relog};

const PYTHON: &str = "def f(n):\n  return n * n % 7\nt = 0\nfor i in range(ROUNDS):\n  t += f(i)";
const PERL: &str =
    "sub f {\nreturn $_[0] * $_[0] % 7;\n}\nfor my $i (1..ROUNDS) {\n$t += f($i);\n}";
const STEPS: usize = 200;

/// The time of `lines` as a multiple of a replay's, and of a step back in `debug --script`
#[derive(clap::Args)]
pub struct Args {
    /// How often each script's loop runs
    #[arg(long, default_value_t = 1_000_000)]
    rounds: u64,
}

fn seconds(run: Run) -> f64 {
    let start = Instant::now();
    run.succeeds();
    start.elapsed().as_secs_f64()
}

pub fn run(args: Args) {
    for (program, flag, script) in [("python3", "-c", PYTHON), ("perl", "-e", PERL)] {
        let script = script.replace("ROUNDS", &args.rounds.to_string());
        let recording = Recording::with(Mode::Auto, |record| {
            record.arg("--rootfs").arg(debian_root()).args(["--", program, flag, &script])
        });
        let slice = recording.stage(&["slice", "--process", program]);
        let (replay, lines) = (seconds(relog!["replay", slice]), seconds(relog!["lines", slice]));

        let middle =
            relog!["verify", slice, "--json"].json()["instructions"].as_u64().expect("a count") / 2;
        let debug = |steps| {
            let commands = format!("goto @{middle}\n{}", "reverse-step\n".repeat(steps));
            seconds(relog!["debug", slice, "--script"].input(commands))
        };
        let step = 1e3 * (debug(STEPS) - debug(0)) / STEPS as f64;
        println!(
            "{program}: replay {replay:.2} s, lines {:.1}x that, a step back {step:.1} ms",
            lines / replay
        );
    }
}
