//! A KVM vCPU that runs the guest's user code in ring 3, until its first exception or a kick.

use std::io;
use std::time::Instant;

use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, KVM_SYNC_X86_EVENTS, KVM_SYNC_X86_REGS, KVM_SYNC_X86_SREGS, Msrs,
    kvm_msr_entry, kvm_regs, kvm_sregs, kvm_userspace_memory_region, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuExit, VcpuFd, VmFd};
use relog_cpu::bits::{flags, vector, xstate};
use relog_cpu::gpr::{R11, RCX, RSP};
use relog_cpu::{Cpu, PhysAddr, PinnedRam, Ram, Registers, VirtAddr, XsaveArea};

use super::kick::{Timer, without_clock};
use super::monitor::{self, Monitor};
use crate::Error;

const MSR_STAR: u32 = 0xc000_0081;
const MSR_LSTAR: u32 = 0xc000_0082;
const MONITOR_SLOT: u32 = 0;
/// The flags that user code can change with the instructions that run here.
const USER_FLAGS: u64 = flags::ARITHMETIC | flags::DF;

/// Why user code stopped. The registers are those before the instruction, unless noted.
#[derive(Clone, Copy, Debug)]
pub(super) enum Stop {
    Kicked,
    /// `rcx` and `r11` already have the values that `syscall` gives them.
    Syscall,
    PageFault(VirtAddr, u32),
    /// Another exception. Those that come after their instruction have `rip` past it.
    Exception(u8),
}

/// How one `KVM_RUN` ended.
#[derive(Clone, Copy, PartialEq)]
enum Ended {
    InStub,
    ByKick,
}

pub(super) struct Sandbox {
    pub(super) timer: Timer,
    vcpu: VcpuFd,
    vm: VmFd,
    pub(super) monitor: Monitor,
    /// KVM has these addresses, so they must stay the guest's for as long as it can run.
    ram: PinnedRam,
    /// For ring 0 and ring 3.
    modes: [kvm_sregs; 2],
    /// The vector and x87 registers that the vCPU holds.
    loaded: Option<XsaveArea>,
}

/// Names what was being done when KVM failed.
pub(super) fn failed<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |source| Error::Kvm { action, source: source.into() }
}

fn general(regs: &mut kvm_regs) -> [&mut u64; 16] {
    let kvm_regs {
        rax,
        rcx,
        rdx,
        rbx,
        rsp,
        rbp,
        rsi,
        rdi,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        ..
    } = regs;
    [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15]
}

impl Sandbox {
    /// The sandbox shares `ram`. It runs on this thread, until [`Self::move_here`].
    pub(super) fn new(ram: &Ram) -> Result<Self, Error> {
        let kvm = Kvm::new().map_err(failed("opening /dev/kvm"))?;
        if !kvm.check_extension(Cap::SyncRegs) {
            return Err(failed("asking for shared registers")(io::ErrorKind::Unsupported));
        }
        let vm = kvm.create_vm().map_err(failed("making a VM"))?;
        let mut vcpu = vm.create_vcpu(0).map_err(failed("making a vCPU"))?;
        let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
        cpuid.and_then(|cpuid| vcpu.set_cpuid2(&cpuid)).map_err(failed("setting CPUID"))?;

        let fresh = vcpu.get_sregs().map_err(failed("reading registers"))?;
        let modes = [false, true].map(|user| monitor::system_registers(fresh, user));
        let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
        xcrs.xcrs[0].value = xstate::ALL;
        vcpu.set_sregs(&modes[1])
            .and_then(|()| vcpu.set_xcrs(&xcrs))
            .map_err(failed("enabling AVX"))?;
        let msrs = [(MSR_STAR, monitor::STAR), (MSR_LSTAR, monitor::LSTAR)]
            .map(|(index, data)| kvm_msr_entry { index, data, ..Default::default() });
        let msrs = Msrs::from_entries(&msrs).map_err(io::Error::other);
        msrs.and_then(|msrs| Ok(vcpu.set_msrs(&msrs)?)).map_err(failed("setting MSRs"))?;
        vcpu.get_kvm_run().kvm_valid_regs = (KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS).into();

        let timer = Timer::new(&vcpu).map_err(failed("making a timer"))?;
        let monitor = Monitor::new().map_err(failed("mapping memory"))?;
        let sandbox = Self { timer, vcpu, vm, monitor, ram: ram.pin(), modes, loaded: None };
        for (slot, range) in (MONITOR_SLOT + 1..).zip(ram.ranges()) {
            sandbox.set_slot(
                slot,
                range.start.0,
                range.end.0 - range.start.0,
                ram.host_address(range.start),
            )?;
        }
        sandbox.set_monitor_slot(monitor::SIZE)?;
        Ok(sandbox)
    }

