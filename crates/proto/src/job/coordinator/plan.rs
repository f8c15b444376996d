//! Chooses the members of the next round, and their ranks.

use super::nodes::{NodeEntry, NodeTable, Role};
use crate::job::message::NodeCount;

/// The members in the order of their ranks. At least `count.min` nodes must be waiting.
pub(super) fn plan(nodes: &NodeTable, count: NodeCount) -> Vec<&NodeEntry> {
    let everyone = assign_ranks(nodes.waiting().collect(), count);
    let is_cut_off = |node: &NodeEntry| node.cannot_reach == Some(everyone[0].id);
    if !everyone.iter().copied().any(is_cut_off) {
        return everyone;
    }
    // If too few are left without them, they all try again. The fault may have passed.
    let reachable: Vec<_> = nodes.waiting().filter(|node| !is_cut_off(node)).collect();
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
    let mut unranked = unranked.into_iter();
    slots.into_iter().filter_map(|slot| slot.or_else(|| unranked.next())).collect()
}
