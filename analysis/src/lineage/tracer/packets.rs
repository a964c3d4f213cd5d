//! Bytes in connections.
//!
//! A packet that `sendfile` made points into the page cache, whose labels must remain the file's.
//! So what is sent is never stamped, and finds its way to the other end by its offsets. What is
//! received is stamped in the packet if that is possible, and otherwise in the reader's buffer.

use relog_introspect::io::{Direction, Endpoints, Piece};
use rustc_hash::FxHashMap;

use super::{ALL, Tracer};
use crate::lineage::error::Result;
use crate::lineage::graph::{Action, Run};
use crate::lineage::numbering::Numbering;
use crate::lineage::traffic::{length_of, site_of};
use crate::network::Payload;

#[derive(Default)]
pub(super) struct Packets {
    /// By the ids of connections.
    streams: FxHashMap<usize, Streams>,
}

#[derive(Default)]
struct Streams {
    sent: Numbering,
    /// Where the bytes that were sent end. Those before are sent again.
    sent_end: u64,
    /// The numbers of the received bytes that lie in the page cache.
    unstamped: Numbering,
    /// The last call to write something that has numbers. A timer may send it later.
    last_write: Option<Action>,
}

impl Tracer<'_> {
    pub(super) fn see_payload(&mut self, payload: &Payload) -> Result {
        match payload.direction {
            Direction::Out => self.send(payload),
            Direction::In => self.receive(payload),
        }
    }

    /// Notes who has written to a socket.
    pub(super) fn note_sender(&mut self, endpoints: &Endpoints, runs: &[Run]) {
        let id = self.traffic.kernel().and_then(|kernel| kernel.flows.find(endpoints));
        if let Some((id, action)) = id.zip(self.action_on(runs)) {
            self.streams(id).last_write = Some(action);
        }
    }

    /// Labels what a read has got from a TCP socket, from this sequence number on.
    pub(super) fn stamp_received(
        &mut self,
        endpoints: &Endpoints,
        sequence: u32,
        pieces: &[Piece],
    ) -> Option<()> {
        let flows = &self.traffic.kernel()?.flows;
        let id = flows.find(endpoints)?;
        let offset = flows.received_offset(id, sequence)?;
        let unstamped = &mut self.packets.streams.get_mut(&id)?.unstamped;
        unstamped.stamp(self.traffic.driver().shadow()?, offset, pieces);
        unstamped.forget(0..offset);
        Some(())
    }

    fn streams(&mut self, id: usize) -> &mut Streams {
        self.packets.streams.entry(id).or_default()
    }

    fn send(&mut self, payload: &Payload) -> Result {
        let &Payload { connection: id, offset, ref pieces, .. } = payload;
        let site = site_of(payload);
        let runs = self.runs_for(&site, offset, pieces);
        if runs.is_empty() {
            return Ok(());
        }
        let new = self.streams(id).sent_end..u64::MAX;
        self.streams(id).sent_end = new.start.max(offset + length_of(pieces));
        let runs: Vec<_> = runs.iter().filter_map(|run| run.clip(&new)).collect();
        let action = self.sender(id, &runs);
        let numbering = self.put(site, action, runs, offset, pieces)?;
        self.streams(id).sent.adopt(&numbering, &ALL);
        Ok(())
    }

    /// Who sends some runs. It is not the process on the CPU if an interrupt does the sending.
    fn sender(&mut self, id: usize, runs: &[Run]) -> Option<Action> {
        let owner = self.traffic.kernel()?.flows.get(id).owner.clone();
        let on_cpu = self.traffic.actor().map(|(actor, _)| actor.pid);
        match (self.streams(id).last_write.clone(), owner) {
            (Some(write), _) if Some(write.by.pid) != on_cpu => Some(write),
            (None, Some(by)) if Some(by.pid) != on_cpu => {
                Some(Action { by, at: self.traffic.replay().now(), line: None })
            }
            _ => self.action_on(runs),
        }
    }

    fn receive(&mut self, payload: &Payload) -> Result {
        let &Payload { connection: id, offset, ref pieces, .. } = payload;
        let (site, bytes) = (site_of(payload), offset..offset + length_of(pieces));
        let peer = self.traffic.kernel().and_then(|kernel| kernel.flows.get(id).peer);
        let sent = peer.and_then(|peer| self.packets.streams.get(&peer));
        let runs = sent.map_or(&Numbering::default(), |it| &it.sent).as_parents(&bytes);
        let runs = self.worth_following(&site, runs);
        if runs.is_empty() {
            return Ok(());
        }
        let numbering = self.put(site, None, runs, offset, pieces)?;
        let mut start = offset;
        for &piece in pieces {
            let bytes = start..start + piece.length as u64;
            if self.traffic.view().is_some_and(|view| view.file_in(piece.at.frame()).is_some()) {
                self.streams(id).unstamped.adopt(&numbering, &bytes);
            } else {
                numbering.stamp(self.shadow(), start, &[piece]);
            }
            start = bytes.end;
        }
        Ok(())
    }
}
