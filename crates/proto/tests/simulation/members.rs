//! Real member state machines on the simulated network.

use std::time::{Duration, Instant};

use bytes::Bytes;
use musterpoint_proto::group::member::{Member, MemberEvent};
use musterpoint_proto::group::message::Join;
use musterpoint_proto::server::Config;
use musterpoint_proto::wire::Fields;
use musterpoint_proto::wire::Process;

use crate::network::Network;
use crate::network::Speaks::Native;

pub(crate) struct Driver {
    pub(crate) peer: usize,
    pub(crate) member: Member,
}

pub(crate) fn join_message<'a>(size: usize, rank: Option<usize>, card: &'a [u8]) -> Join<'a> {
    let (process, silence) = (Process { host: "h".into(), pid: 1 }, Duration::from_secs(30));
    Join { group: "job", size, rank, card, process, hosts_store: false, silence, window: 0 }
}

impl Driver {
    pub(crate) fn join(
        network: &mut Network,
        join: Join<'_>,
        reports_progress: bool,
        deadline: Instant,
    ) -> Self {
        let peer = network.connect(Native);
        let limits = Config::default().limits;
        let member = Member::join(limits, join, reports_progress, deadline, network.now).unwrap();
        Self { peer, member }
    }

    /// Passes on what either side has sent, until the member has something to tell.
    pub(crate) fn poll(&mut self, network: &mut Network) -> Option<MemberEvent> {
        loop {
            if let Some(event) = self.member.poll_output() {
                return Some(event);
            }
            while let Some(request) = self.member.poll_transmit() {
                network.send(self.peer, &request);
            }
            let received = &mut network.peers[self.peer].received;
            let field = Bytes::copy_from_slice(Fields(received).next()?);
            received.drain(..8 + field.len());
            self.member.handle_input(field, network.now).unwrap();
        }
    }
}
