//! Starts the workers of `musterpoint run`, forwards their output, and stops them together. It also
//! runs the command of `musterpoint register` and of `musterpoint lock`.
//!
//! This crate is not API. No other crate re-exports it, and it may change in any release.
//!
//! Jobs run only on Unix. The other commands share the rest: signals, logs, the descriptor limit and the
//! wording of a store's status.

#[cfg(unix)]
mod command_line;
#[cfg(unix)]
mod diagnosis;
#[cfg(unix)]
mod holder;
#[cfg(unix)]
mod inbox;
#[cfg(unix)]
mod launch;
mod limits;
mod location;
mod log;
#[cfg(unix)]
mod message;
#[cfg(unix)]
mod output;
#[cfg(unix)]
mod placement;
#[cfg(unix)]
mod preload;
#[cfg(unix)]
mod process;
#[cfg(unix)]
mod relay;
pub mod report;
pub mod signals;
#[cfg(unix)]
mod supervisor;
#[cfg(unix)]
mod template;
pub mod text;

pub use musterpoint_proto::job::message::{FaultKind, Growth, Policy};
#[cfg(unix)]
pub use nix::sys::signal::Signal;

pub use self::limits::raise_descriptor_limit;
pub use self::location::{LauncherEnd, Location, Source};
pub use self::log::{LogThread, LogWriter};
#[cfg(unix)]
pub use self::{
    diagnosis::query::ask_for_stacks,
    holder::{Hold, Holder},
    launch::{Cluster, Launch, Nodes, Style},
    output::check_pattern,
    output::logs::{ByRank, TorchrunLogs},
    process::watchdog::run_watchdog,
    supervisor::LONG_GRACE,
};
