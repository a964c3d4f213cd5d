//! A stage of one's own: keeps a whole machine, except for what one program does in user mode.
//!
//! ```text
//! cargo run --example drop_process -- vm.rec xz without-xz.rec
//! ```
//!
//! The kernel's work for the program stays, and so does whatever the program hands to the kernel or
//! to other processes, because kept instructions read that. The relogger finds it by itself.

use std::env;
use std::error::Error;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use relog_slicers::{Options, Reader, Relogger, Replay, Selector, Stop, Unobserved, verify};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [input, name, output] = &arguments[..] else {
        return Err("usage: drop_process INPUT NAME OUTPUT".into());
    };
    let unwanted: Selector = name.parse()?;
    let mut replay = Replay::open(&Reader::open(input)?, 0)?;
    replay.require_processes()?;

    let file = File::options().write(true).create_new(true).mode(0o600).open(output)?;
    let options = Options::like(&replay, format!("drop_process {name}"));
    let mut relogger = Relogger::new(&replay, file, options)?;
    // The filter that hides nothing from the output.
    let filter = &mut Unobserved;

    relogger.keep();
    loop {
        match relogger.run(&mut replay, u64::MAX, filter)? {
            Stop::Returned => {
                let process = replay.running().and_then(|on| replay.processes().get(on.process));
                if process.is_some_and(|process| unwanted.fits(process)) {
                    relogger.skip(&mut replay, filter)?;
                }
            }
            Stop::Entering(_) => relogger.keep(),
            Stop::End => break,
            _ => {}
        }
    }
    let totals = relogger.finish(&mut replay, filter)?;

    verify(&Reader::open(output)?, &mut |_| {})?;
    println!("kept {} instructions, and cut {} in {} gaps", totals.kept, totals.cut, totals.gaps);
    Ok(())
}
