//! Listens for connections: bind or adopt a socket, then accept or serve.
//!
//! ```no_run
//! use musterpoint_acceptor::Acceptor;
//!
//! # async fn run() -> std::io::Result<()> {
//! let acceptor = Acceptor::bind("localhost:9000-9010").await?;
//! println!("listening on {}", acceptor.local_addr());
//! let (stream, peer) = acceptor.accept().await?;
//! # Ok(())
//! # }
//! ```

mod accept_error;
mod acceptor;
mod adopt;
#[cfg(feature = "axum")]
mod axum;
mod bind;
mod builder;
mod cidr;
mod closing;
mod descriptors;
mod error;
mod failure;
#[cfg(all(unix, feature = "restart"))]
mod inherited;
mod listeners;
#[cfg(all(unix, feature = "restart"))]
mod restart;
mod server;
mod shutdown;
#[cfg(feature = "signal")]
mod signal;
mod throttle;
#[cfg(unix)]
mod unix;

#[cfg(feature = "axum")]
pub use self::axum::serve_axum;
pub use acceptor::Acceptor;
pub use builder::AcceptorBuilder;
pub use cidr::{Cidr, CidrError};
pub use closing::Closing;
#[doc(hidden)]
pub use descriptors::limit_reached_by;
pub use error::{Error, ErrorKind};
pub use failure::{Failure, FailureKind};
pub use musterpoint_socket::{
    AnyStream, Endpoint, Family, IdleTimeout, Keepalive, Peer, Resolver, SocketOptions, ToEndpoint,
};
#[cfg(all(unix, feature = "restart"))]
pub use restart::Restart;
pub use server::{Server, StatefulServer};
pub use shutdown::ShutdownReport;
#[cfg(feature = "signal")]
pub use signal::shutdown_signal;
