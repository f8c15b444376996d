//! One supervisor, stepped by hand through what the simulator does not vary: signals, faults of its
//! own node, and a lead that does not answer.

use std::time::{Duration, Instant};

use musterpoint_proto::job::Lease;
use musterpoint_proto::job::message::{Ending, RoundId, RoundInfo};
use musterpoint_proto::wire::{Departure, Process};
use nix::sys::signal::Signal::{self, SIGINT, SIGTERM, SIGUSR1};

use super::*;
use crate::diagnosis::evidence::{Exit, ExitReport};
use crate::message::{Message, ToNodes, Trouble};
use crate::placement::NodeRun;

const SILENCE: Duration = Duration::from_secs(1000);
const FINISH_TIMEOUT: Duration = Duration::from_secs(77);
const WRITTEN: Event = Event::OutputWritten { is_complete: true };

/// One of two nodes with two workers each, in a job with one restart.
struct Steps {
    supervisor: Supervisor,
    now: Instant,
    said: String,
}

impl Steps {
    fn waiting() -> Self {
        let supervisor = Supervisor::new(
            Settings {
                hello: Hello { process: process(), workers: 2, role: String::new() },
                grace: None,
                stall_after: SILENCE,
                policy: Policy::default(),
                finish_timeout: FINISH_TIMEOUT,
                is_distributed: true,
                is_named: true,
                awaits_leftovers: false,
                has_standbys: false,
            },
            Instant::now(),
        );
        let mut steps = Self { supervisor, now: Instant::now(), said: String::new() };
        assert_eq!(steps.actions(), "Join");
        steps
    }

    fn greeting(node: usize, restarts: u32) -> Self {
        let mut steps = Self::waiting();
        steps.expect(Event::RoundFormed(round(restarts), node), "OpenRelay");
        steps.expect(Event::LeaseRenewed(Lease::starting(steps.now, SILENCE)), "ArmWatchdog");
        steps
    }

    /// Node 1, which has started rank 2 but not yet rank 3.
    fn starting(restarts: u32) -> Self {
        let mut steps = Self::greeting(1, restarts);
        steps.expect(Event::RelayOpened, "Send");
        steps.expect(layout(2), "Say, Prepare");
        steps.expect(Event::Prepared, "StartWorker");
        steps
    }

    fn working(restarts: u32) -> Self {
        let mut steps = Self::starting(restarts);
        steps.expect(Event::WorkerStarted, "StartWorker");
        steps.expect(Event::WorkerStarted, "");
        steps
    }

    #[track_caller]
    fn expect(&mut self, event: Event, actions: &str) {
        self.supervisor.handle_input(event, self.now);
        assert_eq!(self.actions(), actions);
    }

    /// Nothing happens for `time`, and then `actions` do.
    #[track_caller]
    fn expect_after(&mut self, time: Duration, actions: &str) {
        assert_eq!(self.supervisor.next_timeout(), Some(self.now + time));
        if let Some(almost) = time.checked_sub(Duration::from_nanos(1)) {
            self.supervisor.handle_timeout(self.now + almost);
            assert_eq!(self.actions(), "");
        }
        self.now += time;
        self.supervisor.handle_timeout(self.now);
        assert_eq!(self.actions(), actions);
    }

    #[track_caller]
    fn has_said(&self, text: &str) {
        assert!(self.said.contains(text), "{}", self.said);
    }

    fn actions(&mut self) -> String {
        let names =
            std::iter::from_fn(|| self.supervisor.poll_output()).map(|action| match action {
                Action::Stop { signal, except } if except.is_empty() => signal.to_string(),
                Action::Stop { signal, except } => format!("{signal} but {except:?}"),
                Action::Exit(code) => format!("Exit {code}"),
                Action::SaveVerdict { replaces: false, .. } => "OfferVerdict".into(),
                Action::Say(notice) => {
                    self.said += &notice.to_string();
                    "Say".into()
                }
                other => {
                    format!("{other:?}").chars().take_while(char::is_ascii_alphabetic).collect()
                }
            });
        Vec::from_iter(names).join(", ")
    }
}

