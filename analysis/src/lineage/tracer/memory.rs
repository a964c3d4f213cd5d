//! The bytes in question, if they are a process's memory.

use relog_cpu::VirtAddr;
use relog_introspect::io::Piece;

use super::Tracer;
use crate::files::Contents;
use crate::lineage::LineageError;
use crate::lineage::error::Result;
use crate::lineage::graph::{Action, Run};
use crate::lineage::numbering::parents_of;
use crate::lineage::place::{PlaceKind, Site};
use crate::lineage::survey::{Subject, select};
use crate::lineage::traffic::length_of;
use relog_introspect::io::Actor;

impl Tracer<'_> {
    /// Numbers them, now that their time has come.
    pub(super) fn see_memory(&mut self) -> Result {
        let (&Subject::Memory(id, _), PlaceKind::Memory(_, target)) =
            (&self.survey.subject, &self.survey.query.place.kind)
        else {
            return Ok(());
        };
        let replay = self.traffic.replay();
        let process = replay.processes().get(id).expect("the first replay has seen it");
        let addresses = target.resolve(|name| self.stacks.find_symbol(process, name));
        let addresses = addresses.ok_or_else(|| LineageError::NoSymbol(process.label()))?;
        let tables =
            replay.page_tables(id).ok_or_else(|| LineageError::NotRunning(process.label()))?;
        let piece = |(at, part): (VirtAddr, std::ops::Range<usize>)| match replay
            .cpu()
            .ram()
            .translate(tables, at)
        {
            Some(page) => Ok(Piece { at: page.phys, length: part.len() }),
            None => Err(LineageError::Unmapped(process.label(), at.0)),
        };
        let pages = VirtAddr(addresses.start).pieces((addresses.end - addresses.start) as usize);
        let pieces = pages.map(piece).collect::<Result<Vec<_>>>()?;

        let mut contents = Contents::default();
        contents.learn(replay, 0, &pieces)?;
        contents.size = length_of(&pieces);
        let bytes = select(&self.survey.query, &contents)?;
        let by = Actor { pid: id.pid, name: process.name.clone() };
        let action = Action { by, at: replay.now(), line: None };
        self.require_room(pieces.len())?;
        let runs: Vec<Run> = parents_of(self.shadow(), 0, &pieces)
            .iter()
            .filter_map(|run| run.clip(&bytes))
            .collect();
        self.trace.asked_bytes = bytes;
        self.put(Site::Memory, Some(action), runs, 0, &pieces)?.stamp(self.shadow(), 0, &pieces);
        Ok(())
    }
}
