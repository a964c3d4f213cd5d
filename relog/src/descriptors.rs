//! Finds out what the descriptors of system calls are, for `strace`.

use std::collections::{BTreeMap, HashMap};

use relog_introspect::{
    Text, Tid,
    io::IoProfile,
    strace::{Line, What, given_descriptors},
};
use relog_replay::{Position, Replay, Timestamp};

/// What each descriptor of one call is.
#[derive(Default)]
pub struct Described(BTreeMap<u32, Text>);

impl Described {
    /// What to put after the call's line.
    pub fn comment(&self) -> String {
        let each: Vec<_> = self.0.iter().map(|(number, what)| format!("{number}={what}")).collect();
        if each.is_empty() { String::new() } else { format!("  # {}", each.join(" ")) }
    }

    /// Adds them to the call's object, if there are any.
    pub fn add_to(&self, mut call: serde_json::Value) -> serde_json::Value {
        for (number, what) in &self.0 {
            call["descriptors"][number.to_string()] = what.lossy().into();
        }
        call
    }
}

pub struct Descriptors {
    /// There is none for a recording that does not show its kernel.
    profile: Option<IoProfile>,
    /// Of the calls in progress, as they were before.
    given: HashMap<(Tid, Position), Described>,
}

impl Descriptors {
    pub fn new(replay: &Replay) -> Self {
        let profile =
            IoProfile::new(replay.recording().header(), replay.cpu().ram(), replay.known());
        let profile = profile.inspect_err(|why| tracing::info!("no descriptors are shown: {why}"));
        Self { profile: profile.ok(), given: HashMap::new() }
    }

    /// Notes those of the call that `thread` is about to make.
    pub fn enter(&mut self, replay: &Replay, thread: Tid) {
        let mut given = Described::default();
        self.describe(replay, given_descriptors(replay.cpu().registers()), &mut given);
        self.given.insert((thread, replay.position()), given);
    }

    /// Those of a line that has just been completed.
    pub fn take(&mut self, replay: &Replay, line: &Line<Timestamp>) -> Described {
        let What::Call(call) = &line.what else { return Described::default() };
        let mut described =
            self.given.remove(&(line.thread, line.began.position)).unwrap_or_default();
        self.describe(replay, call.made_descriptors().into_iter(), &mut described);
        described
    }

    fn describe(&self, replay: &Replay, numbers: impl Iterator<Item = u32>, into: &mut Described) {
        let Some(profile) = &self.profile else { return };
        let view = profile.view(replay.cpu().ram(), Some(replay.known()));
        into.0.extend(
            numbers.filter_map(|number| Some((number, view.describe(view.file(number)?)?.text()))),
        );
    }
}
