//! Each node's real supervisor, with a model of what its driver does: workers, a watchdog, and output
//! that may be stuck.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use musterpoint_proto::job::NodeAction;
use musterpoint_proto::job::message::Outcome;
use musterpoint_proto::server::{Config, Store};
use nix::sys::signal::Signal::{self, SIGKILL, SIGTERM};

use super::rounds::Upward;
use super::{Cluster, Flaw, GRACE, State, TICK, process, trace};
use crate::diagnosis::evidence::{Exit, ExitReport};
use crate::diagnosis::symptom::Symptom;
use crate::supervisor::WorkerEnd;
use crate::supervisor::{Action, Event, Fault, JobEnd, Notice, Sequel, Supervisor};

pub(crate) struct Launcher {
    pub(super) supervisor: Supervisor,
    /// What has happened, and has yet to be passed on.
    pub(crate) events: Vec<Event>,
    /// Those of the newest round that has started any.
    pub(crate) workers: Vec<Worker>,
    /// How the next workers take SIGTERM.
    pub(crate) temper: Temper,
    pub(crate) defect: Option<Defect>,
    /// When that is next to show.
    fails_at: Option<Instant>,
    pub(crate) check: Check,
    /// How many health checks it has begun, and whether the last has yet to end.
    pub(crate) checks: usize,
    is_checking: bool,
    pub(crate) is_output_stuck: bool,
    pub(crate) said: Vec<String>,
    pub(crate) exit_code: Option<u8>,
    /// The times for the watchdog's SIGTERM and SIGKILL.
    watchdog: [Option<Instant>; 2],
    is_stopping: bool,
    is_flushing: bool,
    ranks: std::ops::Range<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Temper {
    /// It dies of the signal.
    Obeys,
    /// It saves its state for this long, and exits with 0.
    Saves(Duration),
    Ignores,
    /// Not even SIGKILL ends it, until it is given another temper.
    Unkillable,
}

/// In each round, a worker of the host ends so, after a random time of up to `within`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Defect {
    pub(crate) end: End,
    pub(crate) within: Duration,
}

/// What the host's health check does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Check {
    Passes,
    Fails,
    /// Not even SIGKILL ends it.
    Hangs,
}

#[derive(Debug)]
pub(crate) struct Worker {
    /// An index into the rounds.
    pub(crate) round: usize,
    pub(crate) rank: usize,
    pub(crate) temper: Temper,
    pub(crate) signals: Vec<(Signal, Instant)>,
    pub(crate) ended: Option<(End, Instant)>,
    is_reaped: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Succeeded,
    Failed,
    /// It has failed for its host's hardware.
    Broke,
    /// It has failed for the loss of a peer.
    Complained,
    Saved,
    Signalled,
}

impl Launcher {
    pub(super) fn new(supervisor: Supervisor) -> Self {
        Self {
            supervisor,
            events: Vec::new(),
            workers: Vec::new(),
            temper: Temper::Obeys,
            defect: None,
            fails_at: None,
            check: Check::Passes,
            checks: 0,
            is_checking: false,
            is_output_stuck: false,
            said: Vec::new(),
            exit_code: None,
            watchdog: [None; 2],
            is_stopping: false,
            is_flushing: false,
            ranks: 0..0,
        }
    }

    pub(super) fn signal(&mut self, signal: Signal, except: &BTreeSet<usize>, now: Instant) {
        let live = self.workers.iter_mut().filter(|worker| worker.ended.is_none());
        for worker in live.filter(|worker| !except.contains(&worker.rank)) {
            if worker.signals.iter().all(|&(sent, _)| sent != signal) {
                worker.signals.push((signal, now));
            }
        }
    }

    /// Has each worker that nobody has signalled end so.
    pub(super) fn end_workers(
        &mut self,
        end: End,
        most: usize,
        now: Instant,
    ) -> Vec<(usize, usize)> {
        let running = self.workers.iter_mut().filter(|w| w.ended.is_none() && w.signals.is_empty());
        let ending = running.take(most).map(|worker| {
            worker.ended = Some((end, now));
            (worker.round, worker.rank)
        });
        ending.collect()
    }
}

impl Worker {
    /// After SIGKILL a process runs no more of its program, even if it cannot exit.
    pub(crate) fn is_running(&self) -> bool {
        self.ended.is_none() && self.signals.iter().all(|&(signal, _)| signal != SIGKILL)
    }

    fn react(&mut self, now: Instant) {
        let Some(&(_, since)) = self.signals.first().filter(|_| self.ended.is_none()) else {
            return;
        };
        let end = match self.temper {
            Temper::Unkillable => return,
            _ if !self.is_running() => End::Signalled,
            Temper::Obeys => End::Signalled,
            Temper::Saves(time) if now >= since + time => End::Saved,
            Temper::Saves(_) | Temper::Ignores => return,
        };
        self.ended = Some((end, now));
    }

