//! Runs the health check's command.

use std::ffi::OsStr;

use futures::FutureExt;
use futures::future::{Fuse, LocalBoxFuture};
use tokio::sync::oneshot;

use crate::process::helpers::Helpers;

pub(super) struct HealthCheck<'a> {
    /// The error says how it has failed. It never ends while no check is running.
    pub(super) result: Fuse<LocalBoxFuture<'a, Result<(), String>>>,
    /// Dropping this kills the check.
    running: Option<oneshot::Sender<()>>,
}

impl<'a> HealthCheck<'a> {
    pub(super) fn idle() -> Self {
        Self { result: Fuse::terminated(), running: None }
    }

    pub(super) fn start(script: &'a OsStr, helpers: Helpers) -> Self {
        let (running, killed) = oneshot::channel();
        let result = helpers.run(script, &[], killed.map(drop));
        Self { result: result.boxed_local().fuse(), running: Some(running) }
    }

    pub(super) fn kill(&mut self) {
        self.running = None;
    }
}
