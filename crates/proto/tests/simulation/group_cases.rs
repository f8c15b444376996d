//! Single histories of a group that chance would rarely find.

use std::time::Duration;

use musterpoint_proto::group::member::MemberEvent;
use musterpoint_proto::group::message::*;
use musterpoint_proto::job::message::{Ending, RoundCall, RoundNotice};
use musterpoint_proto::server::{Budget, StatusScan};
use musterpoint_proto::wire::Fields;

use crate::members::{Driver, join_message};
use crate::network::Speaks::Native;
use crate::network::{ALL, Network, bounded, network};
use musterpoint_proto::wire::{Departure, GRACE, Process, decode, encode};

const SECOND: Duration = Duration::from_secs(1);

/// The work of a timeout in which every second rank of `size` asks who is missing, and gives up.
fn mass_timeout(size: usize) -> usize {
    let mut network = network(1 << 30);
    let mut call = |peer: Option<usize>, call: GroupCall<'_>| {
        let peer = peer.unwrap_or_else(|| network.connect(Native));
        network.send(peer, &call.to_request());
        network.drain(peer);
        (peer, std::mem::take(&mut network.peers[peer].received))
    };
    let ranks = (0..size).step_by(2);
    let peers: Vec<_> = ranks
        .map(|rank| call(None, GroupCall::Join(join_message(size, Some(rank), b""))).0)
        .collect();
    for message in [GroupCall::AskAttendance, GroupCall::GiveUp] {
        peers
            .iter()
            .for_each(|&peer| assert!(call(Some(peer), message.clone()).1.len() > size / 2));
    }
    network.total_work
}

#[test]
fn a_mass_timeout_takes_linear_work() {
    let [small, large] = [400, 4000].map(mass_timeout);
    assert!(large < 11 * small, "{small} and {large}");
}

