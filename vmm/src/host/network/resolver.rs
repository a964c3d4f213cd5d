//! Asks the host about names and addresses. Names go through its C library, so /etc/hosts, search
//! domains and a VPN's resolver apply to the guest as they do to the host's own programs.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use dns_lookup::{AddrFamily, AddrInfoHints, LookupError, SockType};

use super::policy::{Policy, Scope};
use super::{Allow, DNS_PORT};
use crate::host::Error;

/// The IPv4 addresses of `name`. This can take many seconds.
pub(super) fn look_up(name: &str) -> Result<Vec<Ipv4Addr>, LookupError> {
    let hints = AddrInfoHints {
        address: AddrFamily::Inet.into(),
        socktype: SockType::Stream.into(),
        ..AddrInfoHints::default()
    };
    let entries = dns_lookup::getaddrinfo(Some(name), None, Some(hints))?;
    let addresses = entries.flatten().filter_map(|entry| match entry.sockaddr.ip() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    });
    Ok(addresses.collect())
}

/// Tells `policy` the addresses of the allowed names, and refuses a name that leads nowhere.
pub(super) fn look_up_allowed(rules: &[Allow], policy: &mut Policy) -> Result<(), Error> {
    for rule in rules {
        let Allow::Name { name, port } = rule else { continue };
        let addresses = look_up(name)
            .map_err(|cause| Error::LookUp { name: name.clone(), cause: io::Error::from(cause) })?;
        if let Some(&address) = addresses.first()
            && addresses.iter().all(|&address| Scope::of(address) != Scope::Ordinary)
        {
            let name = name.clone();
            return Err(match Scope::of(address) {
                Scope::Loopback => Error::NameOfLoopback { name, port: *port },
                _ => Error::NameOfSpecialAddress { name, address },
            });
        }
        addresses.into_iter().for_each(|address| policy.learn(name, address));
    }
    Ok(())
}

/// The first server in the host's resolv.conf, for the questions that the C library cannot ask.
pub(super) fn name_server() -> Option<SocketAddr> {
    let settings = std::fs::read_to_string("/etc/resolv.conf").ok()?;
    settings.lines().find_map(|line| {
        let address = line.strip_prefix("nameserver")?.split_whitespace().next()?;
        Some(SocketAddr::new(address.parse().ok()?, DNS_PORT))
    })
}

/// Whether one of the host's interfaces has `address` now, or the host will not say.
pub(super) fn is_hosts_own(address: Ipv4Addr) -> bool {
    let interfaces = if_addrs::get_if_addrs();
    interfaces.map_or(true, |all| all.iter().any(|interface| interface.ip() == address))
}
