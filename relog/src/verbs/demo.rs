//! `relog demo`: a tour that runs the other verbs as a user would.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
};

use crate::error::{About, Error, Result};

/// Record the default guest, run the stages on it, and write its page
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog demo -o tour")]
pub struct Args {
    /// Keep the recordings in this folder [default: a temporary one]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Replace the recordings of an earlier demo
    #[arg(long)]
    force: bool,
}

const SECRET: &str = "hunter2-4711";
const SCRIPT: &str = "echo \"lucky number $(od -An -N2 -tu2 /dev/urandom)\"; \
                      echo password=hunter2-4711 >/tmp/login; seq 100000 | sha256sum";
const PAGE: &str = "vm.html";
const FILES: [&str; 5] = ["vm.rec", "slice.rec", "pruned.rec", "redacted.rec", PAGE];

/// What to say, and the arguments of the command that shows it.
const STEPS: &[(&str, &[&str])] = &[
    ("Boot Linux and record all of it.", &["record", "-o", "vm.rec", "--", "sh", "-c", SCRIPT]),
    ("Replay computes the same output again, random number included.", &["replay", "vm.rec"]),
    ("The processes are found from outside the guest.", &["ps", "vm.rec"]),
    ("Cut one of them out.", &["slice", "vm.rec", "--process", "sha256sum", "-o", "slice.rec"]),
    ("The slice replays alone, without the kernel or its neighbours.", &["replay", "slice.rec"]),
    ("Drop the memory that the run never reads.", &["prune", "vm.rec", "-o", "pruned.rec"]),
    ("Take the password out.", &["redact", "pruned.rec", "--string", SECRET, "-o", "redacted.rec"]),
    ("Check that it is gone.", &["audit", "redacted.rec", "--string", SECRET]),
    ("What is left still replays exactly.", &["verify", "redacted.rec"]),
    ("Draw the run as a page that stands alone.", &["view", "vm.rec", "-o", PAGE]),
];

pub fn run(args: Args) -> Result {
    let temporary;
    let folder = match &args.output {
        Some(folder) => folder,
        None => {
            temporary = tempfile::Builder::new().prefix("relog-demo-").tempdir()?;
            temporary.path()
        }
    };
    fs::create_dir_all(folder).about(folder)?;
    for path in FILES.map(|name| folder.join(name)) {
        crate::output::OutputArgs { path: path.clone(), force: args.force }.check(&[])?;
        _ = fs::remove_file(path);
    }

    for (comment, arguments) in STEPS {
        let words: Vec<_> = arguments.iter().map(|word| quote(word)).collect();
        println!("# {comment}\n$ relog {}", words.join(" "));
        step(folder, arguments)?;
        println!();
    }
    for name in FILES {
        println!("{:>9} KB  {name}", folder.join(name).metadata()?.len().div_ceil(1000));
    }
    let page = match &args.output {
        Some(folder) => {
            println!("\nNext: relog debug {}", quote(&folder.join("slice.rec").to_string_lossy()));
            path::absolute(folder.join(PAGE))?
        }
        None => {
            println!("\nTo keep the recordings: relog demo -o DIR");
            // The page outlives the folder.
            let kept = folder.with_extension("html");
            fs::hard_link(folder.join(PAGE), &kept).about(&kept)?;
            kept
        }
    };
    println!("Open the page in a browser: {}", page.display());
    Ok(())
}

fn step(folder: &Path, arguments: &[&str]) -> Result {
    let mut relog = Command::new(env::current_exe()?);
    let status =
        relog.arg0("relog").args(arguments).current_dir(folder).stdin(Stdio::null()).status()?;
    if !status.success() {
        let verb = arguments[0];
        return Err(Error::failure(format_args!("{verb} failed ({status}); try: relog doctor")));
    }
    Ok(())
}

fn quote(word: &str) -> String {
    if word.contains(' ') { format!("'{word}'") } else { word.into() }
}
