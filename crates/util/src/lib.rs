//! Helpers that several Musterpoint crates need, so that each exists once.
//!
//! This crate is not API. No other crate re-exports it, and it may change in any release.

mod error;
#[cfg(feature = "tokio")]
mod linger;
mod panic;
mod printable;
mod recv_buffer;
#[cfg(feature = "signal")]
mod signal;
mod sync;
mod time;
#[cfg(feature = "tokio")]
mod timeout;
#[cfg(feature = "tokio")]
mod timer;
pub mod tls;

pub use error::{Causes, IoCause};
#[cfg(feature = "tokio")]
pub use linger::close_lingering;
pub use panic::{catch_panic, panic_error};
pub use printable::{Printable, cut};
pub use recv_buffer::RecvBuffer;
#[cfg(feature = "signal")]
pub use signal::stop_signal;
pub use sync::lock;
pub use time::after;
#[cfg(feature = "tokio")]
pub use timeout::{Elapsed, deadline_in, expiry, timeout, timeout_at};
#[cfg(feature = "tokio")]
pub use timer::Timer;