fn process() -> Process {
    Process { host: "host".into(), pid: 1 }
}

fn round(restarts: u32) -> RoundInfo {
    RoundInfo {
        id: RoundId { run: 0, number: 0, lead: 0 },
        lead: process(),
        size: 2,
        restarts,
        max_restarts: 1,
        silence: SILENCE,
        address: String::new(),
        free_port: 0,
        command: None,
        is_loopback: true,
        faults: Default::default(),
    }
}

fn from_lead(message: ToNodes) -> Event {
    Event::Message(Message::ToNodes(message))
}

fn layout(workers: u16) -> Event {
    from_lead(ToNodes::Layout(vec![NodeRun { nodes: 2, workers, role: 0 }]))
}

fn stop(signal: Signal) -> Event {
    Event::Signal(Request::Stop(signal))
}

fn exited(rank: usize, has_succeeded: bool) -> Event {
    Event::WorkerExited {
        rank,
        how: if has_succeeded { WorkerEnd::Succeeded } else { WorkerEnd::Failed },
    }
}

fn lost(how: Departure) -> Ending {
    Ending::Lost { rank: 0, process: process(), how }
}

fn usage() -> Fault {
    Fault::Usage(Arc::new(std::io::Error::other("a wrong setting")))
}

#[test]
fn a_spare_that_was_never_used_succeeds_only_in_a_named_job() {
    for (is_named, was_member, code) in [(true, false, 0), (false, true, 0), (false, false, 1)] {
        let mut steps = Steps::waiting();
        steps.supervisor.context.settings.is_named = is_named;
        steps.supervisor.last_round = was_member.then(|| round(0));
        let actions = if code == 0 { "FlushOutput" } else { "Say, FlushOutput" };
        steps.expect(Event::JobOver(JobEnd::Succeeded), actions);
        steps.expect(WRITTEN, &format!("Exit {code}"));
    }
}

#[test]
fn standbys_start_a_while_after_the_workers_if_another_round_can_follow() {
    for (restarts, is_distributed, follows) in
        [(0, false, true), (1, true, true), (1, false, false)]
    {
        let mut steps = Steps::starting(restarts);
        let settings = &mut steps.supervisor.context.settings;
        (settings.has_standbys, settings.is_distributed) = (true, is_distributed);
        steps.expect(Event::WorkerStarted, "StartWorker");
        steps.expect(Event::WorkerStarted, "");
        match follows {
            true => steps.expect_after(STANDBY_DELAY, "StartStandbys"),
            false => assert!(steps.supervisor.next_timeout() > Some(steps.now + STANDBY_DELAY)),
        }
    }
}

#[test]
fn other_signals_stop_nothing() {
    let mut steps = Steps::working(0);
    steps.expect(Event::Signal(Request::Forward(SIGUSR1)), "Forward");
    steps.expect(Event::Signal(Request::Suspend), "Suspend");
}

#[test]
fn a_signal_gives_the_long_grace_once_and_only_a_second_ctrl_c_cuts_it_short() {
    let mut steps = Steps::starting(0);
    steps.expect(stop(SIGINT), "Propose, SIGINT, ArmWatchdog");
    steps.expect(Event::WorkerStarted, "");
    steps.now += SHORT_GRACE;
    steps.expect(stop(SIGTERM), "SIGTERM");
    steps.expect_after(LONG_GRACE - SHORT_GRACE, "Say, SIGKILL");
    steps.has_said("killed rank 2, which had not stopped after 30.0s");

    let mut steps = Steps::working(0);
    steps.expect(stop(SIGTERM), "Propose, SIGTERM, ArmWatchdog");
    steps.expect(stop(SIGINT), "Say, SIGKILL");
    steps.expect(Event::ProcessesGone, "DisarmWatchdog, CloseRound, Leave");
    steps.expect_after(MIN_WAIT, "FlushOutput");
    steps.expect_after(MIN_WAIT, "AbandonOutput, Exit 143");
}

