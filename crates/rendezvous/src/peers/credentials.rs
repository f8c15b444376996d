//! How two members prove to each other that they belong to the same round, without showing its secret.

use musterpoint_proto::token::{Nonce, Proof, Purpose, Token};

const TAG: &[u8] = b"musterpoint/2";

/// What a member knows when it makes or takes a link.
#[derive(Debug, Clone)]
pub(super) struct Credentials {
    token: Token,
    rank: usize,
}

impl Credentials {
    /// `secret` is the group's, which the store gives only to members. `collective` says which of
    /// the group's collectives makes these links.
    pub(super) fn new(secret: [u64; 2], collective: u64, rank: usize) -> Self {
        let key = [secret[0], secret[1], collective].map(u64::to_le_bytes);
        Self { token: Token::new(key.as_flattened()), rank }
    }

    /// The data of a connection request.
    pub(super) fn request(&self, callee: usize, nonce: Nonce) -> Vec<u8> {
        let ranks = [callee, self.rank].map(|rank| (rank as u64).to_le_bytes());
        let claim = [TAG, ranks.as_flattened(), &nonce].concat();
        [&claim[..], &self.token.prove(Purpose::LinkRequest, &[&claim])].concat()
    }

    /// The caller's rank, or why it is turned away. The request may yet be a recording.
    pub(super) fn check_request(&self, request: &[u8], size: usize) -> Result<usize, &'static str> {
        const STRANGER: &str = "this port is for the members of a group";

        let (claim, proof): (_, &Proof) = request.split_last_chunk().ok_or(STRANGER)?;
        let Some((&[callee, caller, _, _], [])) = claim.strip_prefix(TAG).map(<[u8]>::as_chunks)
        else {
            return Err(STRANGER);
        };
        let [callee, caller] = [callee, caller].map(u64::from_le_bytes);
        if !self.token.accepts(proof, Purpose::LinkRequest, &[claim]) || caller >= size as u64 {
            return Err("this port belongs to another group, or to another round of it");
        }
        if callee != self.rank as u64 {
            return Err("this port belongs to another rank; check the advertised addresses");
        }
        Ok(caller as usize)
    }

    /// The data with which the callee accepts `request`.
    pub(super) fn reply(&self, request: &[u8], nonce: Nonce) -> Vec<u8> {
        [&nonce[..], &self.token.prove(Purpose::LinkReply, &[request, &nonce])].concat()
    }

    /// What the caller sends last, if `reply` has come from a member.
    pub(super) fn confirmation(&self, request: &[u8], reply: &[u8]) -> Option<Proof> {
        let (nonce, proof): (&Nonce, _) = reply.split_first_chunk()?;
        let is_member = self.token.accepts(proof, Purpose::LinkReply, &[request, nonce]);
        is_member.then(|| self.token.prove(Purpose::LinkConfirmation, &[reply]))
    }

    pub(super) fn accepts_confirmation(&self, reply: &[u8], confirmation: &Proof) -> bool {
        self.token.accepts(confirmation, Purpose::LinkConfirmation, &[reply])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_live_member_of_the_same_round_completes_the_exchange() {
        let [caller, callee] = [0, 1].map(|rank| Credentials::new([7, 8], 3, rank));
        let request = caller.request(1, [1; 16]);
        assert_eq!(callee.check_request(&request, 2), Ok(0));
        let reply = callee.reply(&request, [2; 16]);
        let confirmation = caller.confirmation(&request, &reply).unwrap();
        assert!(callee.accepts_confirmation(&reply, &confirmation));

        // Replayed, in either direction.
        assert!(!callee.accepts_confirmation(&callee.reply(&request, [3; 16]), &confirmation));
        assert_eq!(caller.confirmation(&caller.request(1, [4; 16]), &reply), None);
        // Reflected.
        assert!(!callee.accepts_confirmation(&reply, reply.last_chunk().unwrap()));
        assert_eq!(caller.confirmation(&request, &request[request.len() - 48..]), None);

        for (other, refusal) in [
            (Credentials::new([7, 9], 3, 1), "another group"),
            (Credentials::new([7, 8], 4, 1), "another round"),
            (Credentials::new([7, 8], 3, 0), "another rank"),
        ] {
            assert!(other.check_request(&request, 2).unwrap_err().contains(refusal));
        }
        assert!(callee.check_request(&request[1..], 2).unwrap_err().contains("for the members"));
    }
}
