//! The ACPI tables that describe the board.
//!
//! They declare "hardware-reduced" ACPI, for which Linux expects no interrupt controller, timer or
//! keyboard controller of the old PC, and so does not wait for any.

use acpi_tables::Aml;
use acpi_tables::aml::{
    Device, EISAName, IO, Interrupt, Memory32Fixed, Name, Package, Path, ResourceTemplate,
};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use relog_devices::{BoardConfig, layout};

const OEM: [u8; 6] = *b"RELOG ";
const OEM_TABLE: [u8; 8] = *b"RELOG   ";
const OEM_REVISION: u32 = 1;
const HEADER_SIZE: u32 = 36;
/// From this revision on, a DSDT's integers have 64 bits.
const DSDT_REVISION: u8 = 2;
const BOOT_NO_VGA: u16 = 1 << 2;
const BOOT_NO_MSI: u16 = 1 << 3;

/// All tables, laid out for `address`. The root pointer comes first.
pub(super) fn tables(config: &BoardConfig, address: u64) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        let offset = bytes.len().next_multiple_of(16);
        bytes.resize(offset, 0);
        table.to_aml_bytes(&mut bytes);
        address + offset as u64
    };
    let dsdt = append(&dsdt(config));
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, OEM_REVISION);
    xsdt.add_entry(append(&fadt(dsdt)));
    xsdt.add_entry(append(&madt()));
    let mut root = Vec::new();
    Rsdp::new(OEM, append(&xsdt)).to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

/// The fixed hardware: power-off, reset and the clock's century.
fn fadt(dsdt: u64) -> impl Aml {
    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, OEM_REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        // These two say that there are no such buttons among the fixed hardware.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (BOOT_NO_VGA | BOOT_NO_MSI).into();
    fadt.century = layout::RTC_CENTURY;
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = layout::RESET_VALUE;
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.finalize()
}

/// The interrupt controllers.
fn madt() -> impl Aml {
    let apic = LocalInterruptController::Address(layout::APIC_ADDRESS);
    let mut madt = MADT::new(OEM, OEM_TABLE, OEM_REVISION, apic);
    madt.add_structure(ProcessorLocalApic::new(0, 0, EnabledStatus::Enabled));
    madt.add_structure(IoApic::new(0, layout::IOAPIC_ADDRESS, 0));
    madt
}

/// The devices, and the sleep state that turns the machine off.
fn dsdt(config: &BoardConfig) -> impl Aml {
    let edge = |pin: u8| Interrupt::new(true, true, false, false, pin.into());
    let ports = |first, count| IO::new(first, first, 1, count);
    let mut code = Vec::new();
    let mut device = |name: &str, kind: &dyn Aml, instance: usize, resources: Vec<&dyn Aml>| {
        let kind = Name::new("_HID".into(), kind);
        let instance = Name::new("_UID".into(), &instance);
        let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
        Device::new(Path::new(&format!("\\_SB_.{name}")), vec![&kind, &instance, &resources])
            .to_aml_bytes(&mut code);
    };

    let serial = ports(layout::SERIAL_PORT, layout::SERIAL_PORTS);
    device("COM1", &EISAName::new("PNP0501"), 0, vec![&serial, &edge(layout::SERIAL_PIN)]);
    device("RTC_", &EISAName::new("PNP0B00"), 0, vec![&ports(layout::RTC_PORT, 2)]);
    for (index, slot) in layout::virtio_slots(config).enumerate() {
        let window = Memory32Fixed::new(true, slot.address, layout::VIRTIO_WINDOW);
        device(&format!("VR{index:02}"), &"LNRO0005", index, vec![&window, &edge(slot.pin)]);
    }
    let off = Package::new(vec![&layout::SLEEP_TYPE_OFF, &layout::SLEEP_TYPE_OFF]);
    Name::new("_S5_".into(), &off).to_aml_bytes(&mut code);

    let mut dsdt = Sdt::new(*b"DSDT", HEADER_SIZE, DSDT_REVISION, OEM, OEM_TABLE, OEM_REVISION);
    dsdt.append_slice(&code);
    dsdt
}
