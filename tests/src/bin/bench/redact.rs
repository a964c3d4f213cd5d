//! What redaction costs, beside a plain replay.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::ValueEnum;
use relog_tests::{
    Mode, Recording, Run, proportional_bytes, relog, scratch, scripts_root, workloads::Suite,
};

use crate::measure::{median, seconds};

const SECRET: &str = "c8Rk2Zp0Wm7Xv4Tq9Lb1Nd6Hs3Fy5GjA";
/// What PostgreSQL stores of it.
const VERIFIER: &str = "SCRAM-SHA-256$4096:cmVsb2cgYmVuY2htYXJrIQ==$\
    61bbAXHyIe7XnqtVvv1Pqbab3MN/QtIYfodwrC4ZHFM=:0CRPRvK/t2I85lNcqPO7hKil3lecZyDuJCVCtwQoII0=";
const LIMIT: Duration = Duration::from_secs(3600);
const MEMORY_MIB: u64 = 512;

/// Time and memory of `redact`, boot and audit included, as multiples of `verify` and of guest RAM
#[derive(clap::Args)]
pub struct Args {
    /// The guests; by default all
    guests: Vec<Guest>,
    /// How often to measure each
    #[arg(long, default_value_t = 3)]
    rounds: usize,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Guest {
    /// Python, PHP, node and Perl each take the secret apart
    Scripts,
    /// nginx gets it in 2,001 requests
    Nginx,
    /// One login to PostgreSQL, with SCRAM
    Login,
    /// The same after `initdb` has been given the password, and has left it all over its heap
    Initdb,
    /// It is hashed once, amid much other work
    Bulk,
}

impl Guest {
    fn root(self) -> Option<PathBuf> {
        match self {
            Self::Scripts | Self::Nginx => Some(scripts_root()),
            Self::Login | Self::Initdb => Some(Suite::Services.root()),
            Self::Bulk => None,
        }
    }

    fn script(self) -> &'static str {
        match self {
            Self::Scripts => {
                r#"python3 -S -c 'print(" ".join(open("/token").read()))'
                php -n -r '$s = file_get_contents("/token"); for ($i = strlen($s); $i--;) echo $s[$i];'
                node -e 'console.log(fs.readFileSync("/token", "utf8").split("").reverse().join(""))'
                perl -ne 'print join "x", split //' /token"#
            }
            Self::Nginx => {
                r#"nginx; ab -q -n 2001 -H "Authorization: Bearer $(cat /token)" http://127.0.0.1/"#
            }
            Self::Login | Self::Initdb => {
                r#"PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; cd /tmp; echo "$0" >verifier
                as="setpriv --reuid postgres --regid postgres --clear-groups"; chmod a+r /token
                $as initdb -N -A scram-sha-256 --pwfile "$1" data
                $as pg_ctl -D data -l log -o '-k /tmp -c dynamic_shared_memory_type=sysv' -w start
                PGPASSWORD=$(cat /token) psql -h 127.0.0.1 -U postgres -c 'SELECT 1'"#
            }
            Self::Bulk => {
                "head -c 192m /dev/urandom >/fill; seq 2000000 | gzip | gunzip | sha256sum
                base64 /token; sha256sum /token; seq 200000 | sort | md5sum"
            }
        }
    }

    fn record(self, token: &Path) -> Recording {
        let password = if matches!(self, Self::Login) { "verifier" } else { "/token" };
        Recording::with(Mode::Auto, |record| {
            record
                .arg(format!("--memory={MEMORY_MIB}M"))
                .arg(format!("--copy={}:/token", token.display()))
                .args(self.root().map(|root| format!("--rootfs={}", root.display())))
                .args(["--", "sh", "-ec", self.script(), VERIFIER, password])
        })
    }
}

pub fn run(Args { guests, rounds }: Args) {
    let folder = scratch("redact");
    let (token, output) = (folder.join("token"), folder.join("out.rec"));
    fs::write(&token, SECRET).expect("the folder is ours");
    let size = |file: &Path| fs::metadata(file).expect("it was just written").len() as f64;
    println!(
        "{:<10}{:>10}{:>10}{:>10}{:>10}{:>10}",
        "", "verify s", "redact s", "x verify", "x RAM", "x size"
    );
    for &guest in if guests.is_empty() { Guest::value_variants() } else { &guests } {
        let input = guest.record(&token).path;
        let redact = || relog!["redact", input, "-o", output, "--force", "--string", SECRET];
        let round = |_| {
            [relog!["verify", input, "--jobs=1"], redact()].map(|run| seconds(run.limit(LIMIT)))
        };
        let rounds: Vec<_> = (0..rounds).map(round).collect();
        let [plain, seconds] = [0, 1].map(|at| median(rounds.iter().map(|it| it[at])));
        let bytes = peak_memory(redact()) as f64;
        let (name, time) = (format!("{guest:?}").to_lowercase(), seconds / plain);
        let (memory, size) = (bytes / (MEMORY_MIB << 20) as f64, size(&output) / size(&input));
        println!("{name:<10}{plain:>10.2}{seconds:>10.2}{time:>10.1}{memory:>10.2}{size:>10.2}");
    }
}

/// It counts a page once, however many apertures map it. Looking slows the run, so that is not timed.
fn peak_memory(run: Run) -> u64 {
    let (running, mut peak) = (run.limit(LIMIT).spawn(), 0);
    while let Some(bytes) = proportional_bytes(running.pid()) {
        peak = bytes.max(peak);
        std::thread::sleep(Duration::from_millis(50));
    }
    running.wait().with_status(0);
    peak
}
