//! `musterpoint._native`, on which the classes in `python/musterpoint` stand.
//!
//! Each operation gives a [`Call`](call::Call), which either blocks or runs in the background. No
//! thread of ours ever touches the interpreter, so none can be caught in it at its exit.

#![cfg(feature = "extension")]

mod arguments;
mod call;
mod control;
mod error;
mod exclusive;
mod group;
mod job;
mod process;
mod registry;
mod server;
mod shareable;
mod sockets;
mod store;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        arguments::master,
        call::{Call, next_completed},
        control::steer,
        group::{Group, join},
        job::{Job, Round},
        process::leave_parent,
        registry::{Entry, Lock, Registration, Registry, View, Watch},
        server::Server,
        store::{Client, connect},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
