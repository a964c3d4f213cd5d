//! Threads, registers and memory. Reads come from the replay, and writes go to a fork of it.

use gdbstub::arch::RegId;
use gdbstub::common::Tid as ClientTid;
use gdbstub::target::ext::base::multithread::{MultiThreadBase, MultiThreadResumeOps};
use gdbstub::target::ext::base::single_register_access::{
    SingleRegisterAccess, SingleRegisterAccessOps,
};
use gdbstub::target::ext::thread_extra_info::{ThreadExtraInfo, ThreadExtraInfoOps};
use gdbstub::target::{TargetError, TargetResult};
use relog_cpu::{RegisterSet, Registers, VirtAddr};
use relog_introspect::{Rights, Tid};

use super::condition::Inputs;
use super::files::{identity, part};
use super::registers::{self, Block, Id, Snapshot};
use super::target::{Target, from_client, to_client};
use crate::fork::{Fork, Parent};
use crate::{Module, Result, Session, symbols};

/// The replay's memory. As with a core file, code and constants that it lacks come from the files.
pub(super) struct View<'a> {
    pub session: &'a Session,
    pub modules: &'a [Module],
}

impl Parent for View<'_> {
    fn read(&self, at: VirtAddr, bytes: &mut [u8]) -> usize {
        for (at, range) in at.pieces(bytes.len()) {
            let piece = &mut bytes[range.clone()];
            let mut length = self.session.read(at, piece);
            if length < piece.len() && self.rights(at).is_some_and(|rights| !rights.write) {
                let (at, rest) = (at + length as u64, &mut piece[length..]);
                let module = self.modules.iter().find(|module| module.contains(at.0));
                length += module.map_or(0, |module| module.read_constant(at, rest));
            }
            if length < range.len() {
                return range.start + length;
            }
        }
        bytes.len()
    }

    fn rights(&self, at: VirtAddr) -> Option<Rights> {
        match self.session.process() {
            Some(process) => Some(process.mapping_at(at.0)?.rights),
            // The page tables understate the rights of pages that are to be copied on write.
            None => {
                self.session.replay().cpu().ram().translate(self.session.page_tables()?, at).map(
                    |page| Rights {
                        read: true,
                        write: true,
                        execute: page.executable,
                        shared: false,
                    },
                )
            }
        }
    }
}

/// One thread of the replay, as a condition sees it.
pub(super) struct ThreadView<'a> {
    view: View<'a>,
    thread: Tid,
}

impl<'a> ThreadView<'a> {
    pub fn new(session: &'a Session, modules: &'a [Module], thread: Tid) -> Self {
        Self { view: View { session, modules }, thread }
    }
}

