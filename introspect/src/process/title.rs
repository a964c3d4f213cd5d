//! The titles that processes give themselves, as in `postgres: checkpointer`.
//!
//! A process writes its title over its arguments, and pads it with zeros. A long one runs on into
//! the environment. The kernel is not told, so only a look at the memory shows it.

use serde::{Deserialize, Serialize};

use super::{Program, Text};

/// The start of the memory in which exec put a process's arguments, as it is now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArgumentArea(Vec<u8>);

impl ArgumentArea {
    /// Longer titles are cut.
    pub(crate) const MOST_BYTES: usize = 512;

    /// `memory` starts with arguments that once had `length` bytes. It must start with a word.
    pub(crate) fn new(memory: &[u8], length: u64) -> Option<Self> {
        let first_word = memchr::memchr(0, memory).unwrap_or(memory.len());
        let length = (length as usize).clamp(first_word, memory.len());
        (first_word > 0).then(|| Self(memory[..length].into()))
    }
}

impl Program {
    /// The title of a process that runs this, if it has set one. Without a look at its `area`, a
    /// title is known only if it was already there when the arguments were read.
    pub fn title(&self, area: Option<&ArgumentArea>) -> Option<Text> {
        let Text(given) = self.argv.first()?;
        let words = || area.into_iter().flat_map(|area| area.0.split(|&byte| byte == 0));
        let given_start = &given[..given.len().min(ArgumentArea::MOST_BYTES)];
        let title = if words().next().is_some_and(|first| first != given_start) {
            words().filter(|word| !word.is_empty()).collect::<Vec<_>>().join(&b' ')
        } else if self.is_padded() {
            given.clone()
        } else {
            return None;
        };
        Some(Text(title.trim_ascii_end().into()))
    }

    /// The arguments, without the empty ones that only pad a title.
    pub fn arguments(&self) -> &[Text] {
        if self.is_padded() { &self.argv[..1] } else { &self.argv }
    }

    /// A command may well have an empty argument or two, but its name then has no space.
    fn is_padded(&self) -> bool {
        let [first, rest @ ..] = &self.argv[..] else { return false };
        let is_likely = rest.len() > 3 || !rest.is_empty() && first.0.contains(&b' ');
        is_likely && rest.iter().all(|word| word.0.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn title(argv: &[&str], memory: Option<&[u8]>) -> Option<String> {
        let program =
            Program { argv: argv.iter().map(|&word| word.into()).collect(), ..Program::default() };
        let length = argv.iter().map(|word| word.len() as u64 + 1).sum();
        let area = memory.and_then(|memory| ArgumentArea::new(memory, length));
        program.title(area.as_ref()).map(|title| title.to_string())
    }

    #[test]
    fn a_title_replaces_the_first_word_and_may_outgrow_the_arguments() {
        assert_eq!(title(&["db", "-p", "1"], Some(b"db\0-p\0x\0A=1\0")), None);
        assert_eq!(title(&["db", "-p", "1"], Some(b"idle\0\0\0\0A=1\0")).unwrap(), "idle");
        assert_eq!(title(&["db"], Some(b"db: writer  \0=1\0")).unwrap(), "db: writer");
    }

    #[test]
    fn padding_is_told_from_empty_arguments() {
        assert_eq!(title(&["db: writer", "", ""], None).unwrap(), "db: writer");
        assert_eq!(title(&["echo", "", ""], None), None);
    }
}