    /// Makes the calling thread the one that runs it.
    pub(super) fn move_here(&mut self) -> Result<(), Error> {
        self.timer = Timer::new(&self.vcpu).map_err(failed("making a timer"))?;
        Ok(())
    }

    /// Gets ready to run until `until`, and says whether there is still time to. `rung` says whether
    /// a kick has been sent.
    pub(super) fn arm(&mut self, until: Instant, rung: &dyn Fn() -> bool) -> Result<bool, Error> {
        let now = Instant::now();
        if now >= until {
            return Ok(false);
        }
        self.timer.set(now, until).map_err(failed("setting a timer"))?;
        // Both that and a rewrite discard kicks.
        Ok(!rung())
    }

    fn set_slot(
        &self,
        slot: u32,
        guest_phys_addr: u64,
        memory_size: u64,
        userspace_addr: u64,
    ) -> Result<(), Error> {
        let region = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr,
            memory_size,
            userspace_addr,
        };
        // SAFETY: the memory is the monitor's or the pinned RAM. `self` owns both, and the vCPU
        // runs only inside its methods.
        unsafe { self.vm.set_user_memory_region(region) }.map_err(failed("giving it memory"))
    }

    fn set_monitor_slot(&self, size: u64) -> Result<(), Error> {
        self.set_slot(MONITOR_SLOT, monitor::BASE, size, self.monitor.host_address())
    }

    /// Makes KVM forget every page table, and starts again with none.
    pub(super) fn forget_tables(&mut self) -> Result<(), Error> {
        self.set_monitor_slot(0)?;
        self.monitor = Monitor::new().map_err(failed("mapping memory"))?;
        self.set_monitor_slot(monitor::SIZE)
    }

    /// Has ring 0 write page table entries again. A KVM that shadows page tables sees only the
    /// guest's writes to them, and any other needs the flush that follows.
    pub(super) fn rewrite(&mut self, entries: &[PhysAddr], root: PhysAddr) -> Result<(), Error> {
        for entries in entries.chunks(monitor::LIST_LENGTH) {
            let (rsp, rcx) = (self.monitor.list(entries), entries.len() as u64);
            let regs = kvm_regs {
                rip: monitor::REWRITE,
                rsp,
                rcx,
                rflags: flags::FIXED,
                ..Default::default()
            };
            self.prepare(regs, kvm_sregs { cr3: root.0, ..self.modes[0] });
            while self.resume()? == Ended::ByKick {
                self.timer.clear();
            }
        }
        Ok(())
    }

    fn prepare(&mut self, regs: kvm_regs, sregs: kvm_sregs) {
        let shared = self.vcpu.sync_regs_mut();
        // A kick can leave an exception queued, which empty events discard.
        (shared.regs, shared.sregs, shared.events) = (regs, sregs, Default::default());
        self.vcpu.get_kvm_run().kvm_dirty_regs =
            (KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS | KVM_SYNC_X86_EVENTS).into();
    }

    fn resume(&mut self) -> Result<Ended, Error> {
        match self.vcpu.run() {
            Ok(VcpuExit::IoOut(..)) => Ok(Ended::InStub),
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => Ok(Ended::ByKick),
            Ok(VcpuExit::Intr) => Ok(Ended::ByKick),
            Ok(other) => Err(failed("running the guest")(io::Error::other(format!(
                "unexpected exit {other:?}"
            )))),
            Err(error) => Err(failed("running the guest")(error)),
        }
    }

    /// Gives the vCPU the vector and x87 registers.
    pub(super) fn load_vectors(&mut self, registers: &Registers) -> Result<(), Error> {
        let area = XsaveArea::for_hardware(registers);
        if self.loaded.is_none_or(|loaded| bytemuck::bytes_of(&loaded) != bytemuck::bytes_of(&area))
        {
            let mut xsave = kvm_xsave::default();
            bytemuck::cast_slice_mut(&mut xsave.region)[..size_of::<XsaveArea>()]
                .copy_from_slice(bytemuck::bytes_of(&area));
            // SAFETY: this process asks for no component that would make the area larger.
            unsafe { self.vcpu.set_xsave(&xsave) }.map_err(failed("setting vector registers"))?;
        }
        Ok(())
    }

    /// Takes them back.
    pub(super) fn store_vectors(&mut self, registers: &mut Registers) -> Result<(), Error> {
        let xsave = self.vcpu.get_xsave().map_err(failed("reading vector registers"))?;
        let bytes: &[u8] = bytemuck::cast_slice(&xsave.region);
        bytemuck::pod_read_unaligned::<XsaveArea>(&bytes[..size_of::<XsaveArea>()])
            .restore(xstate::ALL, registers);
        self.loaded = Some(XsaveArea::for_hardware(registers));
        Ok(())
    }

    /// Runs user code under the page tables at `root`.
    pub(super) fn run(&mut self, cpu: &mut Cpu, root: PhysAddr) -> Result<Stop, Error> {
        assert!(self.ram.is(cpu.ram()), "the sandbox was made for another processor");
        // SAFETY: the exclusive borrow of the processor rules out any reference to its RAM.
        unsafe { self.run_beside(cpu.registers_mut(), root) }
    }

    /// The same, while the processor is at work on another thread.
    ///
    /// # Safety
    ///
    /// Nothing else may write a page that the tables map, or read one that they let be written.
    pub(super) unsafe fn run_beside(
        &mut self,
        registers: &mut Registers,
        root: PhysAddr,
    ) -> Result<Stop, Error> {
        let mut regs =
            kvm_regs { rip: registers.rip, rflags: registers.rflags, ..Default::default() };
        general(&mut regs).into_iter().zip(registers.gpr).for_each(|(place, value)| *place = value);
        let mut sregs = kvm_sregs { cr3: root.0, ..self.modes[1] };
        (sregs.fs.base, sregs.gs.base) = (registers.fs_base, registers.gs_base);
        self.prepare(regs, sregs);
        let ended = without_clock(|| self.resume()).map_err(failed("trapping the clock"))??;

        let shared = self.vcpu.sync_regs_mut();
        registers.gpr = general(&mut shared.regs).map(|value| *value);
        let (mut rip, mut rflags, cr2) =
            (shared.regs.rip, shared.regs.rflags, VirtAddr(shared.sregs.cr2));
        // A kick can come at any point on the way to a stub, so only `rip` tells what happened.
        let mut stop = match monitor::stub_at(rip) {
            Some(monitor::SYSCALL_STUB) => Stop::Syscall,
            Some(stub) => {
                let frame = self.monitor.frame();
                (rip, rflags, registers.gpr[RSP]) = (frame.rip, frame.rflags, frame.rsp);
                if stub == vector::PAGE_FAULT {
                    Stop::PageFault(cr2, frame.error)
                } else {
                    Stop::Exception(stub)
                }
            }
            None => self.queued_trap()?.map_or(Stop::Kicked, Stop::Exception),
        };
        // Where ring 0 is emulated, `syscall` stays in ring 3 and faults at its target.
        if rip == monitor::LSTAR {
            (stop, rip, rflags) =
                (Stop::Syscall, registers.gpr[RCX].wrapping_sub(2), registers.gpr[R11]);
        }
        registers.rip = rip;
        registers.rflags = registers.rflags & !USER_FLAGS | rflags & USER_FLAGS;
        if ended == Ended::ByKick {
            self.timer.clear();
            if let Stop::PageFault(..) = stop {
                stop = Stop::Kicked;
            }
        }
        Ok(stop)
    }

    /// The exception that a kick kept from being delivered.
    fn queued_trap(&self) -> Result<Option<u8>, Error> {
        let exception = self.vcpu.get_vcpu_events().map_err(failed("reading events"))?.exception;
        Ok((exception.injected != 0 || exception.pending != 0).then_some(exception.nr))
    }
}
