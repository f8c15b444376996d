//! Many typed requests in flight on one framed connection, with deadlines and cancellation.
//!
//! ```
//! use musterpoint_calls::{Client, serve};
//! use musterpoint_framing::Framed;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let (near, far) = tokio::io::duplex(1024);
//! let closing = std::future::pending();
//! tokio::spawn(serve(Framed::new(far).postcard(), closing, async |number: u32| 2 * number));
//!
//! let client: Client<u32, u32> = Client::new(Framed::new(near).postcard());
//! assert_eq!(tokio::try_join!(client.call(1), client.call(21))?, (2, 42));
//! # Ok(())
//! # }
//! ```

mod client;
mod error;
mod link;
mod message;
mod server;

pub use client::Client;
#[cfg(feature = "tower")]
pub use client::service::Service;
pub use error::{Error, ErrorKind};
pub use server::{Responder, serve};

/// The same on both sides by default, so that a server never has to stop reading cancellations.
const MAX_IN_FLIGHT: usize = 1024;
