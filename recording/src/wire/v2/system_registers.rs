//! The system registers and device registers that a check covers. Their order is part of the format.

use std::fmt::Arguments;

use serde::Serialize;

use super::{Board, Processor, Processors};
use crate::wire::v1;

/// Calls `visit` with the name and the encoded value of each register.
///
/// Three things are not registers, and are left out: output that waits to be taken from the board,
/// and whether an interrupt shadow or a single-step trap is pending.
pub fn visit_system_registers(
    system: &v1::System,
    board: &Board,
    visit: &mut dyn FnMut(Arguments, &[u8]),
) {
    let list = &mut List(visit);
    list.system(system);
    list.board(board);
}

struct List<'a>(&'a mut dyn FnMut(Arguments, &[u8]));

/// Lists fields of a wire struct under their own names. Those after the semicolon are only bound,
/// so that no field can be forgotten.
macro_rules! fields {
    ($list:ident, $owner:expr, $kind:ident { $($field:ident),* $(; $($rest:tt)*)? } = $value:expr) => {
        let v1::$kind { $($field,)* $($($rest)*)? } = $value;
        $($list.add(format_args!("{}{}", $owner, stringify!($field)), $field);)*
    };
}

impl List<'_> {
    fn add(&mut self, name: Arguments, value: &impl Serialize) {
        (self.0)(name, &crate::encoded(value));
    }

    fn system(&mut self, system: &v1::System) {
        fields!(self, "", System {
            cs, ss, ds, es, fs, gs, cr0, cr2, cr3, cr4, xcr0, gdt, idt, ldt, tss, ldt_selector,
            tss_selector;
            dr, efer, kernel_gs_base, star, lstar, fmask, tsc_aux, pat,
            interrupt_shadow: _, step_trap_due: _
        } = system);
        for (number, value) in dr.iter().enumerate() {
            self.add(format_args!("dr{number}"), value);
        }
        let msrs = [
            ("efer", efer),
            ("kernel_gs_base", kernel_gs_base),
            ("star", star),
            ("lstar", lstar),
            ("fmask", fmask),
            ("tsc_aux", tsc_aux),
            ("pat", pat),
        ];
        for (name, value) in msrs {
            self.add(format_args!("the MSR {name}"), value);
        }
    }

    fn board(&mut self, board: &Board) {
        let Board {
            processors,
            ioapic,
            serial,
            rtc,
            console,
            rng,
            networks,
            disks,
            volumes,
            outputs: _,
            pci,
        } = board;
        self.processors(processors);
        fields!(self, "ioapic.", IoApic { select, id, table, held } = ioapic);
        fields!(
            self,
            "serial.",
            Serial {
                baud_divisor_low,
                baud_divisor_high,
                interrupt_enable,
                interrupt_identification,
                line_control,
                line_status,
                modem_control,
                modem_status,
                scratch,
                in_buffer,
                is_terminal
            } = serial
        );
        fields!(self, "rtc.", Rtc { index, origin } = rtc);

        self.transport("console.", &console.registers);
        fields!(self, "console.", Console { ports, messages, credit } = &console.device);
        self.transport("rng.", &rng.registers);
        fields!(self, "rng.", Rng { waiting } = &rng.device);
        for (number, network) in networks.iter().enumerate() {
            let owner = format!("net{number}.");
            self.transport(&owner, &network.registers);
            fields!(self, owner, Net { index, config, waiting } = &network.device);
        }
        for (number, disk) in disks.iter().enumerate() {
            let owner = format!("disk{number}.");
            self.transport(&owner, &disk.registers);
            fields!(self, owner, Block { index, config, in_flight } = &disk.device);
        }
        for (number, v1::Mmio { registers, device }) in volumes.iter().enumerate() {
            let (owner, super::Volume { index, in_flight }) = (format!("volume{number}."), device);
            self.transport(&owner, registers);
            self.add(format_args!("{owner}index"), index);
            self.add(format_args!("{owner}in_flight"), in_flight);
        }
        if let Some(pci) = pci {
            self.add(format_args!("pci.address"), &pci.address);
            self.add(format_args!("pci.functions"), &pci.functions);
        }
    }

    fn processors(&mut self, Processors { running, all }: &Processors) {
        for (number, Processor { apic, nmi_pending, standby }) in all.iter().enumerate() {
            let owner = if number == 0 { "apic.".into() } else { format!("apic{number}.") };
            fields!(self, owner, Apic {
                requested, in_service, task_priority, spurious, command, lvt, initial_count, divide,
                expiry;
            } = apic);
            if all.len() > 1 {
                self.add(format_args!("{owner}nmi_pending"), nmi_pending);
                self.add(format_args!("the standby of vCPU {number}"), standby);
            }
        }
        if all.len() > 1 {
            self.add(format_args!("the running vCPU"), running);
        }
    }

    fn transport(&mut self, owner: &str, registers: &v1::MmioRegisters) {
        fields!(self, owner, MmioRegisters {
            status, interrupt_status, device_features_select, driver_features_select,
            driver_features, queue_select; queues
        } = registers);
        for (number, queue) in queues.iter().enumerate() {
            self.add(format_args!("{owner}queue{number}"), queue);
        }
    }
}
