//! Finds the TCP segment in a buffer of the network device.

use std::ops::Range;

use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket};

/// The device's own header, which comes before the frame.
const VIRTIO_HEADER: usize = 12;
/// The lengths of the headers without options.
const IPV6_HEADER: usize = 40;
const TCP_HEADER: usize = 20;
/// The fields of an IPv6 header.
const IPV6_PAYLOAD_LENGTH: usize = 4;
const IPV6_NEXT_HEADER: usize = 6;
const IPV6_ADDRESSES: Range<usize> = 8..40;
/// Where an IPv4 header has both addresses.
const IPV4_ADDRESSES: Range<usize> = 12..20;

/// One direction of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Connection {
    /// The source and the destination, padded with zeros.
    addresses: [u8; 32],
    ports: [u16; 2],
}

pub(super) struct Segment {
    pub connection: Connection,
    pub sequence: u32,
    /// Where the data is in the buffer, which need not hold all of it.
    pub payload: Range<usize>,
}

impl Segment {
    /// More than [`Self::parse`] looks at.
    pub const LONGEST_HEADERS: usize = 160;

    pub fn parse(buffer: &[u8]) -> Option<Self> {
        let frame = EthernetFrame::new_checked(buffer.get(VIRTIO_HEADER..)?).ok()?;
        let (ip, start) = (frame.payload(), buffer.len() - frame.payload().len());
        // Any packet of TCP is this long, so the fields of either version are there.
        let header = ip.get(..IPV6_HEADER)?;
        let (protocol, field, tcp, end) = match frame.ethertype() {
            EthernetProtocol::Ipv4 => {
                let packet = Ipv4Packet::new_unchecked(header);
                let (tcp, end) = (packet.header_len().into(), packet.total_len().into());
                (packet.next_header(), IPV4_ADDRESSES, tcp, end)
            }
            EthernetProtocol::Ipv6 => {
                let length = u16::from_be_bytes(*header[IPV6_PAYLOAD_LENGTH..].first_chunk()?);
                let end = IPV6_HEADER + usize::from(length);
                (header[IPV6_NEXT_HEADER].into(), IPV6_ADDRESSES, IPV6_HEADER, end)
            }
            _ => return None,
        };
        let segment = TcpPacket::new_unchecked(ip.get(tcp..tcp + TCP_HEADER)?);
        let mut addresses = [0; _];
        addresses[..field.len()].copy_from_slice(&header[field]);
        (protocol == IpProtocol::Tcp).then(|| Self {
            connection: Connection { addresses, ports: [segment.src_port(), segment.dst_port()] },
            sequence: segment.seq_number().0.cast_unsigned(),
            payload: start + tcp + usize::from(segment.header_len())..start + end,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_payload_is_found_under_both_versions_of_ip_and_a_cut_header_is_none() {
        let ipv4 = ["0800 4500002a 00000000 40060000", &"0a".repeat(8)].concat();
        let ipv6 = ["86dd 60000000 00160640", &"fe".repeat(32)].concat();
        for ip in [ipv4, ipv6] {
            let tcp = "1f900050 00000007 00000000 50180000 00000000 6869";
            let text = [&"00".repeat(24), &ip, tcp].concat().replace(' ', "");
            let buffer = data_encoding::HEXLOWER.decode(text.as_bytes()).unwrap();
            let Segment { connection, sequence, payload } = Segment::parse(&buffer).unwrap();
            assert_eq!((connection.ports, sequence, &buffer[payload]), ([8080, 80], 7, &b"hi"[..]));
            assert!((0..buffer.len() - 2).all(|cut| Segment::parse(&buffer[..cut]).is_none()));
        }
    }
}
