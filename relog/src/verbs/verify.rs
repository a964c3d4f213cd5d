//! `relog verify`.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::{
    error::{About, Result},
    input,
    progress::Progress,
    text,
};

/// Replay a recording quietly, checking everything
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog verify vm.rec")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Args { file, json }: Args) -> Result {
    let result = verify(&file);
    match &result {
        Ok(instructions) if json => {
            text::print_json(&json!({ "ok": true, "instructions": instructions }))?;
        }
        Ok(instructions) => println!("{}: ok, {instructions} instructions", file.display()),
        Err(error) if json => {
            text::print_json(
                &json!({ "ok": false, "instructions": null, "error": error.message }),
            )?;
        }
        Err(_) => {}
    }
    result.map(drop)
}

fn verify(file: &Path) -> Result<u64> {
    let recording = input::open(file)?;
    let progress = Progress::over("verifying", &recording);
    relog_replay::verify(&recording, &mut |time| progress.set(time)).about(file)
}
