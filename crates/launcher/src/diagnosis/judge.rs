//! Picks the rank that set the others off.
//!
//! The first exit to be noticed is often a bystander's, because the culprit is slow to die or does
//! not fail at all. So the order is that in which the ranks left the store, and a rank that only
//! complains of a peer is passed over.

use std::time::Duration;

use super::evidence::{Exit, ExitReport};
use super::finding::{Cause, Doubt, Finding, some_of};
use super::symptom::Symptom;

/// Ranks that leave within this time of each other may have been noticed in either order.
const TIE: Duration = Duration::from_millis(10);

/// `workers` must be in the order in which they left, and one must have failed.
pub(super) fn judge(workers: &[ExitReport]) -> Option<Finding> {
    let mut finding = weigh_failures(workers)?;
    let is_failure = matches!(finding.cause, Cause::Failed(_) | Cause::FailedAlike(_));
    if is_failure && finding.culprit(workers).is_some_and(|worker| worker.is_exception_old) {
        finding.doubt.get_or_insert(Doubt::MayHaveHandled);
    }
    Some(finding)
}

fn weigh_failures(workers: &[ExitReport]) -> Option<Finding> {
    let failed: Vec<_> = workers.iter().filter(|worker| worker.has_failed()).collect();
    let first = *failed.first()?;
    if let Some(scope) = first.expired_timer.clone() {
        let has_handler = first.exit.is_some_and(|exit| exit.shell_code() <= 128);
        let doubt = (workers.len() > 1).then_some(Doubt::MayHaveWaited);
        let doubt = doubt.or(has_handler.then_some(Doubt::MayHaveHandled));
        return Some(Finding::of(first.rank, Cause::TimerExpired(scope), doubt));
    }
    let named = accused(first, workers).or_else(|| missed(&failed, workers));
    if let Some(finding) = named.or_else(|| alike(first, workers)) {
        return Some(finding);
    }
    let with =
        |symptom| failed.iter().copied().filter(|w| w.symptom == symptom).collect::<Vec<_>>();
    let own = Vec::from_iter(failed.iter().copied().filter(|worker| worker.symptom.is_own()));
    // Ranks that have gone without failing matter only if someone has missed them.
    let has_quit =
        |w: &&ExitReport| !w.has_failed() && w.left_at.is_some_and(|at| Some(at) <= first.left_at);
    let quitters: Vec<_> =
        workers.iter().filter(has_quit).filter(|_| own.len() < failed.len()).collect();
    let unrecognised = with(Symptom::Unrecognised).first().copied();
    let obscure = |worker: &ExitReport| Doubt::Unrecognised(worker.rank);

    Some(match (own.first(), quitters.first(), unrecognised) {
        (Some(&earliest), quitter, _) => {
            let (culprit, mut doubt) = among_ties(&own);
            if is_clearly_before(first, earliest) {
                // A rank that has finished explains a peer's complaint less well than a device's fault does.
                if let (Some(quitter), Symptom::Own) = (quitter, earliest.symptom) {
                    return Some(quit(quitter, Some(Doubt::FailedToo(earliest.rank))));
                }
                doubt = Some(Doubt::LostConnectionBefore(first.rank));
            } else if let (Some(quitter), None) = (quitter, &culprit.exception) {
                doubt = doubt.or(Some(Doubt::LeftBefore(quitter.rank)));
            }
            let earlier = unrecognised.filter(|other| !is_clearly_before(earliest, other));
            failure(culprit, earlier.map(obscure).or(doubt))
        }
        // A plain connection may have been to any server, and then that rank has only finished.
        (None, Some(quitter), None) if with(Symptom::LostPeer).is_empty() => {
            failure(first, Some(Doubt::LeftBefore(quitter.rank)))
        }
        (None, Some(quitter), _) => {
            let others = some_of(quitters[1..].iter().map(|other| other.rank)).map(Doubt::LeftToo);
            quit(quitter, others.or(unrecognised.map(obscure)))
        }
        (None, None, Some(culprit)) => failure(culprit, Some(obscure(culprit))),
        (None, None, None) => unheard_of(workers).unwrap_or_else(|| complaints(&failed, workers)),
    })
}

