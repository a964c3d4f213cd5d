//! The same session in the real gdb, forwards and backwards, on both builds.

use std::path::Path;

use super::{
    Build,
    compare::{Comparison, in_lines},
    files::{self, File, Kind},
};

/// Shows where the replay is.
const LOOK: [&str; 2] = ["monitor when", "info registers"];

/// gdb's commands, and the texts which show that they had their effect.
pub struct Session {
    commands: Vec<String>,
    expected: &'static [&'static str],
    kind: Kind,
}

impl Session {
    /// A session that suits `file`, and anything of the same kind that is made from it.
    pub fn on(file: &File) -> Self {
        let (start, _) = file.life_of_overflow();
        let go_to_start = format!("monitor goto {}", start + 0.001);
        let (mut steps, expected): (Vec<&str>, &[&str]) = match file.kind {
            Kind::ProcessSlice => (
                vec![
                    "break milestone; continue; backtrace; info threads",
                    "continue; backtrace",
                    "reverse-continue; delete",
                    "watch neighbours.hot; continue; continue",
                    "reverse-continue; delete",
                    "continue; backtrace",
                ],
                &["milestone (number=2)", "Old value = 1"],
            ),
            Kind::Original | Kind::MachineExcerpt => (
                vec![
                    &go_to_start,
                    "break *__x64_sys_pipe2; continue; monitor ps",
                    "delete; stepi 50",
                    "break *__x64_sys_clock_nanosleep; reverse-continue; delete",
                ],
                &["in __x64_sys_pipe2 ()", "in __x64_sys_clock_nanosleep ()"],
            ),
        };
        steps.push("reverse-stepi 20");
        if file.kind != Kind::Original {
            steps.extend(["monitor goto @1000000; print $position", "monitor goto end"]);
        }
        let commands = steps.iter().flat_map(|step| step.split("; ").chain(LOOK));
        Self { commands: commands.map(Into::into).collect(), expected, kind: file.kind }
    }

    /// Compares the release on the file `old` with today's build on `new`.
    pub fn compare(&self, comparison: &mut Comparison, old: &Path, new: &Path) {
        let before = self.transcript(Build::Release, old);
        for text in self.expected {
            assert!(before.contains(text), "no {text:?} from {}:\n{before}", old.display());
        }
        let today = self.transcript(Build::Today, new);
        let difference = in_lines(&before, &today, |old, new| match self.kind {
            // The release counted an original's positions from wherever its replay began.
            Kind::Original => without_positions(old) == without_positions(new),
            Kind::MachineExcerpt | Kind::ProcessSlice => old == new,
        });
        comparison.note(format!("gdb on {}", new.display()), difference);
    }

    fn transcript(&self, build: Build, file: &Path) -> String {
        let commands = self.commands.iter().flat_map(|command| ["-ex", command]);
        let gdb = build.run("debug", file).arg(files::sysroot());
        let gdb = gdb.args(["--", "-nx", "-batch"]).args(commands);
        let output = gdb.env("DEBUGINFOD_URLS", "").succeeds();
        // The answers of monitor commands go to standard error.
        output.text() + &output.stderr
    }
}

fn without_positions(line: &str) -> Vec<&str> {
    let is_register = line.starts_with("position ");
    let words = line.split_whitespace().take(if is_register { 1 } else { usize::MAX });
    words.filter(|word| !word.starts_with('@')).collect()
}

#[test]
#[ignore = "builds the release"]
fn gdb_gets_the_same_answers() {
    let mut comparison = Comparison::default();
    for file in files::all() {
        Session::on(file).compare(&mut comparison, &file.path, &file.path);
    }
    comparison.assert_alike();
}
