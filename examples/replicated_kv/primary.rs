//! What a replica does while it holds the lock.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures::StreamExt;
use futures::future::{pending, try_join_all};
use futures::stream::FuturesUnordered;
use musterpoint::rendezvous::{Entry, Lock};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::client::to_replica;
use crate::protocol::{Log, Reply, Request, Write};

/// How long a request waits for the replicas.
const COPY_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a replica is asked again, in case it has restarted or has failed to answer.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// With this, the whole log always fits a frame.
const MAX_LOG_LEN: usize = 32 << 20;

pub(crate) struct Primary {
    pub(crate) lock: Lock,
    majority: usize,
    state: watch::Sender<State>,
    /// How many writes each replica has.
    copied: watch::Sender<HashMap<String, usize>>,
}

#[derive(Default)]
struct State {
    is_ready: bool,
    writes: Vec<Write>,
    len: usize,
    keys: HashMap<String, String>,
}

impl Primary {
    pub(crate) fn new(lock: Lock, replicas: usize) -> Self {
        let (state, copied) = Default::default();
        Self { lock, majority: replicas / 2 + 1, state, copied }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.state.borrow().is_ready && self.lock.is_held()
    }

    /// Takes over if it has not yet, and keeps `replicas` up to date. Returns once it is fenced.
    pub(crate) async fn lead(&self, replicas: &[Entry]) -> Result<()> {
        // One that has restarted may be listed twice for a while, and must count once.
        let replicas = BTreeSet::from_iter(replicas.iter().map(Entry::value));
        if !self.state.borrow().is_ready {
            self.take_over(&replicas).await?;
        }
        try_join_all(replicas.iter().map(|replica| self.copy_to(replica))).await?;
        pending().await
    }

    pub(crate) async fn set(&self, write: Write) -> Result<Reply> {
        ensure!(self.state.borrow().len + size_of(&write) <= MAX_LOG_LEN, "the log is full");
        let mut len = 0;
        self.state.send_modify(|state| len = state.push(write));
        self.wait_for_copies(len).await.map(|()| Reply::Acknowledged)
    }

    pub(crate) async fn get(&self, key: &str) -> Result<Reply> {
        let (value, len) = {
            let state = self.state.borrow();
            (state.keys.get(key).cloned(), state.writes.len())
        };
        self.wait_for_copies(len).await?;
        ensure!(self.lock.is_held(), "another may be the primary by now");
        Ok(Reply::Value(value))
    }

    /// Once most replicas are fenced, no earlier primary can get a write acknowledged, and one of
    /// them has each that was. One with no log may have restarted and lost such a write, so it counts
    /// only once all that are listed have answered.
    async fn take_over(&self, replicas: &BTreeSet<&str>) -> Result<()> {
        let asking =
            FuturesUnordered::from_iter(replicas.iter().map(|replica| self.fence(replica)));
        let (mut answers, mut logs) = (asking.chain(futures::stream::pending()), Vec::new());
        while let Some(log) = answers.next().await {
            logs.push(log?);
            let has_all = logs.len() == replicas.len();
            if logs.iter().filter(|log| has_all || log.fence > 0).count() >= self.majority {
                break;
            }
        }
        let newest = logs.into_iter().max_by_key(|log| (log.fence, log.writes.len()));
        self.state.send_modify(|state| {
            newest.into_iter().flat_map(|log| log.writes).for_each(|write| _ = state.push(write));
            state.is_ready = true;
        });
        tracing::info!(fence = self.lock.fence(), "this replica is the primary");
        Ok(())
    }

    async fn fence(&self, address: &str) -> Result<Log> {
        let replica = to_replica(address)?;
        loop {
            match replica.call(Request::Fence(self.lock.fence())).await {
                Ok(Reply::Log(log)) => return Ok(log),
                Ok(other) => return Err(anyhow!("{address} says: {other:?}")),
                Err(_) => sleep(CHECK_INTERVAL).await,
            }
        }
    }

    async fn copy_to(&self, address: &str) -> Result<()> {
        let (replica, mut state) = (to_replica(address)?, self.state.subscribe());
        let mut from = self.copied.borrow().get(address).copied().unwrap_or(0);
        loop {
            let writes = state.borrow().writes.get(from..).unwrap_or_default().to_vec();
            match replica
                .call(Request::Append(from, Log { fence: self.lock.fence(), writes }))
                .await
            {
                Ok(Reply::Has(len)) => {
                    from = len;
                    self.copied.send_modify(|copied| _ = copied.insert(address.into(), len));
                    _ = timeout(CHECK_INTERVAL, state.wait_for(|own| own.writes.len() > len)).await;
                }
                Ok(other) => return Err(anyhow!("{address} says: {other:?}")),
                Err(_) => sleep(CHECK_INTERVAL).await,
            }
        }
    }

    async fn wait_for_copies(&self, len: usize) -> Result<()> {
        let mut copied = self.copied.subscribe();
        let enough =
            copied.wait_for(|all| all.values().filter(|&&has| has >= len).count() >= self.majority);
        timeout(COPY_TIMEOUT, enough)
            .await
            .map(drop)
            .map_err(|_| anyhow!("too few replicas answer"))
    }
}

impl State {
    /// Gives the new length of the log.
    fn push(&mut self, write: Write) -> usize {
        self.len += size_of(&write);
        self.keys.insert(write.0.clone(), write.1.clone());
        self.writes.push(write);
        self.writes.len()
    }
}

fn size_of((key, value): &Write) -> usize {
    key.len() + value.len() + 8
}
