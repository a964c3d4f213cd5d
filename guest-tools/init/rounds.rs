//! For `relog hunt`: runs the command again and again, until it fails.

use std::{fs::File, io::Write, time::Duration};

use crate::{
    Failure,
    command::{Started, start_on_pipes},
    job::{Job, NEW_ROUND},
    ports::Port,
    relay::{Pump, relay},
    supervisor::Supervisor,
    sys,
};

const SIGKILL: u8 = 9;

/// Returns the first status that is not zero. Each run has an empty input, and `limit` to end in.
pub fn run(job: &Job, limit: Duration, mut control: &File) -> Result<u8, Failure> {
    let ports = (Port::Stdout.open()?, Port::Stderr.open()?);
    let children = sys::child_signals()?;
    sys::run_first();
    loop {
        control.write_all(NEW_ROUND)?;
        let Started { pid, stdin, stdout, stderr } = start_on_pipes(job, &job.command)?;
        drop(stdin);
        let pumps = [
            None,
            Some(Pump::new(stdout, ports.0.try_clone()?)?),
            stderr.map(|stderr| Pump::new(stderr, ports.1.try_clone()?)).transpose()?,
        ];
        let mut supervisor = Supervisor::new(job, pid, children.try_clone()?, control);
        supervisor.set_time_limit(limit)?;
        match relay(pumps, supervisor)? {
            0 => sys::signal_group(pid, SIGKILL),
            status => return Ok(status),
        }
    }
}
