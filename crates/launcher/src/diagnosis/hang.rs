//! Picks the odd rank out of a job that has stopped making progress.

use musterpoint_proto::status::Ranks;

use super::finding::{Cause, Doubt, Finding, some_of};
use super::stacks::{Location, StackGroup};

/// A rank whose innermost frame has one of these is waiting for the others.
const WAITING_IN: [&str; 5] = [
    "torch/distributed/",
    "torch/nn/parallel/distributed.py",
    "_engine_run_backward",
    "backward (torch/autograd/",
    "synchronize (torch/cuda/",
];

/// `groups` has the smallest first. `missing` are the ranks that others await in the store.
pub(super) fn judge(groups: &[StackGroup], missing: &Ranks) -> Finding {
    if let Some(rank) = missing.iter().next() {
        let group = groups.iter().find(|group| group.ranks.iter().any(|other| other == rank));
        let cause = Cause::NeverConnected(group.map(|group| group.location.innermost()));
        return Finding::of(rank, cause, some_of(missing.iter().skip(1)).map(Doubt::MissingToo));
    }

    let (waiting, busy): (Vec<_>, Vec<_>) =
        groups.iter().partition(|group| is_waiting(&group.location));
    // A rank that has succeeded is needed by nobody, or the others would have failed for its loss.
    let busy: Vec<_> =
        busy.into_iter().filter(|group| !matches!(group.location, Location::Exited(_))).collect();
    let suspended = Vec::from_iter(busy.iter().filter(|group| group.location.is_suspended()));
    let (suspects, is_clear) = match (&waiting[..], &busy[..]) {
        _ if let [only] = suspended[..] => (*only, true),
        // On a GPU, ranks wait at whichever line of their own needs a result, such as `.item()`.
        ([odd], [rest]) if odd.ranks.len() < rest.ranks.len() => (*odd, false),
        ([_, ..], [only]) => (*only, true),
        ([], [odd, rest]) => (*odd, odd.ranks.len() < rest.ranks.len()),
        (_, [smallest, _, ..]) | ([smallest, _, ..], []) => (*smallest, false),
        ([], [] | [_]) | ([_], []) => {
            let sole = busy.first().filter(|only| only.ranks.len() == 1);
            let unclear =
                Finding { rank: None, cause: Cause::JobHangs, doubt: Some(Doubt::NoneStandsOut) };
            return sole.map_or(unclear, |sole| blame(sole, None));
        }
    };
    let likely = if busy.len() > 1 || waiting.is_empty() { &busy } else { &waiting };
    let tied = likely.iter().filter(|group| !is_clear && group.ranks.len() == suspects.ranks.len());
    let ranks = tied.chain([&suspects]).flat_map(|group| group.ranks.iter());
    let ranks = some_of(ranks).unwrap_or_default();
    let doubt = match suspects.location {
        _ if !is_clear => Some(Doubt::SeveralPlaces(ranks)),
        Location::Unreadable { .. } => Some(Doubt::Unreadable(ranks)),
        _ => some_of(suspects.ranks.iter().skip(1)).map(Doubt::SamePlace),
    };
    blame(suspects, doubt)
}

fn blame(group: &StackGroup, doubt: Option<Doubt>) -> Finding {
    Finding {
        rank: group.ranks.iter().next(),
        cause: Cause::Hangs(group.location.innermost()),
        doubt,
    }
}

/// A rank that is suspended would otherwise look like those that wait for it.
fn is_waiting(location: &Location) -> bool {
    let Location::Frames { frames, is_suspended: false, .. } = location else { return false };
    frames.first().is_some_and(|frame| WAITING_IN.iter().any(|text| frame.contains(text)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnosis::evidence::Exit;
    use crate::diagnosis::stacks::group;

    /// A letter for each rank: capitals are collectives, `.` has finished, and the rest is own code.
    /// `z` is suspended.
    fn finding(places: &str, missing: &[usize]) -> Finding {
        let sample = places.chars().enumerate().map(|(rank, letter)| {
            let file = if letter.is_uppercase() { "torch/distributed/c10d.py" } else { "train.py" };
            let frames = Location::Frames {
                frames: vec![format!("{letter} ({file}:1)")],
                own_frame: 0,
                is_suspended: letter == 'z',
            };
            (
                if letter == '.' { Location::Exited(Exit(0)) } else { frames },
                Ranks::from_iter([rank]),
            )
        });
        judge(
            &group([("host", 0..places.len(), sample.collect())].into_iter()),
            &missing.iter().copied().collect(),
        )
    }

    fn judged(places: &str, missing: &[usize]) -> (Option<usize>, bool) {
        let finding = finding(places, missing);
        (finding.rank, finding.doubt.is_none())
    }

    #[test]
    fn the_rank_that_the_others_wait_for_is_named() {
        for places in ["AAxA", "BAxA", "aaxa", "..x", "A.x", "abz"] {
            assert_eq!(judged(places, &[]), (Some(2), true), "{places}");
        }
        assert_eq!(judged("Ax", &[]), (Some(1), true));
        assert_eq!(judged("aaaa", &[3]), (Some(3), true));
    }

    #[test]
    fn a_tie_lists_every_rank_that_is_as_likely() {
        for (places, ranks) in
            [("ab", &[0, 1][..]), ("AxyA", &[1, 2]), ("ABAA", &[1]), ("aabbb.cc", &[0, 1, 6, 7])]
        {
            let expected = Doubt::SeveralPlaces(ranks.iter().copied().collect());
            assert_eq!(finding(places, &[]).doubt, Some(expected), "{places}");
        }
    }

    #[test]
    fn doubt_is_stated() {
        for places in ["xAxx", "AxxA", "AxyA", "ABAA", "axyaa"] {
            assert_eq!(judged(places, &[]), (Some(1), false), "{places}");
        }
        assert_eq!(judged("aaaa", &[1, 3]), (Some(1), false));
        assert_eq!([judged("AAA", &[]), judged("aa", &[]), judged("", &[])], [(None, false); 3]);
    }
}
