//! The state of the server, and which parts of the protocol it has.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use gdbstub::common::Pid;
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::breakpoints::{
    Breakpoints, BreakpointsOps, HwBreakpoint, HwBreakpointOps, HwWatchpoint, HwWatchpointOps,
    SwBreakpoint, SwBreakpointOps, WatchKind,
};
use gdbstub::target::ext::catch_syscalls::{CatchSyscalls, CatchSyscallsOps, SyscallNumbers};
use gdbstub::target::ext::extended_mode::{
    Args, AttachKind, CurrentActivePid, CurrentActivePidOps, ExtendedMode, ExtendedModeOps,
    ShouldTerminate,
};
use gdbstub::target::ext::target_description_xml_override::TargetDescriptionXmlOverrideOps;
use gdbstub::target::ext::{auxv, exec_file, host_io, libraries, monitor_cmd};
use gdbstub::target::{TargetError, TargetResult};
use relog_cpu::VirtAddr;
use relog_introspect::{Program, Tid};

use super::ParseTime;
use super::files::OpenFiles;
use super::monitor::Bookmarks;
use super::registers::X86;
use super::resume::Resume;
use crate::fork::Fork;
use crate::{Error, Files, Module, Result, Session, SystemCalls, Watchpoint};

/// The most bytes that one watchpoint covers.
const MAX_WATCHED: u64 = 64 << 20;

/// A recording, as gdbstub's target.
pub(super) struct Target {
    pub session: Session,
    pub files: Files,
    pub parse_time: ParseTime,
    /// The program and the libraries that the client has been told of.
    pub program: Option<Program>,
    pub modules: Vec<Module>,
    /// Whether the client is gdb. lldb takes news of a program or a library for a plain stop.
    pub is_gdb: bool,
    /// Holds the client's changes, until the replay moves.
    pub fork: Option<Fork>,
    /// The thread that the client has looked at last.
    pub selected: Tid,
    pub resume: Resume,
    pub open_files: OpenFiles,
    /// The signals that the client does not want to stop for.
    pub passed_signals: BTreeSet<u64>,
    /// The process whose creation has just been reported, and whether the client has turned to it.
    pub child: Option<u32>,
    pub is_in_child: bool,
    pub bookmarks: Bookmarks,
    /// Whether the client may kill the program and run it again, and whether it has done the first.
    is_extended: bool,
    pub is_killed: bool,
}

/// A thread's or a process's id in the protocol, which has no zero.
pub(super) fn to_client(id: u32) -> NonZeroUsize {
    NonZeroUsize::new(id as usize).unwrap_or(NonZeroUsize::MIN)
}

pub(super) fn from_client(thread: NonZeroUsize) -> Tid {
    Tid(thread.get() as u32)
}

impl Target {
    pub fn new(session: Session, mut files: Files, parse_time: ParseTime) -> Self {
        let program = session.process().map(|process| process.program.clone());
        let modules = session.process().map_or_else(Vec::new, |process| files.modules(process));
        files.take_warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let selected = session.current_thread();
        let (is_gdb, fork, resume, open_files) = Default::default();
        Self {
            session,
            files,
            parse_time,
            program,
            modules,
            is_gdb,
            fork,
            selected,
            resume,
            open_files,
            passed_signals: BTreeSet::new(),
            child: None,
            is_in_child: false,
            bookmarks: Bookmarks::default(),
            is_extended: false,
            is_killed: false,
        }
    }

    /// gdb takes them to have gone with the old program or process, and sets them again.
    pub fn clear_breakpoints(&mut self) {
        self.session.breakpoints.clear();
        self.session.conditions.clear();
        self.session.watchpoints.clear();
    }

    /// Shows the session as the new process that gdb takes it for.
    pub fn start_afresh(&mut self) {
        self.clear_breakpoints();
        self.leave_position();
        self.selected = self.session.current_thread();
        // Another program is announced as an exec, when the client next resumes.
        if let Some(process) =
            self.session.process().filter(|it| Some(&it.program) == self.program.as_ref())
        {
            self.modules = self.files.modules(process);
        }
    }

    pub fn is_machine(&self) -> bool {
        self.session.process().is_none()
    }

    pub fn pid(&self) -> Pid {
        to_client(self.session.process().map_or(1, |process| process.id.pid))
    }
}

impl gdbstub::target::Target for Target {
    type Arch = X86;
    type Error = Error;

