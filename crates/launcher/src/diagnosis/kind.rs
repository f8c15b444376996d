//! What kind of fault a finding is, and what it rests on.

use musterpoint_proto::job::message::FaultKind as Kind;

use super::evidence::ExitReport;
use super::finding::{Cause, Doubt, Finding};
use super::symptom::Symptom;

/// `culprit` is how the finding's rank has ended, or the first of those that have failed alike.
pub(super) fn kind_of(finding: &Finding, culprit: Option<&ExitReport>) -> Kind {
    match (&finding.cause, culprit.map(|worker| worker.symptom)) {
        (
            Cause::Hangs(_)
            | Cause::JobHangs
            | Cause::NeverConnected(_)
            | Cause::Missed
            | Cause::TimerExpired(_),
            _,
        ) => Kind::Hang,
        (Cause::NodeLost(..), _) => Kind::Node,
        (Cause::Unknown | Cause::RoundEnded(_), _) => Kind::Unknown,
        (Cause::Accused(_) | Cause::ExitedEarly | Cause::LeftAndStayed, _) => Kind::Rank,
        (_, Some(Symptom::Hardware)) => Kind::Hardware,
        (_, Some(Symptom::Memory)) => Kind::Memory,
        (Cause::FailedAlike(_), _) => Kind::Code,
        _ if finding.doubt == Some(Doubt::AllLostTouch) => Kind::Network,
        (_, Some(Symptom::LostConnection)) => Kind::Network,
        (_, Some(Symptom::Unrecognised | Symptom::LostPeer)) => Kind::Unknown,
        (_, Some(Symptom::Own) | None) => Kind::Rank,
    }
}

pub(super) fn evidence_for(
    finding: &Finding,
    culprit: Option<&ExitReport>,
) -> Option<&'static str> {
    Some(match (&finding.cause, culprit.map(|worker| worker.symptom)) {
        (Cause::Failed(_), Some(Symptom::Memory)) if culprit.is_some_and(|w| w.has_oom_kill) => {
            "the order in which ranks ended, and the cgroup's count of OOM kills"
        }
        (Cause::Failed(_), Some(symptom)) if symptom.is_own() => {
            "the order in which ranks ended, and no word of a lost peer from it"
        }
        (Cause::Failed(_), _) => {
            "the order in which ranks ended, and no fault of its own on any rank"
        }
        (Cause::FailedAlike(_), _) => "the same exception on each",
        (Cause::Accused(_), _) => "the checkpoint's exception lists it",
        (Cause::ExitedEarly | Cause::LeftAndStayed, _) => {
            "it had left before another missed a peer"
        }
        (Cause::Missed, _) => "what the group has reported on the other ranks",
        (Cause::TimerExpired(_), _) => "the first timer to expire",
        (Cause::PrintedException, _) => "its stderr",
        (Cause::NeverConnected(_), _) => "the processes that the store has seen",
        (Cause::Hangs(_) | Cause::JobHangs, _) => "the ranks' stacks",
        (Cause::NodeLost(..) | Cause::Unknown | Cause::RoundEnded(_), _) => return None,
    })
}
