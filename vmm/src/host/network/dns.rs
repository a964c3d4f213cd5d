//! The guest's name server. It answers for the addresses of the names that the policy permits.

use std::net::Ipv4Addr;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex};

use dns_lookup::{LookupError, LookupErrorKind};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

use super::notices::Notices;
use super::packet::Flow;
use super::policy::Policy;
use super::resolver;
use crate::host::wakeup::Wakeup;
use crate::host::{Error, next_job};

/// Enough that one slow name holds up no other.
const THREADS: usize = 4;
/// Further queries are dropped, and the guest asks again.
const MAX_WAITING: usize = 256;
/// The C library does not tell for how long an answer holds.
const SECONDS_TO_LIVE: u32 = 30;
/// This many fit in 512 bytes, beside the longest name.
const MAX_ADDRESSES: usize = 15;

/// What becomes of a datagram for the name server.
pub(super) enum Outcome {
    Answer(Vec<u8>),
    /// It is for the host's own name server.
    Forward,
    /// [`NameServer::take_answer`] will have the answer, unless it was no query.
    NothingYet,
}

struct Query {
    flow: Flow,
    id: u16,
    question: Question<'static>,
    name: String,
}

type Found = (Query, Result<Vec<Ipv4Addr>, LookupError>);

pub(super) struct NameServer {
    queries: SyncSender<Query>,
    found: Receiver<Found>,
}

impl NameServer {
    /// The threads end by themselves after this is dropped. Nothing waits for them, because a
    /// lookup cannot be interrupted.
    pub fn start(policy: &Policy, wakeup: &Wakeup) -> Result<Self, Error> {
        let ((queries, waiting), (finder, found)) = (sync_channel(MAX_WAITING), channel());
        let waiting = Arc::new(Mutex::new(waiting));
        for _ in 0..if policy.leads_out() { THREADS } else { 0 } {
            let (waiting, finder, wakeup) = (waiting.clone(), finder.clone(), wakeup.clone());
            let thread = std::thread::Builder::new().name("resolver".into());
            thread.spawn(move || serve(&waiting, &finder, &wakeup)).map_err(Error::Resources)?;
        }
        Ok(Self { queries, found })
    }

    pub fn ask(&self, flow: Flow, bytes: &[u8], policy: &Policy, notices: &mut Notices) -> Outcome {
        let Some(query) = Query::parse(flow, bytes) else { return Outcome::NothingYet };
        let name = &query.name;
        if !policy.may_look_up(name) {
            notices.give(format!("the guest asked for the name {name}, which no --allow has"));
            return query
                .answer(RCODE::NameError, &[])
                .map_or(Outcome::NothingYet, Outcome::Answer);
        }
        let code = match query.question.qtype {
            QTYPE::TYPE(TYPE::A) => {
                let _ = self.queries.try_send(query);
                return Outcome::NothingYet;
            }
            // The guest could not reach an IPv6 address.
            QTYPE::TYPE(TYPE::AAAA) => RCODE::NoError,
            _ if policy.allows_all() => return Outcome::Forward,
            _ => {
                notices.give(format!(
                    "the guest asked for more than the address of {name}, which takes --allow all"
                ));
                RCODE::Refused
            }
        };
        query.answer(code, &[]).map_or(Outcome::NothingYet, Outcome::Answer)
    }

    /// An answer that has become ready. `policy` learns its addresses before the guest does.
    pub fn take_answer(&self, policy: &mut Policy) -> Option<(Flow, Vec<u8>)> {
        self.found.try_iter().find_map(|(query, found)| {
            let code = match found.as_ref().map_err(LookupError::kind) {
                Ok(_) | Err(LookupErrorKind::NoData) => RCODE::NoError,
                Err(LookupErrorKind::NoName) => RCODE::NameError,
                Err(_) => RCODE::ServerFailure,
            };
            let addresses = found.unwrap_or_default();
            addresses.iter().for_each(|&address| policy.learn(&query.name, address));
            Some((query.flow, query.answer(code, &addresses)?))
        })
    }
}

fn serve(waiting: &Mutex<Receiver<Query>>, finder: &Sender<Found>, wakeup: &Wakeup) {
    while let Some(query) = next_job(waiting) {
        let addresses = resolver::look_up(&query.name);
        if finder.send((query, addresses)).is_err() {
            return;
        }
        wakeup.signal();
    }
}

impl Query {
    fn parse(flow: Flow, bytes: &[u8]) -> Option<Self> {
        let packet = Packet::parse(bytes).ok()?;
        let [question] = &packet.questions[..] else { return None };
        if packet.has_flags(PacketFlag::RESPONSE) || packet.opcode() != OPCODE::StandardQuery {
            return None;
        }
        // Escaped, a name is fit to print, and one with odd bytes matches no rule.
        let labels = question.qname.as_bytes().map(|label| label.escape_ascii().to_string());
        let name = labels.collect::<Vec<_>>().join(".");
        Some(Self { flow, id: packet.id(), question: question.clone().into_owned(), name })
    }

    fn answer(&self, code: RCODE, addresses: &[Ipv4Addr]) -> Option<Vec<u8>> {
        let mut packet = Packet::new_reply(self.id);
        packet.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        *packet.rcode_mut() = code;
        packet.questions.push(self.question.clone());
        packet.answers.extend(addresses.iter().take(MAX_ADDRESSES).map(|&address| {
            let name = self.question.qname.clone();
            ResourceRecord::new(name, CLASS::IN, SECONDS_TO_LIVE, RData::A(address.into()))
        }));
        packet.build_bytes_vec_compressed().ok()
    }
}
