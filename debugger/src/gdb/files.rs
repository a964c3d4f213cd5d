//! Tells the client which files to take symbols from, and serves them to one that is elsewhere.

use std::ffi::OsStr;
use std::fmt::Write;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use gdbstub::common::Pid;
use gdbstub::target::ext::auxv::Auxv;
use gdbstub::target::ext::exec_file::ExecFile;
use gdbstub::target::ext::host_io::{
    HostIo, HostIoClose, HostIoCloseOps, HostIoErrno, HostIoError, HostIoFstat, HostIoFstatOps,
    HostIoOpen, HostIoOpenFlags, HostIoOpenMode, HostIoOpenOps, HostIoPread, HostIoPreadOps,
    HostIoResult, HostIoStat,
};
use gdbstub::target::ext::libraries::LibrariesSvr4;
use gdbstub::target::ext::target_description_xml_override::TargetDescriptionXmlOverride;
use gdbstub::target::{TargetError, TargetResult};
use libc::{AT_BASE, AT_SYSINFO_EHDR};
use relog_introspect::{Mapping, Process};

use super::registers;
use super::target::Target;
use crate::{Module, symbols};

/// The name under which the kernel's symbols are served.
const KERNEL: &str = "/relog/kernel";
/// The most files that a client may have open.
const MAX_OPEN: usize = 900;

/// A file that a client has open.
enum Contents {
    Host(File),
    Made(Vec<u8>),
}

/// The files that a client has open, by descriptor.
#[derive(Default)]
pub(super) struct OpenFiles(Vec<Option<Contents>>);

/// Copies at most `length` bytes from `offset` of `whole`, and returns how many.
pub(super) fn part(whole: &[u8], offset: u64, length: usize, out: &mut [u8]) -> usize {
    let rest = whole.get(offset as usize..).unwrap_or_default();
    let length = length.min(rest.len()).min(out.len());
    out[..length].copy_from_slice(&rest[..length]);
    length
}

/// What stands for the address of a module's `link_map`, which gdb uses only as a name.
pub(super) fn identity(module: &Module) -> u64 {
    module.dynamic().max(1)
}

fn escape_xml(text: &str) -> String {
    let escape = |character: char| match character {
        '&' | '<' | '>' | '"' => format!("&#{};", u32::from(character)),
        _ if character.is_control() => "?".into(),
        _ => character.into(),
    };
    text.chars().map(escape).collect()
}

/// The process's mappings, as in `/proc/PID/maps`.
fn maps(process: &Process) -> Vec<u8> {
    let line = |Mapping { range, rights, path, offset, .. }: &Mapping| {
        format!("{:x}-{:x} {rights} {offset:08x} 00:00 0 {path}\n", range.start, range.end)
    };
    process.mappings.values().map(line).collect::<String>().into()
}

impl Target {
    /// The path of the program's file, if it was found.
    pub fn executable(&self) -> Option<&Path> {
        if self.is_machine() {
            let symbols = &self.session.replay().recording().header().kernel_symbols;
            return (!symbols.is_empty()).then_some(Path::new(KERNEL));
        }
        self.modules.iter().find(|module| module.is_program).map(Module::path)
    }

    fn has_loader(&self) -> bool {
        self.program
            .iter()
            .flat_map(|it| &it.auxv)
            .any(|&(key, value)| key == AT_BASE && value != 0)
    }

    /// Whether the recording has all of the vDSO, whose symbols gdb reads from memory.
    fn has_vdso(&self, address: u64) -> bool {
        const MAX_SIZE: u64 = 1 << 16;
        let mapping = self.session.process().and_then(|process| process.mapping_at(address));
        mapping.is_some_and(|mapping| {
            let mut bytes = vec![0; (mapping.range.end - address).min(MAX_SIZE) as usize];
            self.read(address, &mut bytes) == bytes.len()
        })
    }

    fn contents(&self, path: &Path) -> Option<Contents> {
        if self.files.has_found(path) {
            return File::open(path).ok().map(Contents::Host);
        }
        match self.session.process() {
            Some(process) if path.starts_with("/proc") && path.ends_with("maps") => {
                Some(Contents::Made(maps(process)))
            }
            None if path == Path::new(KERNEL) => {
                let stored = &self.session.replay().recording().header().kernel_symbols;
                let symbols = relog_introspect::Symbols::decode(stored);
                Some(Contents::Made(symbols::kernel_elf(&symbols)))
            }
            _ => None,
        }
    }

    fn opened(&self, descriptor: u32) -> HostIoResult<&Contents, Self> {
        let slot = self.open_files.0.get(descriptor as usize);
        slot.and_then(Option::as_ref).ok_or(HostIoError::Errno(HostIoErrno::EBADF))
    }
}

impl TargetDescriptionXmlOverride for Target {
    fn target_description_xml(
        &self,
        _: &[u8],
        offset: u64,
        length: usize,
        out: &mut [u8],
    ) -> TargetResult<usize, Self> {
        Ok(part(registers::description(self.is_machine()).as_bytes(), offset, length, out))
    }
}

