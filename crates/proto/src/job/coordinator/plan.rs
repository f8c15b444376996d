//! Chooses the members of the next round, and their ranks.

use hashbrown::HashSet;

use super::nodes::{NodeEntry, NodeTable, Role};
use crate::job::message::{Exclusion, NodeCount};

/// The members in the order of their ranks. At least `count.min` nodes must be ready.
pub(super) fn plan<'a>(
    nodes: &'a NodeTable,
    exclusions: &[Exclusion],
    count: NodeCount,
) -> Vec<&'a NodeEntry> {
    let excluded = HashSet::<u64>::from_iter(exclusions.iter().map(|exclusion| exclusion.node));
    let choose = |is_wanted: &dyn Fn(&NodeEntry) -> bool| {
        let mut chosen: Vec<_> =
            nodes.ready().filter(|node| is_wanted(node) && !excluded.contains(&node.id)).collect();
        // The oldest first, so that each gets its turn: one that fails again becomes the newest.
        let reserve = exclusions.iter().filter_map(|exclusion| nodes.with_id(exclusion.node));
        let reserve = reserve.filter(|node| node.is_ready() && is_wanted(node));
        chosen.extend(reserve.take(count.min.saturating_sub(chosen.len())));
        chosen
    };
    let everyone = assign_ranks(choose(&|_| true), count);
    let is_cut_off = |node: &NodeEntry| node.cannot_reach == Some(everyone[0].id);
    if !everyone.iter().copied().any(is_cut_off) {
        return everyone;
    }
    // If too few are left without them, they all try again. The fault may have passed.
    let reachable = choose(&|node| !is_cut_off(node));
    if reachable.len() >= count.min { assign_ranks(reachable, count) } else { everyone }
}

fn assign_ranks(mut nodes: Vec<&NodeEntry>, count: NodeCount) -> Vec<&NodeEntry> {
    let is_fixed = count.min == count.max;
    // The sorts are stable, so the order of arrival decides the rest.
    nodes
        .sort_by_key(|node| (!is_fixed || node.stated_rank.is_none(), node.role != Role::Survivor));
    nodes.truncate(count.max);
    let last_rank = |node: &NodeEntry| node.last_rank.filter(|_| node.role == Role::Survivor);
    nodes.sort_by_key(|node| [node.stated_rank, last_rank(node)].map(|r| r.unwrap_or(usize::MAX)));
    if !is_fixed && nodes[0].stated_rank.is_some() {
        return nodes;
    }

    let (mut slots, mut unranked) = (vec![None; nodes.len()], Vec::new());
    for node in nodes {
        match node.stated_rank.or(last_rank(node)).and_then(|rank| slots.get_mut(rank)) {
            Some(slot @ None) => *slot = Some(node),
            _ => unranked.push(node),
        }
    }
    // Neighbouring ranks talk most, and neighbouring names tend to share a rack.
    unranked.sort_by(|a, b| alphanumeric_sort::compare_str(&a.process.host, &b.process.host));
    let mut unranked = unranked.into_iter();
    slots.into_iter().filter_map(|slot| slot.or_else(|| unranked.next())).collect()
}
