//! A list of endpoints that changes, such as those that are registered under a name.

use std::fmt;
use std::pin::Pin;

use futures::Stream;

use crate::{Endpoint, EndpointError, EndpointErrorKind};

/// What [`ToEndpoint::endpoint_source`](crate::ToEndpoint::endpoint_source) gives.
pub struct Source {
    /// What messages call it.
    pub name: String,
    /// The list as it is, and then each time that it changes.
    pub listings: Pin<Box<dyn Stream<Item = Listing> + Send + Sync>>,
}

/// The state of a [`Source`].
#[derive(Debug, Clone, Default)]
pub struct Listing {
    /// In the order in which to try them, or `None` until they are known. There may be any number.
    pub endpoints: Option<Vec<Endpoint>>,
    /// Why there are none, or why they may be out of date.
    pub remark: Option<String>,
}

impl Listing {
    /// The error for a caller that needs a fixed list, when the source called `name` has none.
    pub fn lack(&self, name: &str) -> EndpointError {
        let error = EndpointError::new(name, EndpointErrorKind::MissingHost);
        error.advising(self.remark.clone().unwrap_or_default())
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("name", &self.name).finish_non_exhaustive()
    }
}
