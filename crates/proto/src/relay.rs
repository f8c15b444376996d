//! Lets the launchers of a job send each other messages through a store.

pub(crate) mod channels;
pub(crate) mod clients;
pub mod message;