/// Every rank that has failed has lost a peer or a connection, and no other has left.
fn complaints(failed: &[&ExitReport], workers: &[ExitReport]) -> Finding {
    let plain = failed.iter().copied().filter(|w| w.symptom == Symptom::LostConnection);
    let plain = Vec::from_iter(plain);
    let culprit = plain.first().unwrap_or(&failed[0]);
    let is_first = !plain.is_empty() && culprit.rank == failed[0].rank;
    let doubt = match plain.len() {
        // With nobody else to lose, the connection was to some other server.
        1 if is_first && (failed.len() > 1 || workers.len() == 1) => None,
        count if is_first && count < workers.len() => {
            some_of(plain.iter().map(|worker| worker.rank)).map(Doubt::MayBeAboutPeer)
        }
        _ if failed.len() == workers.len() && failed.len() > 1 => Some(Doubt::AllLostTouch),
        _ => Some(Doubt::AnotherMayHang),
    };
    failure(culprit, doubt)
}

/// The rank that the first failure's exception lists.
fn accused(first: &ExitReport, workers: &[ExitReport]) -> Option<Finding> {
    let (rank, error) = first.accusation.clone()?;
    // The number is one within a process group. It is the job's too if all up to it are in that group.
    let agreeing = workers.iter().filter(|w| w.rank <= rank && w.accusation == first.accusation);
    let doubt = (agreeing.count() <= rank).then_some(Doubt::MayBeInSubgroup);
    workers.iter().any(|w| w.rank == rank).then(|| Finding::of(rank, Cause::Accused(error), doubt))
}

/// The rank that our own library puts every other failure down to.
fn missed(failed: &[&ExitReport], workers: &[ExitReport]) -> Option<Finding> {
    let lists =
        |by: &ExitReport, rank| by.missed.as_ref().is_some_and(|ranks| ranks.contains(rank));
    let first = failed[0].rank;
    let mut absent = Vec::from_iter(workers.iter().filter(|w| lists(failed[0], w.rank)));
    absent.sort_by_key(|worker| (worker.missed.is_some(), !lists(worker, first)));
    let (&culprit, others) = absent.split_first()?;
    if !failed.iter().all(|w| w.rank == culprit.rank || lists(w, culprit.rank)) {
        return None;
    }
    // The first to exit also lists the ranks that had waited beside it, and had given up sooner.
    let has_waited =
        |w: &ExitReport| lists(w, culprit.rank) && !lists(w, first) && !lists(w, w.rank);
    let others = others.iter().filter(|worker| !has_waited(worker)).map(|worker| worker.rank);
    let others = some_of(others).map(Doubt::MissingToo);
    // It may have been held up by a third rank, in some other library.
    let doubt = others.or((!culprit.symptom.is_own()).then_some(Doubt::MayHaveWaited));
    Some(match culprit {
        // It has come too late, and found the others gone.
        ExitReport { missed: Some(_), .. } => Finding::of(culprit.rank, Cause::Missed, doubt),
        _ if culprit.has_failed() => return None,
        ExitReport { left_at: Some(_), .. } => quit(culprit, doubt),
        _ => Finding::of(culprit.rank, Cause::Missed, doubt),
    })
}

