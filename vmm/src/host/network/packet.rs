//! Sorts the guest's frames, and builds those that do not come from smoltcp's TCP.

use std::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpPacket, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol, EthernetRepr,
    IPV4_HEADER_LEN, Icmpv4DstUnreachable, Icmpv4Packet, Icmpv4Repr, IpProtocol, Ipv4Packet,
    Ipv4Repr, TcpPacket, UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

use super::{GATEWAY, NAME_SERVER, OWN_MAC};

/// The most bytes that a datagram carries over IPv4.
pub(super) const MAX_DATAGRAM: usize = u16::MAX as usize - IPV4_HEADER_LEN - UDP_HEADER_LEN;
const HOP_LIMIT: u8 = 64;

/// The two ends of a conversation, as the guest knows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Flow {
    /// The Ethernet address of the guest's end.
    pub card: EthernetAddress,
    pub guest: SocketAddrV4,
    pub remote: SocketAddrV4,
}

/// What a frame of the guest is.
pub(super) enum Sorted {
    /// The first segment of a TCP connection.
    Opening(Flow),
    /// Another TCP segment, or ARP.
    ForTcp,
    Datagram(Flow, Vec<u8>),
}

/// Sorts frames, and joins the fragments of datagrams. The cable keeps frames in order, so one
/// datagram at a time is enough.
#[derive(Default)]
pub(super) struct Sorter {
    /// The source, destination and number of the datagram that `joined` holds the start of.
    joining: Option<(Ipv4Addr, Ipv4Addr, u16)>,
    joined: Vec<u8>,
}

impl Sorter {
    /// What `frame` is, unless it is to be dropped or is an early fragment.
    pub fn sort(&mut self, frame: &[u8]) -> Option<Sorted> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        if frame.ethertype() == EthernetProtocol::Arp {
            // smoltcp answers for every address, and would seem to have taken the guest's own.
            let arp = ArpPacket::new_checked(frame.payload()).ok()?;
            let target = <[u8; 4]>::try_from(arp.target_protocol_addr()).ok()?;
            return [GATEWAY, NAME_SERVER].contains(&target.into()).then_some(Sorted::ForTcp);
        }
        let packet = Ipv4Packet::new_checked(frame.payload()).ok()?;
        let flow = |from, to| Flow {
            card: frame.src_addr(),
            guest: SocketAddrV4::new(packet.src_addr(), from),
            remote: SocketAddrV4::new(packet.dst_addr(), to),
        };
        match (frame.ethertype(), packet.next_header()) {
            (EthernetProtocol::Ipv4, IpProtocol::Tcp) if packet.frag_offset() == 0 => {
                let segment = TcpPacket::new_checked(packet.payload()).ok()?;
                Some(if segment.syn() && !segment.ack() {
                    Sorted::Opening(flow(segment.src_port(), segment.dst_port()))
                } else {
                    Sorted::ForTcp
                })
            }
            (EthernetProtocol::Ipv4, IpProtocol::Udp) => {
                let datagram = UdpPacket::new_checked(self.join(&packet)?).ok()?;
                let flow = flow(datagram.src_port(), datagram.dst_port());
                Some(Sorted::Datagram(flow, datagram.payload().into()))
            }
            _ => None,
        }
    }

    /// The whole payload, if `packet` completes it.
    fn join(&mut self, packet: &Ipv4Packet<&[u8]>) -> Option<&[u8]> {
        let key = Some((packet.src_addr(), packet.dst_addr(), packet.ident()));
        let offset = usize::from(packet.frag_offset());
        if offset == 0 {
            self.joining = key;
            self.joined.clear();
        }
        if self.joining != key || offset != self.joined.len() {
            return None;
        }
        self.joined.extend_from_slice(packet.payload());
        (!packet.more_frags()).then_some(&self.joined)
    }
}

impl Flow {
    /// A frame that brings the guest up to [`MAX_DATAGRAM`] bytes from the remote end. It may
    /// exceed the MTU, which Linux does not mind.
    pub fn datagram(&self, payload: &[u8]) -> Vec<u8> {
        let udp = UdpRepr { src_port: self.remote.port(), dst_port: self.guest.port() };
        let (from, to) = ((*self.remote.ip()).into(), (*self.guest.ip()).into());
        self.frame(*self.remote.ip(), IpProtocol::Udp, UDP_HEADER_LEN + payload.len(), |room| {
            let fill = |room: &mut [u8]| room.copy_from_slice(payload);
            let packet = &mut UdpPacket::new_unchecked(room);
            udp.emit(packet, &from, &to, payload.len(), fill, &ChecksumCapabilities::default());
        })
    }

    /// A frame which tells the guest that nothing takes its datagrams.
    pub fn port_unreachable(&self) -> Vec<u8> {
        let mut quoted = UdpPacket::new_unchecked([0; UDP_HEADER_LEN]);
        quoted.set_src_port(self.guest.port());
        quoted.set_dst_port(self.remote.port());
        quoted.set_len(UDP_HEADER_LEN as u16);
        let message = Icmpv4Repr::DstUnreachable {
            reason: Icmpv4DstUnreachable::PortUnreachable,
            header: header(*self.guest.ip(), *self.remote.ip(), IpProtocol::Udp, UDP_HEADER_LEN),
            data: &quoted.into_inner(),
        };
        self.frame(GATEWAY, IpProtocol::Icmp, message.buffer_len(), |room| {
            message.emit(&mut Icmpv4Packet::new_unchecked(room), &ChecksumCapabilities::default());
        })
    }

    fn frame(
        &self,
        from: Ipv4Addr,
        protocol: IpProtocol,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Vec<u8> {
        let bytes = vec![0; ETHERNET_HEADER_LEN + IPV4_HEADER_LEN + length];
        let mut frame = EthernetFrame::new_unchecked(bytes);
        EthernetRepr { src_addr: OWN_MAC, dst_addr: self.card, ethertype: EthernetProtocol::Ipv4 }
            .emit(&mut frame);
        let mut packet = Ipv4Packet::new_unchecked(frame.payload_mut());
        header(from, *self.guest.ip(), protocol, length)
            .emit(&mut packet, &ChecksumCapabilities::default());
        fill(packet.payload_mut());
        frame.into_inner()
    }
}

fn header(from: Ipv4Addr, to: Ipv4Addr, protocol: IpProtocol, length: usize) -> Ipv4Repr {
    Ipv4Repr {
        src_addr: from,
        dst_addr: to,
        next_header: protocol,
        payload_len: length,
        hop_limit: HOP_LIMIT,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damage_to_a_frame_causes_a_panic() {
        let [guest, remote] = ["10.0.2.15:68", "10.0.2.2:67"].map(|end| end.parse().unwrap());
        let whole = Flow { card: OWN_MAC, guest, remote }.datagram(b"hello");
        let mut sorter = Sorter::default();
        assert!(
            matches!(sorter.sort(&whole), Some(Sorted::Datagram(_, bytes)) if bytes == b"hello")
        );
        for at in 0..whole.len() {
            assert!(sorter.sort(&whole[..at]).is_none());
            for byte in 0..=u8::MAX {
                let mut damaged = whole.clone();
                damaged[at] = byte;
                sorter.sort(&damaged);
            }
        }
    }
}
