//! Reads the address of a cluster that has a scheme of its own, such as etcd.

use super::{destinations, list, trim_padding, with_default_port};
use crate::{EndpointError, EndpointErrorKind as Kind, EndpointList};

/// `SCHEME://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]…][/PATH]`
#[expect(missing_debug_implementations, reason = "it holds a password")]
pub struct Url<'a> {
    /// The user and the password, still percent-encoded.
    pub login: Option<(&'a str, &'a str)>,
    /// The members of the cluster.
    pub endpoints: EndpointList,
    /// The path, without slashes at its ends.
    pub path: String,
}

impl<'a> Url<'a> {
    /// Whether `text` is meant as such an address, even if it is mistyped.
    ///
    /// It may then hold a password, which the errors of the other parsers would quote.
    pub fn is_meant(text: &str, scheme: &str) -> bool {
        let has_scheme = |(start, _): (&str, &str)| start.to_ascii_lowercase().contains(scheme);
        text.contains('@') || text.split_once("://").is_some_and(has_scheme)
    }

    /// No error quotes any of the text before an `@`.
    pub fn parse(text: &'a str, scheme: &str, default_port: u16) -> Result<Self, EndpointError> {
        let text = trim_padding(text);
        // The last `@` ends the login, since a password may have one of its own.
        let shown = text.rsplit_once('@').map_or(text, |(_, rest)| rest);
        let invalid = |kind, advice: String| EndpointError::new(shown, kind).advising(advice);

        let rest = without_scheme(text, scheme).ok_or_else(|| {
            let advice = format!("the address of {scheme} begins with {scheme}://");
            invalid(Kind::UnsupportedScheme, advice)
        })?;
        let (login, rest) = match rest.rsplit_once('@') {
            None => (None, rest),
            Some((login, rest)) if login.contains(':') => (login.split_once(':'), rest),
            Some(_) => {
                return Err(invalid(Kind::InvalidHost, "before the @, write USER:PASSWORD".into()));
            }
        };

        // Each member may repeat the scheme.
        let entries =
            rest.split(',').map(str::trim).map(|e| without_scheme(e, scheme).unwrap_or(e));
        let rest = Vec::from_iter(entries).join(",");
        if rest.contains("://") {
            let advice = format!("write {scheme}://HOST:PORT,HOST:PORT, with no other scheme");
            return Err(invalid(Kind::UnsupportedScheme, advice));
        }
        let (hosts, path) = rest.split_once('/').unwrap_or((&rest, ""));
        let members = hosts.split(',').filter(|host| !host.is_empty()).map(|host| {
            list(host).or_else(|_| with_default_port(host, default_port).map(Into::into))
        });
        let endpoints = destinations(EndpointList::collect(members)?)?;
        Ok(Self { login, endpoints, path: path.trim_matches('/').into() })
    }
}

fn without_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (start, rest) = text.split_once("://")?;
    start.eq_ignore_ascii_case(scheme).then_some(rest)
}
