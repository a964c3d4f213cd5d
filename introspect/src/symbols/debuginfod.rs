//! Fetching files by build id, through elfutils' client and its cache.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

/// Answers each line with one line: a path, or nothing.
const FETCHER: &str = r#"while read -r kind id; do debuginfod-find "$kind" "$id" || echo; done"#;

/// A process that does the fetching, because this one may be barred from the network by then.
/// It ends when this is dropped.
#[derive(Debug)]
pub(super) struct Debuginfod {
    questions: ChildStdin,
    answers: RefCell<BufReader<ChildStdout>>,
}

impl Debuginfod {
    /// Starts the process, if the user has named servers.
    pub fn start() -> Option<Self> {
        std::env::var_os("DEBUGINFOD_URLS").filter(|servers| !servers.is_empty())?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", FETCHER]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let child = shell.spawn().ok()?;
        Some(Self { questions: child.stdin?, answers: BufReader::new(child.stdout?).into() })
    }

    /// The path of the `executable` or the `debuginfo` with this build id.
    pub fn fetch(&self, kind: &str, build_id: &[u8]) -> Option<PathBuf> {
        writeln!(&self.questions, "{kind} {}", data_encoding::HEXLOWER.encode(build_id)).ok()?;
        let mut line = String::new();
        self.answers.borrow_mut().read_line(&mut line).ok()?;
        Some(line.trim_end()).filter(|path| !path.is_empty()).map(PathBuf::from)
    }
}
