//! What tests of network code need, on loopback, with no root and no fixed port.
//!
//! Everything here is safe in tests that run in parallel, and ends when it is dropped or its runtime
//! does. It panics if the system refuses a socket, since a test could do no better.
//!
//! ```
//! use musterpoint_testing::{Proxy, ReservedPort};
//! use tokio::io::AsyncReadExt;
//! use tokio::net::TcpStream;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let port = ReservedPort::new();
//! assert!(TcpStream::connect(port.addr()).await.is_err());
//!
//! let (server, proxy) = (port.listen(), Proxy::start(port.addr()));
//! let mut client = TcpStream::connect(proxy.addr()).await?;
//! let _accepted = server.accept().await?;
//! proxy.cut().await;
//! assert!(client.read_u8().await.is_err());
//! # Ok(())
//! # }
//! ```

#[cfg(feature = "tls")]
mod authority;
#[cfg(feature = "rendezvous")]
mod group;
mod port;
mod proxy;
mod silent;

#[cfg(feature = "tls")]
pub use authority::{Authority, Identity};
#[cfg(feature = "rendezvous")]
pub use group::{group, group_with};
use musterpoint_socket::{EndpointError, EndpointList, ToEndpoint};
pub use port::{ReservedPort, pair};
pub use proxy::{Direction, Proxy};
pub use silent::SilentPeer;

macro_rules! to_endpoint {
    ($($peer:ty),+) => {$(
        impl ToEndpoint for $peer {
            fn to_endpoint_list(&self) -> Result<EndpointList, EndpointError> {
                self.addr().to_endpoint_list()
            }
        }
    )+};
}

to_endpoint!(Proxy, ReservedPort, SilentPeer);
