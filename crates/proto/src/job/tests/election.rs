//! What a node concludes from etcd's answers.

use super::*;
use crate::job::election::{Leader, Request, Stored, View};

fn view(round: Option<RoundInfo>) -> View {
    let stored = |round| {
        let record = Record { round, members: Vec::new(), progress: Progress::Begun };
        Stored { record, revision: 3, lease: 4 }
    };
    let leader = Leader { term: 1, lease: 2, address: String::new(), is_own: false };
    View { leader: Some(leader), record: round.map(stored) }
}

/// Answers the next read, and gives the request that follows.
fn read(election: &mut Election, node: &mut Node, view: &View, now: Instant) -> Option<Request> {
    assert_eq!(election.poll_request(node, now), Some(Request::Read));
    election.handle_response(view, false, node, now);
    election.poll_request(node, now)
}

/// A node that has found another's coordinator.
fn follower(now: Instant) -> (Election, Node) {
    let (mut election, (mut node, _)) = (Election::new(true, SILENCE, now), node("job", now));
    node.disconnected(false, now);
    assert_eq!(read(&mut election, &mut node, &view(None), now), None);
    let pause = election.next_timeout(&node).unwrap() - now;
    assert_eq!(pause, Duration::from_millis(200));
    (election, node)
}

#[test]
fn a_node_joins_only_the_round_that_etcd_has() {
    let rival = RoundInfo { id: RoundId { lead: 9, ..round().id }, ..round() };
    for (recorded, joins) in [(round(), true), (rival, false)] {
        let now = Instant::now();
        let (mut election, mut node) = follower(now);
        node.connected([127, 0, 0, 1].into(), now);
        node.handle_input(JobNotice::Assigned(round(), 1), now).unwrap();
        assert_eq!(election.poll_output(&mut node, now), None);
        read(&mut election, &mut node, &view(Some(recorded)), now);
        let action = election.poll_output(&mut node, now);
        assert_eq!(action, joins.then(|| NodeAction::Join(round(), 1)));
    }
}

#[test]
fn a_leader_is_deposed_only_if_its_port_refuses_after_it_has_worked() {
    for (has_worked, is_refused) in [(true, true), (true, false), (false, true)] {
        let now = Instant::now();
        let (mut election, mut node) = follower(now);
        if has_worked {
            election.connection_lost(true, &mut node, now);
            read(&mut election, &mut node, &view(None), now + SECOND);
        }
        election.dial_failed(is_refused, &mut node, now + SECOND);
        let revocation = (has_worked && is_refused).then_some(Request::Revoke(2));
        assert_eq!(election.cleanup(&view(None), &node), revocation);
        assert_eq!(read(&mut election, &mut node, &view(None), now + 2 * SECOND), revocation);
    }
}

#[test]
fn a_node_whose_run_has_no_record_follows_nobody_and_gives_up_after_the_silence_time() {
    let start = Instant::now();
    let (mut election, mut node) = (Election::new(true, SILENCE, start), member(start));
    node.round_broke(RoundBreak::Told(Ending::Grown), start);
    node.ready(start);
    node.disconnected(false, start);
    let ended = election.cleanup(&view(Some(round())), &node);
    let Some(Request::Write(write)) = ended else { panic!("{ended:?}") };
    assert_eq!((write.record.progress, write.lease), (Progress::Ended(1, Ending::Grown), Some(4)));

    for (time, outcome) in [(0, None), (99, None), (100, Some(&Outcome::Forgotten))] {
        read(&mut election, &mut node, &view(None), start + time * SECOND);
        assert_eq!((election.leader(), node.job_outcome()), (None, outcome));
    }
}

#[test]
fn a_member_that_has_missed_its_assignment_vouches_that_the_round_has_not_formed() {
    let (now, mut view) = (Instant::now(), view(Some(round())));
    view.record.iter_mut().for_each(|stored| stored.record.members = vec![0, 1]);
    let (mut election, mut node) = follower(now);
    read(&mut election, &mut node, &view, now + SECOND);
    let ending = Ending::NotFormed(Obstacle::CoordinatorLost);
    assert_eq!(*node.standing(), Standing::Back(round(), 1, ending));
}
