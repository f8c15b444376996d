use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use crate::{Endpoint, EndpointError, EndpointErrorKind, parse};

/// With up to 32 addresses for each, this bounds the sockets of one race.
pub const MAX_ENDPOINTS: usize = 64;

/// Endpoints of which any one will do, such as the nodes of a replicated service.
///
/// A list has 1 to 64 entries, in the order given and without repeats. In text they are separated
/// by commas, semicolons, spaces or lines. Quotes and enclosing brackets are ignored, so an array
/// pasted from JSON or Python is a list too. `('host', 80)` is one [`Endpoint`].
///
/// ```
/// use musterpoint_socket::EndpointList;
///
/// let seeds: EndpointList = r#"["a:7000", "[::1]:7000"]"#.parse()?;
/// assert_eq!(seeds.to_string(), "a:7000,[::1]:7000");
/// assert_eq!(seeds[0].host(), "a");
/// # Ok::<(), musterpoint_socket::EndpointError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct EndpointList(Vec<Endpoint>);

impl EndpointList {
    /// Stops at the first entry that is bad or is one too many.
    pub(crate) fn collect(
        entries: impl IntoIterator<Item = Result<Self, EndpointError>>,
    ) -> Result<Self, EndpointError> {
        let mut list = Vec::new();
        for entry in entries {
            for endpoint in entry?.0 {
                if list.contains(&endpoint) {
                    continue;
                }
                if list.len() == MAX_ENDPOINTS {
                    let kind = EndpointErrorKind::TooMany;
                    return Err(EndpointError::new(&endpoint.to_string(), kind));
                }
                list.push(endpoint);
            }
        }
        match list.is_empty() {
            true => Err(EndpointError::new("", EndpointErrorKind::MissingHost)),
            false => Ok(Self(list)),
        }
    }
}

impl Deref for EndpointList {
    type Target = [Endpoint];

    fn deref(&self) -> &[Endpoint] {
        &self.0
    }
}

impl<'a> IntoIterator for &'a EndpointList {
    type Item = &'a Endpoint;
    type IntoIter = std::slice::Iter<'a, Endpoint>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl From<Endpoint> for EndpointList {
    fn from(endpoint: Endpoint) -> Self {
        Self(vec![endpoint])
    }
}

impl From<EndpointList> for Vec<Endpoint> {
    fn from(list: EndpointList) -> Self {
        list.0
    }
}

/// Gives the only entry, for a place where a list makes no sense, such as a listener's address.
impl TryFrom<EndpointList> for Endpoint {
    type Error = EndpointError;

    fn try_from(list: EndpointList) -> Result<Self, EndpointError> {
        match &*list {
            [only] => Ok(only.clone()),
            _ => Err(EndpointError::new(&list.to_string(), EndpointErrorKind::UnexpectedList)),
        }
    }
}

impl FromStr for EndpointList {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        parse::list(text)
    }
}

impl fmt::Display for EndpointList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0[0])?;
        self.0[1..].iter().try_for_each(|endpoint| write!(f, ",{endpoint}"))
    }
}

impl fmt::Debug for EndpointList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "EndpointList({self})")
    }
}
