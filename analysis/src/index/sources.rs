//! The programs and libraries of the indexed processes: addresses for names, and lines for hits.

use std::collections::BTreeMap;
use std::ops::Range;

use relog_introspect::{Mapping, Program, Rights, SpaceId, Text};
use rusqlite::{Connection, Row};
use rustc_hash::FxHashMap;

use super::Result;
use relog_introspect::symbols::{Files, Frame, Location, Module, NativeCode, ReadWord};

/// How far up the stack to look for the user's own code.
const MAX_CALLERS: usize = 16;

pub struct Sources {
    pub code: NativeCode,
    /// The program first, because its symbols take precedence.
    modules: BTreeMap<SpaceId, Vec<Module>>,
    /// Those whose files were not found too.
    mappings: BTreeMap<SpaceId, Vec<Mapping>>,
}

impl Sources {
    pub fn new(database: &Connection, mut files: Files) -> Result<Self> {
        let mut modules = BTreeMap::<_, Vec<_>>::new();
        let mut mappings = BTreeMap::<_, Vec<_>>::new();
        let mut select =
            database.prepare("SELECT * FROM modules ORDER BY is_program DESC, rowid")?;
        let read = |row: &Row| {
            // The first release stored no length.
            let length: i64 = row.get("length").unwrap_or(0);
            Ok((<(i64, i64, i64, Vec<u8>, Vec<u8>)>::try_from(row)?, length))
        };
        for row in select.query_map([], read)? {
            let ((space, start, offset, path, build_id), length) = row?;
            let (range, rights) =
                (start as u64..start.wrapping_add(length) as u64, Rights::default());
            let mapping =
                Mapping { range, rights, path: Text(path), offset: offset as u64, build_id };
            modules
                .entry(SpaceId(space as u64))
                .or_default()
                .extend(files.module(&mapping, &Program::default()));
            mappings.entry(SpaceId(space as u64)).or_default().push(mapping);
        }
        Ok(Self { code: NativeCode::new(files), modules, mappings })
    }

    /// The guest's file that has the code at `address`, and the offset there.
    pub fn file_at(&self, space: SpaceId, address: u64) -> Option<(Text, u64)> {
        let mapping = self.mappings.get(&space)?.iter().rfind(|it| it.range.contains(&address))?;
        Some((mapping.path.clone(), mapping.offset.wrapping_add(address - mapping.range.start)))
    }

    /// Where each address space that has the symbol has it.
    pub fn find(&mut self, name: &str) -> BTreeMap<SpaceId, Range<u64>> {
        let (modules, mut unbiased) = (self.modules.clone(), FxHashMap::default());
        let mut find_in = |module: &Module| {
            let found = unbiased.entry(module.path().to_owned()).or_insert_with(|| {
                let symbols = self.code.symbols(module);
                let range = symbols.find(name)?;
                Some((range.start.wrapping_sub(symbols.module().bias), range.end - range.start))
            });
            let start = (*found)?.0.wrapping_add(module.bias);
            Some(start..start.saturating_add((*found)?.1))
        };
        let spaces = modules.iter();
        spaces
            .filter_map(|(&space, modules)| Some((space, modules.iter().find_map(&mut find_in)?)))
            .collect()
    }

    /// The line to blame, and the function through which it acted. A `strcpy` or `read` is nobody's
    /// bug, so callers are blamed for what the C library and code without lines do.
    pub fn blame(
        &mut self,
        space: SpaceId,
        mut frame: Frame,
        read: ReadWord,
    ) -> (Location, Option<String>) {
        let mut innermost = None;
        for _ in 0..MAX_CALLERS {
            let modules = self.modules.get(&space).into_iter().flatten();
            let Some(module) = modules.rev().find(|module| module.contains(frame.pc)).cloned()
            else {
                break;
            };
            let location = self.code.locate(&module, frame.pc);
            if location.line.is_some() {
                return (location, innermost.map(|(_, name)| name));
            }
            innermost.get_or_insert_with(|| {
                let file = || module.path().file_name().unwrap_or_default().display().to_string();
                (location.clone(), location.function.unwrap_or_else(file))
            });
            let Some(caller) = self.code.caller(&module, frame, read) else { break };
            frame = caller;
        }
        (innermost.map(|(location, _)| location).unwrap_or_default(), None)
    }
}
