//! Where a connect leads: a fixed list of endpoints, or one that changes meanwhile.

use std::fmt;
use std::task::{Context, Poll, Waker};

use futures::StreamExt;
use musterpoint_socket::internal::{Listing, MAX_ENDPOINTS, Source, destinations_of};
use musterpoint_socket::{Endpoint, EndpointError, EndpointList, SocketStream, ToEndpoint};

pub(crate) struct Destination {
    /// In the order in which to try them.
    endpoints: Vec<Endpoint>,
    followed: Option<Box<Followed>>,
}

struct Followed {
    source: Source,
    check: fn(Endpoint) -> Result<EndpointList, EndpointError>,
    is_known: bool,
    has_ended: bool,
    remark: Option<String>,
}

impl Destination {
    /// Takes only the endpoints that an `S` can be connected to.
    pub(crate) fn new<S: SocketStream>(input: impl ToEndpoint) -> Result<Self, EndpointError> {
        let Some(source) = input.endpoint_source() else {
            return Ok(Self { endpoints: destinations_of::<S>(input)?.into(), followed: None });
        };
        let check = destinations_of::<S>;
        let followed = Followed { source, check, is_known: false, has_ended: false, remark: None };
        Ok(Self { endpoints: Vec::new(), followed: Some(Box::new(followed)) })
    }

    /// As many as one race may have.
    pub(crate) fn first(&self) -> &[Endpoint] {
        &self.endpoints[..self.endpoints.len().min(MAX_ENDPOINTS)]
    }

    pub(crate) fn is_followed(&self) -> bool {
        self.followed.is_some()
    }

    pub(crate) fn is_known(&self) -> bool {
        self.followed.as_ref().is_none_or(|followed| followed.is_known)
    }

    pub(crate) fn lists(&self, endpoint: &Endpoint) -> bool {
        self.endpoints.contains(endpoint)
    }

    /// Why there are no endpoints, or why they may be out of date.
    pub(crate) fn remark(&self) -> Option<&str> {
        self.followed.as_ref()?.remark.as_deref()
    }

    pub(crate) fn put_last(&mut self, last: &Endpoint) {
        self.endpoints.sort_by_key(|endpoint| endpoint == last);
    }

    /// Takes the newest list, if that has changed.
    pub(crate) fn refresh(&mut self) {
        _ = self.poll_change(&mut Context::from_waker(Waker::noop()));
    }

    /// Is ready each time that the list has changed.
    pub(crate) fn poll_change(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(followed) = self.followed.as_mut().filter(|followed| !followed.has_ended) else {
            return Poll::Pending;
        };
        let Some(Listing { endpoints, remark }) =
            std::task::ready!(followed.source.listings.poll_next_unpin(cx))
        else {
            followed.has_ended = true;
            return Poll::Pending;
        };
        (followed.is_known, followed.remark) = (endpoints.is_some(), remark);
        self.endpoints = endpoints.unwrap_or_default();
        self.endpoints.retain(|endpoint| {
            let checked = (followed.check)(endpoint.clone());
            checked.map_err(|error| followed.remark.get_or_insert(error.to_string())).is_ok()
        });
        Poll::Ready(())
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.followed {
            Some(followed) => f.write_str(&followed.source.name),
            None => Vec::from_iter(self.endpoints.iter().map(Endpoint::to_string)).join(",").fmt(f),
        }
    }
}
