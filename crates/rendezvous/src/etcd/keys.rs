//! A job's two keys, and an election's requests as etcd's calls.

use std::time::Duration;

use etcdrs::client::TransactionCheckOp::Equal;
use etcdrs::client::{Get, Put, TransactionCheck, TransactionOp, TransactionOpResponse};
use etcdrs::{Client, LeaseId, Revision, RevokeLeaseErrorKind};
use futures::{StreamExt, TryStreamExt};
use musterpoint_connector::Endpoint;
use musterpoint_proto::job::election::{Leader, Request, Stored, View, Write};
use musterpoint_proto::job::message::Record;
use musterpoint_util::Printable;

use super::Failure;

pub(crate) struct Keys {
    leader: String,
    record: String,
}

impl Keys {
    pub(super) fn new(prefix: &str, job: &str) -> Self {
        Self { leader: leaders_under(prefix) + job, record: records_under(prefix) + job }
    }

    /// `own` is the address at which this node would host the coordinator, if it has one.
    pub(crate) async fn execute(
        &self,
        client: Client,
        request: &Request,
        own: Option<&str>,
    ) -> Result<View, Failure> {
        let (checks, put) = match request {
            Request::Read | Request::Renew(_) => (Vec::new(), None),
            Request::Claim(ttl) => {
                let put = Put::new(self.leader.as_str()).value(own.unwrap_or_default());
                let is_free = TransactionCheck::not_present(self.leader.as_str());
                (vec![is_free], Some(put.lease(grant(&client, *ttl).await?)))
            }
            Request::Revoke(lease) => {
                revoke(&client, *lease).await?;
                (Vec::new(), None)
            }
            Request::Write(write) => {
                let lease = match write.lease.and_then(LeaseId::new) {
                    Some(lease) => lease,
                    None => grant(&client, write.ttl).await?,
                };
                let put = Put::new(self.record.as_str()).value(write.record.to_bytes());
                (self.conditions(write), Some(put.lease(lease)))
            }
        };
        let gets =
            || [&self.leader, &self.record].map(|key| TransactionOp::from(Get::new(key.as_str())));
        let operations = put.map(TransactionOp::from).into_iter().chain(gets());
        let answer =
            client.transaction().when(checks).and_then(operations).or_else(gets()).commit().await?;
        // Only once the member has answered, since etcdrs spins on this call while it refuses.
        if let Request::Renew(leases) = request {
            renew(&client, leases).await?;
        }
        match answer.responses() {
            [.., TransactionOpResponse::Get(leader), TransactionOpResponse::Get(record)] => {
                Ok(View {
                    leader: leader.as_ref().map(|entry| leader_of(entry, own)).transpose()?,
                    record: record.as_ref().map(stored_of).transpose()?,
                })
            }
            _ => Err(Failure::new("its answer is malformed")),
        }
    }

    fn conditions(&self, write: &Write) -> Vec<TransactionCheck> {
        let (leader, record) = (self.leader.as_str(), self.record.as_str());
        let is_unchanged = match write.revision.and_then(Revision::new) {
            Some(revision) => TransactionCheck::modified_revision(record, Equal, revision),
            None => TransactionCheck::not_present(record),
        };
        let term = write.term.and_then(Revision::new);
        let is_leader = term.map(|term| TransactionCheck::create_revision(leader, Equal, term));
        [is_unchanged].into_iter().chain(is_leader).collect()
    }
}

/// Every job's name and coordinator.
pub(super) async fn list_leaders(
    client: Client,
    prefix: &str,
) -> Result<Vec<(String, Endpoint)>, Failure> {
    list(client, leaders_under(prefix), address_of).await
}

/// Every job's name and newest round.
pub(super) async fn list_records(
    client: Client,
    prefix: &str,
) -> Result<Vec<(String, Record)>, Failure> {
    list(client, records_under(prefix), |entry| Record::from_bytes(entry.value())).await
}

async fn list<T>(
    client: Client,
    prefix: String,
    read: impl Fn(&etcdrs::Record) -> Option<T>,
) -> Result<Vec<(String, T)>, Failure> {
    let entries: Vec<_> =
        client.list_prefix(prefix.as_str()).await?.into_stream().try_collect().await?;
    let named = |entry: &etcdrs::Record| {
        let name = entry.key().strip_prefix(prefix.as_bytes())?;
        Some((String::from_utf8_lossy(name).into_owned(), read(entry)?))
    };
    Ok(entries.iter().filter_map(named).collect())
}

fn records_under(prefix: &str) -> String {
    format!("/{prefix}/rounds/")
}

fn leaders_under(prefix: &str) -> String {
    format!("/{prefix}/coordinators/")
}

fn address_of(entry: &etcdrs::Record) -> Option<Endpoint> {
    str::from_utf8(entry.value()).ok()?.parse().ok()
}

fn leader_of(entry: &etcdrs::Record, own: Option<&str>) -> Result<Leader, Failure> {
    let (address, lease) =
        address_of(entry).zip(entry.metadata().lease).ok_or_else(|| foreign(entry))?;
    let (term, address) = (entry.metadata().create_revision.get(), address.to_string());
    Ok(Leader { term, lease: lease.get(), is_own: own == Some(&address), address })
}

fn stored_of(entry: &etcdrs::Record) -> Result<Stored, Failure> {
    let (record, lease) = Record::from_bytes(entry.value())
        .zip(entry.metadata().lease)
        .ok_or_else(|| foreign(entry))?;
    Ok(Stored { record, revision: entry.metadata().modified_revision.get(), lease: lease.get() })
}

fn foreign(entry: &etcdrs::Record) -> Failure {
    Failure::new(format!("the key \"{}\" was not written by this release", Printable(entry.key())))
}

async fn grant(client: &Client, ttl: Duration) -> Result<LeaseId, Failure> {
    Ok(client.grant_lease().ttl(ttl).await?.lease_id)
}

pub(crate) async fn revoke(client: &Client, lease: i64) -> Result<(), Failure> {
    let Some(lease) = LeaseId::new(lease) else { return Ok(()) };
    match client.revoke_lease(lease).await {
        Err(error) if error.kind() != RevokeLeaseErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// A lease that has expired is answered too, and the next read shows that its key is gone.
async fn renew(client: &Client, leases: &[i64]) -> Result<(), Failure> {
    let keeper = client.lease_keeper();
    let count =
        leases.iter().filter_map(|&id| LeaseId::new(id)).map(|id| keeper.keep_alive(id)).count();
    let answers: Vec<_> = keeper.take(count).try_collect().await?;
    if answers.len() == count { Ok(()) } else { Err(Failure::new("it has not renewed the lease")) }
}
