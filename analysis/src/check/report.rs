//! The last pass: goes to each position that a fault names, and reads the stack there.

use std::collections::BTreeMap;

use relog_introspect::Text;
use relog_introspect::scripts::{StackFrame, Stacks};
use relog_recording::Reader;
use relog_replay::{Moment, Position, Replay, Result};
use rustc_hash::FxHashMap;

use super::faults::{FRAMES_COMPARED, Fault, Site};
use super::{Finding, Scene};

/// Gives the faults their stacks, and folds those that the source code does not tell apart.
pub fn findings(
    recording: &Reader,
    mut faults: Vec<Fault>,
    stacks: &mut Stacks,
    progress: &dyn Fn(u64),
) -> Result<Vec<Finding>> {
    faults.sort_by_key(|fault| fault.site.position);
    let scenes = scenes(recording, &faults, stacks, progress)?;
    let scene = |site: Site| scenes[&site.position].clone();
    let (mut findings, mut by_source) = (Vec::<Finding>::new(), FxHashMap::default());
    for Fault { diagnosis, site, count, lost_bytes } in faults {
        let key = (diagnosis.kind, source(&scenes[&site.position].frames));
        let index = *by_source.entry(key).or_insert(findings.len());
        if let Some(finding) = findings.get_mut(index) {
            finding.count += count;
            finding.lost_bytes += lost_bytes;
            continue;
        }
        findings.push(Finding {
            kind: diagnosis.kind,
            description: diagnosis.description,
            scene: scene(site),
            related: diagnosis.related.into_iter().map(|(how, site)| (how, scene(site))).collect(),
            count,
            lost_bytes,
        });
    }
    Ok(findings)
}

fn scenes(
    recording: &Reader,
    faults: &[Fault],
    stacks: &mut Stacks,
    progress: &dyn Fn(u64),
) -> Result<BTreeMap<Position, Scene>> {
    let related = faults.iter().flat_map(|it| &it.diagnosis.related).map(|(_, site)| site);
    let sites = faults.iter().map(|fault| &fault.site).chain(related);
    let sites: BTreeMap<_, _> = sites.map(|site| (site.position, site.function)).collect();
    let mut scenes = BTreeMap::new();
    let Some(&first) = sites.keys().next() else { return Ok(scenes) };
    let mut replay = Replay::at(recording, Moment::Position(first))?;
    for (position, function) in sites {
        if position != first {
            replay.seek(Moment::Position(position))?;
        }
        progress(replay.time());
        let thread = replay.processes().running().expect("a thread ran here in an earlier pass");
        let mut frames = replay.stack(stacks, thread.process, thread.thread);
        if let (Some(innermost), Some(function)) = (frames.first_mut(), function) {
            innermost.place.function = Some(function.name.into());
        }
        scenes.insert(position, Scene { at: replay.now(), thread, frames });
    }
    Ok(scenes)
}

/// The innermost lines of a stack, or its offsets in files if it has no lines.
fn source(frames: &[StackFrame]) -> Vec<(Text, u64)> {
    let line = |it: &StackFrame| Some((it.place.file.clone()?, it.place.line?.into()));
    let lines: Vec<_> = frames.iter().filter_map(line).take(FRAMES_COMPARED).collect();
    match lines.is_empty() {
        true => frames.iter().filter_map(|it| it.code.clone()).take(2 * FRAMES_COMPARED).collect(),
        false => lines,
    }
}
