//! Takes secrets out of a recording, and shows that they are gone.
//!
//! A `pass` replays the input. `find` spots the secrets, `taint` follows them, and each
//! instruction that touches taint is cut; through `filter`, the relogger stores only untainted bytes
//! that kept instructions read. If a secret is spotted only after instructions have handled it,
//! `origins` traces it back and the pass is made again. [`audit`] searches the output, as a rule
//! in a `follower` of the pass.

mod audit;
mod filter;
mod find;
mod follower;
mod handover;
mod injections;
mod origins;
mod pass;
mod preset;
mod report;
mod scope;
mod secrets;

use std::fs::File;
use std::thread;

use relog_recording::{Level, Reader};

use crate::stages::{ProgressSink, Selection, Survey, Task, duplicate, read_back, start_over};
pub use audit::{Finding, audit, finds_nothing, stores_nothing};
use find::Matcher;
pub use find::{Places, Presence, SecretLocation};
use follower::Follower;
use origins::Origins;
use pass::{Job, Outcome, Pass};
pub use preset::Preset;
pub use relog_taint_engine::{Linkage, Policy};
pub use report::{Culprit, Cut, Report};
use secrets::Form;
pub use secrets::{SecretError, Secrets};

/// Each pass finds all that the last one missed, so more than a few are a sign of trouble.
const MOST_PASSES: usize = 8;

/// How to search and to cut.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// How far taint spreads. With index linkage, secrets are also looked for in hex, in base64
    /// and in disguise.
    pub policy: Policy,
    /// Whether to look for secrets before every write to memory. Otherwise that is done at every
    /// kernel entry and return and every 100,000 instructions, unless it leaves a secret unfound.
    pub every_write: bool,
    /// Whether to go on if a secret does not occur.
    pub allow_missing: bool,
    /// The least fraction of the instructions that must remain.
    pub min_kept: f64,
}

impl Default for Options {
    fn default() -> Self {
        Self { policy: Policy::default(), every_write: false, allow_missing: false, min_kept: 0.02 }
    }
}

impl Options {
    fn matcher(&self, secrets: &Secrets) -> Matcher {
        Matcher::new(secrets, self.policy.linkage >= Linkage::Index)
    }
}

/// A bound on the work of a search. To go on past one could miss a secret, so each is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    /// A pattern or a mark covers a large part of the recording.
    #[error("the secrets reach nearly everything: they cover megabytes of different data")]
    Data,
    /// Each pass found new places.
    #[error("the secrets were still turning up in new places after {MOST_PASSES} passes")]
    Passes,
    /// Tracing back has not come to an end.
    #[error(
        "a secret was copied more than {} times before it could be recognised, and its origin was not found",
        origins::MOST_ROUNDS
    )]
    Rounds,
    /// A match may go on where the search does not see it.
    #[error("a pattern matches more than 4 KiB in a row, and the end of that match was not found")]
    Match,
    /// There are too many connections and descriptors to remember the end of each.
    #[error("it has too many connections to search for secrets that arrive in pieces")]
    Streams,
}

