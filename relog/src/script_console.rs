//! The prompt of `relog debug --script`.

use std::{
    io::{self, IsTerminal, Write},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use relog_debugger::{Console, ScriptSession, User};
use relog_introspect::Selector;
use relog_replay::Output;
use signal_hook::consts::SIGINT;

use crate::{
    error::{About, Result},
    input,
    sandbox::{self, Needs},
    text::escape_lines,
    units,
};

/// Whether Ctrl-C has been pressed since the last command.
struct Terminal(Arc<AtomicBool>);

impl User for Terminal {
    fn interrupts(&mut self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    fn show(&mut self, output: &Output) {
        _ = writeln!(io::stdout(), "{}", escape_lines(&String::from_utf8_lossy(&output.bytes)));
    }
}

/// Carries out the commands on standard input.
pub fn run(file: &Path, process: Option<&Selector>, budget: usize) -> Result {
    sandbox::enter(Needs::of_reader(file))?;
    let session = ScriptSession::open(&input::open(file)?, process, budget).about(file)?;
    let mut console = Console::new(session, units::time_within);
    let mut terminal = Terminal(Arc::default());
    signal_hook::flag::register(SIGINT, terminal.0.clone())?;
    let (mut command, mut input) = (String::from("frame"), io::stdin().lines());
    while !matches!(command.trim(), "quit" | "q") {
        terminal.0.store(false, Ordering::Relaxed);
        match console.execute(&command, &mut terminal) {
            Ok(answer) => writeln!(io::stdout(), "{answer}")?,
            Err(error) => eprintln!("relog: {error}"),
        }
        if io::stdin().is_terminal() {
            eprint!("(relog) ");
        }
        // An empty line repeats the last command.
        let Some(line) = input.next().transpose()? else { break };
        if !line.trim().is_empty() {
            command = line;
        }
    }
    Ok(())
}
