use std::io;
use std::net::SocketAddr;

/// Which IP versions to use, and which comes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Both, starting with whichever the resolver lists first.
    #[default]
    Any,
    /// Both, starting with IPv6.
    PreferIpv6,
    /// Both, starting with IPv4.
    PreferIpv4,
    /// IPv6 alone.
    Ipv6Only,
    /// IPv4 alone.
    Ipv4Only,
}

/// Puts a resolver's answer into the order in which to try it, and gives `port` to each address
/// that has none. Fails as [`NotFound`](io::ErrorKind::NotFound) if `family` leaves no address.
pub fn order_addresses(
    family: Family,
    found: impl IntoIterator<Item = SocketAddr>,
    port: u16,
) -> io::Result<Vec<SocketAddr>> {
    let arranged = family.arrange(found.into_iter().map(|mut addr| {
        if addr.port() == 0 {
            addr.set_port(port);
        }
        addr
    }));
    let problem = match family {
        _ if !arranged.is_empty() => return Ok(arranged),
        Family::Ipv6Only => "the host has no IPv6 address, and IPv4 is ruled out",
        Family::Ipv4Only => "the host has no IPv4 address, and IPv6 is ruled out",
        _ => "the name has no address",
    };
    Err(io::Error::new(io::ErrorKind::NotFound, problem))
}

impl Family {
    /// Drops repeated and excluded addresses, and alternates the families (RFC 8305, section 4).
    fn arrange(self, addrs: impl IntoIterator<Item = SocketAddr>) -> Vec<SocketAddr> {
        /// More than a DNS reply usually holds, and a bound on the sockets of one race.
        const MAX_PER_FAMILY: usize = 16;

        let mut addrs = addrs.into_iter().peekable();
        let ipv6_leads = match self {
            Self::Any => addrs.peek().is_some_and(SocketAddr::is_ipv6),
            Self::PreferIpv6 | Self::Ipv6Only => true,
            Self::PreferIpv4 | Self::Ipv4Only => false,
        };
        let (mut leading, mut trailing) = (Vec::new(), Vec::new());
        for addr in addrs {
            let family = if addr.is_ipv6() == ipv6_leads { &mut leading } else { &mut trailing };
            if family.len() < MAX_PER_FAMILY && !family.contains(&addr) {
                family.push(addr);
            }
        }
        if !matches!(self, Self::Ipv6Only | Self::Ipv4Only) {
            for (index, addr) in trailing.into_iter().enumerate() {
                leading.insert(leading.len().min(2 * index + 1), addr);
            }
        }
        leading
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_alternate_from_the_preferred_one() {
        let [a, b, c, x] = ["127.0.0.1:1", "127.0.0.2:1", "127.0.0.3:1", "[::1]:1"]
            .map(|addr| addr.parse::<SocketAddr>().unwrap());
        let found = [a, b, a, c, x];
        assert_eq!(Family::Any.arrange(found), [a, x, b, c]);
        assert_eq!(Family::Any.arrange([x, a, b]), [x, a, b]);
        assert_eq!(Family::PreferIpv6.arrange(found), [x, a, b, c]);
        assert_eq!(Family::PreferIpv4.arrange([x, a, b]), [a, x, b]);
        assert_eq!(Family::Ipv6Only.arrange(found), [x]);
        assert_eq!(Family::Ipv4Only.arrange(found), [a, b, c]);
    }
}
