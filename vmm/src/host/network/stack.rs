//! The loop that takes the guest's frames to whoever serves them, and waits for the host's sockets.

use std::net::{SocketAddr, SocketAddrV4};
use std::time::{Duration, Instant};

use super::dns::{NameServer, Outcome};
use super::notices::Notices;
use super::packet::{Flow, Sorted, Sorter};
use super::policy::{Policy, Scope};
use super::poller::Poller;
use super::tcp::{Listener, Tcp};
use super::udp::Udp;
use super::wire::Wire;
use super::{DNS_PORT, NAME_SERVER, dhcp, resolver};
use crate::host::Error;
use crate::host::wakeup::Wakeup;

/// How long the host's sockets get to take what the guest sent before it stopped.
const WIND_DOWN: Duration = Duration::from_secs(1);
const MAX_UDP_FLOWS: usize = 4096;

pub(super) struct Stack {
    wire: Wire,
    wakeup: Wakeup,
    poller: Poller,
    policy: Policy,
    notices: Notices,
    sorter: Sorter,
    tcp: Tcp,
    udp: Udp,
    names: NameServer,
}

impl Stack {
    pub fn new(
        mut wire: Wire,
        listeners: Vec<Listener>,
        policy: Policy,
        sockets: usize,
        wakeup: Wakeup,
    ) -> Result<Self, Error> {
        let poller = Poller::new().map_err(Error::Resources)?;
        poller.watch_input(&wakeup).map_err(Error::Resources)?;
        for listener in &listeners {
            poller.watch_changes(&listener.socket).map_err(Error::Resources)?;
        }
        let udp_flows = MAX_UDP_FLOWS.min(sockets / 8);
        Ok(Self {
            tcp: Tcp::new(&mut wire, listeners, sockets - udp_flows),
            udp: Udp::new(udp_flows),
            names: NameServer::start(&policy, &wakeup)?,
            notices: Notices::default(),
            sorter: Sorter::default(),
            wire,
            wakeup,
            poller,
            policy,
        })
    }

    pub fn run(mut self) {
        while !self.wire.unplugged {
            let delay = self.tcp.delay();
            self.turn(delay);
        }
        self.tcp.stop_listening();
        let end = Instant::now() + WIND_DOWN;
        while self.tcp.has_backlog()
            && let Some(left) = end.checked_duration_since(Instant::now())
        {
            self.turn(Some(left));
        }
    }

    /// Waits for something to arrive, for at most `limit`, and moves everything that can move.
    fn turn(&mut self, limit: Option<Duration>) {
        for socket in self.poller.wait(limit) {
            self.tcp.notice(socket, &mut self.wire);
            self.udp.receive(socket, &self.wire);
        }
        self.wakeup.clear();
        while let Some((flow, answer)) = self.names.take_answer(&mut self.policy) {
            self.wire.send(flow.datagram(&answer));
        }
        while let Some(frame) = self.wire.take() {
            match self.sorter.sort(&frame) {
                Some(Sorted::Opening(flow)) => self.open_connection(flow, frame),
                Some(Sorted::ForTcp) => self.tcp.receive(frame, &mut self.wire),
                Some(Sorted::Datagram(flow, payload)) => self.take_datagram(flow, &payload),
                None => {}
            }
        }
        self.tcp.turn(&mut self.wire, &self.poller, &mut self.notices);
    }

    fn open_connection(&mut self, flow: Flow, frame: Vec<u8>) {
        let ends = (flow.guest, flow.remote);
        if self.tcp.knows(&ends) {
            self.tcp.receive_repeat(ends, frame, &mut self.wire);
        } else if let Some(target) = self.route(flow.remote) {
            self.tcp.open(ends, frame, target, &mut self.wire, &self.poller, &mut self.notices);
        } else {
            self.tcp.receive(frame, &mut self.wire);
        }
    }

    fn take_datagram(&mut self, flow: Flow, payload: &[u8]) {
        if dhcp::serves(flow.remote) {
            if let Some((flow, answer)) = dhcp::answer(payload, self.policy.leads_out()) {
                self.wire.send(flow.datagram(&answer));
            }
        } else if flow.remote == SocketAddrV4::new(NAME_SERVER, DNS_PORT) {
            match self.names.ask(flow, payload, &self.policy, &mut self.notices) {
                Outcome::Answer(answer) => self.wire.send(flow.datagram(&answer)),
                Outcome::Forward => self.forward_datagram(flow, payload),
                Outcome::NothingYet => {}
            }
        } else if Scope::of(*flow.remote.ip()) != Scope::Group {
            self.forward_datagram(flow, payload);
        }
    }

    fn forward_datagram(&mut self, flow: Flow, payload: &[u8]) {
        if !self.udp.knows(&flow)
            && let Some(target) = self.route(flow.remote)
            && let Err(cause) = self.udp.open(flow, target, &self.poller, &mut self.notices)
        {
            self.notices.give(format!("cannot send the guest's datagrams to {target}: {cause}"));
        }
        self.udp.send(flow, payload, &self.wire);
    }

    /// Asks the policy, and tells the user of a refusal.
    fn route(&mut self, wanted: SocketAddrV4) -> Option<SocketAddr> {
        let target = self.policy.route(wanted, resolver::is_hosts_own);
        if target.is_none() {
            self.notices.give(format!("the guest tried to reach {wanted}, which is not allowed"));
        }
        target
    }
}
