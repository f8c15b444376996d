//! An in-memory key-value store for rendezvous, which speaks PyTorch's TCPStore protocol.
//!
//! Either side can be swapped for PyTorch's.
//!
//! ```
//! use musterpoint_store::{Client, Server};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let server = Server::bind("127.0.0.1:0").await?;
//! let store = Client::connect(server.local_addr()).await?;
//!
//! // `get` waits for the key, and delays no other call meanwhile.
//! let (leader, ()) = tokio::try_join!(store.get("leader"), store.set("leader", "node-3"))?;
//! assert_eq!(leader, "node-3");
//! # Ok(())
//! # }
//! ```

mod client;
mod error;
mod greet;
#[doc(hidden)]
pub mod internal;
#[doc(hidden)]
pub mod link;
mod liveness;
mod origin;
mod server;
mod token;

pub use bytes::Bytes;
pub use client::{Client, ClientBuilder};
pub use error::{Error, ErrorKind};
pub use musterpoint_acceptor::{Acceptor, Cidr};
pub use musterpoint_connector::{Connector, Endpoint, ToEndpoint};
#[doc(inline)]
pub use musterpoint_proto::status;
pub use musterpoint_transport::Security;
pub use server::{Server, ServerBuilder};
