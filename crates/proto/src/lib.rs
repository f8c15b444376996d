//! The messages and state machines of the store, of groups, of jobs, and of discovery and locks.
//!
//! Nothing here does I/O, reads a clock, draws a random number or wakes a task. A driver passes in
//! bytes and the time, and carries out what comes back. `musterpoint-store` and
//! `musterpoint-rendezvous` are the drivers for tokio, and the tests have a simulated one.
//!
//! Each subject has a folder: [`kv`], [`group`], [`job`], [`registry`] and [`relay`]. [`server`] gives
//! each its turn.
//!
//! This crate is not API, apart from the types that those two re-export, and may change in any
//! release.

mod connection;
pub mod greeting;
pub mod group;
pub mod job;
pub mod kv;
mod memory;
mod ranks;
pub mod registry;
pub mod relay;
pub mod server;
pub mod status;
mod text;
pub mod token;
pub mod wire;
