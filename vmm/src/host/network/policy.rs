//! Decides what the guest may reach. It looks only at names and addresses, and does no I/O.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use super::{Allow, DNS_PORT, GATEWAY, NAME_SERVER, NETMASK};

/// What kind of address the guest named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    /// The guest's name for the host's loopback.
    Gateway,
    /// Another address of the guest's own network.
    Private,
    /// One that leads a host's socket back to that host, as 127.0.0.1 and 0.0.0.0 do.
    Loopback,
    /// 169.254.0.0/16, where clouds serve credentials.
    LinkLocal,
    /// Multicast, reserved or broadcast.
    Group,
    Ordinary,
}

impl Scope {
    pub fn of(address: Ipv4Addr) -> Self {
        match address.octets() {
            _ if address == GATEWAY => Self::Gateway,
            _ if address & NETMASK == GATEWAY & NETMASK => Self::Private,
            [0 | 127, ..] => Self::Loopback,
            [169, 254, ..] => Self::LinkLocal,
            [224..=255, ..] => Self::Group,
            _ => Self::Ordinary,
        }
    }
}

pub(super) struct Policy {
    rules: Vec<Allow>,
    /// Those that were allowed, and those that an allowed name has had.
    destinations: HashSet<SocketAddrV4>,
    /// The host's own name server.
    name_server: Option<SocketAddr>,
}

impl Policy {
    pub fn new(rules: &[Allow], name_server: Option<SocketAddr>) -> Self {
        let destinations = rules.iter().filter_map(|rule| match rule {
            Allow::Address(destination) => Some(*destination),
            Allow::All | Allow::Name { .. } => None,
        });
        Self { rules: rules.into(), destinations: destinations.collect(), name_server }
    }

    /// Whether the guest can reach anything, and so needs a router and a name server.
    pub fn leads_out(&self) -> bool {
        !self.rules.is_empty()
    }

    pub fn allows_all(&self) -> bool {
        self.rules.contains(&Allow::All)
    }

    /// Whether the host may look up `name`. A query carries its name out, so it needs a rule too.
    pub fn may_look_up(&self, name: &str) -> bool {
        self.allows_all() || ports_of(&self.rules, name).next().is_some()
    }

    /// Extends the rules for `name` to an address that it has. Whoever controls a name chooses its
    /// addresses, so only ordinary ones count.
    pub fn learn(&mut self, name: &str, address: Ipv4Addr) {
        if Scope::of(address) == Scope::Ordinary {
            let ports = ports_of(&self.rules, name);
            self.destinations.extend(ports.map(|port| SocketAddrV4::new(address, port)));
        }
    }

    /// Where the host's socket connects when the guest asks for `wanted`, if anywhere. A connection
    /// to an address that `is_hosts_own` would go through the host's loopback too.
    pub fn route(
        &self,
        wanted: SocketAddrV4,
        is_hosts_own: impl FnOnce(Ipv4Addr) -> bool,
    ) -> Option<SocketAddr> {
        let is_listed = self.destinations.contains(&wanted);
        match Scope::of(*wanted.ip()) {
            Scope::Gateway if is_listed => Some((Ipv4Addr::LOCALHOST, wanted.port()).into()),
            Scope::Ordinary | Scope::LinkLocal if is_listed => Some(wanted.into()),
            _ if !self.allows_all() => None,
            Scope::Ordinary if !is_hosts_own(*wanted.ip()) => Some(wanted.into()),
            Scope::Private if wanted == SocketAddrV4::new(NAME_SERVER, DNS_PORT) => {
                self.name_server
            }
            _ => None,
        }
    }
}

fn ports_of(rules: &[Allow], wanted: &str) -> impl Iterator<Item = u16> {
    rules.iter().filter_map(move |rule| match rule {
        Allow::Name { name, port } if name.eq_ignore_ascii_case(wanted) => Some(*port),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTS_OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

    fn policy(rules: &[&str]) -> Policy {
        let rules: Vec<Allow> = rules.iter().map(|rule| rule.parse().unwrap()).collect();
        Policy::new(&rules, "192.0.2.53:53".parse().ok())
    }

    fn route(policy: &Policy, wanted: &str) -> Option<String> {
        let found = policy.route(wanted.parse().unwrap(), |address| address == HOSTS_OWN);
        found.map(|address| address.to_string())
    }

    #[test]
    fn all_leaves_out_the_host_by_every_spelling_and_link_local_addresses() {
        let all = policy(&["all"]);
        for address in [
            "10.0.2.2",
            "10.0.2.3",
            "10.0.2.15",
            "127.0.0.1",
            "127.255.0.53",
            "0.0.0.0",
            "0.1.2.3",
            "192.0.2.1",
            "169.254.0.1",
            "169.254.255.254",
            "224.0.0.1",
            "240.0.0.1",
            "255.255.255.255",
        ] {
            assert_eq!(route(&all, &format!("{address}:80")), None, "{address}");
        }
        for wanted in ["192.0.2.2:80", "10.0.3.2:1", "169.253.0.1:80", "223.0.0.1:80"] {
            assert_eq!(route(&all, wanted).as_deref(), Some(wanted));
        }
        assert_eq!(route(&all, "10.0.2.3:53").as_deref(), Some("192.0.2.53:53"));
    }

    #[test]
    fn an_address_is_allowed_with_its_port_alone() {
        let some = policy(&["10.0.2.2:5432", "192.0.2.1:80", "169.254.0.1:80"]);
        assert_eq!(route(&some, "10.0.2.2:5432").as_deref(), Some("127.0.0.1:5432"));
        for wanted in ["192.0.2.1:80", "169.254.0.1:80"] {
            assert_eq!(route(&some, wanted).as_deref(), Some(wanted));
        }
        for wanted in ["10.0.2.2:80", "127.0.0.1:5432", "192.0.2.2:80", "10.0.2.3:53"] {
            assert_eq!(route(&some, wanted), None, "{wanted}");
        }
        assert!(!some.may_look_up("example.com"));
    }

    #[test]
    fn a_name_leads_only_to_its_ordinary_addresses() {
        let mut named = policy(&["db.example:5432"]);
        assert!(named.may_look_up("DB.example") && !named.may_look_up("a.db.example"));
        named.learn("other.example", Ipv4Addr::new(192, 0, 2, 8));
        for address in ["192.0.2.7", "127.0.0.1", "10.0.2.2", "169.254.0.1", "0.0.0.0"] {
            named.learn("db.example", address.parse().unwrap());
            let is_reached = route(&named, &format!("{address}:5432")).is_some();
            assert_eq!(is_reached, address == "192.0.2.7", "{address}");
        }
        assert_eq!(route(&named, "192.0.2.7:80"), None);
        assert_eq!(route(&named, "192.0.2.8:5432"), None);
    }
}
