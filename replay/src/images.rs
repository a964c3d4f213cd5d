//! Copies of RAM that share the pages they have in common.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use relog_cpu::{DirtySet, Frame, GuestRam, PAGE_SIZE, Page};

/// The number of frames in a branch of an image.
const BRANCH: usize = 256;
const ZEROS: &Page = &[0; PAGE_SIZE];

/// A value that counts towards a total of bytes for as long as it lives.
struct Counted<T> {
    value: T,
    total: Arc<AtomicUsize>,
}

impl<T> Counted<T> {
    fn new(value: T, total: &Arc<AtomicUsize>) -> Arc<Self> {
        total.fetch_add(size_of::<Self>(), Ordering::Relaxed);
        Arc::new(Self { value, total: total.clone() })
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        self.total.fetch_sub(size_of::<Self>(), Ordering::Relaxed);
    }
}

/// A page or a branch; `None` is all zeros.
type Shared<T> = Option<Arc<Counted<T>>>;
type Branch = [Shared<Page>; BRANCH];

fn same<T>(a: &Shared<T>, b: &Shared<T>) -> bool {
    a.as_ref().map(Arc::as_ptr) == b.as_ref().map(Arc::as_ptr)
}

/// All of RAM at one instant.
#[derive(Clone)]
pub(crate) struct Image(Vec<Shared<Branch>>);

impl Image {
    fn entry(&self, frame: Frame) -> &Shared<Page> {
        let index = frame.0 as usize;
        self.0[index / BRANCH].as_ref().map_or(&None, |branch| &branch.value[index % BRANCH])
    }

    fn page(&self, frame: Frame) -> &Page {
        self.entry(frame).as_ref().map_or(ZEROS, |page| &page.value)
    }

    /// The frames that the two images do not share.
    fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Frame> + 'a {
        (0..self.0.len())
            .filter(|&branch| !same(&self.0[branch], &other.0[branch]))
            .flat_map(|branch| branch * BRANCH..(branch + 1) * BRANCH)
            .map(|index| Frame(index as u32))
            .filter(|&frame| !same(self.entry(frame), other.entry(frame)))
    }
}

/// Takes and restores the images of one memory, at a cost that follows what changed.
pub(crate) struct Images {
    /// What RAM holds, apart from its dirty frames.
    latest: Image,
    dirty: DirtySet,
    bytes: Arc<AtomicUsize>,
}

impl Images {
    pub fn new(memory: &mut GuestRam) -> Self {
        let latest = Image(vec![None; memory.ram().frame_limit().div_ceil(BRANCH)]);
        let mut images = Self { latest, dirty: memory.new_dirty_set(), bytes: Arc::default() };
        images.take(memory);
        images
    }

    /// The size of all images that are still held.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// An image of `memory`, and the number of pages that had to be looked at.
    pub fn take(&mut self, memory: &mut GuestRam) -> (Image, usize) {
        let dirty = memory.take_dirty(&self.dirty);
        let pages = dirty.len();
        self.copy(memory, dirty);
        (self.latest.clone(), pages)
    }

    pub fn restore(&mut self, memory: &mut GuestRam, image: &Image) {
        let dirty = memory.take_dirty(&self.dirty);
        for frame in dirty.into_iter().chain(image.differences(&self.latest)) {
            // A needless write would throw away the code that was translated from the page.
            if memory.ram().page(frame).is_some_and(|page| page != image.page(frame)) {
                memory.write(frame.address(), image.page(frame));
            }
        }
        memory.take_dirty(&self.dirty);
        self.latest = image.clone();
    }

    fn copy(&mut self, memory: &GuestRam, mut frames: Vec<Frame>) {
        let page = |frame| memory.ram().page(frame).unwrap_or(ZEROS);
        frames.retain(|&frame| page(frame) != self.latest.page(frame));
        frames.sort_unstable();
        let branch_of = |frame: &Frame| frame.0 as usize / BRANCH;
        for frames in frames.chunk_by(|a, b| branch_of(a) == branch_of(b)) {
            let slot = &mut self.latest.0[branch_of(&frames[0])];
            let mut branch =
                slot.as_ref().map_or([const { None }; BRANCH], |old| old.value.clone());
            for &frame in frames {
                let copy = (page(frame) != ZEROS).then(|| Counted::new(*page(frame), &self.bytes));
                branch[frame.0 as usize % BRANCH] = copy;
            }
            *slot = Some(Counted::new(branch, &self.bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use relog_cpu::{Cpu, PhysAddr, Profile};

    #[test]
    fn any_image_comes_back_and_unchanged_pages_cost_nothing() {
        let mut cpu = Cpu::new(Profile::host(), 4 << 20).unwrap();
        let memory = cpu.memory_mut();
        memory.write(PhysAddr(0), &[7; 40 * PAGE_SIZE]).unwrap();
        let mut images = Images::new(memory);
        let base = images.bytes();
        let mut random = fastrand::Rng::with_seed(1);
        let mut taken = vec![(images.take(memory).0, memory.fingerprint())];
        assert_eq!(images.bytes(), base);
        for _ in 0..200 {
            memory.write(PhysAddr(random.u64(..4 << 20)), &[random.u8(..2)]).unwrap();
            if random.bool() {
                taken.push((images.take(memory).0, memory.fingerprint()));
            } else {
                let (image, fingerprint) = &taken[random.usize(..taken.len())];
                images.restore(memory, image);
                assert_eq!(memory.fingerprint(), *fingerprint);
            }
        }
        images.restore(memory, &taken[0].0);
        assert!(images.bytes() > base);
        drop(taken);
        assert_eq!(images.bytes(), base);
    }
}
