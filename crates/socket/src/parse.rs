//! Reads endpoints as they arrive from shells, files and other tools.

mod list;
mod unix;
pub(crate) mod url;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::RangeInclusive;

use tokio::net::TcpStream;

pub(crate) use self::list::list;
use crate::endpoint::{Endpoint, Host};
use crate::{EndpointError, EndpointErrorKind as Kind, EndpointList, SocketStream, ToEndpoint};

/// The limits of RFC 1035, section 2.3.4, for a name in dotted form.
const MAX_NAME_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;
const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];

pub(crate) fn endpoint(input: &str) -> Result<Endpoint, EndpointError> {
    single(input).map_err(|error| match list(input) {
        Ok(list) if list.len() > 1 => EndpointError::new(input, Kind::UnexpectedList),
        _ => error,
    })
}

/// Reads one endpoint whose port may be left out.
pub fn with_default_port(input: &str, port: u16) -> Result<Endpoint, EndpointError> {
    endpoint(input).or_else(|error| Endpoint::new(input, port).map_err(|_| error))
}

/// Reads a host and a port that are given apart, as in `MASTER_ADDR` and `MASTER_PORT`. The host may
/// have a port too, unless the two differ.
pub fn host_and_port(host: &str, port: Option<&str>, default: u16) -> Result<Endpoint, String> {
    // This spelling takes an IPv6 host with or without brackets.
    let pair = |host: &str, port: &str| endpoint(&format!("({}, {})", host.trim(), port.trim()));
    let joined = match (endpoint(host), port) {
        (Ok(whole), None) => Ok(whole),
        (Ok(whole), Some(port)) => match pair(&whole.host(), port) {
            Ok(stated) if stated != whole => {
                return Err(format!("{whole} has one port, and {} is given too", stated.port()));
            }
            stated => stated,
        },
        (Err(_), _) => pair(host, port.unwrap_or(&default.to_string())),
    };
    joined.and_then(destinations).and_then(Endpoint::try_from).map_err(|error| error.to_string())
}

/// Converts to TCP endpoints that can be connected to.
pub fn destinations(input: impl ToEndpoint) -> Result<EndpointList, EndpointError> {
    destinations_of::<TcpStream>(input)
}

/// Converts to endpoints that an `S` can be connected to, which rules out port 0 and ranges of ports.
pub fn destinations_of<S: SocketStream>(
    input: impl ToEndpoint,
) -> Result<EndpointList, EndpointError> {
    let list = endpoints_of::<S>(input)?;
    let is_for_listening = |e: &&Endpoint| e.port() == 0 || e.ports().len() > 1;
    match list.iter().filter(|endpoint| endpoint.path().is_none()).find(is_for_listening) {
        Some(endpoint) => Err(EndpointError::new(&endpoint.to_string(), Kind::InvalidPort)
            .advising("port 0 and port ranges are for listening; give the server's own port")),
        None => Ok(list),
    }
}

/// Converts to endpoints that an `S` can have.
pub fn endpoints_of<S: SocketStream>(
    input: impl ToEndpoint,
) -> Result<EndpointList, EndpointError> {
    let list = input.to_endpoint_list()?;
    let advice = match (cfg!(unix), S::MAY_BE_UNIX) {
        (true, true) => return Ok(list),
        (true, false) => {
            "this needs a TCP address, as in localhost:29500; \
             a service takes Unix sockets through bind_any and connect_any"
        }
        (false, _) => "tokio has no Unix sockets on this system; write HOST:PORT",
    };
    match list.iter().find(|endpoint| endpoint.path().is_some()) {
        Some(unix) => {
            Err(EndpointError::new(&unix.to_string(), Kind::UnsupportedScheme).advising(advice))
        }
        None => Ok(list),
    }
}

fn single(input: &str) -> Result<Endpoint, EndpointError> {
    let text = trim_padding(input);
    split(text)
        .and_then(|(name, port)| Ok(Endpoint { host: host(name)?, ports: ports(port)? }))
        .or_else(|kind| unix::endpoint(input, text).unwrap_or(Err(EndpointError::new(input, kind))))
}