/// Most ranks have raised what the first has, apart from its numbers. Some may have been stopped since.
fn alike(first: &ExitReport, workers: &[ExitReport]) -> Option<Finding> {
    let may_end_of_it = first.exit.is_none_or(Exit::may_be_exception);
    let shape = |worker: &ExitReport| {
        // Ranks often print the same traceback at their start, and go on.
        let is_handled = !worker.has_failed() && (worker.is_exception_old || !may_end_of_it);
        let exception = worker
            .exception
            .as_ref()
            .filter(|_| worker.symptom.is_from_program() && !is_handled)?;
        Some(exception.replace(|c: char| c.is_ascii_digit(), ""))
    };
    let common = Some(shape(first)?);
    let (same, others): (Vec<_>, Vec<_>) =
        workers.iter().partition(|worker| shape(worker) == common);
    let ranks = |workers: &[&ExitReport]| some_of(workers.iter().map(|worker| worker.rank));
    let cause = Cause::FailedAlike(ranks(&same).filter(|_| same.len() > others.len().max(1))?);
    let doubt = match same.iter().filter(|worker| worker.has_failed()).count() {
        0 => Some(Doubt::MayHaveHandled),
        1 => Some(Doubt::OneHasEnded),
        _ => None,
    };
    Some(Finding { rank: None, cause, doubt: ranks(&others).map(Doubt::NotAlike).or(doubt) })
}

/// Holds what the stacks of a hang suggest against the workers' last words, in the order of [`judge`].
///
/// A bystander can hang in its clean-up after losing a peer, and is then the odd one out.
pub(super) fn review_hang(by_stacks: Finding, workers: &[ExitReport]) -> Finding {
    // Ranks that are slow to exit after a checkpoint's exception look as if they hang.
    let first_failed = workers.iter().find(|worker| worker.has_failed());
    if let Some(finding) = first_failed.and_then(|first| accused(first, workers)) {
        return finding;
    }
    let complains = |worker: &&ExitReport| worker.symptom == Symptom::LostPeer;
    let is_suspect = |worker: &&ExitReport| by_stacks.rank.is_none_or(|rank| rank == worker.rank);
    let Some(bystander) = workers.iter().filter(is_suspect).find(complains) else {
        return match by_stacks.rank {
            Some(_) => by_stacks,
            // They may all have raised an exception, and be slow to exit.
            None => judge(workers)
                .or_else(|| alike(workers.iter().find(|w| w.exception.is_some())?, workers))
                .or_else(|| unheard_of(workers))
                .unwrap_or(by_stacks),
        };
    };
    let doubt = Some(Doubt::HangsButComplained(bystander.rank));
    match workers.iter().find(|worker| worker.left_at.is_some() && !complains(worker)) {
        Some(leaver) if leaver.has_failed() => failure(leaver, doubt),
        Some(leaver) => quit(leaver, doubt),
        None => unheard_of(workers).unwrap_or(Finding { doubt, ..by_stacks }),
    }
}

/// The first of `own`, unless one that left at the same moment stands out from the rest.
fn among_ties<'a>(own: &[&'a ExitReport]) -> (&'a ExitReport, Option<Doubt>) {
    let tied: Vec<_> = own.iter().copied().take_while(|w| !is_clearly_before(own[0], w)).collect();
    let is_alike =
        |a: &ExitReport, b: &ExitReport| (a.exit, &a.exception) == (b.exit, &b.exception);
    // Ranks that are set off by another fail alike, so the odd one differs from the last two.
    let odd = match own {
        [_, .., a, b] if is_alike(a, b) => Vec::from_iter(own.iter().filter(|w| !is_alike(w, b))),
        _ => Vec::new(),
    };
    let culprit = match odd[..] {
        [odd] if tied.iter().any(|w| w.rank == odd.rank) => *odd,
        _ => own[0],
    };
    let is_clear = tied.len() == 1 || (odd.len() == 1 && odd[0].rank == own[0].rank);
    let others = some_of(tied.iter().map(|w| w.rank).filter(|&rank| rank != culprit.rank));
    (culprit, others.filter(|_| !is_clear).map(Doubt::SameMoment))
}

/// A rank that was still there when the others gave up on it.
fn unheard_of(workers: &[ExitReport]) -> Option<Finding> {
    let stopped = workers.iter().filter(|worker| worker.exit.is_none());
    let mut raisers = stopped.clone().filter(|w| w.exception.is_some() && w.symptom.is_own());
    // Several with an old exception have all handled it.
    let is_sole = raisers.clone().count() == 1;
    if let Some(raiser) = raisers.find(|worker| is_sole || !worker.is_exception_old) {
        return Some(Finding::of(
            raiser.rank,
            Cause::PrintedException,
            Some(Doubt::MayHaveHandled),
        ));
    }
    let absent = some_of(stopped.filter(|worker| !worker.has_come).map(|worker| worker.rank))?;
    let rank = absent.iter().next().filter(|_| workers.iter().any(|worker| worker.has_come))?;
    Some(Finding::of(rank, Cause::NeverConnected(None), Some(Doubt::MayUseAnotherStore(absent))))
}