    fn report(&self, start: Instant) -> ExitReport {
        let (exit, symptom) = match self.ended {
            Some((End::Succeeded, _)) => (Some(Exit(0)), Symptom::Own),
            Some((End::Failed, _)) => (Some(Exit(7 << 8)), Symptom::Own),
            Some((End::Broke, _)) => (Some(Exit(1 << 8)), Symptom::Hardware),
            Some((End::Complained, _)) => (Some(Exit(1 << 8)), Symptom::LostPeer),
            Some((End::Saved | End::Signalled, _)) | None => (None, Symptom::Own),
        };
        let left_at = exit.and(self.ended).map(|(_, at)| at - start);
        ExitReport { rank: self.rank, exit, left_at, symptom, has_come: true, ..Default::default() }
    }
}

impl Cluster {
    /// What goes on in a host whether or not its launcher does.
    pub(super) fn run_processes(&mut self, host: usize) {
        let (now, launcher) = (self.now, &mut self.hosts[host].launcher);
        for (index, signal) in [SIGTERM, SIGKILL].into_iter().enumerate() {
            if launcher.watchdog[index].take_if(|at| now >= *at).is_some()
                && self.flaw != Some(Flaw::NoWatchdog)
            {
                launcher.events.push(Event::WatchdogFired);
                launcher.signal(signal, &BTreeSet::new(), now);
            }
        }
        launcher.workers.iter_mut().for_each(|worker| worker.react(now));
        // A worker whose peer has failed may notice that before its launcher does.
        let has_lost_peer = |w: &Worker| !self.rounds[w.round].failed_ranks.is_empty();
        if launcher.workers.iter().any(has_lost_peer) && self.dice.one_in(8) {
            launcher.end_workers(End::Complained, 1, now);
        }
        let is_due = launcher.fails_at.take_if(|at| now >= *at).is_some();
        match (launcher.defect, &self.hosts[host].state) {
            (Some(defect), _) if is_due => self.fail_as(host, defect.end),
            (_, &State::Working(round, rank))
                if self.bad_rank == Some(rank) && self.rounds[round].failed_ranks.is_empty() =>
            {
                self.fail(host)
            }
            _ => {}
        }
    }

    pub(super) fn run_supervisor(&mut self, host: usize) {
        let launcher = &mut self.hosts[host].launcher;
        for worker in launcher.workers.iter_mut().filter(|worker| !worker.is_reaped) {
            if let Some((end, _)) = worker.ended {
                let how = match end {
                    End::Succeeded | End::Saved => WorkerEnd::Succeeded,
                    End::Complained => WorkerEnd::Complained,
                    End::Failed | End::Broke | End::Signalled => WorkerEnd::Failed,
                };
                launcher.events.push(Event::WorkerExited { rank: worker.rank, how });
                worker.is_reaped = true;
            }
        }
        if launcher.is_stopping && launcher.workers.iter().all(|worker| worker.is_reaped) {
            launcher.is_stopping = false;
            launcher.events.push(Event::ProcessesGone);
        }
        if launcher.is_checking && launcher.check != Check::Hangs && self.dice.one_in(4) {
            let result =
                if launcher.check == Check::Passes { Ok(()) } else { Err("has failed".into()) };
            launcher.is_checking = false;
            launcher.events.push(Event::HealthChecked(result));
        }
        if launcher.is_flushing && !launcher.is_output_stuck {
            launcher.events.push(Event::OutputWritten { is_complete: true });
        }
        for event in std::mem::take(&mut launcher.events) {
            trace(self.now, format_args!("host {host} has {event:?}"));
            self.hosts[host].launcher.supervisor.handle_input(event, self.now);
            self.obey_supervisor(host);
        }
        let supervisor = &mut self.hosts[host].launcher.supervisor;
        if supervisor.next_timeout().is_some_and(|at| self.now >= at) {
            supervisor.handle_timeout(self.now);
            let is_stuck = supervisor.next_timeout().is_some_and(|at| self.now >= at);
            self.hosts[host].overdue_timers =
                if is_stuck { self.hosts[host].overdue_timers + 1 } else { 0 };
            assert!(self.hosts[host].overdue_timers < 3, "the supervisor's timer is stuck");
        }
        self.obey_supervisor(host);
    }

    /// The node's machine has ended, as the job's task then does.
    pub(super) fn end_job(&mut self, host: usize, action: Option<NodeAction>) {
        trace(self.now, format_args!("host {host} ends with {action:?}"));
        self.transmit(host);
        self.clean_up_etcd(host);
        self.close_round(host);
        let end = match &action {
            None | Some(NodeAction::Over(Outcome::Succeeded)) => JobEnd::Succeeded,
            Some(NodeAction::Over(Outcome::Failed(ending))) => JobEnd::Failed(ending.clone()),
            Some(NodeAction::Over(Outcome::Stopped(by))) => JobEnd::Stopped(by.clone()),
            Some(other) => {
                JobEnd::Error(Fault::Error(Arc::new(std::io::Error::other(format!("{other:?}")))))
            }
        };
        self.check_outcome(host, action.as_ref());
        self.hosts[host].launcher.events.push(Event::JobOver(end));
        self.hosts[host].state = action.map_or(State::Dead, State::Exited);
    }

