//! What the user allows, as it is written on the command line.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::str::FromStr;

use super::policy::Scope;
use super::{GATEWAY, GUEST_ADDRESS};

const MAX_NAME_LENGTH: usize = 253;
const MAX_LABEL_LENGTH: usize = 63;

/// Something that the guest may reach by TCP and UDP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Allow {
    /// Every name, and every address but those of the host itself and link-local ones.
    All,
    /// One port at one address. 10.0.2.2 is the host's loopback.
    Address(SocketAddrV4),
    /// One port at the addresses of a name, which the guest may also look up.
    Name {
        /// In lower case, and without a final dot.
        name: String,
        /// The port.
        port: u16,
    },
}

impl FromStr for Allow {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "it looks like example.com:443, 10.0.2.2:5432 or all";
        if text == "all" {
            return Ok(Self::All);
        }
        let (host, port) = text.rsplit_once(':').filter(|_| !text.contains('/')).ok_or(FORM)?;
        if host.contains(':') {
            return Err("the guest's network has no IPv6; give an IPv4 address or a name".into());
        }
        let port =
            port.parse().ok().filter(|&port| port != 0).ok_or("a port is from 1 to 65535")?;
        let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        let address = if name == "localhost" { Ok(Ipv4Addr::LOCALHOST) } else { name.parse() };
        let Ok(address) = address else {
            return if is_host_name(&name) {
                Ok(Self::Name { name, port })
            } else {
                Err(format!("that is neither an IPv4 address nor a host's name; {FORM}"))
            };
        };
        match Scope::of(address) {
            Scope::Ordinary | Scope::LinkLocal | Scope::Gateway => {
                Ok(Self::Address(SocketAddrV4::new(address, port)))
            }
            Scope::Loopback => Err(format!(
                "the guest knows the host's loopback as {GATEWAY}; \
                 allow {GATEWAY}:{port}, and connect to that"
            )),
            Scope::Private => Err(format!(
                "that is on the guest's own network, where it is {GUEST_ADDRESS} \
                 and the host is {GATEWAY}"
            )),
            Scope::Group => Err("multicast and broadcast need --tap".into()),
        }
    }
}

/// A name that ends in a number is a mistyped address, which a resolver might take for another.
fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=MAX_LABEL_LENGTH).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let ends_in_number = name.rsplit('.').next().is_some_and(|last| last.parse::<u64>().is_ok());
    name.len() <= MAX_NAME_LENGTH && name.split('.').all(is_label) && !ends_in_number
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_in_any_case_and_each_mistake_is_explained() {
        let name = Allow::Name { name: "db.example".into(), port: 5432 };
        assert_eq!("DB.Example.:5432".parse(), Ok(name));
        for (text, message) in [
            ("example.com", "it looks like"),
            ("https://example.com", "it looks like"),
            ("192.0.2.0/24:80", "it looks like"),
            ("example.com:https", "from 1 to 65535"),
            ("example.com:0", "from 1 to 65535"),
            ("[2001:db8::1]:80", "no IPv6"),
            ("*.example.com:443", "neither"),
            ("192.0.2.256:80", "neither"),
            ("127.1:80", "neither"),
            (":80", "neither"),
            ("localhost:5432", "allow 10.0.2.2:5432"),
            ("127.0.0.1:5432", "allow 10.0.2.2:5432"),
            ("10.0.2.15:80", "own network"),
            ("224.0.0.251:5353", "--tap"),
        ] {
            let error = text.parse::<Allow>().unwrap_err();
            assert!(error.contains(message), "{text}: {error}");
        }
    }
}
