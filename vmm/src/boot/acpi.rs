//! The ACPI tables that describe the board.
//!
//! They declare "hardware-reduced" ACPI, for which Linux expects no interrupt controller, timer or
//! keyboard controller of the old PC, and so does not wait for any.

use acpi_tables::Aml;
use acpi_tables::aml::{
    AddressSpace, AddressSpaceCacheable::NotCacheable, Device, EISAName, IO, Interrupt,
    Memory32Fixed, Method, Name, Notify, Package, PackageBuilder, Path, ResourceTemplate,
};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace::SystemIo, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use relog_devices::layout::{self, VirtioSlot};
use relog_devices::{BoardConfig, VirtioBus};

const OEM: [u8; 6] = *b"RELOG ";
const OEM_TABLE: [u8; 8] = *b"RELOG   ";
const OEM_REVISION: u32 = 1;
const HEADER_SIZE: u32 = 36;
/// From this revision on, a DSDT's integers have 64 bits.
const DSDT_REVISION: u8 = 2;
const BOOT_NO_VGA: u16 = 1 << 2;
const BOOT_NO_MSI: u16 = 1 << 3;
const BUTTON_PRESSED: u8 = 0x80;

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
    xsdt.add_entry(append(&madt(config.cpus())));
    let mut root = Vec::new();
    Rsdp::new(OEM, append(&xsdt)).to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

/// The fixed hardware: power-off, reset and the clock's century.
fn fadt(dsdt: u64) -> impl Aml {
    let port = |port: u16| GAS::new(SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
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
fn madt(cpus: u8) -> impl Aml {
    let apic = LocalInterruptController::Address(layout::APIC_ADDRESS);
    let mut madt = MADT::new(OEM, OEM_TABLE, OEM_REVISION, apic);
    for vcpu in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(vcpu, vcpu, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IOAPIC_ADDRESS, 0));
    madt
}

/// The devices, and the sleep state that turns the machine off.
fn dsdt(config: &BoardConfig) -> impl Aml {
    let mut code = Code::default();
    let serial = ports(layout::SERIAL_PORT, layout::SERIAL_PORTS);
    let serial = resources("_CRS", &[&serial, &edge(layout::SERIAL_PIN)]);
    code.device("COM1", &EISAName::new("PNP0501"), 0, &[&serial]);
    let clock = resources("_CRS", &[&ports(layout::RTC_PORT, 2)]);
    code.device("RTC_", &EISAName::new("PNP0B00"), 0, &[&clock]);
    code.power_button();
    match config.virtio_bus {
        VirtioBus::Mmio => code.mmio_devices(layout::virtio_slots(config)),
        VirtioBus::Pci => code.pci_bus(layout::virtio_slots(config)),
    }
    let off = Package::new(vec![&layout::SLEEP_TYPE_OFF, &layout::SLEEP_TYPE_OFF]);
    Name::new("_S5_".into(), &off).to_aml_bytes(&mut code.0);

    let mut dsdt = Sdt::new(*b"DSDT", HEADER_SIZE, DSDT_REVISION, OEM, OEM_TABLE, OEM_REVISION);
    dsdt.append_slice(&code.0);
    dsdt
}

/// The body of the DSDT.
#[derive(Default)]
struct Code(Vec<u8>);

impl Code {
    fn device(&mut self, name: &str, kind: &dyn Aml, instance: usize, contents: &[&dyn Aml]) {
        let (kind, instance) =
            (Name::new("_HID".into(), kind), Name::new("_UID".into(), &instance));
        let contents = [&[&kind as &dyn Aml, &instance], contents].concat();
        Device::new(device_path(name), contents).to_aml_bytes(&mut self.0);
    }

    /// A "generic event device" turns an interrupt into a call of its method, which tells the button.
    fn power_button(&mut self) {
        self.device("PWRB", &EISAName::new("PNP0C0C"), 0, &[]);
        let button = device_path("PWRB");
        let press = Notify::new(&button, &BUTTON_PRESSED);
        let on_interrupt = Method::new("_EVT".into(), 1, true, vec![&press]);
        let interrupt = resources("_CRS", &[&edge(layout::POWER_BUTTON_PIN)]);
        self.device("GED_", &"ACPI0013", 0, &[&interrupt, &on_interrupt]);
    }

    fn mmio_devices(&mut self, slots: impl Iterator<Item = VirtioSlot>) {
        for (index, slot) in slots.enumerate() {
            let window = Memory32Fixed::new(true, slot.address, layout::VIRTIO_WINDOW);
            let place = resources("_CRS", &[&window, &edge(slot.pin)]);
            self.device(&format!("VR{index:02}"), &"LNRO0005", index, &[&place]);
        }
    }

    /// A pin that the routing table named directly would count as level-triggered. So each device
    /// has a "link", which offers one edge-triggered pin and cannot be set to another.
    fn pci_bus(&mut self, slots: impl Iterator<Item = VirtioSlot>) {
        let mut routes = PackageBuilder::new();
        for (index, slot) in slots.enumerate() {
            let link = format!("LN{index:02}");
            let [possible, current] =
                ["_PRS", "_CRS"].map(|name| resources(name, &[&edge(slot.pin)]));
            let set = Method::new("_SRS".into(), 1, false, Vec::new());
            self.device(&link, &EISAName::new("PNP0C0F"), index, &[&possible, &current, &set]);
            // Every function of the device, and its first pin.
            let address = (index as u32 + 1) << 16 | 0xffff;
            routes.add_element(&Package::new(vec![&address, &0u8, &device_path(&link), &0u8]));
        }
        let (first, last) = layout::PCI_MEMORY.into_inner();
        let memory = AddressSpace::new_memory(NotCacheable, true, first, last, None);
        let buses = AddressSpace::new_bus_number(0u16, 0);
        let ports = ports(layout::PCI_ADDRESS_PORT, layout::PCI_PORTS);
        let place = resources("_CRS", &[&buses, &ports, &memory]);
        let routes = Name::new("_PRT".into(), &routes);
        self.device("PCI0", &EISAName::new("PNP0A03"), 0, &[&place, &routes]);
    }
}

fn device_path(name: &str) -> Path {
    Path::new(&format!("\\_SB_.{name}"))
}

fn resources(name: &str, resources: &[&dyn Aml]) -> Name {
    Name::new(name.into(), &ResourceTemplate::new(resources.into()))
}

fn edge(pin: u8) -> Interrupt {
    Interrupt::new(true, true, false, false, pin.into())
}

fn ports(first: u16, count: u8) -> IO {
    IO::new(first, first, 1, count)
}
