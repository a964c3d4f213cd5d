//! A profile as folded stacks, and as a flame graph.

use std::io::{self, Write};

use inferno::flamegraph::color::{MultiPalette, Palette};
use inferno::flamegraph::{Options, from_lines};

use super::{Code, Node, NodeId, Tree};

impl Tree {
    /// Writes a line for each stack: its frames from the process down, and its microseconds.
    pub fn write_folded(&self, mut output: impl Write) -> io::Result<()> {
        self.folded("").iter().try_for_each(|line| writeln!(output, "{line}"))?;
        output.flush()
    }

    /// Writes a flame graph as SVG. The tree must have some time.
    pub fn write_flame_graph(&self, title: &str, mut output: impl Write) -> io::Result<()> {
        let mut options = Options::default();
        (options.title, options.count_name) = (title.into(), "µs".into());
        // This palette tells the suffixes of kernel and script frames, which it then drops.
        (options.colors, options.hash) = (Palette::Multi(MultiPalette::Java), true);
        from_lines(&mut options, self.folded("_[j]").iter().map(String::as_str), &mut output)?;
        output.flush()
    }

    /// Whether any stack has a microsecond.
    pub fn has_time(&self) -> bool {
        self.nodes().iter().any(|node| microseconds(node) > 0)
    }

    fn folded(&self, script_suffix: &str) -> Vec<String> {
        let frame = |id: NodeId| {
            let node = &self.nodes()[id.0];
            let suffix = match node.code {
                Code::Process | Code::Native => "",
                Code::Script => script_suffix,
                Code::Kernel => "_[k]",
            };
            harmless(&node.name) + suffix
        };
        let timed = self.nodes().iter().map(microseconds).enumerate().filter(|&(_, time)| time > 0);
        let line = |(index, time)| {
            let frames: Vec<_> = self.path(NodeId(index)).into_iter().map(frame).collect();
            format!("{} {time}", frames.join(";"))
        };
        let mut lines: Vec<_> = timed.map(line).collect();
        lines.sort();
        lines
    }
}

fn microseconds(node: &Node) -> u64 {
    node.own_time.saturating_add(500) / 1000
}

/// A name that a reader of folded stacks cannot take for two frames, a count or a comment.
fn harmless(name: &str) -> String {
    let name = name.trim().replace(';', ":");
    let ends_in_number = name.rsplit(' ').next().is_some_and(|word| word.parse::<f64>().is_ok());
    match name.as_str() {
        "" => "_".into(),
        _ if ends_in_number || name.starts_with('#') => name.replace([' ', '#'], "_"),
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_forge_a_frame_a_count_or_a_comment() {
        let names = ["a;b", "worker 12", "# note", " ", "operator new"].map(super::harmless);
        assert_eq!(names, ["a:b", "worker_12", "__note", "_", "operator new"]);
    }
}
