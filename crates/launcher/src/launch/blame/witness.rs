//! A node's end of the relay in its round's store.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use crate::launch::relay::Relay;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use musterpoint_proto::relay::message::{Call, Event, Target};
use musterpoint_util::timeout;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::message::{Answer, Question, decode, encode};
use super::survey::Survey;
use super::{Attendance, Verdict};
use crate::launch::place::Launchers;
use crate::launch::roll::Roll;
use crate::launch::stacks;
use crate::report::printable;

/// The workers are not left running for longer than this, for a store that does not answer.
const ATTENDANCE_TIMEOUT: Duration = Duration::from_millis(500);
const TESTIMONIES_IN_A_MESSAGE: usize = 256;
/// Further questions for stacks are dropped while this many are being answered.
pub(super) const MAX_SAMPLINGS: usize = 2;

/// What the lead wants of this node's supervisor.
#[derive(Debug)]
pub(in super::super) enum Order {
    Testify { suspect: Option<usize> },
    Fail(Box<Verdict>),
    GiveUp(String),
}

/// Questions that need no more than the roll are answered by a task, until this is dropped.
pub(in super::super) struct Witness {
    node: usize,
    roll: Roll,
    commands: mpsc::UnboundedSender<Command>,
    orders: mpsc::Receiver<Order>,
    /// That task, and the lead's if this node is the lead.
    pub(in super::super) tasks: JoinSet<io::Result<()>>,
}

enum Command {
    Send(Answer),
    Attend(oneshot::Sender<Attendance>),
}

/// What the store's next list of visits is for.
enum Purpose {
    Survey,
    Attendance(oneshot::Sender<Attendance>),
}

impl Witness {
    pub(in super::super) fn start(
        relay: Relay,
        node: usize,
        roll: Roll,
        say: impl Fn(&str) + Send + 'static,
    ) -> Self {
        let ((commands, given), (order, orders)) = (mpsc::unbounded_channel(), mpsc::channel(8));
        let mut tasks = JoinSet::new();
        tasks.spawn(answer(relay, (node, roll.clone()), given, order, say));
        Self { node, roll, commands, orders, tasks }
    }

    /// Never completes once the relay is lost, since the round then ends by itself. Cancel safe.
    pub(in super::super) async fn next_order(&mut self) -> Order {
        match self.orders.recv().await {
            Some(order) => order,
            None => std::future::pending().await,
        }
    }

    pub(in super::super) fn report_success(&self) {
        _ = self.commands.send(Command::Send(Answer::Finished { node: self.node }));
    }

    pub(in super::super) fn report_failure(&self) {
        _ = self.commands.send(Command::Send(Answer::Failed { node: self.node }));
    }

    pub(in super::super) async fn attendance(&self) -> Attendance {
        let (reply, attendance) = oneshot::channel();
        _ = self.commands.send(Command::Attend(reply));
        timeout(ATTENDANCE_TIMEOUT, attendance).await.ok().and_then(Result::ok).unwrap_or_default()
    }

    pub(in super::super) fn testify(&self, attendance: &Attendance, suspect: Option<usize>) {
        let mut rest = attendance.testify(&self.roll, suspect);
        loop {
            let workers = rest.split_off(rest.len().saturating_sub(TESTIMONIES_IN_A_MESSAGE));
            let is_last = rest.is_empty();
            _ = self.commands.send(Command::Send(Answer::Testimony {
                node: self.node,
                workers,
                is_last,
            }));
            if is_last {
                return;
            }
        }
    }

    /// A verdict from this node's workers alone, for when the lead has given none.
    pub(in super::super) fn own_verdict(
        &self,
        attendance: &Attendance,
        launchers: &Launchers,
    ) -> Verdict {
        let mut verdict = Verdict::reach(launchers, attendance.testify(&self.roll, None), None);
        verdict
            .note_silence(&(0..launchers.nodes.len()).filter(|&node| node != self.node).collect());
        verdict
    }
}

/// Gives the asker, and its answer if this node is in a round.
pub(super) async fn answer_stacks(
    roll: &Roll,
    asker: u64,
    patience: Duration,
) -> Option<(Target, Vec<u8>)> {
    let (round, node) = roll.lock().seat?;
    let sample = stacks::sample(roll, patience).await;
    Some((Target::Client(asker), encode(&Answer::Stacks { round, node, sample })))
}

async fn answer(
    mut relay: Relay,
    (node, roll): (usize, Roll),
    mut commands: mpsc::UnboundedReceiver<Command>,
    orders: mpsc::Sender<Order>,
    say: impl Fn(&str),
) -> io::Result<()> {
    let (mut purposes, mut samplings) = (VecDeque::new(), FuturesUnordered::new());
    loop {
        let event = tokio::select! {
            event = relay.recv() => event?,
            Some(command) = commands.recv() => {
                match command {
                    Command::Send(answer) => relay.send(&Call::Send(Target::Lead, &encode(&answer))),
                    Command::Attend(reply) => {
                        purposes.push_back((Purpose::Attendance(reply), Instant::now()));
                        relay.send(&Call::Visits);
                    }
                }
                continue;
            }
            Some(Some((asker, answer))) = samplings.next() => {
                let answer: Vec<u8> = answer;
                relay.send(&Call::Send(asker, &answer));
                continue;
            }
        };
        match event {
            Event::Visits(now, visits) => match purposes.pop_front() {
                Some((Purpose::Attendance(reply), asked)) => {
                    // The store has read its clock about halfway through the round trip.
                    _ = reply.send(Attendance::new(
                        &roll,
                        (asked + asked.elapsed() / 2, now),
                        &visits,
                    ));
                }
                Some((Purpose::Survey, _)) => {
                    let survey = Survey::take(&roll, relay.local_addr().ip(), &visits);
                    relay
                        .send(&Call::Send(Target::Lead, &encode(&Answer::Survey { node, survey })));
                }
                None => {}
            },
            Event::Message(asker, data) => match decode(&data) {
                Some(Question::Stacks { patience }) if samplings.len() < MAX_SAMPLINGS => {
                    samplings.push(answer_stacks(&roll, asker, patience));
                }
                Some(Question::Survey) if purposes.is_empty() => {
                    purposes.push_back((Purpose::Survey, Instant::now()));
                    relay.send(&Call::Visits);
                }
                Some(Question::Say(text)) => {
                    say(&Vec::from_iter(text.lines().map(printable)).join("\n"))
                }
                Some(Question::Testify { suspect }) => {
                    drop(orders.try_send(Order::Testify { suspect }))
                }
                Some(Question::Verdict { node: to, verdict }) if to == node => {
                    drop(orders.try_send(Order::Fail(verdict)))
                }
                Some(Question::GiveUp(why)) if node == 0 => {
                    drop(orders.try_send(Order::GiveUp(printable(&why))))
                }
                _ => {}
            },
            Event::Opened => {}
        }
    }
}
