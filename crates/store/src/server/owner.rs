//! Admits the store's owner: the same user of this machine, and whoever proves the token.

use std::collections::HashSet;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use musterpoint_proto::greeting::{Challenge, ChallengeStep};
use musterpoint_transport::Stream;
use musterpoint_util::{close_lingering, lock};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::origin::{Origin, Origins};
use crate::token;

/// How long a refused client has to read why.
const LINGER: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct OwnerCheck {
    pub(super) origins: Origins,
    /// For a round's store, where its members have proved the token from. Their workers may be
    /// PyTorch's, which cannot.
    members: Option<Mutex<HashSet<Origin>>>,
}

/// What an admitted client may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Full,
    PyTorchOnly,
}

impl OwnerCheck {
    pub(super) fn new(is_for_round: bool) -> Self {
        Self { origins: Origins::new(), members: is_for_round.then(Mutex::default) }
    }

    /// Has a client that the kernel does not vouch for prove the token. `input` is what has
    /// followed its VALIDATE, and is left with what follows the proof. Gives the unsent answer too.
    pub(super) async fn challenge(
        &self,
        stream: &mut Stream,
        origin: Origin,
        input: &mut Vec<u8>,
    ) -> io::Result<(Access, Vec<u8>)> {
        let is_beside_member = self.members.as_ref().is_some_and(|all| lock(all).contains(&origin));
        // PyTorch 2.4 may say no more for a long time. Our client goes on in the same write.
        if is_beside_member && input.is_empty() {
            return Ok((Access::PyTorchOnly, Vec::new()));
        }
        let mut challenge = Challenge::new(token::nonce()?);
        let result = match read_proof(stream, &mut challenge, input).await {
            Ok(ChallengeStep::Verify) => self.verify(&mut challenge, origin).await,
            Ok(ChallengeStep::Foreign) if is_beside_member => Ok(Access::PyTorchOnly),
            Ok(ChallengeStep::Foreign) => {
                Err(refusal(origin, "cannot prove a token, as PyTorch cannot"))
            }
            Ok(ChallengeStep::Read) => Err(refusal(origin, "has left without proving a token")),
            Err(error) => Err(error),
        };
        let reply = challenge.take_reply();
        *input = challenge.into_unread();
        if result.is_err() {
            _ = stream.write_all(&reply).await;
            close_lingering(stream, LINGER).await;
        }
        result.map(|access| (access, reply))
    }

    async fn verify(&self, challenge: &mut Challenge, origin: Origin) -> io::Result<Access> {
        let token = token::load().await;
        let is_member = challenge.verify(token.as_ref().ok()).map_err(|_| match token {
            Ok(_) => refusal(origin, "has another token"),
            Err(cause) => {
                refusal(origin, &format!("has a token, but this store has none ({cause})"))
            }
        })?;
        if let Some(members) = self.members.as_ref().filter(|_| is_member) {
            lock(members).insert(origin);
        }
        Ok(Access::Full)
    }
}

/// Gives [`ChallengeStep::Read`] if the client leaves before it has sent one.
async fn read_proof(
    stream: &mut Stream,
    challenge: &mut Challenge,
    first: &[u8],
) -> io::Result<ChallengeStep> {
    let (mut step, mut buffer) = (challenge.handle_input(first)?, [0; 64]);
    while step == ChallengeStep::Read {
        stream.write_all(&challenge.take_reply()).await?;
        match stream.read(&mut buffer).await? {
            0 => break,
            len => step = challenge.handle_input(&buffer[..len])?,
        }
    }
    Ok(step)
}

fn refusal(origin: Origin, what: &str) -> io::Error {
    let message = format!(
        "refused a client of {origin}, which {what}. To admit it, set MUSTERPOINT_TOKEN to one \
         secret on both sides, or list its address in --allow or MUSTERPOINT_ALLOW"
    );
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}
