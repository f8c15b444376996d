//! What is to come of a verdict: whether the job ends, and which node it holds against.

use std::collections::BTreeSet;
use std::time::Duration;

use musterpoint_proto::job::message::{Blame, NodeFault, Policy};
use musterpoint_proto::status::Ranks;

use super::evidence::ExitReport;
use super::finding::{Cause, Doubt, Finding};
use super::patterns::is_timeout;
use super::symptom::Symptom;
use super::verdict::Verdict;
use crate::placement::{Placement, within};

/// A newcomer that fails within this time of its round's start has failed at once.
const PROBATION: Duration = Duration::from_secs(60);

/// `age` is for how long the round has run.
pub(crate) fn blame(verdict: &Verdict, own: &Placement, policy: &Policy, age: Duration) -> Blame {
    let faults = &own.round.faults;
    let is_fatal = !verdict.own_exit_codes.is_disjoint(&policy.fatal_exit_codes);
    let is_new = |&node: &usize| {
        // The spare of a node that has just been excluded may have met the same fault as that. Not if
        // its exit code is fatal, though, since the job would have ended then.
        let may_inherit = faults.vacated_rank() == Some(node) && !is_fatal;
        faults.newcomers.contains(node)
            && age.saturating_sub(verdict.quiet_time()) < PROBATION
            && !may_inherit
    };
    let nodes_of = |ranks: &Ranks| {
        let nodes = within(0..own.layout.size(), ranks).filter_map(|rank| own.layout.node_of(rank));
        BTreeSet::from_iter(nodes)
    };
    let suspects = BTreeSet::from_iter(suspects(&verdict.finding).iter().flat_map(nodes_of));
    let is_hardware =
        verdict.culprit.as_ref().is_some_and(|worker| worker.symptom == Symptom::Hardware);
    match Vec::from_iter(suspects)[..] {
        // Its broken environment may well exit with a code that would end the job.
        ref all @ [first, ..] if all.iter().all(is_new) => Blame::Node(first, NodeFault::Newcomer),
        _ if is_fatal => Blame::Fatal,
        [node] if is_hardware => Blame::Node(node, NodeFault::Hardware),
        [node] => Blame::Node(node, NodeFault::Unspecified),
        // When ranks only complain of each other, the node that is new is all that has changed.
        [] if is_about_connections(verdict)
            && let Some(node) = nodes_of(&verdict.failed()).into_iter().find(is_new) =>
        {
            Blame::Node(node, NodeFault::Newcomer)
        }
        _ => Blame::Nobody,
    }
}

/// Whether ranks have failed to reach each other, and have not merely waited for one that may hang.
fn is_about_connections(verdict: &Verdict) -> bool {
    let has_waited = |first: &ExitReport| {
        first.exception.iter().chain(&first.stderr).any(|line| is_timeout(line))
    };
    matches!(verdict.finding.doubt, Some(Doubt::AllLostTouch | Doubt::AnotherMayHang))
        && !verdict.culprit.as_ref().is_some_and(has_waited)
}

/// Sets that have every rank which may be at fault. There is none if that could be any.
fn suspects(finding: &Finding) -> Vec<Ranks> {
    let named = match (&finding.cause, finding.rank) {
        (Cause::FailedAlike(ranks), _) => ranks.clone(),
        (_, Some(rank)) => Ranks::from_iter([rank]),
        (_, None) => return Vec::new(),
    };
    let others = match &finding.doubt {
        Some(Doubt::FailedToo(rank) | Doubt::LeftBefore(rank) | Doubt::Unrecognised(rank)) => {
            Ranks::from_iter([*rank])
        }
        Some(
            Doubt::LeftToo(ranks)
            | Doubt::SameMoment(ranks)
            | Doubt::MissingToo(ranks)
            | Doubt::SamePlace(ranks)
            | Doubt::SeveralPlaces(ranks)
            | Doubt::Unreadable(ranks)
            | Doubt::MayBeAboutPeer(ranks)
            | Doubt::MayUseAnotherStore(ranks),
        ) => ranks.clone(),
        // These point at no other rank, or at one that has only complained.
        None
        | Some(
            Doubt::LostConnectionBefore(_)
            | Doubt::HangsButComplained(_)
            | Doubt::MayHaveHandled
            | Doubt::OneHasEnded
            | Doubt::NotAlike(_),
        ) => Ranks::default(),
        Some(
            Doubt::AnotherMayHang
            | Doubt::MayHaveWaited
            | Doubt::NoneStandsOut
            | Doubt::NobodyHasSaid
            | Doubt::NoWordFromNodes(_)
            | Doubt::MayBeCutOff
            | Doubt::MayBeInSubgroup
            | Doubt::AllLostTouch,
        ) => return Vec::new(),
    };
    vec![named, others]
}
