//! Sorts the input's accesses into those that a process slice repeats and those that are foreign.

use relog_cpu::{Access, AccessKind, Accessor, Ram, Verdict, VirtAddr};
use relog_introspect::SpaceId;

use super::ProcessWriter;
use super::scripts::Keeper;
use crate::relogger::cursor::Cursor;
use crate::relogger::memory::{Extent, InputMemory, Need, OutputMemory};

impl ProcessWriter {
    /// Takes note of an access while the output is keeping.
    #[inline]
    pub fn observe(
        &mut self,
        memory: &mut OutputMemory,
        input: InputMemory,
        cursor: &Cursor,
        access: &Access,
    ) -> Verdict {
        match (access.accessor, self.thread()) {
            // The player has page tables of its own.
            (Accessor::Walker, _) => Verdict::Cache,
            // An instruction such as `sgdt` reaches memory while its trap is delivered.
            (Accessor::User, _) if cursor.entering.is_some() => {
                self.note_foreign(memory, input.ram, access);
                Verdict::Once
            }
            (Accessor::User, Some(thread)) => {
                let (page, frame) = ((thread.space, access.virt.page()), access.phys.frame());
                let has = self.spaces.provide(memory, input, page, frame, Need::of(access));
                let verdict = memory.verdict(has, access);
                let Some(scripts) = self.scripts.as_mut().filter(|it| it.cares_for(access)) else {
                    return verdict;
                };
                let (spaces, space, page_tables) =
                    (&mut self.spaces, thread.space, access.page_tables);
                scripts.observe(
                    &mut Keeper { spaces, output: memory, input, space, page_tables },
                    access,
                    verdict,
                )
            }
            (Accessor::User, None) => {
                self.note_foreign(memory, input.ram, access);
                Verdict::Cache
            }
            (Accessor::Kernel | Accessor::Device, _) => {
                let verdict = match self.kept_space_of(access) {
                    Some(_) if input.filter.is_secret_address(access.virt) => Verdict::Once,
                    Some(space) => self.keep_for_call(memory, input, access, space),
                    None => Verdict::Cache,
                };
                self.note_foreign(memory, input.ram, access);
                verdict
            }
        }
    }

    /// Takes note of an access in a gap.
    pub fn observe_in_gap(
        &mut self,
        memory: &mut OutputMemory,
        input: InputMemory,
        access: &Access,
    ) {
        if matches!(access.accessor, Accessor::User | Accessor::Kernel) {
            memory.evictions.after_gap(access.phys.frame());
        }
        self.note_foreign(memory, input.ram, access);
    }

    #[inline]
    fn note_foreign(&mut self, memory: &mut OutputMemory, ram: &Ram, access: &Access) {
        memory.note_foreign(ram, access);
        if access.kind == AccessKind::Write && access.accessor == Accessor::Kernel {
            self.spaces.note_kernel_write(access.phys.frame());
        }
    }

    /// The kept address space into which the kernel reaches with this access, if it does.
    #[inline]
    fn kept_space_of(&self, access: &Access) -> Option<SpaceId> {
        // A real device has no virtual address; a process slice's injection may.
        let is_user_address = !access.virt.is_high() && access.virt != VirtAddr(0);
        if is_user_address { self.spaces.kept_space(access.page_tables) } else { None }
    }

    /// Keeps a page that the kernel uses for a kept process. The slice can run without it, but it
    /// holds the paths and buffers of system calls.
    fn keep_for_call(
        &mut self,
        memory: &mut OutputMemory,
        input: InputMemory,
        access: &Access,
        space: SpaceId,
    ) -> Verdict {
        let (page, frame) = ((space, access.virt.page()), access.phys.frame());
        let writes = access.kind == AccessKind::Write;
        let is_synced_at_return = memory.get(frame).is_some_and(|stored| {
            let stale = stored.before.is_some() && !stored.hidden;
            stale && stored.mapped_at == Some(page) && (writes || stored.is_whole())
        });
        if is_synced_at_return {
            return Verdict::Cache;
        }
        let read = access.phys.offset()..access.phys.offset() + access.length;
        let need = Need::Read(if writes { 0..0 } else { read });
        let has = self.spaces.provide(memory, input, page, frame, need);
        if !writes && self.follows_messages() {
            memory.send(input.ram, access.phys, access.length);
            return Verdict::Once;
        }
        if has == Extent::Whole || writes { Verdict::Cache } else { Verdict::Once }
    }
}