/// Why there is no redacted recording, or no audit.
#[derive(Debug, thiserror::Error)]
pub enum RedactError {
    /// The input cannot be replayed, or the output cannot be written.
    #[error(transparent)]
    Replay(#[from] crate::error::Error),
    /// These secrets do not occur, or only in fragments.
    #[error("not found: {}", missing(.0))]
    NotFound(Vec<(String, Presence)>),
    /// Too little would remain.
    #[error("the secrets reach nearly everything: only {:.2}% of the instructions would remain", kept * 100.0)]
    TooMuch {
        /// The fraction that would remain, or that did when the redaction gave up.
        kept: f64,
    },
    /// The search could not be finished.
    #[error(transparent)]
    Limit(#[from] Limit),
    /// The output does not replay.
    #[error("the redacted recording does not verify, so it was not kept: {0}")]
    Broken(crate::error::Error),
    /// The output still holds a secret.
    #[error("the redacted recording still had {} in {}, so it was not kept", .0.secret, .0.place)]
    Leak(Box<Finding>),
}

impl From<relog_replay::Error> for RedactError {
    fn from(error: relog_replay::Error) -> Self {
        Self::Replay(error.into())
    }
}

fn missing(secrets: &[(String, Presence)]) -> String {
    let describe = |(name, presence): &(String, Presence)| match presence {
        Presence::Fragments => format!("{name} (only parts of it occur)"),
        _ => name.clone(),
    };
    secrets.iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// Writes the `selection` of `input` without its secrets to `output`, which must be open for
/// reading too. Secrets are followed through all of the input.
///
/// The output has been verified and audited if this succeeds. If it fails, the output may hold
/// secrets and must be deleted.
pub fn redact(
    input: &Reader,
    output: &File,
    selection: &Selection,
    secrets: &Secrets,
    mut options: Options,
    progress: &mut dyn ProgressSink,
) -> Result<Report, RedactError> {
    let mut matcher = options.matcher(secrets);
    let (mut origins, mut haunts) = (Origins::default(), None);
    let plan = Survey { input, selection, progress }.plan(false)?;
    // Only the audit of a whole machine sees all that a hasty pass may miss.
    let mut is_hasty = selection.is_everything() && input.header().level == Level::Machine;
    for _ in 0..MOST_PASSES {
        is_hasty &= !options.every_write;
        let knew = matcher.knowledge();
        let job = Job { secrets, options, selection, plan: &plan, is_hasty };
        let pass = Pass::new(input, job, &mut matcher, origins.clone(), haunts.take())?;
        progress.begin(Task::Redacting, input.summary().extent());
        let (outcome, is_audited) = run_followed(pass, job, output, progress)?;
        let mut report = match outcome {
            Outcome::Done(report) => report,
            Outcome::Again(suspects, found) => {
                haunts = (matcher.knowledge() == knew).then_some(found);
                origins.trace(input, &suspects, progress)?;
                continue;
            }
        };

        matcher.check_overruns()?;
        let texts = secrets.list.iter().enumerate().filter(|it| matches!(it.1.form, Form::Text(_)));
        let plain = texts.filter(|(number, _)| !matcher.knows_disguises(*number));
        report.only_plain = plain.map(|(_, secret)| secret.name.clone()).collect();
        if !unexpectedly_missing(secrets, &matcher).is_empty() {
            if !options.every_write {
                options.every_write = true;
                continue;
            }
            // What no replay meets, such as the text of a script, goes too and so counts as found.
            audit::search_stored(input, &mut matcher, |_| {})?;
        }
        report.secrets = presences(secrets, &matcher);
        let missing = unexpectedly_missing(secrets, &matcher);
        if !missing.is_empty() && !options.allow_missing {
            return Err(RedactError::NotFound(missing));
        }
        if report.kept() < options.min_kept {
            return Err(RedactError::TooMuch { kept: report.kept() });
        }
        if is_audited {
            return Ok(report);
        }

        let learnt = matcher.knowledge() != knew;
        let written = read_back(output)?;
        let findings =
            audit::audit_with(&written, secrets, &mut matcher, options.every_write, progress);
        let findings = findings.map_err(|error| match error {
            RedactError::Replay(error) => RedactError::Broken(error),
            other => other,
        })?;
        return match findings.into_iter().next() {
            // A pattern or a mark may have shown a secret only after a fragment of it went by.
            Some(_) if learnt => continue,
            Some(_) if std::mem::take(&mut is_hasty) => continue,
            Some(finding) => Err(RedactError::Leak(Box::new(finding))),
            None => Ok(report),
        };
    }
    Err(Limit::Passes.into())
}

/// Makes a pass, and returns too whether its output has been found clean on the way.
fn run_followed(
    pass: Pass,
    job: Job,
    output: &File,
    progress: &mut dyn ProgressSink,
) -> Result<(Outcome, bool), RedactError> {
    let (to_write, to_follow) = (start_over(output)?, duplicate(output)?);
    thread::scope(|scope| {
        let follower = Follower::start(scope, to_follow, job.secrets, job.options);
        let outcome = pass.run(to_write, &|| follower.give_up(), progress)?;
        let is_done = matches!(outcome, Outcome::Done(_));
        Ok((outcome, is_done && follower.finds_clean(&read_back(output)?, progress)))
    })
}

/// The name of each secret, and how much of it has been seen.
fn presences(secrets: &Secrets, matcher: &Matcher) -> Vec<(String, Presence)> {
    let named = secrets.list.iter().enumerate();
    named.map(|(number, secret)| (secret.name.clone(), matcher.presence(number))).collect()
}

/// The secrets whose absence is a sign of a mistake: all, if nothing at all was found.
fn unexpectedly_missing(secrets: &Secrets, matcher: &Matcher) -> Vec<(String, Presence)> {
    let presences = presences(secrets, matcher);
    let is_found = |number: usize| presences[number].1 == Presence::Whole;
    let none_found = !(0..secrets.list.len()).any(is_found);
    // A program may only release what it makes from a secret that the user names.
    let is_excused = |number: usize| {
        !secrets.list[number].expected || secrets.marked() == Some(number) && matcher.has_released
    };
    let missing = (0..secrets.list.len())
        .filter(|&number| !is_found(number) && (none_found || !is_excused(number)));
    missing.map(|number| presences[number].clone()).collect()
}
