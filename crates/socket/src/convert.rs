use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::follow::Source;
use crate::{Endpoint, EndpointError, EndpointList};

/// Anything that names an [`Endpoint`]: text, a socket address, or a host with a port.
///
/// A destination may also be a list: text such as `a:7000,b:7000`, an [`EndpointList`], or a slice,
/// array or vector.
pub trait ToEndpoint {
    /// Converts to one or more endpoints, without any look-up.
    ///
    /// # Errors
    ///
    /// If an entry is malformed, which the message quotes, or there are none or more than 64.
    fn to_endpoint_list(&self) -> Result<EndpointList, EndpointError>;

    /// For a list that changes. A connector follows this, and does not convert.
    #[doc(hidden)]
    fn endpoint_source(&self) -> Option<Source> {
        None
    }

    /// For a caller that also takes other schemes.
    #[doc(hidden)]
    fn endpoint_text(&self) -> Option<&str> {
        None
    }
}

impl<T: ToEndpoint + ?Sized> ToEndpoint for &T {
    fn to_endpoint_list(&self) -> Result<EndpointList, EndpointError> {
        T::to_endpoint_list(self)
    }

    fn endpoint_source(&self) -> Option<Source> {
        T::endpoint_source(self)
    }

    fn endpoint_text(&self) -> Option<&str> {
        T::endpoint_text(self)
    }
}

macro_rules! impl_for_text {
    ($($source:ty),+) => {$(
        impl ToEndpoint for $source {
            fn to_endpoint_list(&self) -> Result<EndpointList, EndpointError> {
                self.parse()
            }

            fn endpoint_text(&self) -> Option<&str> {
                Some(self)
            }
        }
    )+};
}

impl_for_text!(str, String);

macro_rules! impl_to_endpoint {
    ($([$($generics:tt)*] $source:ty => |$value:ident| $convert:expr;)+) => {$(
        impl<$($generics)*> ToEndpoint for $source {
            fn to_endpoint_list(&self) -> Result<EndpointList, EndpointError> {
                let $value = self;
                $convert
            }
        }
    )+};
}

impl_to_endpoint! {
    [] Endpoint => |endpoint| Ok(endpoint.clone().into());
    [] EndpointList => |list| Ok(list.clone());
    [] (&str, u16) => |pair| Endpoint::new(pair.0, pair.1).map(Into::into);
    [] (String, u16) => |pair| Endpoint::new(&pair.0, pair.1).map(Into::into);
    [] SocketAddr => |addr| Ok(Endpoint::from(*addr).into());
    [] (IpAddr, u16) => |pair| SocketAddr::from(*pair).to_endpoint_list();
    [] (Ipv4Addr, u16) => |pair| SocketAddr::from(*pair).to_endpoint_list();
    [] (Ipv6Addr, u16) => |pair| SocketAddr::from(*pair).to_endpoint_list();
    [T: ToEndpoint] [T] => |all| EndpointList::collect(all.iter().map(T::to_endpoint_list));
    [T: ToEndpoint] Vec<T> => |all| all[..].to_endpoint_list();
    [T: ToEndpoint, const N: usize] [T; N] => |all| all[..].to_endpoint_list();
}
