//! Reads the menu in a grub.cfg.
//!
//! That file is a script, which is not run. Every branch of every condition counts as taken, and
//! functions are passed over. A variable has its value from the saved environment, or else from the
//! last `set`. An entry has its first kernel and its first initramfs. In what grub-mkconfig writes,
//! that gives the entry of an ordinary boot.

use std::{collections::HashMap, io, iter::Peekable, mem, str::Chars};

use super::loaders::{Entry, Menu};

/// Variables can double in each line, so their expansions are counted.
const MOST_EXPANDED_BYTES: usize = 1 << 20;
const DEEPEST_BLOCK: usize = 16;

pub(super) type Variables = HashMap<String, String>;

/// What ends a command.
#[derive(Clone, Copy)]
enum End {
    Line,
    OpeningBrace,
    ClosingBrace,
}

/// What is between braces.
enum Block {
    /// The names of a submenu, and how many items it has so far.
    Submenu(Vec<String>, usize),
    Entry(Entry),
    Function,
}

/// The menu of a script, with `saved` as its grubenv. `listed` gives the entries that the command
/// `blscfg` reads from files.
pub(super) fn menu(
    text: &str,
    saved: &str,
    listed: impl Fn(&Variables) -> io::Result<Vec<Entry>>,
) -> io::Result<Menu> {
    let saved: Variables = saved.lines().filter_map(assignment).collect();
    let mut script =
        Script { rest: text.chars().peekable(), variables: saved.clone(), expanded: 0 };
    let mut blocks = vec![Block::Submenu(Vec::new(), 0)];
    let mut entries = Vec::new();
    while let Some((words, end)) = script.command()? {
        let keywords =
            words.iter().take_while(|word| matches!(word.as_str(), "then" | "else" | "do"));
        let (name, arguments) = match words[keywords.count()..].split_first() {
            Some((name, arguments)) => (name.as_str(), arguments),
            None => ("", &[][..]),
        };
        match (name, blocks.last_mut()) {
            ("set", Some(Block::Submenu(..))) => {
                let assigned = arguments.iter().filter_map(|word| assignment(word));
                script.variables.extend(assigned.filter(|(name, _)| !saved.contains_key(name)));
            }
            ("blscfg", Some(Block::Submenu(_, items))) if entries.is_empty() => {
                entries = listed(&script.variables)?;
                *items += entries.len();
            }
            ("linux" | "linux16" | "linuxefi", Some(Block::Entry(entry))) => {
                if let ("", [kernel, options @ ..]) = (entry.kernel.as_str(), arguments) {
                    entry.kernel = without_device(kernel);
                    entry.options = options.iter().map(|word| quoted(word)).collect();
                }
            }
            ("initrd" | "initrd16" | "initrdefi", Some(Block::Entry(entry)))
                if entry.initrds.is_empty() =>
            {
                entry.initrds = arguments.iter().map(|word| without_device(word)).collect();
            }
            _ => {}
        }
        match end {
            End::OpeningBrace if blocks.len() > DEEPEST_BLOCK => return Err(too_large()),
            End::OpeningBrace => {
                let block = open_block(name, arguments, &mut blocks);
                blocks.push(block);
            }
            End::ClosingBrace if blocks.len() > 1 => {
                if let Some(Block::Entry(entry)) = blocks.pop() {
                    entries.push(entry);
                }
            }
            End::ClosingBrace | End::Line => {}
        }
    }
    Ok(Menu { entries, default: script.variables.remove("default").unwrap_or_default() })
}

fn open_block(command: &str, arguments: &[String], outer: &mut [Block]) -> Block {
    let ("menuentry" | "submenu", Some(Block::Submenu(_, items))) = (command, outer.last_mut())
    else {
        return Block::Function;
    };
    // The title comes first, and the id last.
    let names = arguments.first().into_iter().chain(arguments.last()).cloned();
    let names = names.chain([items.to_string()]).collect();
    *items += 1;
    if command == "submenu" {
        return Block::Submenu(names, 0);
    }
    let submenus = outer[1..].iter().filter_map(|block| match block {
        Block::Submenu(names, _) => Some(names.clone()),
        _ => None,
    });
    Block::Entry(Entry { names: submenus.chain([names]).collect(), ..Entry::default() })
}

fn assignment(text: &str) -> Option<(String, String)> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into()))
}

/// `/vmlinuz` for `(hd0,gpt1)/vmlinuz`.
fn without_device(path: &str) -> String {
    path.strip_prefix('(')
        .and_then(|rest| rest.split_once(')'))
        .map_or(path, |(_, path)| path)
        .into()
}

/// A word as the kernel's command line needs it.
fn quoted(word: &str) -> String {
    if word.contains(' ') { format!("\"{word}\"") } else { word.into() }
}

fn too_large() -> io::Error {
    io::Error::other("GRUB's configuration has too many blocks or too long variables")
}

/// Splits a script into commands and words, as a shell would.
struct Script<'a> {
    rest: Peekable<Chars<'a>>,
    variables: Variables,
    expanded: usize,
}

impl Script<'_> {
    fn command(&mut self) -> io::Result<Option<(Vec<String>, End)>> {
        if self.rest.peek().is_none() {
            return Ok(None);
        }
        let (mut words, mut word, mut quote) = (Vec::new(), String::new(), None);
        let end = loop {
            let Some(character) = self.rest.next() else { break End::Line };
            match (quote, character) {
                (Some(open), _) if open == character => quote = None,
                (Some('\''), _) => word.push(character),
                (_, '\\') => word.extend(self.rest.next().filter(|&next| next != '\n')),
                (Some(_), '$') => word += &self.variable()?,
                (Some(_), _) => word.push(character),
                (None, '\'' | '"') => quote = Some(character),
                (None, '$') => {
                    let value = self.variable()?;
                    let mut fields = value.split(' ');
                    word.extend(fields.next());
                    words.extend(fields.map(|field| mem::replace(&mut word, field.into())));
                }
                (None, '#') if word.is_empty() => {
                    while self.rest.next_if(|&next| next != '\n').is_some() {}
                }
                (None, '{') if word.is_empty() => break End::OpeningBrace,
                (None, '}') if word.is_empty() => break End::ClosingBrace,
                (None, '\n' | ';') => break End::Line,
                (None, _) if character.is_whitespace() => words.push(mem::take(&mut word)),
                (None, _) => word.push(character),
            }
        };
        words.push(word);
        words.retain(|word| !word.is_empty());
        Ok(Some((words, end)))
    }

    /// The value of the variable whose name follows.
    fn variable(&mut self) -> io::Result<String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let letters =
            std::iter::from_fn(|| self.rest.next_if(|&next| next.is_alphanumeric() || next == '_'));
        let name: String = letters.collect();
        self.rest.next_if(|&next| has_braces && next == '}');
        let value = self.variables.get(&name).cloned().unwrap_or_default();
        self.expanded += value.len();
        if self.expanded > MOST_EXPANDED_BYTES { Err(too_large()) } else { Ok(value) }
    }
}
