//! A lineage as JSON.

use std::ops::Range;

use relog_analysis::lineage::{Action, Gap, Lineage, Linkage, Part, Step};
use serde_json::{Value, json};

use crate::{frames::place_to_json, text::seconds};

pub fn object(lineage: &Lineage, linkage: Linkage) -> Value {
    let steps = |has_source| {
        let chosen = lineage.steps.iter().filter(move |step| step.from.is_some() == has_source);
        chosen.map(step).collect::<Vec<_>>()
    };
    json!({
        "asked": places(&lineage.asked).next(),
        "linkage": linkage.to_string(),
        "places": lineage.places.iter().flat_map(places).collect::<Vec<_>>(),
        "steps": steps(true),
        "made": steps(false),
        "gaps": lineage.gaps.iter().map(gap).collect::<Vec<_>>(),
    })
}

fn places(part: &Part) -> impl Iterator<Item = Value> {
    let ranges = part.bytes.iter().map(|bytes| &bytes.range);
    ranges
        .map(|range| json!({ "place": part.place.lossy(), "start": range.start, "end": range.end }))
}

fn ranges<'a>(ranges: impl IntoIterator<Item = &'a Range<u64>>) -> Value {
    ranges.into_iter().map(|range| json!({ "start": range.start, "end": range.end })).collect()
}

fn step(step: &Step) -> Value {
    let mut object = action(&step.write);
    for (key, part) in step.from.iter().map(|part| ("from", part)).chain([("to", &step.to)]) {
        object[key] = part.place.lossy().into();
        object[format!("{key}_bytes")] = ranges(part.bytes.iter().map(|bytes| &bytes.range));
    }
    object["read"] = step.read.as_ref().map(action).into();
    if !step.carries.is_empty() {
        object["carries"] = ranges(&step.carries);
    }
    object
}

fn action(Action { by, at, line }: &Action) -> Value {
    json!({
        "pid": by.pid,
        "name": by.name.lossy(),
        "time": seconds(at.time),
        "position": at.position.to_string(),
        "frame": line.as_ref().map(place_to_json),
    })
}

fn gap(Gap { times, at }: &Gap) -> Value {
    json!({ "start": seconds(times.start), "end": seconds(times.end), "position": at.to_string() })
}