impl Inputs for ThreadView<'_> {
    fn register(&self, number: usize) -> Option<u64> {
        let (session, registers) = (self.view.session, self.view.session.registers(self.thread));
        let snapshot = Snapshot {
            registers: registers.as_ref(),
            hidden: session.hidden_registers(self.thread),
            system: session.replay().cpu().system(),
            count: session.replay().count(),
        };
        let bytes = snapshot.read(Id::from_raw_id(number)?.0)?;
        Some(bytes.iter().take(8).rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn read(&self, at: u64, bytes: &mut [u8]) -> Option<()> {
        (self.view.read(VirtAddr(at), bytes) == bytes.len()).then_some(())
    }
}

impl Target {
    fn view(&self) -> View<'_> {
        View { session: &self.session, modules: &self.modules }
    }

    /// Notes the thread that the client looks at.
    pub fn select(&mut self, thread: Tid) {
        self.selected = thread;
        self.session.look_through(thread);
    }

    /// Reads from `at`, and returns how many leading bytes are known.
    pub fn read(&self, at: u64, bytes: &mut [u8]) -> usize {
        match &self.fork {
            Some(fork) => fork.read(&self.view(), VirtAddr(at), bytes),
            None => self.view().read(VirtAddr(at), bytes),
        }
    }

    /// Where `thread` keeps the thread-local variables of the module that the client calls `id`.
    pub fn tls_block(&self, thread: Tid, id: u64) -> Option<u64> {
        let module = self.modules.iter().find(|module| identity(module) == id)?;
        symbols::tls_block(module, self.registers(thread)?.fs_base, |at| {
            let mut word = [0; 8];
            (self.read(at, &mut word) == word.len()).then(|| u64::from_le_bytes(word))
        })
    }

    fn registers(&self, thread: Tid) -> Option<Registers> {
        let fork = self.fork.as_ref().filter(|fork| fork.thread() == Some(thread));
        fork.map(|fork| fork.registers().clone()).or_else(|| self.session.registers(thread))
    }

    fn snapshot<T>(&mut self, thread: ClientTid, read: impl FnOnce(Snapshot<'_>) -> T) -> T {
        self.select(from_client(thread));
        let (registers, replay) = (self.registers(self.selected), self.session.replay());
        let away = self.fork.as_ref().is_some_and(Fork::is_away);
        read(Snapshot {
            registers: registers.as_ref(),
            hidden: if away {
                RegisterSet::EMPTY
            } else {
                self.session.hidden_registers(self.selected)
            },
            system: &self.session.system(),
            count: replay.count(),
        })
    }

    /// The fork, which is made if there is none, and what it is a fork of.
    fn forked(&mut self) -> Option<(&mut Fork, View<'_>)> {
        let replay = self.session.replay();
        if self.fork.is_none() {
            let fork = Fork::new(replay.cpu().profile(), &self.session.system(), replay.time());
            self.fork = fork.inspect_err(|error| tracing::warn!("cannot fork: {error}")).ok();
        }
        Some((self.fork.as_mut()?, View { session: &self.session, modules: &self.modules }))
    }

    /// The fork as a copy of `thread`, unless it is in the middle of another thread's call.
    fn forked_thread(&mut self, thread: ClientTid) -> Option<(&mut Fork, View<'_>)> {
        let (thread, (fork, view)) = (from_client(thread), self.forked()?);
        if fork.thread() != Some(thread) && !fork.is_away() {
            fork.adopt(thread, view.session.registers(thread)?);
        }
        (fork.thread() == Some(thread)).then_some((fork, view))
    }
}

impl MultiThreadBase for Target {
    fn read_registers(&mut self, block: &mut Block, thread: ClientTid) -> TargetResult<(), Self> {
        let machine = self.is_machine();
        *block = self.snapshot(thread, |snapshot| snapshot.read_all(machine));
        Ok(())
    }

    fn write_registers(&mut self, block: &Block, thread: ClientTid) -> TargetResult<(), Self> {
        block.values().try_for_each(|(id, value)| self.write_register(thread, id, &value))
    }

    fn read_addrs(
        &mut self,
        at: u64,
        bytes: &mut [u8],
        thread: ClientTid,
    ) -> TargetResult<usize, Self> {
        self.select(from_client(thread));
        Some(self.read(at, bytes)).filter(|&length| length > 0).ok_or(TargetError::NonFatal)
    }

    fn write_addrs(&mut self, at: u64, bytes: &[u8], thread: ClientTid) -> TargetResult<(), Self> {
        // gdb probes for the packet by writing nothing.
        if bytes.is_empty() {
            return Ok(());
        }
        self.forked_thread(thread);
        let written = self.forked().and_then(|(fork, view)| fork.write(&view, VirtAddr(at), bytes));
        written.ok_or(TargetError::NonFatal)
    }

    fn list_active_threads(&mut self, list: &mut dyn FnMut(ClientTid)) -> Result<()> {
        self.session.threads().iter().for_each(|thread| list(to_client(thread.0)));
        Ok(())
    }

    fn support_single_register_access(
        &mut self,
    ) -> Option<SingleRegisterAccessOps<'_, ClientTid, Self>> {
        Some(self)
    }

    fn support_resume(&mut self) -> Option<MultiThreadResumeOps<'_, Self>> {
        Some(self)
    }

    fn support_thread_extra_info(&mut self) -> Option<ThreadExtraInfoOps<'_, Self>> {
        Some(self)
    }
}

impl SingleRegisterAccess<ClientTid> for Target {
    fn read_register(
        &mut self,
        thread: ClientTid,
        id: Id,
        out: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let value = self.snapshot(thread, |snapshot| snapshot.read(id));
        Ok(part(&value.unwrap_or_default(), 0, out.len(), out))
    }

    fn write_register(
        &mut self,
        thread: ClientTid,
        id: Id,
        value: &[u8],
    ) -> TargetResult<(), Self> {
        let (fork, view) = self.forked_thread(thread).ok_or(TargetError::NonFatal)?;
        registers::write(fork.registers_mut(), id, value).ok_or(TargetError::NonFatal)?;
        fork.end_call_if_home(&view);
        Ok(())
    }
}

impl ThreadExtraInfo for Target {
    fn thread_extra_info(&self, thread: ClientTid, out: &mut [u8]) -> Result<usize> {
        let name = self.session.process().map(|it| it.thread_name(from_client(thread)).to_string());
        let name = name.unwrap_or_else(|| format!("CPU {}", thread.get() - 1));
        Ok(part(name.as_bytes(), 0, out.len(), out))
    }
}