impl ExecFile for Target {
    fn get_exec_file(
        &self,
        _: Option<Pid>,
        offset: u64,
        length: usize,
        out: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let path = self.executable().ok_or(TargetError::NonFatal)?;
        Ok(part(path.as_os_str().as_bytes(), offset, length, out))
    }
}

impl Auxv for Target {
    fn get_auxv(&self, offset: u64, length: usize, out: &mut [u8]) -> TargetResult<usize, Self> {
        let entries = self.program.iter().flat_map(|program| program.auxv.iter().copied());
        let usable = entries.filter(|&(key, value)| key != AT_SYSINFO_EHDR || self.has_vdso(value));
        let words = usable.chain([(0, 0)]).flat_map(|(key, value)| [key, value]);
        Ok(part(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>(), offset, length, out))
    }
}

/// The list comes from the mappings, because a slice may lack the dynamic linker's own.
impl LibrariesSvr4 for Target {
    fn get_libraries_svr4(
        &self,
        offset: u64,
        length: usize,
        out: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let program = self.modules.iter().find(|module| module.is_program).map_or(1, identity);
        // lldb would read the memory at this name.
        let main = if self.is_gdb { format!(r#" main-lm="{program:#x}""#) } else { String::new() };
        let mut xml = format!(r#"<library-list-svr4 version="1.0"{main}>"#);
        for library in self.modules.iter().filter(|module| !module.is_program) {
            let _ = write!(
                xml,
                r#"<library name="{}" lm="{:#x}" l_addr="{:#x}" l_ld="{:#x}" lmid="0x0"/>"#,
                escape_xml(&library.path().to_string_lossy()),
                identity(library),
                library.bias,
                library.dynamic(),
            );
        }
        // Given an empty list, gdb takes the loader from this host, whichever build that is.
        if self.is_gdb && self.modules.iter().all(|module| module.is_program) && self.has_loader() {
            xml += r#"<library name="/the loader (not found)" lm="0x2" l_addr="0x0" l_ld="0x0" lmid="0x0"/>"#;
        }
        Ok(part((xml + "</library-list-svr4>").as_bytes(), offset, length, out))
    }
}

/// Only the files that the client has been told of can be opened, and only for reading.
impl HostIo for Target {
    fn support_open(&mut self) -> Option<HostIoOpenOps<'_, Self>> {
        Some(self)
    }

    fn support_close(&mut self) -> Option<HostIoCloseOps<'_, Self>> {
        Some(self)
    }

    fn support_pread(&mut self) -> Option<HostIoPreadOps<'_, Self>> {
        Some(self)
    }

    fn support_fstat(&mut self) -> Option<HostIoFstatOps<'_, Self>> {
        Some(self)
    }
}

impl HostIoOpen for Target {
    fn open(
        &mut self,
        path: &[u8],
        _: HostIoOpenFlags,
        _: HostIoOpenMode,
    ) -> HostIoResult<u32, Self> {
        let contents = self.contents(Path::new(OsStr::from_bytes(path)));
        let contents = contents.ok_or(HostIoError::Errno(HostIoErrno::ENOENT))?;
        let slots = &mut self.open_files.0;
        slots.resize_with(MAX_OPEN, || None);
        let free = slots.iter().position(Option::is_none);
        let free = free.ok_or(HostIoError::Errno(HostIoErrno::EMFILE))?;
        slots[free] = Some(contents);
        Ok(free as u32)
    }
}

impl HostIoClose for Target {
    fn close(&mut self, descriptor: u32) -> HostIoResult<(), Self> {
        self.opened(descriptor)?;
        self.open_files.0[descriptor as usize] = None;
        Ok(())
    }
}

impl HostIoPread for Target {
    fn pread(
        &mut self,
        descriptor: u32,
        length: usize,
        offset: u64,
        out: &mut [u8],
    ) -> HostIoResult<usize, Self> {
        // Escapes can double the size, and the answer has to fit the client's packet.
        let length = length.min(out.len() / 2);
        match self.opened(descriptor)? {
            Contents::Host(file) => Ok(file.read_at(&mut out[..length], offset)?),
            Contents::Made(bytes) => Ok(part(bytes, offset, length, out)),
        }
    }
}

impl HostIoFstat for Target {
    fn fstat(&mut self, descriptor: u32) -> HostIoResult<HostIoStat, Self> {
        let st_size = match self.opened(descriptor)? {
            Contents::Host(file) => file.metadata()?.len(),
            Contents::Made(bytes) => bytes.len() as u64,
        };
        Ok(HostIoStat {
            st_size,
            st_mode: HostIoOpenMode::S_IFREG | HostIoOpenMode::S_IRUSR,
            st_nlink: 1,
            st_dev: 0,
            st_ino: 0,
            st_uid: 0,
            st_gid: 0,
            st_rdev: 0,
            st_blksize: 0,
            st_blocks: 0,
            st_atime: 0,
            st_mtime: 0,
            st_ctime: 0,
        })
    }
}
