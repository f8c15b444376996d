//! Processes that start in any order find each other, connect and exchange messages, or else say
//! who is missing and why.
//!
//! ```no_run
//! use musterpoint::{Framed, connect};
//!
//! # async fn run() -> std::io::Result<()> {
//! let mut server = Framed::new(connect("localhost:7000").await?);
//! server.send_bytes("hello").await?;
//! let reply = server.recv_bytes().await?;
//! # Ok(())
//! # }
//! ```

#[doc(inline)]
pub use {
    musterpoint_acceptor as acceptor, musterpoint_connector as connector,
    musterpoint_framing as framing, musterpoint_socket as socket,
};

#[cfg(feature = "calls")]
#[doc(inline)]
pub use musterpoint_calls as calls;

#[cfg(feature = "handshake")]
#[doc(inline)]
pub use musterpoint_handshake as handshake;

#[cfg(feature = "rendezvous")]
#[doc(inline)]
pub use musterpoint_rendezvous as rendezvous;

#[cfg(feature = "store")]
#[doc(inline)]
pub use musterpoint_store as store;

#[cfg(feature = "testing")]
#[doc(inline)]
pub use musterpoint_testing as testing;

#[cfg(any(feature = "rustls", feature = "store"))]
#[doc(inline)]
pub use musterpoint_transport as transport;

#[cfg(all(unix, feature = "restart"))]
#[doc(no_inline)]
pub use self::acceptor::Restart;

#[cfg(feature = "signal")]
#[doc(no_inline)]
pub use self::acceptor::shutdown_signal;

#[cfg(any(feature = "rustls", feature = "store"))]
#[doc(no_inline)]
pub use self::transport::Security;

#[doc(no_inline)]
pub use self::{
    acceptor::{Acceptor, Server},
    connector::{Connector, Reconnecting, connect, connect_any},
    framing::Framed,
    socket::{AnyStream, Endpoint, EndpointList, Peer},
};
