//! A DHCP server (RFC 2131) with one address to give, for guests that run an init of their own.

use std::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::wire::{
    DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpMessageType, DhcpPacket, DhcpRepr, EthernetAddress,
};

use super::packet::Flow;
use super::{GATEWAY, GUEST_ADDRESS, NAME_SERVER, NETMASK};

/// Long, because an idle guest should stay idle. Not all clients take a lease without an end.
const LEASE_SECONDS: u32 = 365 * 24 * 3600;
/// Clients may drop a message that is shorter than one of BOOTP.
const MIN_LENGTH: usize = 300;

/// Whether a datagram is for this server.
pub(super) fn serves(destination: SocketAddrV4) -> bool {
    destination.port() == DHCP_SERVER_PORT
        && [Ipv4Addr::BROADCAST, GATEWAY].contains(destination.ip())
}

/// The answer to a message, and where it goes. It names a router and a name server if `leads_out`.
pub(super) fn answer(bytes: &[u8], leads_out: bool) -> Option<(Flow, Vec<u8>)> {
    let packet = DhcpPacket::new_checked(bytes).ok()?;
    let request = DhcpRepr::parse(&packet).ok()?;
    let bare = DhcpRepr {
        message_type: DhcpMessageType::Nak,
        secs: 0,
        your_ip: Ipv4Addr::UNSPECIFIED,
        server_identifier: Some(GATEWAY),
        router: None,
        subnet_mask: None,
        dns_servers: None,
        requested_ip: None,
        parameter_request_list: None,
        max_size: None,
        lease_duration: None,
        ..request
    };
    let lease = |message_type| DhcpRepr {
        message_type,
        your_ip: GUEST_ADDRESS,
        router: leads_out.then_some(GATEWAY),
        subnet_mask: Some(NETMASK),
        dns_servers: leads_out.then(|| [NAME_SERVER].into_iter().collect()),
        lease_duration: Some(LEASE_SECONDS),
        ..bare.clone()
    };
    let wanted = request.requested_ip.unwrap_or(request.client_ip);
    let reply = match request.message_type {
        DhcpMessageType::Discover => lease(DhcpMessageType::Offer),
        DhcpMessageType::Request if wanted == GUEST_ADDRESS => lease(DhcpMessageType::Ack),
        // The guest remembers a lease from another network.
        DhcpMessageType::Request => bare.clone(),
        _ => return None,
    };
    let mut bytes = vec![0; reply.buffer_len().max(MIN_LENGTH)];
    reply.emit(&mut DhcpPacket::new_unchecked(&mut bytes)).ok()?;
    let is_renewal = request.client_ip == GUEST_ADDRESS;
    let client = if is_renewal { GUEST_ADDRESS } else { Ipv4Addr::BROADCAST };
    let flow = Flow {
        card: if is_renewal { request.client_hardware_address } else { EthernetAddress::BROADCAST },
        guest: SocketAddrV4::new(client, DHCP_CLIENT_PORT),
        remote: SocketAddrV4::new(GATEWAY, DHCP_SERVER_PORT),
    };
    Some((flow, bytes))
}
