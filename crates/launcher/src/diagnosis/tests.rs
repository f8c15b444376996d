//! The inquiry, among peers whose messages are well-formed and say anything.

use std::time::{Duration, Instant};

use fastrand::Rng;
use musterpoint_proto::server::{Config, Store};
use musterpoint_proto::wire::Process;
use serde_json::{Value, from_value, json};

use super::lead::{Lead, LeadAction, LeadSettings};
use super::verdict::Verdict;
use crate::message::{FromNode, Hello, ToNodes};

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

    fn answer(&mut self, question: &ToNodes) -> FromNode {
        let answer = match question {
            ToNodes::AskHello => {
                let process = Process { host: "\x1b[2J".into(), pid: 1 };
                return FromNode::Hello(Hello { process, workers: WORKERS, role: String::new() });
            }
            ToNodes::AskSurvey => json!({ "Survey": {
                "address": "::1",
                "quiet_for": self.time(),
                "clients": self.list(|liar| json!([liar.0.u32(..), liar.rank()])),
                "unseen": self.ranks(),
                "suspended": self.ranks(),
                "finished": self.ranks(),
                "returned": self.ranks(),
            }}),
            ToNodes::AskStacks { .. } => {
                let sample = self.list(|liar| json!([liar.place(), liar.ranks()]));
                json!({ "Stacks": { "round": 0, "sample": sample } })
            }
            ToNodes::AskReports { .. } => {
                let workers = self.list(Self::report);
                json!({ "Reports": { "reports": workers, "is_last": true } })
            }
            _ => json!({ "Reports": { "reports": [], "is_last": false } }),
        };
        from_value(answer).unwrap()
    }

    fn place(&mut self) -> Value {
        match self.0.u8(..4) {
            0 => {
                json!({ "Unreadable": { "state": self.text(), "reason": self.text(), "is_suspended": self.0.bool() } })
            }
            1 => json!({ "Exited": self.0.i32(..) }),
            _ => {
                let frames = self.list(|liar| liar.text().into());
                json!({ "Frames": { "frames": frames, "own_frame": self.rank(), "is_suspended": self.0.bool() } })
            }
        }
    }

    fn report(&mut self) -> Value {
        let (status, time, text, accused) = (self.0.i32(..), self.time(), self.text(), self.rank());
        json!({
            "rank": self.rank(),
            "pid": self.0.u32(..),
            "exit": self.pick([None, Some(0), Some(1 << 8), Some(0x7f), Some(status)]),
            "left_at": self.pick([None, Some(time), Some(time)]),
            "has_come": self.0.bool(),
            "has_returned": self.0.bool(),
            "symptom": self.pick(["Own", "Hardware", "Unrecognised", "LostConnection", "LostPeer"]),
            "accusation": self.pick([None, None, Some((accused, text))]),
            "exception": self.pick([None, Some(text)]),
            "is_exception_old": self.0.bool(),
            "missed": self.0.bool().then(|| self.ranks()),
            "expired_timer": self.pick([None, None, None, Some(text)]),
            "has_oom_kill": self.0.bool(),
            "dump": self.pick([None, Some(text)]),
            "stderr": self.list(|liar| liar.text().into()),
        })
    }
}

/// Lets a real lead inquire into a hang or a failure.
fn inquire(mut liar: Liar) -> Verdict {
    let (mut now, hangs) = (Instant::now(), liar.0.bool());
    let settings = LeadSettings {
        stall_after: PATIENCE,
        hang_after: hangs.then(Default::default),
        startup: Duration::ZERO,
        hello_timeout: PATIENCE,
        patience: PATIENCE,
        names_hosts: true,
    };
    let mut lead = Lead::new(settings, 0, NODES, now);
    if !hangs {
        lead.handle_input(1, FromNode::Failed { has_timed_out: liar.0.bool() }, now);
    }
    loop {
        match lead.poll_output() {
            Some(LeadAction::Broadcast(ToNodes::Verdict { verdict, .. })) => return *verdict,
            Some(LeadAction::Broadcast(question)) => {
                for node in 0..=NODES {
                    lead.handle_input(node, liar.answer(&question), now);
                }
            }
            Some(LeadAction::ReadStoreStatus) => {
                lead.handle_store_status(Store::new(Config::default(), now).empty_status(now), now);
            }
            Some(LeadAction::Post(_)) => {}
            None => {
                now = lead.next_timeout().unwrap();
                lead.handle_timeout(now);
            }
        }
    }
}

#[test]
fn whatever_the_nodes_say_the_verdict_is_plain_text_about_ranks_of_the_job() {
    for seed in 0..3000 {
        println!("seed {seed}");
        let verdict = inquire(Liar(Rng::with_seed(seed)));
        let named = [&verdict.failed(), &verdict.stopped];
        assert!(named.iter().all(|ranks| ranks.iter().all(|rank| rank < SIZE)), "{verdict:?}");
        assert!(
            !verdict.to_string().contains(|c: char| c.is_control() && c != '\n'),
            "{verdict:?}"
        );
    }
}
