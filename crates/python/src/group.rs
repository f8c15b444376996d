//! A group, by itself or as a job's round.

use std::net::{Ipv6Addr, SocketAddr};

use bytes::Bytes;
use musterpoint::rendezvous::{self, Placement};
use musterpoint_util::lock;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::arguments::{Count, Seconds, Value, destination, invalid, security};
use crate::call::Call;
use crate::error::of_group;
use crate::exclusive::{Exclusive, has_left};
use crate::process::{connector, shared};
use crate::sockets::Served;

#[pyclass(frozen, module = "musterpoint._native")]
pub(crate) struct Group {
    membership: Exclusive<Membership>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    /// The store, if this member hosts it.
    _served: Served,
}

#[expect(clippy::large_enum_variant, reason = "each is on the heap already, in a Python object")]
pub(crate) enum Membership {
    Group(rendezvous::Group),
    Round(rendezvous::Round),
}

#[pyfunction]
pub(crate) fn join(
    name: &str,
    size: Option<Count>,
    rank: Option<Count>,
    store: &str,
    timeout: Seconds,
    host: bool,
) -> PyResult<Call> {
    let (size, mut rank) = (size.map(|size| size.0), rank.map(|rank| rank.0));
    // A size of the caller's own means another group than the launcher's, with other ranks.
    let size = match size {
        Some(size) => size,
        None => {
            let place = Placement::from_env().map_err(of_group)?;
            rank = rank.or(place.as_ref().map(Placement::rank));
            place.and_then(|place| place.size()).ok_or_else(|| {
                invalid(
                    "no launcher has set a rank and a size; give size=, or set RANK and WORLD_SIZE",
                )
            })?
        }
    };
    let mut builder = rendezvous::Group::builder(name, size).timeout(timeout.0);
    builder = builder.connector(connector()?).security(security()?);
    if let Some(rank) = rank {
        builder = builder.rank(rank);
    }
    let store = destination(store)?;
    let hosted = host.then(|| SocketAddr::from((Ipv6Addr::UNSPECIFIED, store[0].port())));
    let served = lock(&shared()?.sockets).serve(hosted.as_slice());
    Ok(Call::new(async move {
        let group = if host { builder.host(&store[0]).await } else { builder.join(store).await };
        Ok(Group::new(Membership::Group(group.map_err(of_group)?), served))
    }))
}

impl Membership {
    fn group(&mut self) -> &mut rendezvous::Group {
        match self {
            Self::Group(group) => group,
            Self::Round(round) => round.group(),
        }
    }
}

impl Group {
    pub(crate) fn new(mut membership: Membership, served: Served) -> Self {
        let (rank, size) = (membership.group().rank(), membership.group().size());
        Self { membership: Exclusive::new(membership), rank, size, _served: served }
    }
}

#[pymethods]
impl Group {
    fn barrier(&self) -> PyResult<Call> {
        self.membership
            .call(has_left, async |mut own| own.group().barrier().await.map_err(of_group))
    }

    fn all_gather(&self, value: Value) -> PyResult<Call> {
        self.membership.call(has_left, async move |mut own| {
            let values = own.group().all_gather(value.0).await.map_err(of_group)?;
            Ok(Vec::from_iter(values.iter().map(Bytes::copy_from_slice)))
        })
    }

    fn broadcast(&self, value: Option<Value>, root: Count) -> PyResult<Call> {
        let value = match value {
            None if root.0 == self.rank => {
                return Err(PyTypeError::new_err("the root's value must be bytes, not None"));
            }
            value => value.map(|value| value.0).unwrap_or_default(),
        };
        self.membership.call(has_left, async move |mut own| {
            own.group().broadcast(root.0, value).await.map_err(of_group)
        })
    }

    /// Leaves the group, or finishes the round. Given a reason, it fails either.
    fn end(&self, reason: Option<String>) -> PyResult<Call> {
        self.membership.end(async move |own| {
            match (own, reason) {
                (Membership::Group(group), None) => group.leave().await.map_err(of_group)?,
                (Membership::Group(group), Some(reason)) => group.abort(reason).await,
                (Membership::Round(round), None) => round.finish(),
                (Membership::Round(round), Some(reason)) => round.fail(reason),
            }
            Ok(())
        })
    }
}