#[test]
fn a_signal_bounds_the_waits_for_the_job_and_for_the_output() {
    let mut steps = Steps::waiting();
    steps.expect(stop(SIGTERM), "Leave");
    assert_eq!(steps.supervisor.next_timeout(), None);
    steps.expect(stop(SIGTERM), "");
    steps.expect_after(Duration::ZERO, "FlushOutput");
    steps.expect_after(MIN_WAIT, "AbandonOutput, Exit 143");

    let mut steps = Steps::waiting();
    steps.expect(Event::JobOver(JobEnd::Succeeded), "FlushOutput");
    assert_eq!(steps.supervisor.next_timeout(), None);
    steps.expect(stop(SIGINT), "");
    steps.expect_after(LONG_GRACE, "AbandonOutput, Exit 130");

    // Whoever has stopped the job needs no reason for its end.
    let mut steps = Steps::waiting();
    steps.expect(stop(SIGTERM), "Leave");
    steps.expect(Event::JobOver(JobEnd::Error(usage())), "FlushOutput");
}

#[test]
fn a_success_with_output_lost_exits_with_1() {
    for (is_complete, exit) in [(true, "Exit 0"), (false, "Exit 1")] {
        let mut steps = Steps::working(0);
        steps.expect(exited(2, true), "");
        steps.expect(exited(3, true), "Send, Propose, SIGTERM, ArmWatchdog");
        steps.expect(Event::ProcessesGone, "DisarmWatchdog");
        steps.expect(Event::LeaseRenewed(Lease::starting(steps.now, SILENCE)), "");
        steps.expect(Event::RoundEnded(Ending::Finished), "CloseRound, Ready");
        steps.expect(Event::JobOver(JobEnd::Succeeded), "FlushOutput");
        steps.expect(Event::OutputWritten { is_complete }, exit);
    }
}

#[test]
fn a_node_that_has_finished_leaves_at_its_timeout() {
    let mut steps = Steps::working(0);
    steps.expect(exited(2, true), "");
    steps.expect(exited(3, true), "Send, Propose, SIGTERM, ArmWatchdog");
    steps.expect(Event::ProcessesGone, "DisarmWatchdog");
    steps.expect_after(FINISH_TIMEOUT, "CloseRound, Leave");
    steps.expect(Event::JobOver(JobEnd::Succeeded), "Say, FlushOutput");
    steps.expect(WRITTEN, "Exit 1");
    steps.has_said("the other nodes have not finished within 1m 17s");
}

#[test]
fn the_grace_is_long_only_if_nothing_has_failed() {
    for (ending, grace, report) in [
        (Ending::Grown, LONG_GRACE, "Say"),
        (lost(Departure::Left), LONG_GRACE, "Say, SaveVerdict"),
        (lost(Departure::Disconnected), SHORT_GRACE, "Say, SaveVerdict"),
        (lost(Departure::Silent), SHORT_GRACE, "Say"),
    ] {
        let (is_silence, is_failure) = (ending.is_silence(), ending.is_failure());
        let mut steps = Steps::working(0);
        steps.expect(Event::RoundEnded(ending), "SIGTERM, ArmWatchdog");
        steps.expect(Event::Broken(usage()), "");
        steps.expect_after(grace, "Say, SIGKILL");
        steps.expect(Event::ProcessesGone, &format!("DisarmWatchdog, {report}, CloseRound, Ready"));
        assert_eq!(steps.said.ends_with("; restart 1 of 1"), is_failure);
        let next = if is_silence { "OfferVerdict, OpenRelay" } else { "OpenRelay" };
        steps.expect(Event::RoundFormed(round(1), 1), next);
    }
}

