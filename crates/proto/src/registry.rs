//! Discovery and locks: entries that last as long as their holders, watches, and a queue for each name.
//!
//! A client's [`Session`] makes claims on names, and the store's table grants them. The table is
//! soft state: a session tells all its claims again on each new connection.
//!
//! Two never hold a lock at once, because a holder counts its [`Lease`](crate::job::Lease) from when
//! it *sent* a heartbeat, and the store counts from when that arrived. The store ends a hold sooner
//! only when the holder says so or has surely exited. A store that has just started does not know
//! who holds what, so it grants nothing until the longest lease could have run out.

mod beats;
pub mod message;
mod mirror;
mod session;
pub(crate) mod status;
pub(crate) mod table;

pub use self::mirror::Change;
pub use self::session::{Event, Loss, Session};
pub use self::table::HangUp;
