//! `relog connections`.

use std::path::PathBuf;

use relog_analysis::{io::Topic, network::Connection};
use serde_json::{Value, json};

use crate::{
    clock::Clock,
    error::{About, Result},
    input, io_history,
    jobs::JobsArgs,
    sandbox::{Confined, Needs},
    text::{print_json, seconds},
};

/// List the TCP connections and UDP flows of a recording, on loopback and on the network
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relog connections vm.rec\n  relog connections vm.rec --json")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Print clock times, in UTC, in place of seconds
    #[arg(long)]
    clock: bool,
    /// Print an array of objects
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    jobs: JobsArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).keeps_answers()
    }
}

pub fn run(args: Args) -> Result {
    let file = &args.file;
    let jobs = args.jobs.start_and_confine(file, args.needs())?;
    let recording = input::open(file)?;
    let clock = args.clock.then(|| Clock::of(&recording)).transpose().usage_about(file)?;
    let history = io_history::list(file, &recording, &jobs, Topic::Connections)?;
    let (items, clock) = (history.connections.iter(), clock.as_ref());
    if args.json {
        return print_json(&items.map(|connection| to_json(connection, clock)).collect());
    }
    let heading =
        ["ID", "PROTO", "LOCAL", "REMOTE", "START", "END", "RECEIVED", "SENT", "PID", "NAME"];
    let rows = items.map(|connection| to_row(connection, clock));
    let rows: Vec<_> = std::iter::once(heading.map(String::from)).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: [usize; COLUMNS] = std::array::from_fn(width);
    for row in &rows {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        println!("{}", cells.join("  ").trim_end());
    }
    Ok(())
}

const COLUMNS: usize = 10;

fn to_row(connection: &Connection, clock: Option<&Clock>) -> [String; COLUMNS] {
    let Connection { id, endpoints, owner, start, end, received, sent, .. } = connection;
    let time =
        |time| clock.map_or_else(|| format!("{:.3}", seconds(time)), |it| it.time_of_day(time, 3));
    let absent = || "-".to_owned();
    [
        id.to_string(),
        endpoints.protocol.to_string(),
        endpoints.local.to_string(),
        endpoints.remote.to_string(),
        time(start.time),
        end.map_or_else(absent, |end| time(end.time)),
        received.to_string(),
        sent.to_string(),
        owner.as_ref().map_or_else(absent, |owner| owner.pid.to_string()),
        owner.as_ref().map_or_else(absent, |owner| owner.name.to_string()),
    ]
}

fn to_json(connection: &Connection, clock: Option<&Clock>) -> Value {
    let Connection { id, endpoints, owner, start, end, received, sent, peer } = connection;
    let mut object = json!({
        "id": id,
        "protocol": endpoints.protocol.to_string(),
        "local": endpoints.local.to_string(),
        "remote": endpoints.remote.to_string(),
        "pid": owner.as_ref().map(|owner| owner.pid),
        "name": owner.as_ref().map(|owner| owner.name.lossy()),
        "start": seconds(start.time),
        "end": end.map(|end| seconds(end.time)),
        "position": start.position.to_string(),
        "end_position": end.map(|end| end.position.to_string()),
        "received": received,
        "sent": sent,
        "peer": peer,
    });
    if let Some(clock) = clock {
        object["clock"] = clock.dated(start.time).into();
        object["end_clock"] = end.map(|end| clock.dated(end.time)).into();
    }
    object
}
