//! Accounts for the server's memory and work, so that no request can take too much of either.

pub(crate) mod arena;
pub(crate) mod budget;
pub(crate) mod index;
pub(crate) mod ledger;
