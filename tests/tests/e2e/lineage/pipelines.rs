//! Random pipelines, with a model of where each byte of their output comes from.

use std::{collections::BTreeSet, fs, ops::Range};

use fastrand::Rng;
use relog_tests::{Mode, Recording, Run, compile, scratch};

use super::{copies, lineage, offsets};

const SOURCE_LENGTH: usize = 10_000;

/// A byte in a pipeline.
#[derive(Clone, Copy)]
struct Byte {
    /// Its offset in /data/source, unless it is a constant.
    source: Option<usize>,
    /// Whether it has only ever been copied.
    is_copy: bool,
}

/// A command that prints a random part of the source, and those bytes.
fn excerpt(random: &mut Rng) -> (String, Vec<Byte>) {
    let (start, length) = (random.usize(..SOURCE_LENGTH - 200), random.usize(100..200));
    let bytes = (start..start + length).map(|at| Byte { source: Some(at), is_copy: true });
    (format!("tail -c +{} /data/source | head -c {length}", start + 1), bytes.collect())
}

const STAGES: usize = 16;

/// The command of one kind of stage, which does to `bytes` what this does. It may use `file`.
fn stage(kind: usize, random: &mut Rng, file: &str, bytes: &mut Vec<Byte>) -> String {
    let kept = random.usize(bytes.len().div_ceil(2)..=bytes.len());
    let mut look_up = |command: &str| {
        bytes.iter_mut().for_each(|byte| byte.is_copy = false);
        command.to_owned()
    };
    match kind {
        0 => look_up("tr a-z b-za"),
        1 => look_up("base64 | base64 -d"),
        2 => look_up("gzip | gzip -d"),
        3 => "dd bs=7 status=none".into(),
        4 => format!("{{ cat >/data/{file}; forget; cat /data/{file}; rm /data/{file}; }}"),
        5 => format!("{{ cat >/data/{file}; wget -q -O - http://127.0.0.1/{file}; }}"),
        6 => "relay shared".into(),
        7 => "relay socket".into(),
        8 => "relay mapped".into(),
        9 => "xargs /usr/local/bin/printf %s".into(),
        10 => {
            bytes.truncate(kept);
            format!("head -c {kept}")
        }
        11 => {
            bytes.drain(..bytes.len() - kept);
            format!("tail -c {kept}")
        }
        12 => {
            bytes.splice(0..0, [Byte { source: None, is_copy: true }; 5]);
            "{ echo -n fixed; cat; }".into()
        }
        13 => {
            let (command, more) = excerpt(random);
            bytes.extend(more);
            format!("{{ cat; {command}; }}")
        }
        14 => {
            bytes.extend_from_within(..);
            format!(
                "{{ cat >/tmp/{file}; mv /tmp/{file} /tmp/{file}.new; cat /tmp/{file}.new /tmp/{file}.new; }}"
            )
        }
        _ => {
            bytes.reverse();
            "perl -e 'print scalar reverse <STDIN>'".into()
        }
    }
}

/// Pipelines that have all added to /data/output.
struct Pipelines {
    script: String,
    recording: Recording,
    output: Vec<Byte>,
}

