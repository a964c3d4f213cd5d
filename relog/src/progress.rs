//! Progress bars, shown only when standard error is a terminal.

use std::ops::Range;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use relog_recording::Reader;

/// A bar over a span of guest time. It disappears when dropped.
pub struct Progress {
    bar: ProgressBar,
    start: u64,
}

impl Progress {
    /// A bar for a pass over a whole recording.
    pub fn over(label: &'static str, recording: &Reader) -> Self {
        Self::new(label, recording.summary().extent())
    }

    pub fn new(label: &'static str, span: Range<u64>) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}% {eta:>4}");
        let bar = ProgressBar::new(span.end.saturating_sub(span.start))
            .with_style(style.expect("the template is valid"))
            .with_prefix(label)
            .with_finish(ProgressFinish::AndClear);
        Self { bar, start: span.start }
    }

    /// Moves the bar to a guest time. This is cheap enough to call at every stop of a replay.
    pub fn set(&self, time: u64) {
        self.bar.set_position(time.saturating_sub(self.start));
    }

    /// Moves the bar on by a length of guest time, for work that is done out of order.
    pub fn add(&self, length: u64) {
        self.bar.inc(length);
    }
}
