//! What is to come of a verdict: whether the job ends, and which node it holds against.

use std::collections::BTreeSet;
use std::time::Duration;

use musterpoint_proto::job::message::{Blame, NodeFault, Policy};
use musterpoint_proto::status::Ranks;

use super::finding::{Cause, Doubt, Finding};
use super::symptom::Symptom;
use super::verdict::Verdict;
use crate::placement::{Placement, within};

/// A newcomer that fails within this time of its round's start has failed at once.
const PROBATION: Duration = Duration::from_secs(60);

/// `age` is for how long the round has run.
pub(crate) fn blame(verdict: &Verdict, own: &Placement, policy: &Policy, age: Duration) -> Blame {
    let is_new = |node: usize| {
        own.round.faults.newcomers.contains(node)
            && age.saturating_sub(verdict.quiet_time()) < PROBATION
    };
    let suspects = suspects(&verdict.finding).unwrap_or_default();
    let ranks = suspects.iter().flat_map(|ranks| within(0..own.layout.size(), ranks));
    let nodes =
        Vec::from_iter(BTreeSet::from_iter(ranks.filter_map(|rank| own.layout.node_of(rank))));
    let is_hardware =
        verdict.culprit.as_ref().is_some_and(|worker| worker.symptom == Symptom::Hardware);
    match nodes[..] {
        // Its broken environment may well exit with a code that would end the job.
        [first, ..] if nodes.iter().copied().all(is_new) => Blame::Node(first, NodeFault::Newcomer),
        _ if !verdict.own_exit_codes.is_disjoint(&policy.fatal_exit_codes) => Blame::Fatal,
        [node] if is_hardware => Blame::Node(node, NodeFault::Hardware),
        [node] => Blame::Node(node, NodeFault::Unspecified),
        _ => Blame::Nobody,
    }
}

/// Every rank that may be at fault, unless that could be any.
fn suspects(finding: &Finding) -> Option<[Ranks; 2]> {
    let named = match &finding.cause {
        Cause::FailedAlike(ranks) => ranks.clone(),
        _ => Ranks::from_iter([finding.rank?]),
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
            | Doubt::MayUseAnotherStore(ranks),
        ) => ranks.clone(),
        // These point at no other rank, or at one that has only complained.
        None
        | Some(
            Doubt::LostConnectionBefore(_)
            | Doubt::HangsButComplained(_)
            | Doubt::MayHaveHandled
            | Doubt::SeveralPlaces
            | Doubt::Unreadable
            | Doubt::NotAlike(_)
            | Doubt::MayBeInSubgroup,
        ) => Ranks::default(),
        Some(
            Doubt::AnotherMayHang
            | Doubt::MayHaveWaited
            | Doubt::NoneStandsOut
            | Doubt::NobodyHasSaid
            | Doubt::NoWordFromNodes(_)
            | Doubt::MayBeCutOff
            | Doubt::AllLostTouch,
        ) => return None,
    };
    Some([named, others])
}
