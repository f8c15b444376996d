//! Elastic jobs, and their rounds.

use std::sync::{Arc, Mutex};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use musterpoint::rendezvous::{self, Hosting, RoundEnd, RoundEndKind, internal};
use musterpoint::store;
use musterpoint_util::{lock, timeout};
use pyo3::prelude::*;

use crate::arguments::{Count, Seconds, blocks, destination, invalid, security};
use crate::call::Call;
use crate::error::of_group;
use crate::exclusive::Exclusive;
use crate::group::{Group, Membership};
use crate::process::{Local, connector, shared};
use crate::sockets::Sockets;

#[pyclass(frozen, module = "musterpoint._native")]
pub(crate) struct Job(Exclusive<rendezvous::Job>);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    rank: Option<Count>,
    max_restarts: Option<Count>,
    settle: Seconds,
    timeout: Seconds,
    silence: Seconds,
    grace: Seconds,
    host: Option<bool>,
    /// Whether `host` holds even if the address is not this host's.
    insists: bool,
    allow: Vec<String>,
    advertise: Option<String>,
    /// The workers' script and its arguments, if there are workers.
    command: Vec<std::ffi::OsString>,
    is_named: bool,
}

#[pyclass(frozen, module = "musterpoint._native")]
pub(crate) struct Round {
    #[pyo3(get)]
    run: u64,
    #[pyo3(get)]
    number: u64,
    #[pyo3(get)]
    restarts: u32,
    /// The host and the port of its store.
    #[pyo3(get)]
    store: (String, u16),
    #[pyo3(get)]
    address: String,
    end: Local<Shared<BoxFuture<'static, RoundEnd>>>,
    /// Keeps the store up for as long as Python has the round.
    _hosted: Local<Option<Arc<store::Server>>>,
}

#[pymethods]
impl Job {
    #[new]
    fn new(name: &str, nodes: (Count, Count), store: &str, settings: Settings) -> PyResult<Self> {
        let mut job = rendezvous::Job::builder(name, nodes.0.0..=nodes.1.0)
            .max_restarts(
                settings.max_restarts.and_then(|n| n.0.try_into().ok()).unwrap_or(u32::MAX),
            )
            .settle(settings.settle.0)
            .timeout(settings.timeout.0)
            .silence_timeout(settings.silence.0)
            .grace(settings.grace.0)
            .connector(connector()?)
            .security(security()?);
        job = match settings.host {
            None => job,
            Some(true) if settings.insists => job.hosting(Hosting::Always),
            Some(true) => job.hosting(Hosting::IfLocal),
            Some(false) => job.hosting(Hosting::Never),
        };
        if let Some(rank) = settings.rank {
            job = job.rank(rank.0);
        }
        if let Some(host) = settings.advertise {
            job = job.advertise(host);
        }
        if let Some(blocks) = blocks(&settings.allow)? {
            job = job.allow(blocks);
        }
        if let Some((script, arguments)) = settings.command.split_first() {
            job = internal::running(job, script, arguments, settings.is_named);
        }
        let (shared, coordinator) = (shared()?, Mutex::new(None));
        job = internal::on_coordinator(job, move |hosted| {
            let serve =
                |store: Arc<store::Server>| lock(&shared.sockets).serve(store.local_addrs());
            *lock(&coordinator) = hosted.upgrade().map(serve);
        });
        let _context = shared.runtime.enter();
        let job = if crate::arguments::is_etcd(store) {
            let etcd = store.parse().and_then(rendezvous::Etcd::or_env).map_err(invalid)?;
            job.join_etcd(etcd)
        } else {
            job.join(destination(store)?)
        };
        Ok(Self(Exclusive::new(job.map_err(of_group)?)))
    }

    /// Gives whether the job goes on, and the round unless `limit` has passed first.
    fn next_round(&self, limit: Seconds) -> PyResult<Call> {
        let (has_left, shared) = (|| Ok((false, None)), shared()?);
        self.0.call(has_left, async move |mut job| {
            let Ok(round) = timeout(limit.0, job.next_round()).await else {
                return Ok((true, None));
            };
            let round = round.map_err(of_group)?.map(|round| Round::split(round, &shared.sockets));
            Ok((round.is_some(), round))
        })
    }

    /// Ends the job for every node, and tells them that `by` has stopped it.
    fn stop(&self, by: String) -> PyResult<Call> {
        self.0.call(
            || Ok(()),
            async move |job| {
                internal::stop(&job, &by);
                Ok(())
            },
        )
    }

    fn leave(&self) -> PyResult<Call> {
        self.0.end(|job| job.leave().map(Ok))
    }
}

impl Round {
    fn split(round: rendezvous::Round, sockets: &Mutex<Sockets>) -> (Self, Group) {
        let own = Self {
            run: round.run(),
            number: round.number(),
            restarts: round.restarts(),
            store: (round.store().host(), round.store().port()),
            address: round.store().to_string(),
            end: Local::new(round.ended().boxed().shared()),
            _hosted: Local::new(internal::hosted_store(&round).cloned()),
        };
        let served =
            lock(sockets).serve(internal::hosted_store(&round).map_or(&[], |s| s.local_addrs()));
        (own, Group::new(Membership::Round(round), served))
    }
}

/// Its kind, and its text.
fn describe(end: RoundEnd) -> (&'static str, String) {
    let kind = match end.kind() {
        RoundEndKind::Finished => "finished",
        RoundEndKind::Grown => "grown",
        RoundEndKind::Displaced => "displaced",
        RoundEndKind::Stopped => "stopped",
        RoundEndKind::Restarted => "restarted",
        RoundEndKind::Failed => "failed",
        RoundEndKind::Left => "left",
        RoundEndKind::Lost => "lost",
        _ => "broken",
    };
    (kind, end.to_string())
}

#[pymethods]
impl Round {
    fn end(&self) -> PyResult<Option<(&'static str, String)>> {
        Ok(self.end.get()?.clone().now_or_never().map(describe))
    }

    fn wait_for_end(&self, limit: Seconds) -> PyResult<Call> {
        let end = self.end.get()?.clone();
        Ok(Call::new(async move { Ok(timeout(limit.0, end).await.ok().map(describe)) }))
    }
}
