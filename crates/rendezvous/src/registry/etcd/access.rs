//! A claim's requests to etcd, and what they show of its health.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use etcdrs::{Client, LeaseId};
use futures::TryStreamExt;
use musterpoint_proto::job::Lease;
use musterpoint_util::after;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until};

use crate::etcd::names::NameKeys;
use crate::etcd::{Cluster, Failure, revoke};
use crate::registry::claim::{Contact, State};
use crate::{Etcd, now};

/// Between a request that has failed and the next.
pub(super) const PAUSE: Duration = Duration::from_millis(100);
/// Time for the next member to be asked too, and to answer.
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
/// A request that a lost leader of etcd has taken is never answered, so it is soon made again.
const MAX_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Well under etcd's limit.
const MAX_TTL: Duration = Duration::from_secs(1 << 30);

/// The first may only mean that a login has expired, and the next request logs in again.
const DENIALS_TO_FAIL: usize = 2;

/// What the claims of one registry have in common.
pub(in crate::registry) struct Shared {
    cluster: Cluster,
    silence: Duration,
    contact: watch::Sender<Contact>,
}

/// One claim's way to etcd, whose roles may allow one name and not another.
pub(super) struct Access {
    shared: Arc<Shared>,
    pub(super) state: watch::Sender<State>,
    denials: AtomicUsize,
}

impl Shared {
    pub(in crate::registry) fn new(
        etcd: Etcd,
        silence: Duration,
        contact: watch::Sender<Contact>,
    ) -> Self {
        Self { cluster: Cluster::new(etcd), silence: silence.min(MAX_TTL), contact }
    }
}

impl Access {
    pub(super) fn new(shared: &Arc<Shared>, state: watch::Sender<State>) -> Self {
        Self { shared: Arc::clone(shared), state, denials: AtomicUsize::new(0) }
    }

    pub(super) fn keys_of(&self, name: &str) -> NameKeys {
        self.shared.cluster.etcd.name_keys(name)
    }

    /// How often to check on a key or a watch, where no lock depends on it.
    pub(super) fn interval(&self) -> Duration {
        self.shared.silence / 3
    }

    pub(super) fn request_timeout(&self) -> Duration {
        (self.shared.silence / 4).clamp(MIN_REQUEST_TIMEOUT, MAX_REQUEST_TIMEOUT)
    }

    pub(super) async fn grant(&self) -> (LeaseId, Lease) {
        // Rounded up, since etcd must not count less time than this side does.
        let ttl = Duration::from_secs(
            self.shared.silence.as_secs() + u64::from(self.shared.silence.subsec_nanos() > 0),
        );
        let grant = async |client: Client| {
            let lease = Lease::starting(now(), self.shared.silence);
            Ok((client.grant_lease().ttl(ttl).await?.lease_id, lease))
        };
        self.insist(self.request_timeout(), grant).await
    }

    /// Gives whether it is known to be done.
    pub(super) async fn put(&self, key: &str, value: &str, lease: LeaseId) -> bool {
        let put =
            async |client: Client| Ok(client.put(key).value(value).lease(lease).await.map(drop)?);
        self.ask(self.request_timeout(), put).await.inspect(|()| self.note_answer()).is_some()
    }

    /// Renews the lease of `key` at the time `at`, or as soon after as it can. `None` if either is gone.
    pub(super) async fn renew(&self, key: &str, id: LeaseId, at: Instant) -> Option<Lease> {
        let renew = async |client: Client| {
            let lease = Lease::starting(now(), self.shared.silence);
            // A leader that has lost its quorum would still renew. This read shows that it had one
            // after `lease` began, and the next leader starts every lease afresh.
            if client.get(key).await?.record().is_none() {
                return Ok(None);
            }
            let mut keeper = client.lease_keeper();
            keeper.keep_alive(id);
            let answer = keeper.try_next().await?;
            let answer = answer.ok_or_else(|| Failure::new("it has not renewed the lease"))?;
            Ok(answer.info().ttl.map(|_| lease))
        };
        sleep_until(at.into()).await;
        let renewed = self.insist(self.request_timeout(), renew).await;
        self.note_answer();
        renewed
    }

    /// Returns once `key` or its lease is gone.
    pub(super) async fn keep_alive(&self, key: &str, id: LeaseId) {
        while self.renew(key, id, after(now(), self.interval())).await.is_some() {}
    }

    /// It tries once, since the lease runs out by itself.
    pub(super) async fn revoke(&self, lease: LeaseId) {
        self.ask(self.request_timeout(), async |client| revoke(&client, lease.get()).await).await;
    }

    /// For a request on a key. Leases alone say little, since etcd grants them to any user.
    pub(super) fn note_answer(&self) {
        self.denials.store(0, Relaxed);
        Contact::note_answer(&self.shared.contact);
    }

    /// Repeats `request` until it is answered.
    pub(super) async fn insist<T, F>(&self, limit: Duration, request: impl Fn(Client) -> F) -> T
    where
        F: Future<Output = Result<T, Failure>>,
    {
        loop {
            if let Some(answer) = self.ask(limit, &request).await {
                return answer;
            }
        }
    }

    /// Pauses after a failure.
    async fn ask<T, F>(&self, limit: Duration, request: impl Fn(Client) -> F) -> Option<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        match self.shared.cluster.ask(limit, request).await {
            Ok(answer) => Some(answer),
            Err(Failure { text, is_denied, .. }) => {
                if is_denied && self.denials.fetch_add(1, Relaxed) + 1 >= DENIALS_TO_FAIL {
                    self.state.send_if_modified(|state| state.turn_away(&text));
                }
                Contact::note_trouble(&self.shared.contact, text, false);
                sleep(PAUSE).await;
                None
            }
        }
    }
}