impl Pipelines {
    /// Each kind of stage is used `rounds` times.
    fn record(random: &mut Rng, rounds: usize) -> Self {
        let mut script = "mkdir -p /data; mount /dev/vda /data; httpd -h /data
            forget() { sync; echo 3 >/proc/sys/vm/drop_caches; }\n"
            .to_owned();
        let (mut kinds, mut output) = (Vec::from_iter(0..STAGES * rounds), Vec::new());
        random.shuffle(&mut kinds);
        while !kinds.is_empty() {
            let (mut command, mut bytes) = excerpt(random);
            for kind in kinds.split_off(kinds.len().saturating_sub(random.usize(1..=4))) {
                command += &format!(
                    " | {}",
                    stage(kind % STAGES, random, &format!("t{kind}"), &mut bytes)
                );
            }
            script += &format!("{command} >>/data/output\n");
            output.extend(bytes);
        }
        script += "wc -c </data/output";

        let (tree, disk) = (scratch("tree"), scratch("disk").join("disk"));
        fs::write(
            tree.join("source"),
            (0..SOURCE_LENGTH).map(|_| random.lowercase()).collect::<String>(),
        )
        .unwrap();
        Run::new("/usr/sbin/mkfs.ext4")
            .args(["-q", "-b4096", "-d"])
            .args([&tree, &disk])
            .arg("16M")
            .succeeds();
        let relay = format!("--copy={}:/bin/relay", compile("lineage/relay").display());
        let recording = Recording::with(Mode::Auto, |record| {
            let record = record.args(copies(["perl", "printf"])).arg(relay).arg("--disk").arg(disk);
            record.args(["--", "sh", "-c", &script])
        });
        assert_eq!(recording.output.text().trim(), output.len().to_string(), "{script}");
        Self { script, recording, output }
    }

    /// The offsets in the source and in the output of the bytes that flow, or only of those copied.
    fn flows(&self, only_copies: bool) -> impl Iterator<Item = (usize, usize)> {
        let counted =
            self.output.iter().zip(0..).filter(move |(byte, _)| byte.is_copy || !only_copies);
        counted.filter_map(|(byte, offset)| Some((byte.source?, offset)))
    }

    fn check_backwards(&self, bytes: Range<usize>, linkage: &str) {
        let sources = |only_copies| {
            self.flows(only_copies).filter(|(_, to)| bytes.contains(to)).map(|it| it.0).collect()
        };
        self.check(["--of=file:/data/output", "file:/data/source"], &bytes, linkage, sources);
    }

    fn check_forwards(&self, bytes: Range<usize>, linkage: &str) {
        let outputs = |only_copies| {
            self.flows(only_copies)
                .filter(|(from, _)| bytes.contains(from))
                .map(|it| it.1)
                .collect()
        };
        self.check(["--from=file:/data/source", "file:/data/output"], &bytes, linkage, outputs);
    }

    fn check(
        &self,
        [question, other]: [&str; 2],
        bytes: &Range<usize>,
        linkage: &str,
        model: impl Fn(bool) -> BTreeSet<usize>,
    ) {
        let arguments = [question, &format!("--bytes={bytes:?}"), "--linkage", linkage];
        let found = offsets(&lineage(&self.recording.path, &arguments), other);
        let context =
            format!("{arguments:?} on {} of\n{}", self.recording.path.display(), self.script);
        let required = model(matches!(linkage, "copy" | "data"));
        assert!(!required.is_empty(), "nothing flows for {context}");
        let missed: Vec<_> = required.difference(&found).collect();
        assert!(missed.is_empty(), "{missed:?} were missed by {context}");
        let extra: Vec<_> = found.difference(&model(false)).copied().collect();
        assert!(linkage != "copy" || extra.is_empty(), "{extra:?} were made up by {context}");
    }
}

/// At least half of `0..length`.
fn most_of(random: &mut Rng, length: usize) -> Range<usize> {
    random.usize(..length / 4)..length - random.usize(..length / 4)
}

#[test]
fn no_flow_is_missed_and_copy_reports_nothing_else() {
    let random = &mut Rng::with_seed(1);
    let pipelines = Pipelines::record(random, 1);
    pipelines.check_backwards(most_of(random, pipelines.output.len()), "copy");
    pipelines.check_forwards(0..SOURCE_LENGTH, "index");
}

#[test]
#[ignore = "takes three boots and 24 questions"]
fn other_pipelines_both_ways_under_each_linkage() {
    for seed in 2..5 {
        let random = &mut Rng::with_seed(seed);
        let pipelines = Pipelines::record(random, 2);
        for linkage in ["copy", "data", "index", "control"] {
            pipelines.check_backwards(most_of(random, pipelines.output.len()), linkage);
            pipelines.check_forwards(most_of(random, SOURCE_LENGTH), linkage);
        }
    }
}
