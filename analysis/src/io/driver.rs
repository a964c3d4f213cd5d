//! A replay, with taint or without.

use std::ops::{Deref, DerefMut};

use relog_cpu::{Observer, VirtAddr};
use relog_replay::{Replay, Result, Stop};
use relog_taint_engine::{Shadow, TaintedReplay};

/// Looks like its [`Replay`], but move it and set its breakpoints only through its own methods.
pub(crate) enum Driver {
    Plain(Box<Replay>),
    Tainted(Box<TaintedReplay>),
}

impl Driver {
    /// Runs to the next stop.
    pub fn next(&mut self, observer: &mut dyn Observer) -> Result<Stop> {
        match self {
            Self::Plain(replay) => replay.run(u64::MAX, observer),
            Self::Tainted(tainted) => tainted.run_observed(u64::MAX, observer),
        }
    }

    pub fn set_breakpoints(&mut self, addresses: impl IntoIterator<Item = VirtAddr>) {
        match self {
            Self::Plain(replay) => replay.set_breakpoints(addresses),
            Self::Tainted(tainted) => tainted.set_breakpoints(addresses),
        }
    }

    /// The labels, if there is taint.
    pub fn shadow(&mut self) -> Option<&mut Shadow> {
        match self {
            Self::Plain(_) => None,
            Self::Tainted(tainted) => Some(tainted.split().1),
        }
    }
}

impl From<Replay> for Driver {
    fn from(replay: Replay) -> Self {
        Self::Plain(Box::new(replay))
    }
}

impl From<TaintedReplay> for Driver {
    fn from(tainted: TaintedReplay) -> Self {
        Self::Tainted(Box::new(tainted))
    }
}

impl Deref for Driver {
    type Target = Replay;

    fn deref(&self) -> &Replay {
        match self {
            Self::Plain(replay) => replay,
            Self::Tainted(tainted) => tainted.replay(),
        }
    }
}

impl DerefMut for Driver {
    fn deref_mut(&mut self) -> &mut Replay {
        match self {
            Self::Plain(replay) => replay,
            Self::Tainted(tainted) => tainted.replay_mut(),
        }
    }
}