#[test]
fn a_timeout_never_names_a_member_that_has_arrived() {
    let (mut network, size) = (network(1 << 30), 400);
    let deadline = network.now + SECOND;
    let join = |network: &mut Network, rank| {
        let mut driver = Driver::join(network, join_message(size, Some(rank), b""), true, deadline);
        driver.poll(network);
        network.drain(driver.peer);
        driver
    };
    let mut drivers: Vec<_> = (0..size).step_by(2).map(|rank| join(&mut network, rank)).collect();
    let mut fire = |network: &mut Network, index: usize, at| {
        network.advance_to(at);
        drivers[index].member.handle_timeout(at);
        drivers[index].poll(network);
        network.drain(drivers[index].peer);
        match drivers[index].poll(network) {
            Some(MemberEvent::Progress(attendance)) => (false, attendance.missing().len()),
            Some(MemberEvent::Failed(Failure::TimedOut(attendance))) => {
                (true, attendance.missing().len())
            }
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(fire(&mut network, 0, deadline - SECOND / 2), (false, 200));
    join(&mut network, 1);
    assert_eq!(fire(&mut network, 1, deadline - SECOND / 20), (false, 199));
    join(&mut network, 3);
    assert_eq!(fire(&mut network, 2, deadline - SECOND / 40), (false, 199), "progress may lag");
    assert_eq!(fire(&mut network, 3, deadline), (true, 198));
}

fn formed_pair(network: &mut Network) -> [Driver; 2] {
    let deadline = network.now + SECOND;
    let mut pair =
        [0, 1].map(|rank| Driver::join(network, join_message(2, Some(rank), b""), false, deadline));
    assert!(matches!(
        exchange(network, &mut pair),
        [Some(MemberEvent::Completed(_)), Some(MemberEvent::Completed(_))]
    ));
    pair
}

/// The first event of each member, if one comes.
fn exchange(network: &mut Network, pair: &mut [Driver; 2]) -> [Option<MemberEvent>; 2] {
    let mut events = [None, None];
    bounded(|| {
        network.settle();
        for (event, driver) in events.iter_mut().zip(pair.iter_mut()) {
            *event = event.take().or_else(|| driver.poll(network));
        }
        !network.is_idle()
    });
    events
}

#[test]
fn a_large_contribution_waits_for_the_store_to_read_each_part() {
    let mut network = network(1 << 30);
    let (mut pair, deadline) = (formed_pair(&mut network), network.now + SECOND);
    pair[0]
        .member
        .contribute(Collective::AllGather, &vec![7; 1 << 20], deadline, network.now)
        .unwrap();
    for _ in 0..3 {
        pair[0].poll(&mut network);
        assert!((32 << 10..60 << 10).contains(&network.peers[0].sent.len()));
        network.step(0, ALL, Budget::FULL);
        network.drain(0);
    }
    assert!(network.totals().memory_bytes > 3 * (32 << 10));
    pair[0].member.handle_timeout(deadline);
    for event in exchange(&mut network, &mut pair) {
        assert!(matches!(event, Some(MemberEvent::Failed(Failure::TimedOut(_)))), "{event:?}");
    }
    assert!(network.totals().memory_bytes < 1000);
}

#[test]
fn a_contribution_over_a_limit_fails_the_group_or_is_not_sent() {
    for len in [40_000, 200_000] {
        let mut network = network(30_000);
        let (mut pair, now) = (formed_pair(&mut network), network.now);
        assert!(
            pair[0]
                .member
                .contribute(Collective::AllGather, &vec![0; (64 << 20) + 1], now, now)
                .is_err()
        );
        pair[0].member.contribute(Collective::AllGather, &vec![7; len], now + SECOND, now).unwrap();
        assert_eq!(
            exchange(&mut network, &mut pair),
            [(); 2].map(|()| Some(MemberEvent::Failed(Failure::TooMuchData)))
        );
    }
}

#[test]
fn a_member_learns_whether_a_collective_was_still_open() {
    let mut network = network(1 << 30);
    let (mut pair, now) = (formed_pair(&mut network), network.now);
    pair[0].member.contribute(Collective::Mesh, b"", now + SECOND, now).unwrap();
    pair[0].member.ask_if_open();
    assert_eq!(exchange(&mut network, &mut pair), [Some(MemberEvent::StillOpen), None]);

    pair[1].member.contribute(Collective::Mesh, &[7; 9000], now + SECOND, now).unwrap();
    pair[1].poll(&mut network);
    network.settle();
    pair[0].member.ask_if_open();
    assert!(matches!(exchange(&mut network, &mut pair)[0], Some(MemberEvent::Completed(_))));
    assert_eq!(exchange(&mut network, &mut pair), [None, None]);
}

#[test]
fn a_store_that_says_nothing_is_given_up_after_the_grace() {
    let mut network = network(1 << 30);
    let deadline = network.now + SECOND;
    let Driver { mut member, .. } =
        Driver::join(&mut network, join_message(2, None, b""), false, deadline);
    member.handle_timeout(deadline - SECOND / 2);
    assert_eq!(member.next_timeout(), Some(deadline));
    // As after a pause of the process.
    let late = deadline + 9 * SECOND;
    member.handle_timeout(late);
    assert_eq!((member.poll_output(), member.next_timeout()), (None, Some(late + GRACE)));
    member.handle_timeout(late + GRACE);
    assert_eq!((member.poll_output(), member.next_timeout()), (Some(MemberEvent::NoAnswer), None));
}

/// Sends `call` on a connection with no state machine behind it, and gives the events that follow.
fn call(network: &mut Network, peer: usize, call: GroupCall<'_>) -> Vec<GroupNotice> {
    let received = network.ask(peer, &call.to_request());
    Fields(&received).map_while(|field| decode(field).ok()).collect()
}

fn enter(network: &mut Network, join: Join<'_>) -> (usize, Vec<GroupNotice>) {
    let peer = network.connect(Native);
    (peer, call(network, peer, GroupCall::Join(join)))
}

#[test]
fn each_limit_on_a_call_is_exact() {
    for excess in [0, 1] {
        let (text, card) = ("x".repeat(1024 + excess), vec![0; (64 << 10) + excess]);
        let (good, process) = (join_message(2, None, b""), Process { host: text.clone(), pid: 1 });
        for message in [
            GroupCall::Join(Join { size: 1 - excess, ..good.clone() }),
            GroupCall::Join(Join { size: (1 << 20) + excess, ..good.clone() }),
            GroupCall::Join(Join { rank: Some(1 + excess), ..good.clone() }),
            GroupCall::Join(Join { group: &text, ..good.clone() }),
            GroupCall::Join(Join { process, ..good.clone() }),
            GroupCall::Join(Join { card: &card, ..good.clone() }),
            GroupCall::Abort(&text),
        ] {
            let mut network = network(1 << 30);
            let peer = network.connect(Native);
            call(&mut network, peer, message);
            assert_eq!(network.peers[peer].close_reason.is_some(), excess == 1);
        }
    }
}

#[test]
fn a_call_out_of_turn_closes_its_connection() {
    let arrive = GroupCall::Contribute(Collective::Barrier, b"");
    let join = GroupCall::Join(join_message(2, None, b""));
    for (members, calls) in [
        (1, vec![join]),
        (1, vec![arrive.clone()]),
        (2, vec![GroupCall::More]),
        (2, vec![arrive.clone(), arrive]),
    ] {
        let mut network = network(1 << 30);
        (0..members).for_each(|_| _ = enter(&mut network, join_message(2, None, b"")));
        for message in calls {
            assert_eq!(network.peers[0].close_reason, None);
            call(&mut network, 0, message);
        }
        assert!(network.peers[0].close_reason.is_some());
        assert_eq!(network.totals().groups, 0);
    }
}

#[test]
fn a_member_that_does_not_fit_is_told_why() {
    let mut network = network(20_000);
    let by = join_message(2, None, b"").process;
    let taken = Failure::DuplicateRank { rank: 0, by };
    let misfits = [
        (join_message(3, None, b""), Failure::WrongSize { claimed: 3, size: 2 }),
        (join_message(2, Some(0), b""), taken),
        (join_message(2, None, &[0; 20_000]), Failure::TooMuchData),
    ];
    // While the group forms, and once it has formed.
    for rank in [Some(0), None] {
        enter(&mut network, join_message(2, rank, b""));
        for (join, failure) in misfits.clone() {
            assert_eq!(enter(&mut network, join).1, [GroupNotice::Failed(failure)]);
        }
    }
    let late = join_message(2, None, b"");
    assert_eq!(
        enter(&mut network, late.clone()).1,
        [GroupNotice::Failed(Failure::Full { size: 2 })]
    );

    // The name is free once anyone has left, and the old group's end leaves the new one alone.
    call(&mut network, 0, GroupCall::Leave);
    assert_eq!((enter(&mut network, late.clone()).1, network.totals().groups), (vec![], 2));
    call(&mut network, 4, GroupCall::Leave);
    assert!(matches!(
        enter(&mut network, late).1[0],
        GroupNotice::Formed(Assignment { rank: 1, .. })
    ));
}

#[test]
fn members_without_a_rank_are_counted_in_the_lowest_free_ranks() {
    let mut network = network(1 << 30);
    for rank in [Some(1), Some(2), Some(6), None, None, None, None] {
        enter(&mut network, join_message(9, rank, b""));
    }
    let attendance = |network: &mut Network| match &call(network, 0, GroupCall::AskAttendance)[..] {
        [GroupNotice::Attendance(attendance)] => {
            format!("{} here, {attendance}", attendance.present())
        }
        other => panic!("{other:?}"),
    };
    assert_eq!(attendance(&mut network), "7 here, missing 7-8 of 9");
    [2, 3, 4].into_iter().for_each(|peer| _ = call(&mut network, peer, GroupCall::Leave));
    assert_eq!(attendance(&mut network), "4 here, missing 7-8 of 9; came and left: 4-6");
    enter(&mut network, join_message(9, None, b""));
    enter(&mut network, join_message(9, Some(6), b""));
    assert_eq!(attendance(&mut network), "6 here, missing 7-8 of 9; came and left: 5");

    network.advance_to(network.now + SECOND);
    let group = network.scan(&mut StatusScan::local()).groups.remove(0);
    assert_eq!((group.present.to_string().as_str(), group.seconds), ("0-4, 6", 1.0));
}

#[test]
fn a_join_times_out_for_everyone_only_if_the_store_goes_with_the_member() {
    for hosts_store in [false, true] {
        let mut network = network(1 << 30);
        enter(&mut network, Join { hosts_store, ..join_message(3, Some(0), b"") });
        enter(&mut network, join_message(3, Some(1), b""));
        let told = call(&mut network, 0, GroupCall::GiveUp);
        assert!(matches!(told[..], [GroupNotice::Failed(Failure::TimedOut(_))]));
        assert_eq!(call(&mut network, 1, GroupCall::AskAttendance) == told, hosts_store);
    }
}

#[test]
fn a_result_comes_in_pieces_that_fit_the_window() {
    let mut network = network(1 << 30);
    let join = Join { window: 5000, ..join_message(1, None, &[7; 9996]) };
    let peer = network.connect(Native);
    for (message, is_last) in [(GroupCall::Join(join), false), (GroupCall::More, true)] {
        let received = network.ask(peer, &message.to_request());
        let [.., announcement, piece] = Fields(&received).collect::<Vec<_>>()[..] else { panic!() };
        assert_eq!((decode(announcement), piece.len()), (Ok(GroupNotice::Piece { is_last }), 5000));
    }
}

#[test]
fn a_member_refuses_events_that_make_no_sense() {
    let assignment =
        |rank| Assignment { rank, token: [0; 2], spans_hosts: false, store_host: None };
    let [present, outside] = [1, 2].map(|rank| encode(&GroupNotice::Formed(assignment(rank))));
    let [piece, last] = [false, true].map(|is_last| encode(&GroupNotice::Piece { is_last }));
    let (cards, attendance) = (vec![1, 2, 0], vec![2, 2, 0, 0]);
    for fields in [
        &[&outside][..],
        &[&present, &present],
        &[&last],
        &[&present, &last, &cards, &last],
        &[&present, &piece, &vec![]],
        &[&present, &last, &vec![1, 3, 0]],
        &[&present, &last, &vec![1, 2, 1, 7]],
        &[&encode(&GroupNotice::PartReceived)],
        &[&attendance],
    ] {
        let mut network = network(1 << 30);
        let (join, now) = (join_message(2, None, b""), network.now);
        let mut member = Driver::join(&mut network, join, false, now).member;
        let refused =
            fields.iter().position(|f| member.handle_input(f.to_vec().into(), now).is_err());
        assert_eq!(refused, Some(fields.len() - 1), "{fields:?}");
    }
}

#[test]
fn a_reason_for_aborting_is_cut_at_a_character() {
    let mut network = network(1 << 30);
    let mut pair = formed_pair(&mut network);
    pair[0].member.abort(&"€".repeat(1000));
    pair[0].poll(&mut network);
    let [_, Some(MemberEvent::Failed(Failure::Departed { how, .. }))] =
        exchange(&mut network, &mut pair)
    else {
        panic!("the other member was not told")
    };
    assert_eq!(how, Departure::Aborted("€".repeat(341)));
}

/// Runs the network and polls `driver` until it has an event.
fn next_event(network: &mut Network, driver: &mut Driver) -> MemberEvent {
    let mut event = None;
    bounded(|| {
        network.settle();
        event = driver.poll(network);
        event.is_none()
    });
    event.unwrap()
}

fn pair(network: &mut Network, card: &[u8]) -> [Driver; 2] {
    let deadline = network.now + SECOND;
    [0, 1].map(|rank| {
        let mut driver = Driver::join(network, join_message(2, Some(rank), card), false, deadline);
        driver.poll(network);
        network.settle();
        driver
    })
}

#[test]
fn a_result_that_has_begun_comes_before_a_later_failure() {
    let mut network = network(1 << 30);
    let [mut slow, gone] = pair(&mut network, &[7; 20_000]);
    network.close(gone.peer, Departure::Disconnected, Budget::FULL);
    assert!(matches!(next_event(&mut network, &mut slow), MemberEvent::Completed(_)));
    assert!(matches!(
        next_event(&mut network, &mut slow),
        MemberEvent::Failed(Failure::Departed { rank: 1, .. })
    ));
}

#[test]
fn a_member_is_silent_once_the_time_of_its_last_heartbeat_has_passed() {
    let (mut network, heartbeat) =
        (network(1 << 30), [&[134][..], &1000_u64.to_le_bytes()].concat());
    let [mut watcher, silent] = pair(&mut network, b"");
    next_event(&mut network, &mut watcher);
    for _ in 0..3 {
        network.ask(silent.peer, &heartbeat);
        network.advance_to(network.now + SECOND * 9 / 10);
        network.settle();
        assert_eq!(watcher.poll(&mut network), None);
    }
    network.advance_to(network.now + SECOND / 10);
    let event = next_event(&mut network, &mut watcher);
    assert!(
        matches!(event, MemberEvent::Failed(Failure::Departed { how: Departure::Silent, .. })),
        "{event:?}"
    );
}

#[test]
fn a_round_ends_when_all_know_that_all_have_finished_and_not_for_growth_once_one_has() {
    let mut network = network(1 << 30);
    let mut drivers = formed_pair(&mut network);
    for (rank, ending) in [(1, Ending::Finished), (1, Ending::Finished), (0, Ending::Grown)] {
        drivers[rank].member.call_round(RoundCall::End(ending));
        assert_eq!(exchange(&mut network, &mut drivers), [None, None]);
    }
    drivers[0].member.call_round(RoundCall::End(Ending::Finished));
    for driver in &mut drivers {
        assert_eq!(next_event(&mut network, driver), MemberEvent::Round(RoundNotice::AllFinished));
    }
    for call in [RoundCall::End(Ending::Displaced), RoundCall::Acknowledge] {
        drivers[0].member.call_round(call);
        assert_eq!(exchange(&mut network, &mut drivers), [None, None]);
    }
    drivers[1].member.call_round(RoundCall::Acknowledge);
    let succeeded = Some(MemberEvent::Failed(Failure::Ended(Ending::Finished)));
    assert_eq!(exchange(&mut network, &mut drivers), [succeeded.clone(), succeeded]);
}

#[test]
fn a_round_renews_its_lease_for_all_or_none_and_names_the_member_that_is_silent() {
    let mut network = network(1 << 30);
    let (mut drivers, heartbeat) = (formed_pair(&mut network), RoundCall::Heartbeat(10 * SECOND));
    for driver in 0..2 {
        assert_eq!(exchange(&mut network, &mut drivers), [None, None]);
        network.advance_to(network.now + SECOND);
        drivers[driver].member.call_round(heartbeat.clone());
    }
    let renewed = |held| Some(MemberEvent::Round(RoundNotice::Renewed { held, left: 8 * SECOND }));
    assert_eq!(exchange(&mut network, &mut drivers), [SECOND, Duration::ZERO].map(renewed));

    drivers[0].member.call_round(heartbeat);
    assert_eq!(exchange(&mut network, &mut drivers), [None, None]);
    network.advance_to(network.now + 7 * SECOND - Duration::from_millis(1));
    assert_eq!(exchange(&mut network, &mut drivers), [None, None]);
    network.advance_to(network.now + Duration::from_millis(1));
    let process = Process { host: "h".into(), pid: 1 };
    let silent =
        Some(MemberEvent::Failed(Failure::Departed { rank: 1, process, how: Departure::Silent }));
    assert_eq!(exchange(&mut network, &mut drivers), [silent.clone(), silent]);
    assert_eq!(network.store.next_timeout(), None);
}

#[test]
fn the_status_counts_a_barriers_arrivals_and_no_wait_that_has_ended() {
    let mut network = network(1 << 30);
    let arrive = |key: u8, size: u64| {
        [&[18][..], &1_u64.to_le_bytes(), &[key], &size.to_le_bytes()].concat()
    };
    for (key, size) in [(b'a', 3), (b'a', 3), (b'b', 2), (b'b', 2), (b'c', 2)] {
        let peer = network.connect(Native);
        network.ask(peer, &arrive(key, size));
    }
    network.close(4, Departure::Disconnected, Budget::FULL);
    network.advance_to(network.now + 3 * SECOND);
    let status = network.scan(&mut StatusScan::local());
    let barriers = status.waits.iter().map(|wait| (wait.barrier.unwrap().arrived, wait.seconds));
    assert_eq!(Vec::from_iter(barriers), [(2, 3.0); 2]);
    assert_eq!(status.unlisted_waits, 0);
}

#[test]
fn a_store_cannot_name_ranks_that_no_group_has() {
    let huge = usize::MAX;
    for (size, missing, left, is_taken) in [
        (4, vec![(1, 1), (3, 3)], vec![(2, 2)], true),
        (4, vec![(1, huge)], vec![], false),
        (4, vec![], vec![(1, huge)], false),
        (4, vec![(1, 3); 2], vec![], false),
        (huge, vec![(1, huge - 1)], vec![], false),
    ] {
        let ranks: [Vec<(usize, usize)>; 2] = [missing, left];
        let attendance: Attendance = decode(&encode(&(size, ranks))).unwrap();
        let timeout = GroupNotice::Failed(Failure::TimedOut(attendance.clone()));
        for event in [GroupNotice::Attendance(attendance), timeout] {
            let mut network = network(1 << 30);
            let (join, now) = (join_message(4, Some(0), b""), network.now);
            let mut member = Driver::join(&mut network, join, true, now + SECOND).member;
            member.ask_if_open();
            let result = member.handle_input(encode(&event).into(), now);
            assert_eq!(result.is_ok(), is_taken, "{event:?}");
        }
    }
}
