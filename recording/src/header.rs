//! What a recording says about itself at its start.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use relog_cpu::MachineModel;

use crate::wire::v2::{Field, header_field as field};
use crate::wire::{FromWire, ToWire, v1, v2};
use crate::{Error, Result, Version, decode, encode, encoded, mirror, take};

/// What a recording replays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// A whole machine, kernel included.
    Machine,
    /// The user-mode code of some processes.
    Process,
}

impl fmt::Display for Level {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Machine => "machine",
            Self::Process => "process",
        })
    }
}

/// Who wrote a recording, which decides what its chunks hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The recorder, from a running guest.
    Original,
    /// A stage, from another recording.
    Excerpt,
}

mirror! {
    enum Level = v1::Level { Machine, Process }
    enum Origin = v1::Origin { Original, Excerpt }
}

/// The first chunk of a recording, in the same terms for every version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the recording replays.
    pub level: Level,
    /// Who wrote it.
    pub origin: Origin,
    /// The machine that the guest saw.
    pub model: MachineModel,
    /// The number of its vCPUs.
    pub cpus: u8,
    /// The model of the CPU that the original was recorded on.
    pub host_cpu: String,
    /// The extensions that the guest saw, as an encoded [`v1::CpuProfile`].
    pub cpu_profile: Vec<u8>,
    /// The guest kernel's profile, as an encoded [`v2::StoredProfile`]. Empty if there is none.
    pub kernel_profile: Vec<u8>,
    /// The guest kernel's symbols, as encoded [`v1::Symbols`]. Empty if there are none.
    pub kernel_symbols: Vec<u8>,
    /// The guest kernel's BTF, compressed with zstd. Empty if there is none.
    pub kernel_btf: Vec<u8>,
    /// The clock time at guest time zero, in nanoseconds since 1970.
    pub started: Option<u64>,
    /// The words of the command that the guest ran. Empty if it had none, or if that is not kept.
    pub command: Vec<Vec<u8>>,
    /// The folder on the recording host that the guest's root was made from, if that is kept.
    pub root: Option<PathBuf>,
    /// The stages that made this file from the original, oldest first, as in `slice --time 1..2`.
    pub stages: Vec<String>,
}

/// The most words in a command. Linux allows fewer.
const MOST_WORDS: u64 = 1 << 20;

impl Header {
    /// A header for one vCPU of the latest model, with nothing else.
    pub fn new(level: Level, origin: Origin) -> Self {
        Self {
            level,
            origin,
            model: MachineModel::LATEST,
            cpus: 1,
            host_cpu: String::new(),
            cpu_profile: Vec::new(),
            kernel_profile: Vec::new(),
            kernel_symbols: Vec::new(),
            kernel_btf: Vec::new(),
            started: None,
            command: Vec::new(),
            root: None,
            stages: Vec::new(),
        }
    }

    /// The header for an excerpt of this recording, without its stages. This is an allow-list: it
    /// takes what replaying and following processes need, and so suits a redacted file.
    pub fn for_excerpt(&self, level: Level) -> Self {
        let mut header = Self {
            model: self.model,
            cpus: self.cpus,
            host_cpu: self.host_cpu.clone(),
            cpu_profile: self.cpu_profile.clone(),
            ..Self::new(level, Origin::Excerpt)
        };
        if level == Level::Machine {
            header.kernel_profile.clone_from(&self.kernel_profile);
        }
        header
    }

    /// Adds what `input` tells of its run to an excerpt's header. The command may hold a secret, so
    /// this is not for redaction. A process slice gets only the clock time and the root.
    pub fn add_background(&mut self, input: &Self) {
        self.started = input.started;
        self.root.clone_from(&input.root);
        if self.level == Level::Machine {
            self.command.clone_from(&input.command);
            self.kernel_btf.clone_from(&input.kernel_btf);
        }
    }

    pub(crate) fn decode(version: Version, payload: &[u8]) -> Result<Self> {
        match version {
            Version::V1 => decode(payload).map(Self::from_version_1),
            Version::V2 => Self::decode_version_2(payload),
        }
    }

