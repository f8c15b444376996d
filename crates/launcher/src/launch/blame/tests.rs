//! The inquiry, among peers whose messages are well-formed and say anything.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use musterpoint_proto::relay::message::{Call, Event, Role, Target};
use musterpoint_proto::wire::Process;
use musterpoint_rendezvous::{Connector, Endpoint, Security};
use musterpoint_store::Server;
use musterpoint_util::timeout;
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::message::{Question, decode, encode};
use super::{Attendance, Verdict, lead};
use crate::launch::place::{Card, Launchers};
use crate::launch::relay::Relay;
use crate::launch::roll::Roll;

const NODES: usize = 3;
const WORKERS: u16 = 2;
const SIZE: usize = NODES * WORKERS as usize;
const PATIENCE: Duration = Duration::from_secs(30);

/// Speaks for every node.
struct Liar(Rng);

impl Liar {
    fn pick<T, const N: usize>(&mut self, values: [T; N]) -> T {
        self.0.choice(values).unwrap()
    }

    fn list(&mut self, mut item: impl FnMut(&mut Self) -> Value) -> Value {
        (0..self.0.usize(..5)).map(|_| item(self)).collect()
    }

    fn rank(&mut self) -> usize {
        let near = self.0.usize(..=SIZE);
        self.pick([near, near, near, usize::MAX - near])
    }

    fn ranks(&mut self) -> Value {
        self.list(|liar| json!([liar.rank(), liar.rank()]))
    }

    fn text(&mut self) -> &'static str {
        self.pick(["", "\x1b[2J\r\u{9b}", "f (train.py:1)", "wait (torch/distributed/c10d.py:1)"])
    }

    fn time(&mut self) -> Duration {
        self.pick([Duration::ZERO, Duration::from_secs(1), Duration::MAX])
    }

    fn answer(&mut self, question: &Question, node: usize) -> Value {
        match question {
            Question::Survey => json!({ "Survey": { "node": node, "survey": {
                "address": "::1",
                "quiet_for": self.time(),
                "visitors": self.list(|liar| json!([liar.0.u32(..), liar.rank()])),
                "unseen": self.ranks(),
                "suspended": self.ranks(),
                "finished": self.ranks(),
                "returned": self.ranks(),
            }}}),
            Question::Stacks { .. } => {
                let sample = self.list(|liar| json!([liar.place(), liar.ranks()]));
                json!({ "Stacks": { "round": 0, "node": node, "sample": sample } })
            }
            Question::Testify { .. } => {
                let workers = self.list(Self::testimony);
                json!({ "Testimony": { "node": node, "workers": workers, "is_last": true } })
            }
            _ => json!({ "Finished": { "node": NODES + node } }),
        }
    }

    fn place(&mut self) -> Value {
        match self.0.u8(..4) {
            0 => json!({ "Unreadable": { "state": self.text(), "reason": self.text() } }),
            1 => json!({ "Exited": self.text() }),
            _ => json!({ "Frames": self.list(|liar| liar.text().into()) }),
        }
    }

    fn testimony(&mut self) -> Value {
        let (status, time, text) = (self.0.i32(..), self.time(), self.text());
        json!({
            "rank": self.rank(),
            "pid": self.0.u32(..),
            "status": self.pick([None, Some(0), Some(1 << 8), Some(0x7f), Some(status)]),
            "left_at": self.pick([None, Some(time), Some(time)]),
            "has_come": self.0.bool(),
            "has_returned": self.0.bool(),
            "symptom": self.pick(["Own", "LostConnection", "LostPeer"]),
            "exception": self.pick([None, Some(text)]),
            "stderr": self.list(|liar| liar.text().into()),
        })
    }
}

fn launchers() -> Launchers {
    let card = |node| Card {
        process: Process { host: "\x1b[2J".into(), pid: 1 },
        workers: WORKERS,
        role: String::new(),
        first_rank: node * usize::from(WORKERS),
    };
    Launchers { round: 0, is_distributed: true, nodes: (0..NODES).map(card).collect() }
}

/// Lets a real lead inquire into a hang or a failure.
async fn inquire(mut liar: Liar) -> Verdict {
    let (store, security) = (Server::bind("127.0.0.1:0").await.unwrap(), Security::default());
    let addr = Endpoint::from(store.local_addr());
    let open =
        |role| Relay::open(Connector::new(), &security, addr.clone().into(), |_| {}, ("job", role));
    let (mut nodes, own) = (open(Role::Node).await.unwrap(), open(Role::Lead).await.unwrap());
    let hangs = liar.0.bool();
    if !hangs {
        nodes.send(&Call::Send(Target::Lead, &encode(&json!({ "Failed": { "node": 1 } }))));
    }
    let settings = lead::Settings {
        launchers: Arc::new(launchers()),
        store: Arc::new(store),
        stall_after: PATIENCE,
        hang_after: hangs.then_some(Duration::ZERO),
        patience: PATIENCE,
        boards: watch::Sender::default(),
    };
    let answering = async {
        loop {
            let Event::Message(_, data) = nodes.recv().await.unwrap() else { continue };
            let question = match decode(&data).unwrap() {
                Question::Verdict { verdict, .. } => return *verdict,
                question => question,
            };
            for node in 0..NODES {
                nodes.send(&Call::Send(Target::Lead, &encode(&liar.answer(&question, node))));
            }
        }
    };
    tokio::select! {
        verdict = timeout(PATIENCE, answering) => verdict.unwrap(),
        result = lead::run(own, settings) => panic!("the lead has lost its relay: {result:?}"),
    }
}

#[tokio::test]
async fn whatever_the_nodes_say_the_verdict_is_plain_text_about_ranks_of_the_job() {
    for seed in 0..300 {
        println!("seed {seed}");
        let verdict = inquire(Liar(Rng::with_seed(seed))).await;
        let named = [&verdict.failed(), &verdict.stopped];
        assert!(named.iter().all(|ranks| ranks.iter().all(|rank| rank < SIZE)), "{verdict:?}");
        assert!(
            !verdict.to_string().contains(|c: char| c.is_control() && c != '\n'),
            "{verdict:?}"
        );
    }
}

#[test]
fn the_stores_clock_may_show_any_time() {
    let (roll, now) = (Roll::default(), Instant::now());
    roll.lock().add(0, Pid::this(), Arc::default(), PathBuf::new());
    roll.lock().workers[0].exit = Some((ExitStatus::from_raw(1 << 8), now + PATIENCE));
    let testimony = Attendance::new(&roll, (now, Duration::MAX), &[]).testify(&roll, None);
    assert_eq!(testimony[0].left_at, Some(Duration::MAX));
}
