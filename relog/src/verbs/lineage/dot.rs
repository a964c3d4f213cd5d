//! A lineage as a graph for Graphviz: a box for each place, and an arrow for each step.

use std::collections::BTreeMap;

use relog_analysis::lineage::{Action, Lineage, Part};

use super::story;

pub fn graph(lineage: &Lineage) -> String {
    // Files that had one path at different times share a box.
    let mut boxes = BTreeMap::<String, Vec<String>>::new();
    for part in [&lineage.asked].into_iter().chain(&lineage.places) {
        let lines =
            boxes.entry(part.place.to_string()).or_insert_with(|| vec![part.place.to_string()]);
        lines.extend(part.about.clone().into_iter().chain([story::ranges(part)]));
    }
    let name = |part: &Part| string(&[part.place.to_string()]);
    let mut lines = vec!["node [shape=box]".to_owned()];
    lines.extend(
        boxes.values().map(|text| format!("{} [label={}]", string(&text[..1]), string(text))),
    );
    lines.push(format!("{} [style=bold]", name(&lineage.asked)));
    for step in &lineage.steps {
        let Action { by, at, line } = &step.write;
        let process = format!("{} ({})", by.name, by.pid);
        let from = step.from.as_ref().map_or_else(|| string(std::slice::from_ref(&process)), name);
        if step.from.is_none() {
            lines.push(format!("{from} [shape=ellipse]"));
        }
        let label: Vec<_> = [process, at.position.to_string()]
            .into_iter()
            .chain(line.iter().map(ToString::to_string))
            .collect();
        lines.push(format!("{from} -> {} [label={}]", name(&step.to), string(&label)));
    }
    if !lineage.gaps.is_empty() {
        lines.push(format!("label={}", string(&story::gaps(&lineage.gaps))));
    }
    format!("digraph lineage {{\n  {};\n}}\n", lines.join(";\n  "))
}

/// Some lines as one quoted string, in which Graphviz takes nothing for an escape or an entity.
fn string(lines: &[String]) -> String {
    let escape =
        |line: &String| line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", lines.iter().map(escape).collect::<Vec<_>>().join("\\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_end_its_string() {
        assert_eq!(string(&[r#"a\"]; &lt;\N"#.into(), "b".into()]), r#""a\\\"]; &amp;lt;\\N\nb""#);
    }
}