    fn from_version_1(header: v1::Header) -> Self {
        let v1::Header {
            level,
            origin,
            host_cpu,
            cpu_profile,
            kernel_profile,
            kernel_symbols,
            stages,
        } = header;
        Self {
            model: MachineModel::V1,
            host_cpu,
            cpu_profile: cpu_profile.into_vec(),
            kernel_profile: v2::upgrade_kernel_profile(&kernel_profile),
            kernel_symbols: kernel_symbols.into_vec(),
            stages,
            ..Self::new(Level::from_wire(level), Origin::from_wire(origin))
        }
    }

    fn decode_version_2(mut payload: &[u8]) -> Result<Self> {
        let v2::Header { level, origin, model, cpus, host_cpu, cpu_profile, stages } =
            take(&mut payload)?;
        let model = match model {
            1 => MachineModel::V1,
            2 => MachineModel::V2,
            unknown => return Err(Error::UnknownModel(unknown)),
        };
        Error::check_limit("the number of vCPUs", cpus.into(), v2::MOST_VCPUS as u64)?;
        if cpus == 0 {
            return Err(Error::malformed("it has no vCPU"));
        }
        let mut header = Self {
            model,
            cpus,
            host_cpu,
            cpu_profile: cpu_profile.into_vec(),
            stages,
            ..Self::new(Level::from_wire(level), Origin::from_wire(origin))
        };
        while !payload.is_empty() {
            let Field { tag, value } = take(&mut payload)?;
            match tag {
                field::KERNEL_PROFILE => header.kernel_profile = value.to_vec(),
                field::KERNEL_SYMBOLS => header.kernel_symbols = value.to_vec(),
                field::KERNEL_BTF => header.kernel_btf = value.to_vec(),
                field::STARTED => header.started = Some(decode(value)?),
                field::COMMAND => header.command = split_words(value)?,
                field::ROOT => header.root = Some(OsStr::from_bytes(value).into()),
                _ => {}
            }
        }
        Ok(header)
    }

    /// The payload in the latest version.
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let Self {
            level,
            origin,
            model,
            cpus,
            host_cpu,
            cpu_profile,
            kernel_profile,
            kernel_symbols,
            kernel_btf,
            started,
            command,
            root,
            stages,
        } = self;
        Error::check_limit("the number of stages", stages.len() as u64, v1::MOST_STAGES as u64)?;
        let mut payload = encoded(&v2::Header {
            level: level.to_wire(),
            origin: origin.to_wire(),
            model: match model {
                MachineModel::V1 => 1,
                MachineModel::V2 => 2,
            },
            cpus: *cpus,
            host_cpu: host_cpu.clone(),
            cpu_profile: cpu_profile.to_wire(),
            stages: stages.clone(),
        });
        let started = started.as_ref().map(encoded).unwrap_or_default();
        let command = command.iter().flat_map(|word| word.iter().copied().chain([0])).collect();
        let root =
            root.as_ref().map(|root| root.as_os_str().as_bytes().to_vec()).unwrap_or_default();
        let fields = [
            (field::KERNEL_PROFILE, kernel_profile),
            (field::KERNEL_SYMBOLS, kernel_symbols),
            (field::KERNEL_BTF, kernel_btf),
            (field::STARTED, &started),
            (field::COMMAND, &command),
            (field::ROOT, &root),
        ];
        for (tag, value) in fields.into_iter().filter(|(_, value)| !value.is_empty()) {
            encode(&Field { tag, value }, &mut payload)?;
        }
        Ok(payload)
    }
}

/// Splits words that each end with a zero byte.
fn split_words(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    let words =
        bytes.strip_suffix(&[0]).ok_or_else(|| Error::malformed("the command is cut off"))?;
    let words = words.split(|&byte| byte == 0);
    Error::check_limit(
        "the number of words in a command",
        words.clone().count() as u64,
        MOST_WORDS,
    )?;
    Ok(words.map(<[u8]>::to_vec).collect())
}
