//! Connects to a server that may not be up yet, or says what each of its addresses did.
//!
//! ```no_run
//! use std::time::Duration;
//! use musterpoint_connector::{Connector, connect};
//!
//! # async fn run() -> std::io::Result<()> {
//! let stream = connect("localhost:29500").await?;
//!
//! let patient = Connector::new().timeout(Duration::from_secs(600));
//! let stream = patient.connect(("localhost", 29500)).await?;
//! # Ok(())
//! # }
//! ```

mod connector;
mod destination;
mod dial;
mod driver;
mod error;
#[cfg(feature = "hyper")]
mod hyper;
mod machine;
mod outcome;
mod reconnect;
mod redirect;
mod retry;

pub use connector::{Connector, connect, connect_any};
pub use error::{Error, ErrorKind};
#[cfg(feature = "hyper")]
pub use hyper::HttpConnector;
pub use musterpoint_socket::{
    AnyStream, Endpoint, EndpointList, Family, Keepalive, Resolver, SocketOptions, ToEndpoint,
};
pub use outcome::{Outcome, Step};
pub use reconnect::{Change, Reconnecting};
pub use redirect::Redirect;
pub use retry::{Pauses, Retry};