fn is_clearly_before(a: &ExitReport, b: &ExitReport) -> bool {
    a.left_at.zip(b.left_at).is_some_and(|(a, b)| a.saturating_add(TIE) < b)
}

fn failure(worker: &ExitReport, doubt: Option<Doubt>) -> Finding {
    Finding::of(worker.rank, worker.exit.map_or(Cause::Unknown, Cause::Failed), doubt)
}

fn quit(worker: &ExitReport, doubt: Option<Doubt>) -> Finding {
    let cause = if worker.exit.is_some() { Cause::ExitedEarly } else { Cause::LeftAndStayed };
    Finding::of(worker.rank, cause, doubt)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A word for each rank: its exit code or `-` if it was stopped, when it left in milliseconds,
    /// and a letter for a lost peer, a lost connection, an exception, an old one, one of the hardware, one that
    /// is not recognised, one that accuses rank 1, a library that has missed rank 1, a
    /// timer that has expired, or never having come.
    fn workers(ranks: &str) -> Vec<ExitReport> {
        let worker = |(rank, word): (usize, &str)| {
            let [code, left, mark] = word.splitn(3, '/').collect::<Vec<_>>().try_into().unwrap();
            ExitReport {
                rank,
                exit: code.parse::<i32>().ok().map(|code| Exit(code << 8)),
                left_at: left.parse().ok().map(Duration::from_millis),
                has_come: mark != "n",
                symptom: match mark {
                    "p" | "m" => Symptom::LostPeer,
                    "c" => Symptom::LostConnection,
                    "u" => Symptom::Unrecognised,
                    "h" => Symptom::Hardware,
                    _ => Symptom::Own,
                },
                exception: ["e", "h", "o"].contains(&mark).then(|| format!("boom {rank}")),
                is_exception_old: mark == "o",
                accusation: (mark == "a").then(|| (1, "no space".into())),
                missed: (mark == "m").then(|| [1].into_iter().collect()),
                expired_timer: (mark == "t").then(String::new),
                ..ExitReport::default()
            }
        };
        let mut workers: Vec<_> = ranks.split(' ').enumerate().map(worker).collect();
        workers.sort_by_key(|worker| (worker.left_at.is_none(), worker.left_at));
        workers
    }

    fn judged(ranks: &str) -> (usize, bool) {
        let finding = judge(&workers(ranks)).unwrap();
        (finding.rank.unwrap(), finding.doubt.is_none())
    }

    #[test]
    fn clear_evidence_names_a_rank_for_certain() {
        for (ranks, culprit) in [
            ("-// 7/5/ -//", 1),
            ("1/50/ 7/5/ 1/60/", 1),
            ("1/6/ 7/5/ 1/6/ 1/7/", 1),
            ("1/5/p 1/6/e 1/7/p", 1),
            ("1/50/p 0/5/ -//", 1),
            ("1/50/p -/5/ 1/60/p", 1),
            ("0/1/ 1/900/e", 1),
            ("0/1/ 1/900/e 1/950/p", 1),
            ("1/50/p 1/5/c", 1),
            ("1/50/u 1/5/e", 1),
            ("1/5/a 1/50/a -//", 1),
            ("1/5/m -//n 1/6/m", 1),
            ("1/5/m 0/9/ 0/1/", 1),
            ("-//e 139/5/e -//e", 1),
        ] {
            assert_eq!(judged(ranks), (culprit, true), "{ranks}");
        }
    }

    #[test]
    fn unclear_evidence_is_said_to_be() {
        for (ranks, culprit) in [
            ("1/6/e 1/5/e -// -//", 1),
            ("1/6/h 1/5/h 1/7/h", 1),
            ("-// 1/5/u 1/50/p", 1),
            ("1/5/u 1/6/e -//", 1),
            ("1/50/u 0/5/", 1),
            ("1/50/p 1/350/h 0/5/", 1),
            ("-// 1/6/a 1/5/a", 1),
            ("1/5/ 7/6/ 1/6/ 1/7/", 1),
            ("1/5/p 1/500/e", 1),
            ("1/50/p 0/5/ 1/500/", 1),
            ("1/50/p 0/5/ 0/6/", 1),
            ("1/50/p -//e -//", 1),
            ("1/50/p -//n -//", 1),
            ("-// 1/50/p -//", 1),
            ("-// 1/50/c", 1),
            ("0/5/ 1/500/c", 1),
            ("-//o 1/50/p -//o", 1),
            ("-//o 1/5/o -//o", 1),
            ("1/5/m -//p -//", 1),
            ("1/5/m 1/900/m 1/6/m", 1),
            ("-// 137/5/t 1/50/p", 1),
        ] {
            assert_eq!(judged(ranks), (culprit, false), "{ranks}");
        }
    }

    #[test]
    fn a_rank_that_has_given_up_first_is_not_missing_though_it_exits_last() {
        for (ranks, lists, is_certain) in [
            ("1/9/m -//n 1/5/m", [&[1][..], &[], &[0, 1]], true),
            ("1/9/m 0/1/n 1/5/m", [&[1], &[], &[0, 1]], true),
            // Rank 1 has come late, and found the others gone.
            ("1/9/m 1/900/m 1/5/m", [&[1], &[0, 2], &[0, 1]], false),
            // Rank 2 has come only after rank 0 had given up.
            ("1/5/m -//n 1/9/m", [&[1, 2], &[], &[0, 1]], false),
        ] {
            let mut workers = workers(ranks);
            for worker in workers.iter_mut().filter(|worker| worker.missed.is_some()) {
                worker.missed = Some(lists[worker.rank].iter().copied().collect());
            }
            let finding = judge(&workers).unwrap();
            assert_eq!((finding.rank, finding.doubt.is_none()), (Some(1), is_certain), "{ranks}");
        }
    }

    #[test]
    fn ranks_that_fail_alike_put_the_blame_on_no_one() {
        for (ranks, is_certain) in [
            ("1/6/e 1/5/e -//e", true),
            ("1/5/e 1/900/e", true),
            ("1/6/e 1/5/e 1/9/p", false),
            ("-//e 1/5/e -//e", false),
            ("1/5/o 1/6/o", false),
        ] {
            let finding = judge(&workers(ranks)).unwrap();
            assert_eq!((finding.rank, finding.doubt.is_none()), (None, is_certain), "{ranks}");
        }
    }

    #[test]
    fn last_words_outweigh_the_stacks_of_a_hang() {
        for (ranks, by_stacks, expected) in [
            ("-// 0/5/ -//", Some(0), (Some(0), true)),
            ("-// -//p -//p", Some(0), (Some(0), true)),
            ("-//p 0/5/ -//", Some(0), (Some(1), false)),
            ("-//p 1/5/e -//", Some(0), (Some(1), false)),
            ("-//p -//e -//", Some(0), (Some(1), false)),
            ("-//p -// -//", Some(0), (Some(0), false)),
            ("-//p 0/5/ -//p", None, (Some(1), false)),
            ("-// -//e -//", None, (Some(1), false)),
            ("-//e -//e -//e", None, (None, false)),
            ("-//o -//o -//o", None, (None, true)),
            ("-// -// -//", None, (None, true)),
            ("1/5/a 1/6/a -//p", None, (Some(1), true)),
        ] {
            let by_stacks = Finding { rank: by_stacks, cause: Cause::JobHangs, doubt: None };
            let finding = review_hang(by_stacks, &workers(ranks));
            assert_eq!((finding.rank, finding.doubt.is_none()), expected, "{ranks}");
        }
    }
}
