//! A lineage as text: a paragraph for each step, oldest first.

use relog_analysis::{
    io::ranges_text,
    lineage::{Action, Bytes, Gap, Lineage, Linkage, Part, Step, Way},
};
use relog_replay::time;

/// A part with more ranges than this shows the text of none.
const MOST_QUOTED: usize = 8;

pub fn tell(lineage: &Lineage, way: Way, linkage: Linkage) -> String {
    let asked = part(&lineage.asked);
    let mut paragraphs = vec![match way {
        Way::Backwards => format!("Where {asked} came from, under --linkage {linkage}:"),
        Way::Forwards => format!("Where {asked} went, under --linkage {linkage}:"),
    }];
    paragraphs.extend(lineage.steps.iter().map(|it| step(it, &lineage.asked)));
    if lineage.steps.is_empty() {
        paragraphs.push(match way {
            Way::Backwards => {
                "No process is seen to make them. They came from outside, or were there before."
                    .into()
            }
            Way::Forwards => "They are not seen to reach any other place.".into(),
        });
    }
    paragraphs.extend(gaps(&lineage.gaps));
    paragraphs.join("\n\n") + "\n"
}

fn step(step: &Step, asked: &Part) -> String {
    let mut lines = vec![step.from.as_ref().map_or("nothing that is followed".into(), part)];
    lines.extend(step.read.iter().map(|read| format!("  read by    {}", action(read))));
    let is_arrival = step.from.is_some() && step.to.place.0.starts_with(b"received:");
    if !is_arrival {
        lines.push(format!("  written by {}", action(&step.write)));
    }
    lines.push(format!(
        "  {} {}",
        if is_arrival { "arrived as" } else { "to        " },
        part(&step.to)
    ));
    let is_direct = step.from.as_ref().is_some_and(|from| from.place == asked.place);
    let is_all = step.carries.iter().eq(asked.bytes.iter().map(|bytes| &bytes.range));
    if !(step.carries.is_empty() || is_direct || is_all) {
        lines.push(format!("  carrying   {} {}", asked.place, ranges_text(&step.carries)));
    }
    lines.join("\n")
}

fn action(Action { by, at, line }: &Action) -> String {
    let line = line.as_ref().map(|line| format!(", in {line}")).unwrap_or_default();
    format!("{} ({}) at {}, {}s{line}", by.name, by.pid, at.position, time::Seconds(at.time))
}

fn part(part: &Part) -> String {
    let about = part.about.as_ref().map(|about| format!(" ({about})")).unwrap_or_default();
    let bytes = match part.bytes.len() {
        ..=MOST_QUOTED => part.bytes.iter().map(quote).collect::<Vec<_>>().join(", "),
        _ => ranges(part),
    };
    format!("{}{about} {bytes}", part.place)
}

pub fn ranges(part: &Part) -> String {
    ranges_text(&part.bytes.iter().map(|bytes| bytes.range.clone()).collect::<Vec<_>>())
}

/// The offsets, and the first bytes if they are mostly text.
fn quote(Bytes { range, start }: &Bytes) -> String {
    let is_text = |character: &char| {
        *character != char::REPLACEMENT_CHARACTER
            && (character.is_whitespace() || !character.is_control())
    };
    let text = start.lossy();
    if 4 * text.chars().filter(is_text).count() <= 3 * text.chars().count() {
        return format!("{range:?}");
    }
    let more = if (start.0.len() as u64) < range.end - range.start { "..." } else { "" };
    format!("{range:?} \"{}\"{more}", start.to_string().replace('"', "\\\""))
}

/// A sentence for the gaps in time, and one for the cuts of redaction.
pub fn gaps(gaps: &[Gap]) -> Vec<String> {
    let (cuts, long): (Vec<_>, Vec<_>) = gaps.iter().partition(|gap| gap.times.is_empty());
    let times: Vec<_> = long.iter().map(|gap| gap.times.clone()).collect();
    let long = long.first().map(|_| {
        format!(
            "The answer stops at a gap: the recording shows nothing of {}.",
            time::ranges_text(&times)
        )
    });
    let cuts = cuts.first().map(|first| {
        format!(
            "The answer stops at a gap wherever instructions were redacted: {} times, from {} on.",
            cuts.len(),
            first.at
        )
    });
    long.into_iter().chain(cuts).collect()
}
