//! The options that name secrets, which `redact` and `audit` share.

use std::{ffi::OsString, path::PathBuf};

use relog_slicers::internal::redact::{Culprit, Linkage, Options, Preset, SecretError, Secrets};

use crate::{
    error::{Error, Result},
    text,
};

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
#[command(next_help_heading = "Secrets")]
pub struct SecretArgs {
    /// A secret of at least 4 bytes; other users of this host can see a command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    string: Vec<OsString>,
    /// A file with one secret on each line
    #[arg(long, value_name = "FILE")]
    string_file: Vec<PathBuf>,
    /// A regular expression; if it has a group (?<secret>...), only that is the secret
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pattern: Vec<String>,
    /// Ready-made patterns: shadow (password hashes), pem (private keys) or tokens (of APIs)
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    preset: Vec<Preset>,
    /// What the guest marked with relog_taint, less what it released with relog_untaint
    #[arg(long)]
    tainted: bool,
}

impl SecretArgs {
    pub fn read(&self) -> Result<Secrets> {
        self.gather().map_err(Error::usage)
    }

    /// The files that an output must not replace.
    pub fn files(&self) -> &[PathBuf] {
        &self.string_file
    }

    fn gather(&self) -> std::result::Result<Secrets, SecretError> {
        let name = |option: &str, index: usize, count: usize| match count {
            1 => format!("the {option}"),
            _ => format!("{option} number {}", index + 1),
        };
        let mut secrets = Secrets::default();
        for (index, text) in self.string.iter().enumerate() {
            secrets
                .add_text(name("--string", index, self.string.len()), text.as_encoded_bytes())?;
        }
        self.string_file.iter().try_for_each(|file| secrets.add_file(file))?;
        for (index, pattern) in self.pattern.iter().enumerate() {
            secrets.add_pattern(name("--pattern", index, self.pattern.len()), pattern)?;
        }
        self.preset.iter().try_for_each(|&preset| secrets.add_preset(preset))?;
        if self.tainted {
            secrets.add_marked();
        }
        Ok(secrets)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Search")]
pub struct SearchArgs {
    /// What else is secret: copy (copies), data (also what is computed from it), index (also what
    /// is looked up by it, such as its hex, base64 and escaped forms) or control (also what a branch on it decides)
    #[arg(long, default_value_t)]
    linkage: Linkage,
    /// Search before every write to memory, for secrets that are wiped at once (slow)
    #[arg(long)]
    every_write: bool,
}

impl SearchArgs {
    pub fn options(&self) -> Options {
        let mut options = Options { every_write: self.every_write, ..Options::default() };
        options.policy.linkage = self.linkage;
        options
    }
}

/// The forms in which secrets are recognised, to end a sentence.
pub fn searched_forms(linkage: Linkage) -> &'static str {
    match linkage {
        Linkage::Copy | Linkage::Data => "as they are",
        Linkage::Index | Linkage::Control => {
            "as they are, in hex or base64, escaped, in UTF-16 or UTF-32, in another case, \
             reversed or spread out"
        }
    }
}

/// A process as reports show it.
pub fn describe(process: Option<&Culprit>) -> String {
    process.map_or("the kernel".into(), |each| {
        format!("{} (pid {})", text::escape(&each.name.0), each.pid)
    })
}
