//! Where the guest's CPU time went, by call stack. It cost the guest nothing: a replay is sampled.
//!
//! A replay counts instructions, and has no time of its own. So it is sampled every so many
//! instructions, and the samples are weighed afterwards. Whenever the guest's kernel charges a
//! process some CPU time, the samples of that process since the last charge share it:
//!
//! ```text
//! samples     |  |  |  |        |        |  |
//! charges    -+--- 4 ms --+----- 4 ms ------+---
//! weights     1  1  1  1        2        2
//! ```
//!
//! Slow instructions thus weigh more, idle time weighs nothing, and a process's weights add up to
//! its CPU time. Samples that no charge covers, as of the kernel's own threads, get the mean weight.

mod flames;
mod perfetto;
mod sampler;
mod scales;
mod stacks;
mod tree;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use relog_introspect::ProcessId;
use relog_recording::Reader;
use relog_replay::{Moment, Result};
use serde::{Deserialize, Serialize};

use crate::segments::Workers;
use sampler::Order;
pub(crate) use sampler::Sampler;
pub use tree::{Code, Node, NodeId, Tree};

/// What to sample.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// Only these processes.
    pub processes: Option<BTreeSet<ProcessId>>,
    /// Only this range.
    pub range: Range<Moment>,
    /// The guest times outside which there is nothing to sample. Fewer are sampled more densely.
    pub times: Range<u64>,
    /// A folder with the guest's programs and libraries.
    pub sysroot: Option<PathBuf>,
}

/// The CPU time of each call stack.
#[derive(Default, Serialize, Deserialize)]
pub struct Profile {
    /// The stacks, each under the name of its process.
    pub tree: Tree,
    /// Why some functions have no names.
    pub warnings: BTreeSet<String>,
    /// The message of each divergence. The replay went on at the next checkpoint.
    pub divergences: Vec<String>,
}

impl Profile {
    /// Replays a recording and samples it.
    pub fn of(recording: &Reader, sampling: &Sampling, workers: Workers) -> Result<Self> {
        let (mut profile, analysis) = (Self::default(), Sampler::new(sampling, Order::Dropped));
        workers.replay(recording, &analysis, |part| profile.append(part.profile))?;
        Ok(profile)
    }

    /// Like [`of`](Self::of), and writes the samples in their order as a Perfetto trace. The inner
    /// error is the output's.
    pub fn with_trace(
        recording: &Reader,
        sampling: &Sampling,
        workers: Workers,
        output: impl Write,
    ) -> Result<io::Result<Self>> {
        let (mut profile, analysis) = (Self::default(), Sampler::new(sampling, Order::Kept));
        let (mut trace, mut written) = (perfetto::Trace::new(output), Ok(()));
        workers.replay(recording, &analysis, |part| {
            if written.is_ok() {
                written = trace.add(&part.profile.tree, &part.samples);
            }
            profile.append(part.profile);
        })?;
        Ok(written.and_then(|()| trace.finish()).map(|()| profile))
    }

    fn append(&mut self, later: Self) {
        self.tree.add(&later.tree);
        self.warnings.extend(later.warnings);
        self.divergences.extend(later.divergences);
    }
}
