//! What both ends of a connection share: addresses, name look-up and socket options.
//!
//! ```
//! use musterpoint_socket::Endpoint;
//!
//! let endpoint: Endpoint = "tcp://[::1]:29500".parse()?;
//! assert_eq!(endpoint, Endpoint::new("::1", 29500)?);
//! # Ok::<(), musterpoint_socket::EndpointError>(())
//! ```

mod activity;
mod any_stream;
mod convert;
mod endpoint;
mod error;
mod family;
mod follow;
mod idle;
#[doc(hidden)]
pub mod internal;
mod list;
mod options;
mod parse;
mod peer;
mod resolve;
#[cfg(feature = "serde")]
mod serde;
mod stream;
#[cfg(target_os = "linux")]
mod tcp_info;
#[cfg(unix)]
pub mod urgent;

pub use any_stream::{AnyStream, SocketStream};
pub use convert::ToEndpoint;
pub use endpoint::Endpoint;
pub use error::{EndpointError, EndpointErrorKind};
pub use family::Family;
pub use idle::IdleTimeout;
pub use list::EndpointList;
pub use options::{Keepalive, SocketOptions};
pub use peer::Peer;
pub use resolve::{Resolver, SystemResolver};
pub use stream::{pending_error, wait_for_input};

/// This machine's name, which other hosts may be unable to resolve.
pub fn host_name() -> String {
    #[cfg(unix)]
    let name = nix::unistd::gethostname().unwrap_or_default();
    #[cfg(not(unix))]
    let name = gethostname::gethostname();
    name.to_string_lossy().into_owned()
}
