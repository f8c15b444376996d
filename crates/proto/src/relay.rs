//! Lets the launchers of a job send each other messages through a store.

pub(crate) mod clients;
pub mod message;
pub(crate) mod rooms;
