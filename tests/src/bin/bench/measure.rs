//! Times a job by the host's clock, from the moments at which its lines arrive.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use relog_tests::{Run, status_bytes, workloads::START};

const LIMIT: Duration = Duration::from_secs(1800);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);

/// One run of a job that prints [`START`], works, and prints one line of result.
pub struct Measurement {
    /// Seconds until the start.
    pub boot: f64,
    /// Seconds from the start to the result.
    pub work: f64,
    /// Seconds from launch to exit.
    pub total: f64,
    /// The peak resident memory of the launched process, in MB.
    pub memory: f64,
    pub result: String,
}

pub fn measure(run: Run) -> Measurement {
    measure_within(run, LIMIT).unwrap_or_else(|failure| panic!("{failure}"))
}

/// Kills the job after `limit`. The error says how it ended.
pub fn measure_within(run: Run, limit: Duration) -> Result<Measurement, String> {
    let mut command = run.into_command();
    let launch = Instant::now();
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = child.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stdout = BufReader::new(child.stdout.take().expect("it is piped"));
    let reader = thread::spawn(move || {
        let lines = stdout.split(b'\n').map_while(Result::ok);
        let text = lines.map(|line| String::from_utf8_lossy(&line).trim().to_owned());
        text.map(|line| (launch.elapsed().as_secs_f64(), line)).collect::<Vec<_>>()
    });

    let mut memory = 0.0;
    let status = loop {
        memory = status_bytes(child.id(), "VmHWM:").map_or(memory, |bytes| bytes as f64 / 1e6);
        match child.try_wait().expect("it is our child") {
            Some(status) => break status,
            None if launch.elapsed() > limit => _ = child.kill(),
            None => thread::sleep(SAMPLE_INTERVAL),
        }
    };
    let total = launch.elapsed().as_secs_f64();
    let lines = reader.join().expect("the reader does not panic");
    let job = lines.windows(2).find(|pair| pair[0].1 == START).filter(|_| status.success());
    let Some([(boot, _), (end, result)]) = job else {
        return Err(format!("{command:?} ended with {status} after {lines:#?}"));
    };
    Ok(Measurement { boot: *boot, work: end - boot, total, memory, result: result.clone() })
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// How long a run takes, which must succeed.
pub fn seconds(run: Run) -> f64 {
    let start = Instant::now();
    run.succeeds();
    start.elapsed().as_secs_f64()
}
