//! Keeps claims in etcd, with a task for each.
//!
//! Each has a lease of its own, and is released by revoking that. A write that was delayed on its way
//! then finds no lease, and cannot leave a key that nobody knows of.

mod access;
mod follow;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use etcdrs::LeaseId;
use futures::{StreamExt, stream};
use musterpoint_proto::job::Lease;
use musterpoint_proto::registry::message::{Claim, ClaimKind, Refusal};
use musterpoint_proto::registry::{Event, Loss};
use tokio::sync::oneshot;
use tokio::time::sleep_until;

use self::access::Access;
pub(super) use self::access::Shared;
use self::follow::follow;
use super::claim::{Command, Commands};
use crate::builder::this_process;
use crate::etcd::names::{Claims, NameKeys};
use crate::now;

pub(super) async fn run(shared: Arc<Shared>, mut commands: Commands) {
    let mut running = HashMap::new();
    while let Some(command) = commands.recv().await {
        match command {
            Command::Claim(id, claim, state) => {
                let (stop, stopped) = oneshot::channel::<()>();
                running.insert(id, (state.clone(), stop));
                let access = Access::new(&shared, state);
                let keeper =
                    Keeper { keys: access.keys_of(&claim.name), access, claim, lease: None };
                tokio::spawn(keeper.run(stopped));
            }
            // A keeper follows its queue, so its stage is fresh as it is.
            Command::Refresh(id) => {
                if let Some((state, _)) = running.get(&id) {
                    state.send_modify(|_| ());
                }
            }
            Command::Release(id) => _ = running.remove(&id),
        }
    }
}

struct Keeper {
    access: Access,
    keys: NameKeys,
    claim: Claim,
    /// The lease to revoke.
    lease: Option<LeaseId>,
}

impl Keeper {
    async fn run(mut self, stopped: oneshot::Receiver<()>) {
        tokio::select! {
            biased;
            _ = stopped => {}
            () = self.keep() => {}
        }
        self.revoke().await;
    }

    /// Returns only once a lock is lost, and its holder has had the rest of its lease to stop.
    async fn keep(&mut self) {
        if self.claim.kind == ClaimKind::Watch {
            return self.watch().await;
        }
        let is_lock = matches!(self.claim.kind, ClaimKind::Lock(..));
        loop {
            self.revoke().await;
            let (id, lease) = self.access.grant().await;
            self.lease = Some(id);
            let key = self.keys.key(is_lock, id, &this_process());
            if !self.access.put(&key, self.claim.value(), id).await {
                continue;
            }
            if !is_lock {
                self.report(Event::Registered);
                self.access.keep_alive(&key, id).await;
            } else if let Some((loss, last)) = self.take_turn(&key, id, lease).await {
                self.report(Event::Lost(loss));
                return sleep_until(last.end().into()).await;
            }
        }
    }

    async fn watch(&self) {
        let (mut claims, mut updates) =
            (Claims::default(), pin!(follow(&self.access, &self.keys.0)));
        while let Some(update) = updates.next().await {
            self.report(Event::Changed(claims.apply(update)));
        }
    }

    /// Waits for the lock, and holds it until it is lost. Gives `None` if its key went before its turn.
    async fn take_turn(&self, key: &str, id: LeaseId, mut lease: Lease) -> Option<(Loss, Lease)> {
        let (access, queue) = (&self.access, self.keys.queue());
        let mut updates = pin!(follow(access, &queue));
        let mut renewals = pin!(stream::unfold(lease, async |last| {
            let renewed = access.renew(key, id, last.renew_at()).await?;
            Some((renewed, renewed))
        }));
        let (mut claims, mut is_known, mut is_held) = (Claims::default(), false, false);
        let gone = Loss::Refused(Refusal::NotHeld);
        loop {
            let until = lease.stop_at();
            tokio::select! {
                biased;
                () = sleep_until(until.into()), if is_held => {}
                renewed = renewals.next() => match renewed {
                    Some(renewed) if !is_held || now() < until => lease = renewed,
                    Some(_) => {}
                    None if is_held && now() >= until => {}
                    None => return is_held.then_some((gone, lease)),
                },
                Some(update) = updates.next() => (_, is_known) = (claims.apply(update), true),
            }
            match claims.standing(id) {
                _ if is_held && now() >= lease.stop_at() => return Some((Loss::Lapsed, lease)),
                // A turn that has come too late, as after a freeze, counts after the next renewal.
                Some(Ok(_)) if now() >= lease.stop_at() => {}
                Some(Ok(fence)) => {
                    is_held = true;
                    self.report(Event::Held { fence, lease });
                }
                _ if is_held => return Some((gone, lease)),
                Some(Err(obstacle)) => self.report(Event::Queued(obstacle)),
                None if is_known => return None,
                None => {}
            }
        }
    }

    async fn revoke(&mut self) {
        if let Some(lease) = self.lease {
            self.access.revoke(lease).await;
            self.lease = None;
        }
    }

    fn report(&self, event: Event) {
        self.access.state.send_modify(|state| state.apply(event));
    }
}