#[test]
fn the_jobs_end_stops_a_round_that_has_not_heard_of_it() {
    let mut steps = Steps::working(1);
    let failed = JobEnd::Failed(lost(Departure::Disconnected));
    steps.expect(Event::JobOver(failed), "SIGTERM, ArmWatchdog");
    let report = "DisarmWatchdog, SaveVerdict, CloseRound, WriteErrorFile, Say, FlushOutput";
    steps.expect(Event::ProcessesGone, report);
    steps.has_said("which had ranks 0-1");

    let mut steps = Steps::working(1);
    steps.expect(Event::RoundEnded(lost(Departure::Disconnected)), "SIGTERM, ArmWatchdog");
    steps.expect(Event::ProcessesGone, "DisarmWatchdog, SaveVerdict, CloseRound, Ready");

    let mut steps = Steps::working(0);
    steps.expect(Event::JobOver(JobEnd::Error(usage())), "SIGTERM, ArmWatchdog");
    steps.expect(Event::ProcessesGone, "DisarmWatchdog, CloseRound, Say, FlushOutput");
    steps.expect(WRITTEN, "Exit 2");
}

#[test]
fn a_worker_that_cannot_start_takes_its_node_out_of_the_job() {
    let mut steps = Steps::starting(0);
    steps.expect(Event::Broken(usage()), "Propose, SIGTERM, ArmWatchdog");
    steps.expect(Event::ProcessesGone, "DisarmWatchdog");
    steps.expect(Event::RoundEnded(Ending::Broken("x".into())), "CloseRound, Leave");

    // With no restart left it stays for the outcome, which it may have to report.
    let mut steps = Steps::starting(1);
    steps.expect(Event::Broken(usage()), "Propose, SIGTERM, ArmWatchdog");
    steps.expect(Event::ProcessesGone, "DisarmWatchdog");
    steps.expect(Event::RoundEnded(Ending::Broken("x".into())), "CloseRound, Ready");
    steps.expect(Event::JobOver(JobEnd::Failed(Ending::Broken("x".into()))), "Say, FlushOutput");
    steps.expect(WRITTEN, "Exit 2");
}

#[test]
fn a_round_whose_lead_gives_no_ranks_that_fit_is_failed() {
    let mut steps = Steps::greeting(1, 0);
    steps.expect(from_lead(ToNodes::AskHello), "Send");
    steps.expect(layout(3), "");
    steps.expect(from_lead(ToNodes::Trouble(Trouble::OpenFileLimit(1))), "");
    steps.expect(from_lead(ToNodes::Stalled(String::new())), "Say");
    steps.expect(from_lead(ToNodes::Hung(Quiet::default(), String::new())), "Say");
    let time = 2 * crate::diagnosis::lead::HELLO_TIMEOUT;
    steps.expect_after(time, "Propose, SIGTERM, ArmWatchdog");
    steps.expect(layout(2), "");

    Steps::greeting(1, 0).expect(Event::RelayFailed(usage()), "Propose, SIGTERM, ArmWatchdog");
}

#[test]
fn only_the_node_that_the_lead_names_fails_the_round_with_its_verdict() {
    let mut steps = Steps::working(0);
    for (node, actions) in [(0, ""), (1, "Propose, SIGTERM, ArmWatchdog")] {
        let verdict = Box::new(Verdict::of_ending(&Ending::Grown, None));
        steps.expect(from_lead(ToNodes::Verdict { node, verdict }), actions);
    }
}

#[test]
fn the_lead_leaves_for_a_lack_of_descriptors_and_only_fails_the_round_for_a_missing_hello() {
    for (trouble, then) in [
        (Trouble::OpenFileLimit(1), "CloseRound, Leave"),
        (Trouble::NoHello([1].into_iter().collect()), "Say, CloseRound, Ready"),
    ] {
        let mut steps = Steps::greeting(0, 0);
        steps.expect(from_lead(ToNodes::Trouble(trouble)), "Propose, SIGTERM, ArmWatchdog");
        steps.expect(from_lead(ToNodes::Trouble(Trouble::OpenFileLimit(1))), "");
        steps.expect(Event::RelayOpened, "");
        steps.expect(Event::ProcessesGone, "DisarmWatchdog");
        steps.expect(Event::RoundEnded(Ending::Broken("x".into())), then);
    }
}

