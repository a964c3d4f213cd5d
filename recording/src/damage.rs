//! What a reader does about bytes that are not the ones that were written.
//!
//! A strict reader fails. A tolerant one still never hands out a damaged payload, but lets its
//! client *forgive* the error and go on without that chunk. Each place is reported once.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::source::Source;
use crate::{Chunk, ChunkId, Error, Result};

pub(crate) enum Tolerance {
    Strict,
    Tolerant { report: Box<dyn Fn(&Error) + Send + Sync>, found: Mutex<Places> },
}

/// The problem at each offset.
type Places = BTreeMap<u64, &'static str>;

impl Tolerance {
    pub fn reporting_to(report: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self::Tolerant { report: Box::new(report), found: Mutex::default() }
    }

    /// Gives `error` back, unless it is damage and that is tolerated.
    pub fn forgive(&self, error: Error) -> Result<()> {
        let (Self::Tolerant { report, found }, &Error::Damaged { offset, problem }) =
            (self, &error)
        else {
            return Err(error);
        };
        let earlier = lock(found).insert(offset, problem);
        if earlier.is_none() {
            report(&error);
        }
        Ok(())
    }

    /// All that was forgiven, in the file's order.
    pub fn forgiven(&self) -> Vec<Error> {
        let Self::Tolerant { found, .. } = self else { return Vec::new() };
        lock(found).iter().map(|(&offset, &problem)| Error::Damaged { offset, problem }).collect()
    }

    /// Like [`Source::whole_chunk`], but forgives one flipped bit in the frame.
    pub fn whole_chunk(&self, source: &Source, id: ChunkId) -> Result<Option<Chunk>> {
        source.whole_chunk(id).or_else(|error| match source.mended_chunk(id)? {
            Some(chunk) => self.forgive(error).map(|()| Some(chunk)),
            None => Err(error),
        })
    }
}

fn lock(found: &Mutex<Places>) -> MutexGuard<'_, Places> {
    found.lock().unwrap_or_else(PoisonError::into_inner)
}
