//! Brings up loopback and the network cards.

use std::{fs, io, net::Ipv4Addr};

use crate::sys::{self, InterfaceSetting};

/// The card on relog's network. One on a tap device gets no address, since its network is the user's.
const PRIVATE_CARD: &str = "52:54:00:12:34:56";
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);

pub fn configure(has_gateway: bool) -> io::Result<()> {
    sys::set_host_name("guest")?;
    let socket = sys::inet_socket()?;
    for name in ["lo", "eth0", "eth1"] {
        let Ok(card) = fs::read_to_string(format!("/sys/class/net/{name}/address")) else { break };
        if card.trim() == PRIVATE_CARD {
            sys::set_interface(&socket, name, InterfaceSetting::Address(ADDRESS))?;
            sys::set_interface(&socket, name, InterfaceSetting::Netmask(NETMASK))?;
        }
        sys::set_interface(&socket, name, InterfaceSetting::Up)?;
    }
    if has_gateway { sys::add_default_route(&socket, GATEWAY) } else { Ok(()) }
}