#[test]
fn a_worker_that_has_left_the_store_gets_the_grace_to_exit_before_its_signal() {
    for exits_by_itself in [true, false] {
        let mut steps = Steps::working(0);
        steps.expect(
            from_lead(ToNodes::AskReports { suspect: None, awaits_dumps: false }),
            "FindDeparted",
        );
        steps.expect(Event::Departed([3].into()), "SIGTERM but {3}, ArmWatchdog");
        if exits_by_itself {
            steps.expect(exited(2, false), "");
            steps.expect(exited(3, false), "SIGTERM");
        } else {
            steps.expect_after(SHORT_GRACE, "Say, SIGKILL but {3}, SIGTERM");
            steps.has_said("killed rank 2,");
            steps.expect_after(SHORT_GRACE, "Say, SIGKILL");
        }
        steps.expect(Event::ProcessesGone, "DisarmWatchdog, CollectReports");
        steps.expect(Event::Reports(vec![ExitReport::default()]), "Send, Send");
    }
}

#[test]
fn a_node_fails_the_round_by_itself_if_the_lead_gives_no_verdict() {
    let mut steps = Steps::starting(0);
    // The other worker is started first, or it would look like a missing one.
    steps.expect(exited(2, false), "Send");
    steps.expect(Event::WorkerStarted, "StartWorker");
    steps.expect(Event::WorkerStarted, "FindDeparted");
    steps.expect_after(Duration::from_millis(500), "SIGTERM, ArmWatchdog");
    steps.expect(Event::ProcessesGone, "DisarmWatchdog, CollectReports");
    let report = ExitReport { rank: 2, exit: Some(Exit(7 << 8)), ..Default::default() };
    steps.expect(Event::Reports(vec![report]), "");

    let deadline = steps.supervisor.next_timeout().unwrap();
    assert_eq!(deadline - steps.now, 2 * SHORT_GRACE + 3 * KILL_TIMEOUT);
    steps.supervisor.handle_timeout(deadline);
    let Some(Action::Propose(ending)) = steps.supervisor.poll_output() else { panic!() };
    let verdict = Verdict::of_ending(&ending, None);
    assert_eq!((verdict.rank(), verdict.is_certain(), verdict.exit_code()), (Some(2), false, 7));
    assert!(verdict.to_string().contains("node 0"), "{verdict}");
}

#[test]
fn workers_are_stopped_and_killed_within_the_lease() {
    let (mut steps, percent) = (Steps::working(0), SILENCE / 100);
    steps.supervisor.context.settings.grace = Some(SILENCE);
    steps.expect_after(93 * percent, "Lapse, Say, SIGTERM, ArmWatchdog");
    steps.expect_after(6 * percent, "Say, SIGKILL");
    steps.has_said("the grace ends with the lease");
    steps.expect_after(KILL_TIMEOUT, "Say");
    steps.expect(Event::RoundEnded(lost(Departure::Silent)), "StayOut, Say");
    steps.expect(Event::ProcessesGone, "Say, DisarmWatchdog, CloseRound, Ready");
}

#[test]
fn an_exit_that_follows_the_watchdogs_signal_is_no_success() {
    let mut steps = Steps::working(0);
    steps.expect(exited(2, true), "");
    steps.expect(Event::WatchdogFired, "Lapse, Say, SIGTERM, ArmWatchdog");
    steps.expect(exited(3, true), "");
}

#[test]
fn a_launcher_that_thaws_does_not_claim_the_watchdogs_kill() {
    let mut steps = Steps::working(0);
    steps.now += SILENCE;
    steps.expect(Event::WatchdogFired, "Lapse, Say, SIGTERM, ArmWatchdog, SIGKILL");
}