pub(crate) fn host_without_port(input: &str) -> Result<Host, EndpointError> {
    host(trim_padding(input)).map_err(|kind| EndpointError::new(input, kind))
}

/// Removes what shells, editors and `.env` files leave around a value.
fn trim_padding(text: &str) -> &str {
    let text = text.trim_matches(is_padding);
    let unquoted = QUOTES.iter().find_map(|&(open, close)| enclosed(text, open, close));
    unquoted.unwrap_or(text).trim_matches(is_padding)
}

fn is_padding(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}')
}

fn enclosed(text: &str, open: char, close: char) -> Option<&str> {
    text.strip_prefix(open)?.strip_suffix(close)
}

fn split(text: &str) -> Result<(&str, &str), Kind> {
    if let Some(pair) = enclosed(text, '(', ')') {
        let (host, port) = pair.split_once(',').ok_or(Kind::MissingPort)?;
        return Ok((trim_padding(host), trim_padding(port)));
    }
    let text = match text.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => rest.trim_end_matches('/'),
        Some(_) => return Err(Kind::UnsupportedScheme),
        None => text,
    };
    match text.rsplit_once(':') {
        None if text.bytes().all(|byte| byte.is_ascii_digit()) => Err(Kind::MissingHost),
        None => Err(Kind::MissingPort),
        Some(_) if text.ends_with(']') => Err(Kind::MissingPort),
        Some((host, _)) if host.contains(':') && !host.starts_with('[') => {
            Err(Kind::MissingBrackets)
        }
        Some((host, port)) => Ok((host.trim(), port.trim())),
    }
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, Kind> {
    let number = |digits: &str| digits.trim().parse::<u16>().map_err(|_| Kind::InvalidPort);
    match text.split_once('-') {
        None if text.is_empty() => Err(Kind::MissingPort),
        None => number(text).map(|port| port..=port),
        Some((first, last)) => match (number(first)?, number(last)?) {
            (first @ 1.., last) if first <= last => Ok(first..=last),
            _ => Err(Kind::InvalidPort),
        },
    }
}

fn host(text: &str) -> Result<Host, Kind> {
    match (text, enclosed(text, '[', ']')) {
        ("", _) => Err(Kind::MissingHost),
        ("*", _) => Ok(Host::Literal((Ipv6Addr::UNSPECIFIED, 0).into())),
        (_, Some(inner)) => ipv6(inner),
        _ if text.contains(':') => ipv6(text),
        _ => match text.parse::<Ipv4Addr>() {
            Ok(ip) => Ok(Host::Literal((ip, 0).into())),
            Err(_) if is_name(text) => Ok(Host::Name(text.to_ascii_lowercase().into())),
            Err(_) => Err(Kind::InvalidHost),
        },
    }
}

fn ipv6(text: &str) -> Result<Host, Kind> {
    let (ip, zone) = text.split_once('%').unwrap_or((text, "0"));
    let ip = ip.parse().map_err(|_| Kind::InvalidHost)?;
    let zone = zone.parse().ok().or_else(|| interface_index(zone)).ok_or(Kind::UnknownZone)?;
    Ok(Host::Literal(SocketAddr::V6(SocketAddrV6::new(ip, 0, 0, zone))))
}

#[cfg(unix)]
fn interface_index(name: &str) -> Option<u32> {
    nix::net::if_::if_nametoindex(name).ok()
}

/// Windows writes zones as numbers.
#[cfg(not(unix))]
fn interface_index(_name: &str) -> Option<u32> {
    None
}

fn is_name(text: &str) -> bool {
    let text = text.strip_suffix('.').unwrap_or(text);
    // Underscores are outside RFC 1123, but container names have them.
    let is_label = |label: &str| {
        (1..=MAX_LABEL_LEN).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // The C library would read `10.1`, `010.0.0.1` or `0x7f.1` as some address nobody meant.
    let is_number = |label: &str| match label.strip_prefix("0x").or(label.strip_prefix("0X")) {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    };
    text.len() <= MAX_NAME_LEN && text.split('.').all(is_label) && !text.split('.').all(is_number)
}
