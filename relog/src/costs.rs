//! How `relog info` shows where the recorder's time went.

use relog_introspect::Text;
use relog_recording::{Activity, Costs, KeptOut, Obstacle};
use serde_json::{Value, json};

use crate::text::seconds;

/// The lines about processes that are printed. The JSON has all.
const MOST_LINES: usize = 8;

/// An activity's key in JSON, and its words.
fn describe_activity(activity: Activity) -> (&'static str, &'static str) {
    match activity {
        Activity::Kvm => ("kvm", "user code in KVM"),
        Activity::User => ("user", "user code, translated"),
        Activity::Kernel => ("kernel", "kernel code, translated"),
        Activity::Checks => ("checks", "checks and landmarks"),
        Activity::Checkpoints => ("checkpoints", "checkpoints"),
    }
}

/// The same for an obstacle.
fn describe_obstacle(obstacle: Obstacle) -> (&'static str, &'static str) {
    match obstacle {
        Obstacle::NoKvm => ("no-kvm", "KVM was not used"),
        Obstacle::ShortBursts => ("short-bursts", "it often enters the kernel or reads the clock"),
        Obstacle::LargeWrites => ("large-writes", "too much memory is being written"),
        Obstacle::Code => ("code", "it runs or rewrites code that KVM must not run"),
        Obstacle::State => ("state", "it single-steps, or has unusual flags or segments"),
        Obstacle::Checkpoint => ("checkpoint", "it waited for a checkpoint"),
    }
}

fn name(entry: &KeptOut) -> Option<Text> {
    (!entry.name.is_empty()).then(|| Text(entry.name.into()))
}

pub fn time_as_json(costs: &Costs) -> Value {
    let pair = |activity| (describe_activity(activity).0, seconds(costs.spent(activity)));
    Value::from_iter(Activity::ALL.map(pair))
}

pub fn kept_out_as_json(costs: &Costs) -> Value {
    let to_json = |entry: KeptOut| {
        json!({
            "name": name(&entry).as_ref().map(Text::lossy),
            "reason": describe_obstacle(entry.obstacle).0,
            "seconds": seconds(entry.nanos),
        })
    };
    costs.kept_out().into_iter().map(to_json).collect()
}

pub fn time_as_lines(costs: &Costs) -> [String; Activity::ALL.len()] {
    Activity::ALL.map(|activity| {
        let (words, spent) = (describe_activity(activity).1, costs.spent(activity));
        let percent = 100.0 * spent as f64 / costs.total().max(1) as f64;
        format!("{words:<24}{:>9.3} s{percent:>7.1}%", seconds(spent))
    })
}

pub fn kept_out_as_lines(costs: &Costs) -> Vec<String> {
    let line = |entry: &KeptOut| {
        let name = name(entry).map_or("(unknown)".into(), |name| name.to_string());
        let why = describe_obstacle(entry.obstacle).1;
        format!("{name:<24}{:>9.3} s  {why}", seconds(entry.nanos))
    };
    let all = costs.kept_out();
    let mut lines: Vec<_> = all.iter().take(MOST_LINES).map(line).collect();
    if all.len() > MOST_LINES {
        lines.push(format!("and {} more, which --json lists", all.len() - MOST_LINES));
    }
    lines
}
