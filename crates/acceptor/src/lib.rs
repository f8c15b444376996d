//! Listens for TCP connections: bind or adopt a socket, then accept or serve.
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
mod connection;
mod error;
mod failure;
mod server;
mod shutdown;
#[cfg(feature = "signal")]
mod signal;
mod tasks;
mod throttle;

pub use acceptor::Acceptor;
pub use builder::AcceptorBuilder;
pub use cidr::{Cidr, CidrError};
pub use closing::Closing;
pub use error::{Error, ErrorKind};
pub use failure::{Failure, FailureKind};
pub use musterpoint_socket::{
    Endpoint, Family, IdleTimeout, Keepalive, Resolver, SocketOptions, ToEndpoint,
};
pub use server::Server;
pub use shutdown::ShutdownReport;
#[cfg(feature = "signal")]
pub use signal::shutdown_signal;
