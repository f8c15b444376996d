//! How a node finds its coordinator: at an address that it was given, or through etcd.

#[cfg(feature = "etcd")]
mod elected;
mod fixed;

use std::sync::Weak;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use musterpoint_proto::job::election::Revision;
use musterpoint_proto::job::{Node, NodeAction};
use musterpoint_store::Server;
use musterpoint_store::link::StoreLink;
use tokio::time::Instant;

#[cfg(feature = "etcd")]
pub(super) use self::elected::Elected;
pub(super) use self::fixed::Fixed;
use crate::error::Cause;

pub(super) type Dial = BoxFuture<'static, Result<StoreLink, Cause>>;

pub(super) trait Locator: Send {
    /// The next thing for the driver to do.
    fn next_action(&mut self, node: &mut Node) -> Option<NodeAction>;

    /// Does its own work, and is ready whenever that may have changed the node or the term.
    fn poll_search(&mut self, cx: &mut Context<'_>, node: &mut Node) -> Poll<Result<(), Cause>>;

    /// Tells one coordinator from the next, and is `None` while there is none to dial.
    fn term(&self) -> Option<Revision>;

    /// Connects to that coordinator. The future is not polled before `start`.
    fn dial(&self, node: &Node, start: Instant) -> Option<Dial>;

    /// How long to stay with a coordinator that is silent, if that is less than the silence time.
    fn patience(&self) -> Duration {
        Duration::MAX
    }

    /// The coordinator, if it runs in this process.
    fn hosted(&self) -> Weak<Server>;

    /// Tells the node too. `is_closed` means that the other end has closed it.
    fn connection_lost(&mut self, is_closed: bool, node: &mut Node);

    /// Gives whether another dial may succeed.
    fn dial_failed(&mut self, cause: &Cause, node: &mut Node) -> bool;

    /// Why there is no coordinator, given what has come of the last connection or dial.
    fn explain(&self, last: Option<Cause>) -> Option<Cause>;

    /// The node has ended. A hosted coordinator gets a moment to tell the others.
    fn close<'a>(self: Box<Self>, node: &'a Node) -> BoxFuture<'a, ()>;
}
