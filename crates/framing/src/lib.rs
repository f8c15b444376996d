//! Length-prefixed messages over any tokio stream, cancel safe in both directions.
//!
//! ```
//! use musterpoint_framing::Framed;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), musterpoint_framing::Error> {
//! let (near, far) = tokio::io::duplex(64);
//! let (mut near, mut far) = (Framed::new(near), Framed::new(far));
//!
//! near.send_bytes("hello").await?;
//! assert_eq!(far.recv_bytes().await?.unwrap(), "hello");
//!
//! drop(near);
//! assert_eq!(far.recv_bytes().await?, None);
//! # Ok(())
//! # }
//! ```

mod decoder;
#[cfg(feature = "serde")]
mod encoding;
mod error;
mod format;
mod framed;
mod progress;
mod send_queue;
#[cfg(feature = "serde")]
mod typed;

pub use bytes::Bytes;
#[cfg(feature = "serde")]
#[doc(hidden)]
pub use encoding::Encoding;
pub use error::{Error, ErrorKind};
pub use format::Prefix;
pub use framed::Framed;
#[cfg(feature = "serde")]
pub use typed::Typed;
