//! Finds the pages in which a race is possible, at about one TLB miss for each page and turn.

use relog_cpu::{Access, AccessKind, VirtAddr};
use relog_introspect::Tid;
use rustc_hash::FxHashMap;

use super::NewThread;
use crate::check::tool::{Context, SystemCall};

struct Use {
    /// The one thread that has used the page, unless there are several.
    only: Option<Tid>,
    is_written: bool,
    /// Whether the TLB may have it.
    is_cached: bool,
}

/// Who has used the pages of one address space, since it got its second thread.
#[derive(Default)]
pub struct Sharing {
    /// The thread that runs, from then on.
    running: Option<Tid>,
    pages: FxHashMap<VirtAddr, Use>,
    /// The pages that only the running thread has used, and that the next would use unseen.
    cached: Vec<VirtAddr>,
    /// The shared pages that the next pass has yet to be told of.
    found: Vec<VirtAddr>,
}

impl Sharing {
    /// A cached read hides no write, so the first access of each kind is enough.
    #[inline]
    pub fn note(&mut self, access: &Access) {
        if let Some(thread) = self.running {
            self.note_use(thread, access.virt.page(), access.kind == AccessKind::Write);
        }
    }

    fn note_use(&mut self, thread: Tid, page: VirtAddr, writes: bool) {
        let first = Use { only: Some(thread), is_written: false, is_cached: false };
        let known = self.pages.entry(page).or_insert(first);
        if known.only.is_none() && known.is_written {
            return;
        }
        known.only = known.only.filter(|&only| only == thread);
        known.is_written |= writes;
        match known.only {
            None if known.is_written => self.found.push(page),
            Some(_) if !std::mem::replace(&mut known.is_cached, true) => self.cached.push(page),
            _ => {}
        }
    }

    pub fn resume(&mut self, context: &mut Context) {
        self.publish(context);
        if self.running.is_none() && super::has_threads(context) {
            context.replay.cpu_mut().memory_mut().flush_tlb();
        } else if self.running.is_none_or(|running| running == context.who.thread) {
            return;
        }
        self.running = Some(context.who.thread);
        for page in self.cached.drain(..) {
            context.evict(page);
            self.pages.entry(page).and_modify(|known| known.is_cached = false);
        }
    }

    pub fn enter_kernel(&mut self, context: &mut Context, call: &SystemCall) {
        // The kernel writes this word for the thread, as it ends.
        let word = NewThread::of(call, context).and_then(|thread| thread.exit_word);
        self.found.extend(word.map(|word| VirtAddr(word).page()));
        self.publish(context);
    }

    fn publish(&mut self, context: &mut Context) {
        if !self.found.is_empty() && context.is_reported() && context.code.allocator.is_some() {
            context.shared.pages.entry(context.who.space).or_default().extend(&self.found);
        }
        self.found.clear();
    }
}
