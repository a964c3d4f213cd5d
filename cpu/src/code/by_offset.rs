//! Facts about places in the code buffer, which is written from front to back.

/// Each stretch of this many bytes has an entry in the directory.
const STRETCH: u32 = 256;

/// A list that is sorted by offset, with a directory that spares a search its cache misses.
pub(crate) struct ByOffset<T> {
    entries: Vec<(u32, T)>,
    /// The first stretch that may have entries.
    first: u32,
    /// The number of entries before each stretch from there on.
    directory: Vec<u32>,
}

impl<T> Default for ByOffset<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), first: 0, directory: Vec::new() }
    }
}

impl<T: Copy> ByOffset<T> {
    pub(crate) fn starting_at(offset: u32) -> Self {
        Self { first: offset / STRETCH, ..Self::default() }
    }

    /// Adds an entry, whose offset must not be below any other's.
    #[inline]
    pub(crate) fn push(&mut self, offset: u32, value: T) {
        while self.directory.len() as u32 <= offset / STRETCH - self.first {
            self.directory.push(self.entries.len() as u32);
        }
        self.entries.push((offset, value));
    }

    /// The entry at exactly this offset.
    #[inline]
    pub(crate) fn get(&self, offset: u32) -> Option<T> {
        Some(self.entries[self.index_of(offset)?].1)
    }

    /// The last entry at or before this offset.
    pub(crate) fn before(&self, offset: u32) -> Option<T> {
        let next_stretch = (offset / STRETCH).checked_sub(self.first)? as usize + 1;
        let end = self.directory.get(next_stretch).map_or(self.entries.len(), |&end| end as usize);
        self.entries[..end].iter().rev().find(|&&(at, _)| at <= offset).map(|&(_, value)| value)
    }

    pub(crate) fn get_mut(&mut self, offset: u32) -> Option<&mut T> {
        let index = self.index_of(offset)?;
        Some(&mut self.entries[index].1)
    }

    #[inline]
    fn index_of(&self, offset: u32) -> Option<usize> {
        let first =
            *self.directory.get((offset / STRETCH).checked_sub(self.first)? as usize)? as usize;
        let index = first + self.entries[first..].iter().position(|&(at, _)| at >= offset)?;
        (self.entries[index].0 == offset).then_some(index)
    }
}