    fn obey_supervisor(&mut self, host: usize) {
        while let Some(action) = self.hosts[host].launcher.supervisor.poll_output() {
            trace(self.now, format_args!("host {host} does {action:?}"));
            self.obey(host, action);
        }
    }

    fn obey(&mut self, id: usize, action: Action) {
        let (now, host) = (self.now, &mut self.hosts[id]);
        let (is_in_job, node, launcher) = (host.is_alive(), &mut host.node, &mut host.launcher);
        match action {
            Action::StartStandbys(_) => {}
            Action::Join | Action::Post(_) | Action::Forward(_) | Action::Suspend => {}
            Action::Propose(ending) => node.propose(ending),
            Action::Lapse => node.lapse(now),
            Action::Ready => {
                assert_eq!(host.launcher.watchdog, [None; 2], "it would end the next round");
                node.ready(now);
                if let State::Stopping = host.state {
                    host.state = State::Waiting;
                }
            }
            Action::StayOut(why) => node.stay_out(why, now),
            Action::OfferGrowth => node.offer_growth(now),
            Action::CheckHealth => {
                assert!(!launcher.is_checking, "host {id} runs two health checks at once");
                (launcher.is_checking, launcher.checks) = (true, launcher.checks + 1);
            }
            Action::KillHealthCheck | Action::SaveStacks(..) => {}
            Action::AwaitDumps => launcher.events.push(Event::DumpsWritten),
            Action::Leave => host.leaves_by = is_in_job.then(|| now + GRACE / 2),

            Action::OpenRelay => self.send_up(id, Upward::OpenRelay),
            Action::Send(message) => self.send_up(id, Upward::Relay(message)),
            Action::ReadStoreStatus => {
                let status = Store::new(Config::default(), now).empty_status(now);
                launcher.events.push(Event::StoreStatus(Box::new(status)));
            }
            Action::FindDeparted => {
                let departed = launcher.workers.iter().filter(|_| self.dice.one_in(4));
                launcher.events.push(Event::Departed(departed.map(|worker| worker.rank).collect()));
            }
            Action::CollectReports { .. } => {
                let reports = launcher.workers.iter().map(|worker| worker.report(self.start));
                launcher.events.push(Event::Reports(reports.collect()));
            }
            Action::CloseRound => launcher.is_stopping = false,

            Action::Prepare(placement) => {
                let are_gone = launcher.workers.drain(..).all(|worker| worker.ended.is_some());
                assert!(are_gone, "host {id} begins a round on top of a worker of its last");
                launcher.ranks = placement.ranks();
                let delay = |defect: Defect| defect.within.mul_f64(self.dice.0.f64());
                launcher.fails_at = launcher.defect.map(delay).map(|delay| now + 4 * TICK + delay);
                launcher.events.push(Event::Prepared);
            }
            Action::StartWorker { rank, not_after } => {
                assert!(now < not_after && launcher.watchdog[1] > Some(not_after), "no lease");
                let (round, temper) = (host.round.unwrap().0, launcher.temper);
                let (signals, ended) = (Vec::new(), None);
                launcher.workers.push(Worker {
                    round,
                    rank,
                    temper,
                    signals,
                    ended,
                    is_reaped: false,
                });
                launcher.events.push(Event::WorkerStarted);
                if let (State::Joining(index, node), true) =
                    (&host.state, rank + 1 == launcher.ranks.end)
                {
                    host.state = State::Working(*index, *node);
                }
                self.check_start(id, round, rank);
            }
            Action::DisarmWatchdog => launcher.watchdog = [None; 2],
            Action::ArmWatchdog { stop_at, kill_at } => {
                launcher.watchdog = [stop_at, Some(kill_at)]
            }
            Action::Stop { signal, except } => {
                launcher.signal(signal, &except, now);
                launcher.is_stopping = true;
            }

            Action::Say(notice) => {
                launcher.said.push(notice.to_string());
                if let Notice::Verdict(verdict, Sequel::Restart(..) | Sequel::FreeRestart) = notice
                {
                    self.check_verdict(id, &verdict);
                }
            }
            Action::SaveVerdict { verdict, placement, replaces } => {
                let key = (placement.round.id.run, placement.round.id.number);
                if replaces || !self.saved.contains_key(&key) {
                    self.saved.insert(key, verdict.summary());
                }
            }
            Action::Publish(event, round) => {
                self.published.push(event.to_json(
                    "job",
                    round.as_deref(),
                    &process(id),
                    UNIX_EPOCH,
                ));
            }
            Action::WriteErrorFile(_) => {}
            Action::FlushOutput => launcher.is_flushing = true,
            Action::AbandonOutput => launcher.said.push("output is lost".into()),
            Action::Exit(code) => {
                launcher.exit_code = Some(code);
                self.check_exit(id, code);
                self.kill(id);
            }
        }
    }
}