    fn base_ops(&mut self) -> BaseOps<'_, X86, Error> {
        BaseOps::MultiThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }

    fn support_monitor_cmd(&mut self) -> Option<monitor_cmd::MonitorCmdOps<'_, Self>> {
        Some(self)
    }

    fn support_extended_mode(&mut self) -> Option<ExtendedModeOps<'_, Self>> {
        Some(self)
    }

    fn support_target_description_xml_override(
        &mut self,
    ) -> Option<TargetDescriptionXmlOverrideOps<'_, Self>> {
        Some(self)
    }

    fn support_host_io(&mut self) -> Option<host_io::HostIoOps<'_, Self>> {
        Some(self)
    }

    fn support_exec_file(&mut self) -> Option<exec_file::ExecFileOps<'_, Self>> {
        Some(self)
    }

    fn support_catch_syscalls(&mut self) -> Option<CatchSyscallsOps<'_, Self>> {
        if self.is_machine() { None } else { Some(self) }
    }

    fn support_auxv(&mut self) -> Option<auxv::AuxvOps<'_, Self>> {
        if self.is_machine() { None } else { Some(self) }
    }

    fn support_libraries_svr4(&mut self) -> Option<libraries::LibrariesSvr4Ops<'_, Self>> {
        if self.is_machine() { None } else { Some(self) }
    }
}

impl CatchSyscalls for Target {
    fn enable_catch_syscalls(
        &mut self,
        only: Option<SyscallNumbers<'_, u64>>,
    ) -> TargetResult<(), Self> {
        self.session.system_calls =
            only.map_or(SystemCalls::All, |it| SystemCalls::Only(it.collect()));
        Ok(())
    }

    fn disable_catch_syscalls(&mut self) -> TargetResult<(), Self> {
        self.session.system_calls = SystemCalls::default();
        Ok(())
    }
}

/// To run the program is to go back to its start, whatever the arguments.
impl ExtendedMode for Target {
    fn on_start(&mut self) -> Result<()> {
        self.is_extended = true;
        Ok(())
    }

    fn run(&mut self, _: Option<&[u8]>, _: Args<'_, '_>) -> TargetResult<Pid, Self> {
        self.restart().map_err(TargetError::Fatal)?;
        Ok(self.pid())
    }

    fn attach(&mut self, _: Pid) -> TargetResult<(), Self> {
        Err(TargetError::NonFatal)
    }

    fn query_if_attached(&mut self, _: Pid) -> TargetResult<AttachKind, Self> {
        Ok(AttachKind::Attach)
    }

    fn kill(&mut self, _: Option<Pid>) -> TargetResult<ShouldTerminate, Self> {
        self.is_killed = true;
        Ok(if self.is_extended { ShouldTerminate::No } else { ShouldTerminate::Yes })
    }

    fn restart(&mut self) -> Result<()> {
        self.is_killed = false;
        self.session.restart()?;
        self.start_afresh();
        Ok(())
    }

    fn support_current_active_pid(&mut self) -> Option<CurrentActivePidOps<'_, Self>> {
        Some(self)
    }
}

impl CurrentActivePid for Target {
    fn current_active_pid(&mut self) -> Result<Pid> {
        Ok(self.pid())
    }
}

impl Breakpoints for Target {
    fn support_sw_breakpoint(&mut self) -> Option<SwBreakpointOps<'_, Self>> {
        Some(self)
    }

    fn support_hw_breakpoint(&mut self) -> Option<HwBreakpointOps<'_, Self>> {
        Some(self)
    }

    fn support_hw_watchpoint(&mut self) -> Option<HwWatchpointOps<'_, Self>> {
        Some(self)
    }
}

impl SwBreakpoint for Target {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.session.breakpoints.insert(VirtAddr(address));
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.session.breakpoints.remove(&VirtAddr(address));
        Ok(true)
    }
}

/// Neither kind is written into memory, so they are the same.
impl HwBreakpoint for Target {
    fn add_hw_breakpoint(&mut self, address: u64, kind: usize) -> TargetResult<bool, Self> {
        self.add_sw_breakpoint(address, kind)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, kind: usize) -> TargetResult<bool, Self> {
        self.remove_sw_breakpoint(address, kind)
    }
}

impl HwWatchpoint for Target {
    fn add_hw_watchpoint(
        &mut self,
        at: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        if length <= MAX_WATCHED {
            self.session.watchpoints.push(watchpoint(at, length, kind));
        }
        Ok(length <= MAX_WATCHED)
    }

    fn remove_hw_watchpoint(
        &mut self,
        at: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        self.session.watchpoints.retain(|&it| it != watchpoint(at, length, kind));
        Ok(true)
    }
}

fn watchpoint(address: u64, length: u64, kind: WatchKind) -> Watchpoint {
    let (reads, writes) = (kind != WatchKind::Write, kind != WatchKind::Read);
    Watchpoint { address: VirtAddr(address), length: length as usize, reads, writes }
}
