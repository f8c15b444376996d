//! Finds out which operations a PyTorch server has.
//!
//! It has no way to say, and closes a connection that sends an opcode it lacks. So the first use of
//! each newer operation is tried on a connection of its own.

use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};

use musterpoint_proto::wire::{op, put_field};
use tokio::sync::OnceCell;

use super::Client;
use crate::error::Cause;

/// No PyTorch client can name it, since it has no leading slash.
const PROBE_KEY: &[u8] = b"musterpoint/probe";

#[derive(Debug, Clone, Copy)]
pub(super) enum Feature {
    Queues,
    ListKeys,
    Barrier,
}

/// What is known so far, by [`Feature`].
#[derive(Debug, Default)]
pub(super) struct Features([OnceCell<bool>; 3]);

impl Feature {
    /// A request that uses the feature, leaves nothing behind, and has a reply.
    fn probe(self) -> Vec<u8> {
        let keyed = |opcode| {
            let mut request = vec![opcode];
            put_field(&mut request, &[PROBE_KEY]);
            request
        };
        match self {
            Self::Queues => keyed(op::QUEUE_LEN),
            Self::ListKeys => vec![op::LIST_KEYS],
            Self::Barrier => {
                [keyed(op::BARRIER), 1_i64.to_le_bytes().into(), keyed(op::DELETE_KEY)].concat()
            }
        }
    }
}

impl Client {
    pub(super) async fn has(&self, feature: Feature) -> Result<bool, Cause> {
        if !self.is_pytorch() {
            return Ok(true);
        }
        let known = &self.shared.features.0[feature as usize];
        Box::pin(known.get_or_try_init(|| self.probe(feature))).await.copied()
    }

    pub(super) async fn require(&self, feature: Feature) -> Result<(), Cause> {
        let (what, version) = match feature {
            Feature::Queues => ("queues", "2.8"),
            Feature::ListKeys => ("listing keys", "2.10"),
            Feature::Barrier => ("BARRIER", "2.12"),
        };
        let too_old = || Cause::TooOld(self.shared.store.clone(), what, version);
        self.has(feature).await?.then_some(()).ok_or_else(too_old)
    }

    async fn probe(&self, feature: Feature) -> Result<bool, Cause> {
        let mut connection = self.open_another().await?;
        connection.queue(&feature.probe());
        let answer = connection.read_byte().await;
        // If the shared connection still answers, a close came from the unknown opcode and not from
        // the server's exit. The answer also shows that the probe's key has been deleted.
        self.round_trip().await?;
        match answer {
            Ok(_) => Ok(true),
            Err(error) if matches!(error.kind(), ConnectionReset | UnexpectedEof) => Ok(false),
            Err(error) => Err(Cause::lost(&self.shared.store, error)),
        }
    }
}
