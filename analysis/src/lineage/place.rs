//! Where bytes can be: as a user names it, and as a replay knows it.

use relog_introspect::{Selector, Text};

use crate::Target;
use crate::files::FileId;

/// Something with bytes to ask about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// As the user wrote it.
    pub name: Text,
    pub(super) kind: PlaceKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum PlaceKind {
    Stream(Site),
    File(Text),
    Memory(Selector, Target),
}

/// A place cannot be parsed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "a place is stdin, stdout, stderr, file:PATH, received:ID or sent:ID with an ID from \
     `relog connections`, or memory:P:TARGET as in memory:nginx:counter or memory:412:0x7ffc1000:4"
)]
pub struct BadPlace;

impl TryFrom<Text> for Place {
    type Error = BadPlace;

    fn try_from(name: Text) -> Result<Self, BadPlace> {
        let text = name.lossy();
        let id = |id: &str| id.parse().or(Err(BadPlace));
        let kind = match text.split_once(':').unwrap_or((&text, "")) {
            _ if text == "stdin" => PlaceKind::Stream(Site::Stdin),
            _ if text == "stdout" => PlaceKind::Stream(Site::Stdout),
            _ if text == "stderr" => PlaceKind::Stream(Site::Stderr),
            ("received", rest) => PlaceKind::Stream(Site::Received(id(rest)?)),
            ("sent", rest) => PlaceKind::Stream(Site::Sent(id(rest)?)),
            ("file", path) if !path.is_empty() => {
                PlaceKind::File(Text(name.0["file:".len()..].to_vec()))
            }
            ("memory", rest) => {
                let (process, target) = rest.split_once(':').ok_or(BadPlace)?;
                let Ok(selector) = process.parse();
                PlaceKind::Memory(selector, target.parse().or(Err(BadPlace))?)
            }
            _ => return Err(BadPlace),
        };
        Ok(Self { name, kind })
    }
}

/// Something that bytes are put in, each at an offset.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Site {
    Stdin,
    Stdout,
    Stderr,
    File(FileId),
    /// What the connection with this id has received.
    Received(usize),
    Sent(usize),
    /// By its inode's number.
    Pipe(u64),
    NamedPipe(Text),
    /// The writing end of a socket that is neither TCP nor UDP, by its inode's number.
    Socket(u64),
    /// A device, an object such as an eventfd, or a file that stores nothing, as in /proc.
    Device(Text),
    /// A pid and a descriptor, where the recording does not show what that is.
    Descriptor(u32, u32),
    /// The arguments and then the environment that exec gave this pid.
    Arguments(u32),
    /// The memory in question.
    Memory,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_are_parsed_and_paths_keep_their_bytes() {
        let parse = |text: &[u8]| Place::try_from(Text(text.to_vec())).map(|place| place.kind);
        assert_eq!(parse(b"stderr"), Ok(PlaceKind::Stream(Site::Stderr)));
        assert_eq!(parse(b"sent:12"), Ok(PlaceKind::Stream(Site::Sent(12))));
        assert_eq!(parse(b"file:/a:\xff"), Ok(PlaceKind::File(Text(b"/a:\xff".to_vec()))));
        assert_eq!(
            parse(b"memory:7:app::TABLE+1:4"),
            Ok(PlaceKind::Memory(Selector::Pid(7), "app::TABLE+1:4".parse().unwrap()))
        );
        for bad in
            ["", "/a", "stdin:", "file:", "sent", "sent:x", "memory:7", "memory:7:", "pipe:1"]
        {
            assert_eq!(parse(bad.as_bytes()), Err(BadPlace), "{bad}");
        }
    }
}
